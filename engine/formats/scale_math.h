#pragma once

// The element math of scaled formats, for every back end.

#include <algorithm>

#include "engine/formats/rounding.h"
#include "engine/random.h"

namespace guardbit::element {

/// Rounds to a table of levels, as Rounder does to a floating or integer grid. The host builds it,
/// and it carries a copy of the table to the device.
template <class T>
class LevelRounder {
 public:
  explicit LevelRounder(const Format& f) : to_zero_(f.rounding.mode == Rounding::zero) {
    // A short table repeats its last gap, so that the search has a fixed length and vectorises.
    for (int i = 0; i < gaps; ++i) {
      const int lower = std::min(i, f.grid.levels->count - 2);
      gaps_[i] = {f.grid.levels->values[lower], f.grid.levels->values[lower + 1]};
    }
  }

  GUARDBIT_HOST_DEVICE T operator()(T x) const {
    const auto [below, above] = neighbours(x);
    const T nearest = x > (below + above) / 2 ? above : below;
    const T inner = (x >= above) | ((x < 0) & (x > below)) ? above : below;
    return to_zero_ ? inner : nearest;
  }

  GUARDBIT_HOST_DEVICE T operator()(T x, uint32_t noise) const {
    const auto [below, above] = neighbours(x);
    return (x - below) / (above - below) > threshold<T>(noise) ? above : below;
  }

 private:
  struct Pair {
    T below, above;
  };
  static constexpr int gaps = Levels::most - 1;

  template <int Code = gaps - 1>
  GUARDBIT_HOST_DEVICE Pair neighbours(T x) const {
    const Pair here = gaps_[Code];
    if constexpr (Code == 0) {
      return here;
    } else {
      const Pair lower = neighbours<Code - 1>(x);
      return {x >= here.below ? here.below : lower.below,
              x >= here.below ? here.above : lower.above};
    }
  }

  Pair gaps_[gaps];
  bool to_zero_;
};

/// The code of x under a scale. `Round` is Rounder or LevelRounder, and `noise` is one number for
/// stochastic rounding, or none. Under a scale of zero or NaN the code is 0, and code * scale
/// tells.
template <class Round, class T, class... Noise>
GUARDBIT_HOST_DEVICE T quantise(const Round& round, T x, T scale, Noise... noise) {
  return round(scale > 0 ? x / scale : T(0), noise...);
}

GUARDBIT_HOST_DEVICE float decode_e8m0(uint32_t code) {
  return math::from_bits<float>(code == 0 ? 1U << 22 : code << 23);
}

/// The code that a block's largest magnitude is meant to get. Rounding a scale to e4m3 can shrink
/// it to 16/17, and headroom allows for that.
GUARDBIT_HOST_DEVICE double aimed_code(const Format& f) {
  const bool leaves_room = f.scaling.headroom && f.scaling.rule == ScaleRule::e4m3;
  return largest_finite(f) * (leaves_room ? 16.0 / 17 : 1);
}

/// The one fp32 factor of all a tensor's block scales, whose largest magnitude is `overall`.
GUARDBIT_HOST_DEVICE float outer_scale(const Format& f, float overall) {
  if (f.scaling.rule == ScaleRule::e4m3) {
    // The largest e4m3 scale is 448. Four-over-six needs room for one that is half as large again.
    return overall / float((f.scaling.four_over_six ? 256 : 448) * aimed_code(f));
  }
  if (!f.scaling.headroom) return 1;
  // OCP's scale lets values reach the next power of two above the largest code: 8, for e2m1's 6.
  const double largest = largest_finite(f);
  return float(2 * math::from_bits<double>(math::to_bits(largest) >> 52 << 52) / largest);
}

/// A block's scale from its largest magnitude. It is NaN for a block that holds a NaN or an
/// infinity, so that saturation hides no overflow from the loss scaler.
template <class T>
class BlockScale {
 public:
  GUARDBIT_HOST_DEVICE BlockScale(const Format& f, float overall)
      : rule_(f.scaling.rule),
        headroom_(f.scaling.headroom),
        largest_(T(largest_finite(f))),
        aimed_(T(aimed_code(f))),
        top_exponent_(int(math::to_bits(float(largest_)) >> 23) - 127),
        outer_(outer_scale(f, overall)),
        to_e4m3_(saturating_e4m3()) {}

  GUARDBIT_HOST_DEVICE float operator()(T maximum) const {
    const auto exact = float(maximum / aimed_);
    const int floor = int(math::to_bits(float(maximum)) >> 23) - top_exponent_;
    const int ceil = exact > 0x1p-127F ? int((math::to_bits(exact) + 0x7fffffU) >> 23) : 0;
    const int code = rule_ == ScaleRule::e8m0_floor ? floor : ceil;
    const float power = decode_e8m0(code < 0 ? 0 : (code > 254 ? 254 : code)) * outer_;
    const float inner = outer_ > 0 ? to_e4m3_(exact / outer_) : 0;
    // A subnormal scale can shrink by more than the headroom, and then takes the next one up.
    const bool clips = headroom_ & (inner < 0x1p-6F) & (inner * outer_ * largest_ < maximum);
    const float nested = (clips ? inner + 0x1p-9F : inner) * outer_;
    const float scale =
        rule_ == ScaleRule::fp32 ? exact : (rule_ == ScaleRule::e4m3 ? nested : power);
    return math::is_finite(exact) ? scale : +math::not_a_number<float>;
  }

 private:
  GUARDBIT_HOST_DEVICE static Format saturating_e4m3() {
    constexpr Format plain = e4m3;
    Format f = plain;
    f.rounding.saturate = true;
    return f;
  }

  ScaleRule rule_;
  bool headroom_;
  T largest_, aimed_;
  int top_exponent_;
  float outer_;
  Rounder<float> to_e4m3_;
};

/// Under four-over-six, a block's second scale is that of a maximum this much larger.
inline constexpr float six_over_four = 1.5;

/// How much less x's squared error is under the `second` scale than under the `first`, in units of
/// the second's square, where it cannot overflow. A block takes the second if the sum of these,
/// down each column and then across, is positive.
template <class T>
GUARDBIT_HOST_DEVICE T error_saved(const Rounder<T>& round, T x, T first, T second) {
  const T scaled = x / second;
  const T before = scaled - quantise(round, x, first) * (first / second),
          after = scaled - round(scaled);
  return before * before - after * after;
}

/// What a rotation of this length multiplies its i-th input by, before the butterflies
/// (a, b) -> (a + b, a - b) at distances 1, 2, 4, ... The random signs are the same in every run.
template <class T>
GUARDBIT_HOST_DEVICE T hadamard_factor(int64_t length, int64_t i) {
  const T size = T(1 / std::sqrt(double(length)));
  return (Seed{0}.bits(i) & 1) != 0 ? -size : size;
}

/// The magnitude of a code without its sign bit, or a table's level, which only the host can read.
GUARDBIT_HOST_DEVICE double level(const Format& f, uint32_t code) {
  if (f.grid.levels != nullptr) return f.grid.levels->values[code];
  if (f.grid.exponent_bits == 0) return code;
  const uint32_t exponent = code >> f.grid.fraction_bits, one = 1U << f.grid.fraction_bits;
  const double size = double((code & (one - 1)) + (exponent > 0 ? one : 0)) / one;
  return size *
         math::power_of_two<double>(min_exponent(f) + (exponent > 0 ? int(exponent) - 1 : 0));
}

/// One row of a packed matrix: an fp32 scale for the whole row, a scale for each block, and codes
/// of 4 or 8 bits with the sign on top, the first of two in the high half of its byte. A value is
/// level * (block's scale * row's scale). A row that held a NaN or an infinity has a NaN scale.
struct PackedRow {
  int64_t block, blocks, scale_bytes, code_bits, codes_at, bytes;

  GUARDBIT_HOST_DEVICE PackedRow(const Format& f, int64_t columns)
      : block(f.scaling.length > 0 ? f.scaling.length : columns),
        blocks(f.scaling.length > 0 ? (columns + block - 1) / block : 0),
        scale_bytes(f.scaling.rule == ScaleRule::fp32 ? 4 : 1),
        code_bits(guardbit::code_bits(f) <= 4 ? 4 : 8),
        codes_at(4 + blocks * scale_bytes),
        bytes((codes_at + (columns * code_bits + 7) / 8 + 3) / 4 * 4) {}

  GUARDBIT_HOST_DEVICE float scale(const Format& f, const uint8_t* row, int64_t index) const {
    const auto* words = reinterpret_cast<const float*>(row);
    if (blocks == 0) return words[0];
    if (scale_bytes == 4) return words[1 + index] * words[0];
    constexpr Format inner = e4m3;
    const uint8_t code = row[4 + index];
    return (f.scaling.rule == ScaleRule::e4m3 ? float(level(inner, code)) : decode_e8m0(code)) *
           words[0];
  }

  GUARDBIT_HOST_DEVICE uint32_t code(const uint8_t* row, int64_t column) const {
    if (code_bits == 8) return row[codes_at + column];
    return (row[codes_at + column / 2] >> (column % 2 == 0 ? 4 : 0)) & 15U;
  }

  GUARDBIT_HOST_DEVICE float value(const Format& f, uint32_t code) const {
    const uint32_t sign = f.grid.levels != nullptr ? 0 : code & (1U << (code_bits - 1));
    const auto size = float(level(f, code - sign));
    return sign != 0 ? -size : size;
  }
};

}  // namespace guardbit::element
