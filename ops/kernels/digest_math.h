#pragma once

// Two sums over a tensor that have no order, and so do not depend on how it is sharded: the sum of
// its squares, and its hash.

#include "engine/math.h"

namespace guardbit::element {

/// An exact sum of doubles: one long fixed-point number, whose digit i counts units of
/// 2^(20 i - 1074). A digit is a double, and so takes 2^33 terms before it needs to carry.
///
/// Taking each square apart would be slow. So up to `longest` terms are first added in floating
/// point, without error, by the extraction of Rump, Ogita and Oishi (2008):
///
///   do: shift = shifter(the largest |term|), then add up split_off(term, shift) in any order, and
///       `spread` that sum over the digits
///   while any term has something left
struct ExactSum {
  static constexpr int digit_bits = 20, digits = 106, longest = 1024;

  /// A larger term counts as an overflow.
  GUARDBIT_HOST_DEVICE static bool fits(double term) { return term < 0x1p1000; }

  /// Adding this and taking it away again keeps the top 42 bits of `largest`, which leaves a sum
  /// room for its carries.
  GUARDBIT_HOST_DEVICE static double shifter(double largest) {
    return 1.5 * math::from_bits<double>(math::to_bits(largest * (2 * longest)) >> 52 << 52);
  }

  /// Returns the leading part of `term`, and leaves the rest in it.
  GUARDBIT_HOST_DEVICE static double split_off(double& term, double shift) {
    const double lead = (term + shift) - shift;
    term -= lead;
    return lead;
  }

  /// Calls add(i, amount) for each digit that x has. What is not finite goes to digit 0 as it is.
  template <class Add>
  GUARDBIT_HOST_DEVICE static void spread(double x, const Add& add) {
    if (!math::is_finite(x)) return add(0, x);
    const uint64_t bits = math::to_bits(std::fabs(x));
    const int place = bits >> 52 > 0 ? int(bits >> 52) - 1 : 0;
    uint64_t rest = bits - (uint64_t(place) << 52);
    for (int i = place / digit_bits, shift = place % digit_bits; rest > 0; ++i, shift = 0) {
      add(i, std::copysign(double(rest << shift & mask), x));
      rest >>= digit_bits - shift;
    }
  }

  /// The sum, which is not negative, to within an ulp. Carrying gives each sum one set of digits,
  /// however its terms were grouped.
  GUARDBIT_HOST_DEVICE static double value(const double* sum) {
    if (!math::is_finite(sum[0])) return sum[0];
    double total = 0;
    int64_t carry = 0;
    for (int i = 0; i < digits; ++i, carry >>= digit_bits) {
      carry += int64_t(sum[i]);
      total += std::ldexp(double(carry & int64_t{mask}), i * digit_bits - 1074);
    }
    return total;
  }

 private:
  static constexpr uint64_t mask = (1 << digit_bits) - 1;
};

/// An element's term in a tensor's hash. Each step can be undone, so changing one fp32 element
/// always changes the sum. A zero of either sign gives 0, as a gradient that is absent does.
template <class T>
GUARDBIT_HOST_DEVICE uint32_t hashed(T x, uint32_t index) {
  const math::Bits<T> bits = math::to_bits(x + T(0));
  auto z = uint32_t(bits);
  if constexpr (sizeof(T) == 8) z += uint32_t(bits >> 32) * 0xc2b2ae35U;
  z = (z ^ (z >> 16)) * 0x85ebca6bU;
  return (z ^ (z >> 13)) * (index * 0x3c6ef372U + 0x9e3779b9U);
}

}  // namespace guardbit::element
