#pragma once

// The element math of scaled formats, for every back end.

#include "engine/formats/rounders.h"
#include "engine/random.h"

namespace guardbit::element {

template <class Round, class T>
inline constexpr bool takes_zero_point = std::is_same_v<Round, RangeRounder<T>>;

/// x's code less the zero point, so that x is near code * scale. `noise` is one number for
/// stochastic rounding, or none. Under a scale of zero or NaN, code * scale alone tells.
template <class Round, class T, class... Noise>
GUARDBIT_HOST_DEVICE T quantise(const Round& round, T x, T scale, T zero_point, Noise... noise) {
  const T steps = scale > 0 ? x / scale : T(0);
  if constexpr (takes_zero_point<Round, T>) {
    return round(steps + zero_point, noise...) - zero_point;
  } else {
    return round(steps, noise...);
  }
}

GUARDBIT_HOST_DEVICE float decode_e8m0(uint32_t code) {
  return math::from_bits<float>(code == 0 ? 1U << 22 : code << 23);
}

/// How many steps of the scale a block's largest magnitude may span, or with a zero point, the
/// distance from its least value to its largest.
inline double span_of_codes(const Format& f) {
  // Rounding the zero point shifts the codes by up to a step, and headroom keeps that step free.
  if (f.scaling.zero_point)
    return std::max(1.0, largest_finite(f) - least_code(f) - f.scaling.headroom);
  const Levels* table = f.grid.levels;
  if (table == nullptr || !f.scaling.headroom || table->values[0] >= 0) return largest_finite(f);
  return std::min(-table->values[0], table->values[table->count - 1]);
}

/// Finds a block's scale and zero point. The host builds it.
template <class T>
class BlockScale {
 public:
  explicit BlockScale(const Format& f)
      : rule_(f.scaling.rule),
        headroom_(f.scaling.headroom),
        span_(T(span_of_codes(f))),
        top_exponent_(std::ilogb(span_)),
        least_code_(is_integer(f) ? T(least_code(f)) : 0),
        largest_code_(T(largest_finite(f))),
        least_scale_(float(smallest_subnormal(scale_format(f)))),
        largest_scale_(float(largest_finite(scale_format(f)))),
        epsilon_(float(2 * unit_roundoff(scale_format(f)))),
        round_(scale_format(f)) {
    const Format scale = scale_format(f);
    const bool is_nested = rule_ == ScaleRule::nested;
    // Rounding to e4m3 can shrink a scale to 16/17, and headroom allows for that.
    const double aim = span_of_codes(f) / (is_nested && headroom_ ? 1 + unit_roundoff(scale) : 1);
    aim_ = T(aim);
    // Four-over-six needs room for a scale that is half as large again: 256, for e4m3's 448.
    const double room = f.scaling.search == Search::four_over_six ? 1.75 : 1;
    reach_ = is_nested ? float(largest_finite(scale) / room * aim) : 0;
    // OCP's scale lets values reach the next power of two above the largest code: 8, for e2m1's 6.
    if (headroom_ && rule_ == ScaleRule::e8m0_floor)
      stretch_ = float(std::ldexp(2.0, top_exponent_) / span_of_codes(f));
  }

  /// The fp32 factor that all of a tensor's scales share, from its largest magnitude.
  GUARDBIT_HOST_DEVICE float outer(float overall) const {
    return reach_ > 0 ? overall / reach_ : stretch_;
  }

  /// It is NaN for a block that holds a NaN or an infinity, so that saturation hides no overflow
  /// from the loss scaler.
  GUARDBIT_HOST_DEVICE float operator()(T maximum, float outer) const {
    const auto exact = float(maximum / aim_);
    const int floor = int(math::to_bits(float(maximum)) >> 23) - top_exponent_;
    const int ceil = exact > 0x1p-127F ? int((math::to_bits(exact) + 0x7fffffU) >> 23) : 0;
    const int code = rule_ == ScaleRule::e8m0_floor ? floor : ceil;
    const float power = decode_e8m0(code < 0 ? 0 : (code > 254 ? 254 : code));

    const float nearest = round_(outer > 0 ? exact / outer : 0);
    const float step = math::from_bits<float>(math::to_bits(nearest) >> 23 << 23) * epsilon_;
    const float next = nearest + (step > least_scale_ ? step : least_scale_);
    const float above = next < largest_scale_ ? next : largest_scale_;
    const bool clips = headroom_ & (nearest * outer * span_ < maximum);
    const bool is_power = (rule_ == ScaleRule::e8m0_floor) | (rule_ == ScaleRule::e8m0_ceil);
    const float scale = (is_power ? power : (clips ? above : nearest)) * outer;
    return math::is_finite(exact) & math::is_finite(scale) ? scale : +math::not_a_number<float>;
  }

  /// The code of zero, in a block that reaches `depth` below it.
  GUARDBIT_HOST_DEVICE float zero_point(T depth, float scale) const {
    const T exact = least_code_ + (scale > 0 ? depth / T(scale) : 0);
    const T code = headroom_ ? std::ceil(exact) : std::rint(exact);
    return float(code < largest_code_ ? code : largest_code_);
  }

 private:
  ScaleRule rule_;
  bool headroom_;
  T span_, aim_;
  int top_exponent_;
  T least_code_, largest_code_;
  float least_scale_, largest_scale_, epsilon_, reach_, stretch_ = 1;
  Rounder<float> round_;
};

/// A search for a block's scale. Each trial takes the maximum that has done best so far times the
/// next factor, and keeps that maximum's scale if the block's squared error to nearest falls.
struct Trials {
  int count = 0;
  float factors[11] = {};

  static constexpr Trials of(Search search) {
    if (search == Search::none) return {};
    if (search == Search::four_over_six) return {1, {1.5F}};
    return {11, {1.5F, 0.6F, 0.6F, 0.6F, 0.8F, 0.87F, 1.15F, 1.07F, 0.93F, 1.035F, 0.966F}};
  }
};

/// x's squared error in steps of the scale, where it cannot overflow. A block adds these up down
/// each column, and then across. `inverse` is 1 / scale.
template <class Round, class T>
GUARDBIT_HOST_DEVICE T squared_error(const Round& round, T x, T inverse, T zero_point) {
  T steps = x * inverse;
  if constexpr (takes_zero_point<Round, T>) steps += zero_point;
  const T error = round.distance(steps);
  return error * error;
}

/// Whether one sum of those is less than another, each being in steps of its own scale.
template <class T>
GUARDBIT_HOST_DEVICE bool errs_less(T error, T scale, T other_error, T other_scale) {
  const T ratio = scale / other_scale;
  return error * ratio * ratio < other_error;
}

/// What a rotation of this length multiplies its i-th input by, before the butterflies
/// (a, b) -> (a + b, a - b) at distances 1, 2, 4, ... The random signs are the same in every run.
template <class T>
GUARDBIT_HOST_DEVICE T hadamard_factor(int64_t length, int64_t i) {
  const T size = T(1 / std::sqrt(double(length)));
  return (Seed{0}.bits(i) & 1) != 0 ? -size : size;
}

}  // namespace guardbit::element
