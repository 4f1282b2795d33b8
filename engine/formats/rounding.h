#pragma once

// Rounding one number to a format, and the 16-bit codes.

#include "engine/formats/format.h"
#include "engine/math.h"

namespace guardbit {

/// A number in (0, 1) from 32 random bits, for stochastic rounding.
template <class T>
GUARDBIT_HOST_DEVICE T threshold(uint32_t noise) {
  return T(int32_t((noise >> 8) | 1)) * T(0x1p-24);
}

/// Rounds a float or double to a floating or integer format, in one step, and returns it as the
/// same type. A NaN stays one, also where the format has no code for it. Build it once, outside the
/// loop.
template <class T>
class Rounder {
 public:
  GUARDBIT_HOST_DEVICE explicit Rounder(const Format& f) {
    const bool integer = f.grid.exponent_bits == 0;
    const bool to_zero = f.rounding.mode == Rounding::zero;
    const bool positive = f.grid.specials == Specials::positive;
    const int spare = math::fraction_bits<T> - f.grid.fraction_bits;
    if (!integer && spare > 0) {
      dropped_ = spare;
      kept_ = ~Bits{0} << dropped_;
      // In e8m0 a tie goes up, as in ml_dtypes.
      unit_ = to_zero || positive ? 0 : 1;
      half_ = to_zero ? 0 : (Bits{1} << (dropped_ - 1)) - unit_;
      // With no fraction, the exponent's last bit says which neighbour is even.
      parity_ = f.grid.fraction_bits == 0 ? Bits(f.grid.extra_bias) & 1 : 0;
    }
    epsilon_ = T(2 * unit_roundoff(f));

    // Below `normal_` the step is fixed. A format with more range or digits than T is cut to T's.
    const int least = 1 - math::bias<T>;
    const int lowest = integer ? f.grid.fraction_bits : min_exponent(f);
    const int shift = lowest + spare > least ? lowest + spare : least;
    shifter_ = math::power_of_two<T>(shift);
    step_ = shifter_ * math::power_of_two<T>(-math::fraction_bits<T>);
    normal_ = spare < 0 || lowest < least ? shifter_ : math::power_of_two<T>(lowest);
    step_back_ = to_zero ? step_ : 0;
    least_kept_ = f.rounding.flush || positive ? T(smallest_normal(f)) : 0;
    underflowed_ = positive ? least_kept_ : 0;
    // No number compares with a NaN, so formats that have a sign have no such bound.
    undefined_up_to_ = positive ? T(0) : +math::not_a_number<T>;
    zero_ = f.grid.specials == Specials::unsigned_zero ? T(0) : -T(0);

    largest_ = T(largest_finite(f));
    const bool saturates = f.rounding.saturate || f.grid.specials == Specials::none || is_scaled(f);
    const T special =
        f.grid.specials == Specials::ieee ? +math::infinity<T> : +math::not_a_number<T>;
    infinite_ = saturates ? largest_ : special;
    overflowed_ = to_zero ? largest_ : infinite_;
    rounds_ = spare > 0 || lowest > least || f.grid.specials != Specials::ieee ||
              f.rounding.saturate || f.rounding.flush;
  }

  /// False when the format holds every T, and the call is the identity.
  GUARDBIT_HOST_DEVICE bool rounds() const { return rounds_; }

  /// Toward zero if the format says so, and otherwise to nearest, ties to even.
  GUARDBIT_HOST_DEVICE T operator()(T x) const {
    const T size = std::fabs(x);
    const Bits bits = math::to_bits(size);
    const Bits odd = ((bits >> dropped_) ^ parity_) & unit_;
    const T normal = math::from_bits<T>((bits + half_ + odd) & kept_);
    return finish(x, size >= normal_ ? normal : in_steps(size, step_back_));
  }

  /// Stochastically: away from zero with the probability that leaves the mean at x.
  GUARDBIT_HOST_DEVICE T operator()(T x, uint32_t noise) const {
    const T size = std::fabs(x);
    const Bits bits = math::to_bits(size);
    const bool normal = size >= normal_;
    const T binade = math::from_bits<T>(bits & (~Bits{0} << math::fraction_bits<T>));
    const T below = normal ? math::from_bits<T>(bits & kept_) : in_steps(size, step_);
    const T step = normal ? binade * epsilon_ : step_;
    return finish(x, (size - below) / step > threshold<T>(noise) ? below + step : below);
  }

  /// How far x is from the nearest finite value. With no tie to break and no sign to keep, this is
  /// much less work than rounding.
  GUARDBIT_HOST_DEVICE T distance(T x) const {
    const T size = std::fabs(x), within = size < largest_ ? size : largest_;
    const T binade =
        math::from_bits<T>(math::to_bits(within) & (~Bits{0} << math::fraction_bits<T>));
    const T of_binade = binade * (epsilon_ * T(Bits{1} << math::fraction_bits<T>));
    const T shifter = of_binade > shifter_ ? of_binade : shifter_;
    const T nearest = (within + shifter) - shifter;
    return std::fabs(size - (nearest < least_kept_ ? 0 : nearest));
  }

 private:
  using Bits = math::Bits<T>;

  // The shifter's last place is the format's smallest step, so the addition does the rounding. A
  // NaN takes this path too.
  GUARDBIT_HOST_DEVICE T in_steps(T size, T back_if_above) const {
    const T nearest = (size + shifter_) - shifter_;
    return nearest - (nearest > size ? back_if_above : 0);
  }

  GUARDBIT_HOST_DEVICE T finish(T x, T size) const {
    const T too_large = math::is_finite(x) ? overflowed_ : infinite_;
    size = size < least_kept_ ? underflowed_ : size;
    // Adding +0 turns -0 into +0, and adding -0 changes nothing.
    const T last = x <= undefined_up_to_ ? +math::not_a_number<T> : zero_;
    return std::copysign(size > largest_ ? too_large : size, x) + last;
  }

  Bits dropped_ = 0, unit_ = 0, half_ = 0, parity_ = 0, kept_ = ~Bits{0};
  T epsilon_, normal_, shifter_, step_, step_back_, least_kept_, zero_;
  T largest_, overflowed_, infinite_, underflowed_, undefined_up_to_;
  bool rounds_;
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
