#pragma once

// One step of a sum along k in a modelled accumulator, for the CPU's vector loops and for CUDA.
// docs/reference/accumulators.md states the arithmetic.

#include "engine/formats/tensor_core.h"
#include "engine/math.h"

namespace guardbit::element {

/// sum + a b, rounded to odd: an inexact result takes the neighbour whose last bit is set. It is
/// then never a tie of a narrower format, and rounds to that as the exact value would.
template <class T>
GUARDBIT_HOST_DEVICE T add_product_to_odd(T sum, T a, T b) {
  const T near = std::fma(a, b, sum);
  // high + low = sum - near, exactly.
  const T high = sum - near, part = high - sum;
  const T low = (sum - (high - part)) - (near + part);
  // Beside an infinity this is NaN, which counts as exact.
  const T lost = std::fma(a, b, high) + low;
  const math::Bits<T> bits = math::to_bits(near), inexact = std::fabs(lost) > 0 ? 1 : 0;
  const math::Bits<T> too_far = (bits ^ math::to_bits(lost)) >> (8 * sizeof(T) - 1);
  return math::from_bits<T>((bits - (too_far & inexact)) | inexact);
}

/// The exponent by which a tensor core aligns x. A zero's is so low that it never leads a block.
GUARDBIT_HOST_DEVICE int32_t aligning_exponent(float x, int32_t least_normal) {
  const int32_t exponent = int32_t(math::to_bits(x) >> 23 & 0xff) - math::bias<float>;
  return x == 0 ? -1000 : (exponent > least_normal ? exponent : least_normal);
}

/// A tensor core's block: from the running sum c and some products, the next c.
///
///   top = first_top(c), raised to each product's exponent, which is the sum of its factors'
///   c = result(the sum of steps(x, scale(top)) over c and the products, top)
///
/// A double holds every product and every sum of steps exactly, so their order is free, and
/// infinities and NaNs go through as in IEEE arithmetic.
class BlockSum {
 public:
  explicit BlockSum(const CoreModel& model)
      : kept_bits_(model.kept_bits),
        least_top_(model.has_floor() ? -133 : 2 * least_normal),
        result_mask_(~uint64_t{0} << (52 - (kept_bits_ < 23 ? kept_bits_ : 23))) {}

  GUARDBIT_HOST_DEVICE int32_t first_top(float c) const {
    return raised(least_top_, aligning_exponent(c, least_normal));
  }
  GUARDBIT_HOST_DEVICE static int32_t raised(int32_t top, int32_t exponent) {
    return exponent > top ? exponent : top;
  }

  GUARDBIT_HOST_DEVICE double scale(int32_t top) const {
    return math::power_of_two<double>(int64_t{kept_bits_ - top});
  }
  GUARDBIT_HOST_DEVICE static double steps(double x, double scale) { return std::trunc(x * scale); }

  GUARDBIT_HOST_DEVICE float result(double steps, int32_t top) const {
    // Adding zero makes a block of nothing +0.
    const double sum = (steps + 0.0) * scale(2 * kept_bits_ - top);
    const double cut = math::from_bits<double>(math::to_bits(sum) & result_mask_);
    // A subnormal is cut too. The cast is then exact, or overflows.
    return float(std::trunc(cut * 0x1p149) * 0x1p-149);
  }

 private:
  static constexpr int32_t least_normal = -126;
  int32_t kept_bits_, least_top_;
  uint64_t result_mask_;
};

}  // namespace guardbit::element
