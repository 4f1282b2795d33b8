#pragma once

// Rounding to a format, and the 16-bit codes. All of it is to nearest, ties to even.

#include "engine/format.h"
#include "engine/math.h"

namespace guardbit {

/// Rounds a float or double to the nearest value of a floating format, in one step, and returns
/// it as the same type. Too large a value becomes infinite. Build it once, outside the loop.
template <class T>
class Rounder {
 public:
  GUARDBIT_HOST_DEVICE explicit Rounder(const Format& format) {
    if (format.fraction_bits >= math::fraction_bits<T>) return;
    dropped_ = math::fraction_bits<T> - format.fraction_bits;
    unit_ = 1;
    half_ = (Bits{1} << (dropped_ - 1)) - 1;
    kept_ = ~Bits{0} << dropped_;
    smallest_normal_ = math::power_of_two<T>(min_exponent(format));
    shifter_ = math::power_of_two<T>(min_exponent(format) + dropped_);
    largest_ = math::power_of_two<T>(max_exponent(format)) *
               (2 - math::power_of_two<T>(-format.fraction_bits));
  }

  /// False when the format holds every T, and the call is the identity.
  GUARDBIT_HOST_DEVICE bool rounds() const { return dropped_ > 0; }

  GUARDBIT_HOST_DEVICE T operator()(T x) const {
    const T size = std::fabs(x);
    const Bits bits = math::to_bits(size);
    const T normal = math::from_bits<T>((bits + half_ + ((bits >> dropped_) & unit_)) & kept_);
    // The shifter's last place is the format's smallest step, so the addition does the rounding.
    // A NaN takes this path too, and stays one.
    const T subnormal = (size + shifter_) - shifter_;
    const T rounded = size >= smallest_normal_ ? normal : subnormal;
    return std::copysign(rounded > largest_ ? +math::infinity<T> : rounded, x);
  }

 private:
  using Bits = math::Bits<T>;
  Bits dropped_ = 0, unit_ = 0, half_ = 0, kept_ = ~Bits{0};
  T smallest_normal_ = 0, shifter_ = 0, largest_ = math::infinity<T>;
};

GUARDBIT_HOST_DEVICE float decode_bf16(uint16_t code) {
  return math::from_bits<float>(uint32_t{code} << 16);
}

GUARDBIT_HOST_DEVICE float round_to_bf16(float x) {
  const uint32_t bits = math::to_bits(x);
  const uint32_t carried = x != x ? 0x7fffffffU : bits + 0x7fffU + ((bits >> 16) & 1);
  return math::from_bits<float>(carried & 0xffff0000U);
}

GUARDBIT_HOST_DEVICE uint16_t encode_bf16(float x) {
  return uint16_t(math::to_bits(round_to_bf16(x)) >> 16);
}

GUARDBIT_HOST_DEVICE float decode_fp16(uint16_t code) {
  const uint32_t aligned = uint32_t(code & 0x7fffU) << 13;
  // 2^112 is the difference of the two biases. Multiplying by it also normalises a subnormal.
  const float size = aligned >= 0x0f800000U ? math::from_bits<float>(aligned | 0x7f800000U)
                                            : math::from_bits<float>(aligned) * 0x1p112F;
  return math::from_bits<float>(math::to_bits(size) | uint32_t(code & 0x8000U) << 16);
}

GUARDBIT_HOST_DEVICE uint16_t encode_fp16(float x) {
  constexpr Format half = fp16;
  const float size = Rounder<float>(half)(std::fabs(x));
  const uint32_t special = size != size ? 0x7fffU : 0x7c00U;
  const uint32_t code = math::is_finite(size) ? math::to_bits(size * 0x1p-112F) >> 13 : special;
  return uint16_t(code | ((math::to_bits(x) >> 16) & 0x8000U));
}

}  // namespace guardbit
