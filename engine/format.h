#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <string_view>

namespace guardbit {

/// How one element lies in memory.
enum class Storage : uint8_t { f64, f32, f16, bf16, i8, i32 };

/// `row`: a value is its integer code times one fp32 scale for each row of the matrix.
enum class Scaling : uint8_t { none, row };

/// A number format. Range, bias and roundoff are derived from these fields.
struct Format {
  std::string_view name;
  Storage storage = Storage::f32;
  /// Zero for integers, whose magnitude has `fraction_bits` bits.
  int8_t exponent_bits = 0;
  int8_t fraction_bits = 0;
  Scaling scaling = Scaling::none;

  constexpr bool operator==(const Format&) const = default;
};

// clang-format off
inline constexpr Format fp64{"fp64", Storage::f64, 11, 52};
inline constexpr Format fp32{"fp32", Storage::f32, 8, 23};
inline constexpr Format tf32{"tf32", Storage::f32, 8, 10};
inline constexpr Format fp16{"fp16", Storage::f16, 5, 10};
inline constexpr Format bf16{"bf16", Storage::bf16, 8, 7};
inline constexpr Format int8{"int8", Storage::i8, 0, 7, Scaling::row};
/// Token ids and other indices. No recipe can name it.
inline constexpr Format int32{"int32", Storage::i32, 0, 31};
// clang-format on

/// The formats that a recipe can name.
inline constexpr std::array named_formats{fp64, fp32, tf32, fp16, bf16, int8};

constexpr int64_t element_bytes(const Format& f) {
  switch (f.storage) {
    case Storage::f64: return 8;
    case Storage::f32:
    case Storage::i32: return 4;
    case Storage::f16:
    case Storage::bf16: return 2;
    case Storage::i8: return 1;
  }
  return 0;
}

constexpr bool is_floating(const Format& f) { return f.exponent_bits > 0; }

/// Whether the format has fewer bits than its storage, as tf32 has in an fp32 word.
constexpr bool is_simulated(const Format& f) {
  return is_floating(f) && 1 + f.exponent_bits + f.fraction_bits < 8 * element_bytes(f);
}

/// Whether every value of `narrow` is a value of `wide`, so that converting rounds nothing.
constexpr bool holds(const Format& wide, const Format& narrow) {
  return is_floating(wide) && is_floating(narrow) && wide.exponent_bits >= narrow.exponent_bits &&
         wide.fraction_bits >= narrow.fraction_bits;
}

/// The format that arithmetic on values of `f` is done in.
constexpr Format wide_for(const Format& f) { return f.storage == Storage::f64 ? fp64 : fp32; }

constexpr int max_exponent(const Format& f) { return (1 << (f.exponent_bits - 1)) - 1; }
constexpr int min_exponent(const Format& f) { return 1 - max_exponent(f); }

/// The largest relative error of one rounding to nearest, in the normal range.
inline double unit_roundoff(const Format& f) { return std::ldexp(1.0, -(f.fraction_bits + 1)); }
inline double smallest_normal(const Format& f) { return std::ldexp(1.0, min_exponent(f)); }
inline double smallest_subnormal(const Format& f) {
  return std::ldexp(1.0, min_exponent(f) - f.fraction_bits);
}
inline double largest_finite(const Format& f) {
  return std::ldexp(2 - std::ldexp(1.0, -f.fraction_bits), max_exponent(f));
}

}  // namespace guardbit
