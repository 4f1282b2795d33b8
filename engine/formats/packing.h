#pragma once

// Matrices that are kept as codes and scales: int8, and the packed formats.

#include <functional>

#include "engine/tensor.h"

namespace guardbit::detail {

/// Plain signed bytes.
inline constexpr Format byte{"byte", {0, 7}, Storage::i8};

constexpr bool can_pack(const Format& f) { return code_bits(f) <= 8 && wide_for(f) == fp32; }

/// The same format, with tensors of it packed. It has at most 8 bits.
constexpr Format packed(Format format) {
  format.storage = Storage::packed;
  return format;
}

/// The memory of a tensor. int8's scales lie apart, and do not count.
int64_t tensor_bytes(const Shape& shape, const Format& format);

/// A value of the format as its code, without the sign bit; for a table, its whole code.
uint64_t magnitude_code(const Format& format, double value);

/// Some of a matrix: `shape` in all, from a column on, with each row taken from `row(i)`.
struct Part {
  Shape shape;
  int64_t first_column = 0;
  std::function<int64_t(int64_t)> row = [](int64_t i) { return i; };
};

/// A floating matrix on the CPU, in a packed format. It is quantised whole, and then `part` is
/// kept, so no scale depends on the part. That must not cut a block.
Tensor pack(const Tensor& matrix, const Format& format, Seed seed, const Part& part);

/// A floating matrix on any device, in a packed format, with the values that `rounded` gives it.
Tensor pack(const Tensor& matrix, const Format& format, Seed seed, int64_t first,
            const Split& split);

/// A floating matrix on the CPU, in int8 or a packed format.
Tensor quantise(const Tensor& matrix, const Format& format);

/// code * scale, rounded to the floating `format`.
Tensor dequantise(const Tensor& matrix, const Format& format);

}  // namespace guardbit::detail
