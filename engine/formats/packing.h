#pragma once

// Matrices that are kept as codes and scales: int8, and the packed formats.

#include <functional>

#include "engine/formats/quantise.h"

namespace guardbit::detail {

/// Plain signed bytes.
inline constexpr Format byte{"byte", {0, 7}, Storage::i8};

constexpr bool can_pack(const Format& f) {
  // Packed floating codes have a sign, which e8m0 has no bit left for.
  return code_bits(f) <= 8 && f.grid.exponent_bits < 8 && wide_for(f) == fp32;
}

/// The same format, with tensors of it packed. It has at most 8 bits.
constexpr Format packed(Format format) {
  format.storage = Storage::packed;
  return format;
}

/// The memory of a tensor. int8's scales lie apart, and do not count.
int64_t tensor_bytes(const Shape& shape, const Format& format);

/// A matrix before it is packed. `codes` are fp32, and have their zero points taken off.
struct Quantised {
  Tensor codes;
  Scales scales;
};

/// With the values that `rounded` gives the floating matrix, on any device.
Quantised quantised(const Tensor& matrix, const Format& format, Seed seed, int64_t first = 0,
                    const Placing& placing = {});

Tensor pack(const Quantised& matrix, const Format& format);

/// Some of a matrix: `shape` in all, from a column on, with each row taken from `row(i)`.
struct Part {
  Shape shape;
  int64_t first_column = 0;
  std::function<int64_t(int64_t)> row = [](int64_t i) { return i; };
};

/// The same for a part of a matrix on the CPU, which must not cut a block. The matrix was quantised
/// whole, so no scale depends on the part.
Tensor pack(const Quantised& matrix, const Format& format, const Part& part);

/// A floating matrix on the CPU, in int8 or a packed format.
Tensor quantise(const Tensor& matrix, const Format& format);

/// code * scale, rounded to the floating `format`.
Tensor dequantise(const Tensor& matrix, const Format& format);

}  // namespace guardbit::detail
