#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "engine/math.h"

namespace guardbit {

/// How elements lie in memory. `packed` rows hold 4-bit or 8-bit codes and their scales.
enum class Storage : uint8_t { f64, f32, f16, bf16, i8, i32, packed };

/// How a scale follows from the largest magnitude that it covers.
enum class ScaleRule : uint8_t {
  nearest,     ///< That magnitude over the largest code, rounded to the scale's own format.
  e8m0_floor,  ///< OCP's power of two, under which the largest values may clip.
  e8m0_ceil,   ///< The least power of two under which none does.
  nested,      ///< NVFP4's: a narrow number, times one fp32 scale for the tensor.
};

/// Which other scales a block tries. It keeps the one with the least squared error.
enum class Search : uint8_t { none, four_over_six, mse };

enum class Specials : uint8_t {
  ieee,           ///< The top exponent is infinity and NaN.
  nan_only,       ///< The top code is NaN, and so is an overflow.
  unsigned_zero,  ///< The code of -0 is NaN, and so is an overflow.
  none,           ///< Every code is a number, and an overflow saturates.
  positive,       ///< No sign: an unsigned integer, or e8m0, in which zero and overflow are NaN.
};

/// A GPU whose tensor cores do the sum.
enum class Core : uint8_t { none, v100, a100, ada, h100, b200 };

/// A table of values in rising order, such as NF4's. The last is positive.
struct Levels {
  static constexpr int most = 256;
  int count = 0;
  std::array<float, most> values{};

  constexpr bool operator==(const Levels&) const = default;
};

/// The values that an element can have, before any scale: floating-point numbers, integers, or a
/// table of levels. Range, bias and roundoff are derived from these fields.
struct Grid {
  /// Integers and tables have no exponent. Their codes have `fraction_bits` + 1 bits.
  int8_t exponent_bits = 0, fraction_bits = 0;
  Specials specials = Specials::ieee;
  /// Added to IEEE's bias.
  int16_t extra_bias = 0;
  /// Null unless it is a table. It lies in the host's memory, and lasts as long as the process.
  const Levels* levels = nullptr;

  constexpr bool operator==(const Grid& o) const {
    return exponent_bits == o.exponent_bits && fraction_bits == o.fraction_bits &&
           specials == o.specials && extra_bias == o.extra_bias &&
           (levels == nullptr || o.levels == nullptr ? levels == o.levels : *levels == *o.levels);
  }
};

/// How a value that lies off the grid is brought onto it.
struct Rounding {
  enum Mode : uint8_t { nearest, zero, stochastic };
  Mode mode = nearest;
  bool saturate = false;
  /// A result below the smallest normal number becomes zero.
  bool flush = false;

  constexpr bool operator==(const Rounding&) const = default;
};

/// Which elements share a scale, and how that scale is chosen.
struct Scaling {
  /// Rows and blocks run along the summed axis. A tile is a square block.
  enum Extent : uint8_t { none, row, tensor, block, tile };
  Extent extent = none;
  ScaleRule rule = ScaleRule::nearest;
  /// Of the scale's own format.
  int8_t exponent_bits = 8, fraction_bits = 23;
  /// A block's length, or a tile's side.
  int16_t length = 0;
  /// Whether the scale is made large enough for no value to clip, which would bias the mean.
  bool headroom = false;
  Search search = Search::none;
  /// Whether an integer's codes are shifted, to span the block from its least value to its largest.
  bool zero_point = false;
  /// Unless zero, a tensor's scale comes from its maxima in this many earlier steps.
  int16_t history = 0;

  constexpr bool operator==(const Scaling&) const = default;
};

/// What is done to an operand of a product before it is rounded. Zero turns each off.
struct Transform {
  /// The length of the Hadamard rotation.
  int16_t hadamard = 0;
  /// The magnitude from which an input's column is multiplied unquantised.
  int16_t outliers = 0;
  /// Backward starts from the operand as forward rounded it.
  bool reuse = false;
  /// Attention's keys lose their mean over the tokens.
  bool smooth = false;

  constexpr bool operator==(const Transform&) const = default;
};

/// How a running sum in this format is kept.
struct Accumulator {
  Core core = Core::none;
  /// Every `promote` terms, the sum moves into an fp32 total.
  int32_t promote = 0;

  constexpr bool operator==(const Accumulator&) const = default;
};

/// A user's own code for rounding; see engine/formats/defined.h.
struct RoundingFunction;

/// A number format with its options.
struct Format {
  std::string_view name;
  Grid grid;
  Storage storage = Storage::f32;
  Rounding rounding;
  Scaling scaling;
  Transform transform;
  Accumulator accumulator;
  /// If there is one, it does all the rounding, and counts as a scale for the tensor.
  const RoundingFunction* function = nullptr;

  /// Two spellings of one format are equal.
  constexpr bool operator==(const Format& o) const {
    return storage == o.storage && grid == o.grid && rounding == o.rounding &&
           scaling == o.scaling && transform == o.transform && accumulator == o.accumulator &&
           function == o.function;
  }
};

// clang-format off
inline constexpr Format fp64{"fp64", {11, 52}, Storage::f64};
inline constexpr Format fp32{"fp32", {8, 23}};
inline constexpr Format tf32{"tf32", {8, 10}};
inline constexpr Format fp16{"fp16", {5, 10}, Storage::f16};
inline constexpr Format bf16{"bf16", {8, 7}, Storage::bf16};
inline constexpr Format e5m2{"e5m2", {5, 2}};
inline constexpr Format e4m3{"e4m3", {4, 3, Specials::nan_only}};
inline constexpr Format int8{"int8", {0, 7, Specials::none}, Storage::i8, {}, {Scaling::row}};
/// Token ids and other indices. No recipe can name it.
inline constexpr Format int32{"int32", {0, 31}, Storage::i32};
// clang-format on

/// `FORMAT{/option}`, as in docs/reference/formats.md. A mistake is refused with the likely fix.
Format parse_format(std::string_view text);

/// Guardbit's name for a dtype of PyTorch, NumPy or ml_dtypes: "torch.bfloat16" gives "bf16". Any
/// other name comes back as it is.
std::string_view own_format_name(std::string_view name);

/// For packed rows, whose elements have no bytes of their own, see `tensor_bytes`.
constexpr int64_t element_bytes(const Format& f) {
  switch (f.storage) {
    case Storage::f64: return 8;
    case Storage::f32:
    case Storage::i32: return 4;
    case Storage::f16:
    case Storage::bf16: return 2;
    case Storage::i8:
    case Storage::packed: return 1;
  }
  return 0;
}

/// The width of an element's code, without its share of the scales.
constexpr int code_bits(const Format& f) {
  return (f.grid.specials == Specials::positive ? 0 : 1) + f.grid.exponent_bits +
         f.grid.fraction_bits;
}

constexpr bool is_table(const Format& f) { return f.grid.levels != nullptr; }
constexpr bool is_integer(const Format& f) { return f.grid.exponent_bits == 0 && !is_table(f); }
/// Whether each element is a floating-point number by itself, which any op can read.
constexpr bool is_floating(const Format& f) {
  return !is_integer(f) && f.storage != Storage::packed;
}
/// Whether a value is a signed byte times a scale, which integer hardware can multiply.
constexpr bool has_byte_codes(const Format& f) {
  return is_integer(f) && f.grid.fraction_bits < 8 && !f.scaling.zero_point;
}
constexpr bool is_scaled(const Format& f) { return f.scaling.extent != Scaling::none; }
constexpr bool is_stochastic(const Format& f) { return f.rounding.mode == Rounding::stochastic; }

/// Whether rounding needs more than the value: a scale, a random number, a table or a rotation. It
/// is then a pass of its own; see engine/formats/quantise.h.
constexpr bool rounds_apart(const Format& f) {
  return is_scaled(f) || is_stochastic(f) || is_table(f) || f.transform.hadamard > 0;
}

/// The format of a scale itself. It has no sign, so it takes one bit less than its name says.
constexpr Format scale_format(const Format& f) {
  const Scaling& s = f.scaling;
  if (s.rule == ScaleRule::e8m0_floor || s.rule == ScaleRule::e8m0_ceil)
    return {.grid = {8, 0, Specials::positive}};
  const bool is_e4m3 = s.exponent_bits == 4 && s.fraction_bits == 3;
  return {.grid = {s.exponent_bits, s.fraction_bits, is_e4m3 ? Specials::nan_only : Specials::ieee},
          .rounding = {.saturate = s.rule == ScaleRule::nested}};
}
/// The bytes that one scale is stored in.
constexpr int scale_bytes(const Format& f) {
  const Grid grid = scale_format(f).grid;
  const int bits = grid.exponent_bits + grid.fraction_bits;
  return bits <= 8 ? 1 : (bits <= 16 ? 2 : 4);
}

constexpr int exponent_bias(const Format& f) {
  return (1 << (f.grid.exponent_bits - 1)) - 1 + f.grid.extra_bias;
}
constexpr int min_exponent(const Format& f) {
  return (f.grid.specials == Specials::positive ? 0 : 1) - exponent_bias(f);
}
constexpr int max_exponent(const Format& f) {
  const bool top_is_special = f.grid.specials == Specials::ieee ||
                              f.grid.specials == Specials::positive ||
                              (f.grid.specials == Specials::nan_only && f.grid.fraction_bits == 0);
  return (1 << f.grid.exponent_bits) - (top_is_special ? 2 : 1) - exponent_bias(f);
}

/// Whether the format has fewer bits than its storage, as tf32 has in an fp32 word.
constexpr bool is_simulated(const Format& f) {
  const bool has_own_rules = f.grid.specials != Specials::ieee || f.grid.extra_bias != 0 ||
                             f.rounding.saturate || f.rounding.flush ||
                             f.rounding.mode == Rounding::zero;
  return is_floating(f) && (code_bits(f) < 8 * element_bytes(f) || has_own_rules);
}

/// Whether every value of `narrow` is a value of `wide`, so that converting rounds nothing.
constexpr bool holds(const Format& wide, const Format& narrow) {
  if (!is_floating(wide) || !is_floating(narrow)) return false;
  if (is_table(wide)) return wide == narrow;
  if (is_table(narrow)) return wide.grid.fraction_bits >= 23 && wide.grid.exponent_bits >= 8;
  if (wide.grid.fraction_bits < narrow.grid.fraction_bits) return false;
  if (wide.grid.specials != Specials::ieee || wide.rounding.saturate || wide.rounding.flush)
    return wide == narrow;
  // The least power of two in e8m0 is a subnormal of fp32 and bf16.
  const int below_normal = narrow.grid.specials == Specials::positive ? wide.grid.fraction_bits : 0;
  return max_exponent(wide) >= max_exponent(narrow) &&
         min_exponent(wide) - below_normal <= min_exponent(narrow);
}

/// The format that arithmetic on values of `f` is done in.
constexpr Format wide_for(const Format& f) { return f.storage == Storage::f64 ? fp64 : fp32; }

/// The format of a tensor that holds values rounded to `f` and is still computed with.
constexpr Format carrier(const Format& f) { return is_scaled(f) ? fp32 : f; }

// These describe an element before its scale. An integer's steps are all 1, like subnormals.

/// The largest relative error of one rounding to nearest, in the normal range.
GUARDBIT_HOST_DEVICE double unit_roundoff(const Format& f) {
  return math::power_of_two<double>(-(f.grid.fraction_bits + 1));
}
GUARDBIT_HOST_DEVICE double smallest_normal(const Format& f) {
  if (const Levels* table = f.grid.levels) {
    int least_positive = 0;
    while (table->values[least_positive] <= 0) ++least_positive;
    return table->values[least_positive];
  }
  return f.grid.exponent_bits == 0 ? 1 : math::power_of_two<double>(min_exponent(f));
}
GUARDBIT_HOST_DEVICE double smallest_subnormal(const Format& f) {
  return smallest_normal(f) *
         (f.grid.exponent_bits == 0 || f.rounding.flush ? 1 : 2 * unit_roundoff(f));
}
GUARDBIT_HOST_DEVICE double largest_finite(const Format& f) {
  if (const Levels* table = f.grid.levels) {
    const float first = table->values[0], last = table->values[table->count - 1];
    return -first > last ? -first : last;
  }
  if (f.grid.exponent_bits == 0) return double((int64_t{1} << f.grid.fraction_bits) - 1);
  const int steps_below_two =
      f.grid.specials == Specials::nan_only && f.grid.fraction_bits > 0 ? 2 : 1;
  return math::power_of_two<double>(max_exponent(f)) * (2 - steps_below_two * 2 * unit_roundoff(f));
}

}  // namespace guardbit
