#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "engine/math.h"

namespace guardbit {

/// How elements lie in memory. `packed` rows hold 4-bit or 8-bit codes and their scales.
enum class Storage : uint8_t { f64, f32, f16, bf16, i8, i32, packed };

/// Which elements share a scale. Rows and blocks run along the summed axis; a tile is square.
enum class Scaling : uint8_t { none, row, tensor, block, tile };

/// How a scale follows from the largest magnitude that it covers.
enum class ScaleRule : uint8_t {
  fp32,        ///< That magnitude over the largest code.
  e8m0_floor,  ///< OCP's power of two, under which the largest values may clip.
  e8m0_ceil,   ///< The least power of two under which none does.
  e4m3,        ///< NVFP4's: an e4m3 number, times one fp32 scale for the tensor.
};

enum class Specials : uint8_t {
  ieee,           ///< The top exponent is infinity and NaN.
  nan_only,       ///< The top code is NaN, and so is an overflow.
  unsigned_zero,  ///< The code of -0 is NaN, and so is an overflow.
  none,           ///< Every code is a number, and an overflow saturates.
  positive,       ///< OCP's e8m0: no sign or zero. Those, and an overflow, are the top code, NaN.
};

enum class Rounding : uint8_t { nearest, zero, stochastic };

/// A GPU whose tensor cores do the sum.
enum class Core : uint8_t { none, v100, a100, h100 };

/// A number format with its options. Range, bias and roundoff are derived from these fields.
struct Format {
  std::string_view name;
  Storage storage = Storage::f32;
  /// Zero for integers, whose magnitude has `fraction_bits` bits, and for NF4.
  int8_t exponent_bits = 0;
  int8_t fraction_bits = 0;
  Scaling scaling = Scaling::none;
  Specials specials = Specials::ieee;
  /// A block's length, or a tile's side.
  int16_t block = 0;
  ScaleRule scale_rule = ScaleRule::fp32;
  /// NF4's sixteen levels take the place of a sign and a magnitude.
  bool quantiles = false;
  /// Added to IEEE's bias.
  int16_t extra_bias = 0;
  Rounding rounding = Rounding::nearest;
  bool saturate = false;
  /// A result below the smallest normal number becomes zero.
  bool flush = false;

  /// Operands only: the length of the Hadamard rotation, and the magnitude from which an input's
  /// column is multiplied unquantised. Zero for none.
  int16_t hadamard = 0;
  int16_t outliers = 0;

  /// Accumulators only. Every `promote` terms, the sum moves into an fp32 total.
  Core core = Core::none;
  int32_t promote = 0;

  /// Two spellings of one format are equal.
  constexpr bool operator==(const Format& o) const {
    return storage == o.storage && exponent_bits == o.exponent_bits &&
           fraction_bits == o.fraction_bits && scaling == o.scaling && specials == o.specials &&
           block == o.block && scale_rule == o.scale_rule && quantiles == o.quantiles &&
           extra_bias == o.extra_bias && rounding == o.rounding && saturate == o.saturate &&
           flush == o.flush && hadamard == o.hadamard && outliers == o.outliers && core == o.core &&
           promote == o.promote;
  }
};

// clang-format off
inline constexpr Format fp64{"fp64", Storage::f64, 11, 52};
inline constexpr Format fp32{"fp32", Storage::f32, 8, 23};
inline constexpr Format tf32{"tf32", Storage::f32, 8, 10};
inline constexpr Format fp16{"fp16", Storage::f16, 5, 10};
inline constexpr Format bf16{"bf16", Storage::bf16, 8, 7};
inline constexpr Format e5m2{"e5m2", Storage::f32, 5, 2};
inline constexpr Format e4m3{"e4m3", Storage::f32, 4, 3, Scaling::none, Specials::nan_only};
inline constexpr Format int8{"int8", Storage::i8, 0, 7, Scaling::row, Specials::none};
/// Token ids and other indices. No recipe can name it.
inline constexpr Format int32{"int32", Storage::i32, 0, 31};
// clang-format on

/// `FORMAT{/option}`, as docs/formats.md has it. A mistake is refused with the likely fix.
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
  return (f.specials == Specials::positive ? 0 : 1) + f.exponent_bits + f.fraction_bits;
}

/// Whether each element is a floating-point number by itself, which any op can read.
constexpr bool is_floating(const Format& f) {
  return f.exponent_bits > 0 && f.storage != Storage::packed;
}
constexpr bool is_integer(const Format& f) { return f.exponent_bits == 0 && !f.quantiles; }
constexpr bool is_scaled(const Format& f) { return f.scaling != Scaling::none; }
constexpr bool is_stochastic(const Format& f) { return f.rounding == Rounding::stochastic; }

/// Whether rounding needs more than the value: a scale, a random number or a rotation. Kernels
/// cannot do that as they write, so it is a pass of its own; see engine/formats/quantise.h.
constexpr bool rounds_apart(const Format& f) {
  return is_scaled(f) || is_stochastic(f) || f.hadamard > 0;
}

constexpr int exponent_bias(const Format& f) {
  return (1 << (f.exponent_bits - 1)) - 1 + f.extra_bias;
}
constexpr int min_exponent(const Format& f) {
  return (f.specials == Specials::positive ? 0 : 1) - exponent_bias(f);
}
constexpr int max_exponent(const Format& f) {
  const bool top_is_special = f.specials == Specials::ieee || f.specials == Specials::positive ||
                              (f.specials == Specials::nan_only && f.fraction_bits == 0);
  return (1 << f.exponent_bits) - (top_is_special ? 2 : 1) - exponent_bias(f);
}

/// Whether the format has fewer bits than its storage, as tf32 has in an fp32 word.
constexpr bool is_simulated(const Format& f) {
  const bool has_own_rules = f.specials != Specials::ieee || f.extra_bias != 0 || f.saturate ||
                             f.flush || f.rounding == Rounding::zero;
  return is_floating(f) && (code_bits(f) < 8 * element_bytes(f) || has_own_rules);
}

/// Whether every value of `narrow` is a value of `wide`, so that converting rounds nothing.
constexpr bool holds(const Format& wide, const Format& narrow) {
  if (!is_floating(wide) || !is_floating(narrow) || wide.fraction_bits < narrow.fraction_bits) {
    return false;
  }
  if (wide.specials != Specials::ieee || wide.saturate || wide.flush) return wide == narrow;
  // The least power of two in e8m0 is a subnormal of fp32 and bf16.
  const int below_normal = narrow.specials == Specials::positive ? wide.fraction_bits : 0;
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
  return math::power_of_two<double>(-(f.fraction_bits + 1));
}
GUARDBIT_HOST_DEVICE double smallest_normal(const Format& f) {
  if (f.quantiles) return 0.0795803F;
  return f.exponent_bits == 0 ? 1 : math::power_of_two<double>(min_exponent(f));
}
GUARDBIT_HOST_DEVICE double smallest_subnormal(const Format& f) {
  return smallest_normal(f) * (f.exponent_bits == 0 || f.flush ? 1 : 2 * unit_roundoff(f));
}
GUARDBIT_HOST_DEVICE double largest_finite(const Format& f) {
  if (f.exponent_bits == 0) return f.quantiles ? 1 : double((int64_t{1} << f.fraction_bits) - 1);
  const int steps_below_two = f.specials == Specials::nan_only && f.fraction_bits > 0 ? 2 : 1;
  return math::power_of_two<double>(max_exponent(f)) * (2 - steps_below_two * 2 * unit_roundoff(f));
}

}  // namespace guardbit
