#include "engine/formats/packing.h"

#include <algorithm>

#include "engine/error.h"
#include "engine/formats/quantise.h"
#include "engine/formats/scale_math.h"
#include "engine/parallel.h"

namespace guardbit::detail {
namespace {

constexpr int64_t rows_per_task = 16;

void put_scale(const Format& f, float scale, float outer, uint8_t* row, int64_t index) {
  if (f.scaling.rule == ScaleRule::fp32) {
    reinterpret_cast<float*>(row)[1 + index] = scale;
  } else if (f.scaling.rule == ScaleRule::e4m3) {
    // The scale is an e4m3 number times `outer`, rounded. Rounding the quotient finds it again.
    row[4 + index] = magnitude_code(e4m3, scale > 0 ? Rounder<float>(e4m3)(scale / outer) : 0);
  } else {
    // The same for a power of two. The quotient may lie just below it.
    row[4 + index] = math::to_bits(scale / outer * 1.25F) >> 23;
  }
}

// `scales` starts at the first block of the row, and is null if there are none.
void pack_row(const Format& f, const element::PackedRow& layout, std::span<const float> codes,
              const float* scales, float outer, uint8_t* row) {
  bool finite = true;
  for (int64_t i = 0; i < layout.blocks; ++i) {
    finite &= math::is_finite(scales[i]);
    put_scale(f, scales[i], outer, row, i);
  }
  if (layout.blocks == 0) outer = scales != nullptr ? scales[0] : 1;
  for (int64_t j = 0; j < std::ssize(codes); ++j) {
    finite &= math::is_finite(codes[j]);
    const uint64_t sign =
        f.grid.levels == nullptr && std::signbit(codes[j]) ? 1U << (layout.code_bits - 1) : 0;
    const uint64_t code = finite ? sign | magnitude_code(f, codes[j]) : 0;
    const int shift = layout.code_bits == 4 && j % 2 == 0 ? 4 : 0;
    row[layout.codes_at + j * layout.code_bits / 8] |= code << shift;
  }
  reinterpret_cast<float*>(row)[0] = finite ? outer : math::not_a_number<float>;
}

}  // namespace

int64_t tensor_bytes(const Shape& shape, const Format& format) {
  if (format.storage != Storage::packed) return element_count(shape) * element_bytes(format);
  return shape[0] * element::PackedRow(format, shape[1]).bytes;
}

uint64_t magnitude_code(const Format& f, double value) {
  if (const Levels* table = f.grid.levels) {
    return std::count_if(&table->values[1], table->values.data() + table->count,
                         [&](float level) { return value >= level; });
  }
  const double size = std::fabs(value);
  if (f.grid.exponent_bits == 0) return uint64_t(size);
  if (size < smallest_normal(f))
    return uint64_t(size / smallest_normal(f) / (2 * unit_roundoff(f)));
  const int64_t rebias = math::bias<double> - exponent_bias(f);
  return (math::to_bits(size) >> (52 - f.grid.fraction_bits)) -
         (uint64_t(rebias) << f.grid.fraction_bits);
}

static Tensor pack(const Tensor& matrix, const Format& format, Seed seed, const Part& part,
                   int64_t first, const Split& split) {
  Tensor out = Tensor::zeros(part.shape, format);
  if (out.count() == 0) return out;
  const Quantiser quantiser(as_rows(matrix), format);
  const Tensor wide_codes = Tensor::empty(matrix.shape(), fp32);
  cpu().round_blocks({quantiser.blocks, format,
                      static_cast<const float*>(quantiser.scales.array().data), seed, first,
                      wide_codes.array(), true, nullptr, split});
  const float outer =
      element::outer_scale(format, quantiser.overall ? quantiser.overall.item<float>() : 0);

  const Blocks& blocks = quantiser.blocks;
  const element::PackedRow layout(format, part.shape[1]);
  parallel_for(out.size(0), rows_per_task, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t row = part.row(i);
      const auto* values = static_cast<const float*>(wide_codes.data()) + row * blocks.columns;
      const auto* scales = static_cast<const float*>(quantiser.scales.array().data);
      if (scales != nullptr) {
        scales += row / blocks.height * blocks.across() + part.first_column / blocks.width;
      }
      pack_row(format, layout, {values + part.first_column, size_t(part.shape[1])}, scales, outer,
               static_cast<uint8_t*>(out.data()) + i * layout.bytes);
    }
  });
  return out;
}

Tensor pack(const Tensor& matrix, const Format& format, Seed seed, const Part& part) {
  return pack(matrix, format, seed, part, 0, {});
}

Tensor pack(const Tensor& matrix, const Format& format, Seed seed, int64_t first,
            const Split& split) {
  return pack(matrix.to(cpu()), format, seed, {matrix.shape()}, first, split).to(matrix.device());
}

Tensor quantise(const Tensor& matrix, const Format& format) {
  if (format.storage == Storage::packed) return pack(matrix, format, {}, {matrix.shape()});
  const Quantiser quantiser(as_rows(matrix), format);
  return quantiser.codes({}).reinterpreted(0, matrix.shape(), format,
                                           quantiser.scales.reshaped({matrix.size(0)}));
}

Tensor dequantise(const Tensor& matrix, const Format& format) {
  if (matrix.format().storage == Storage::packed) {
    Tensor out = Tensor::empty(matrix.shape(), format, matrix.device());
    matrix.device().unpack(matrix.array(), out.size(0), out.size(1), out.array());
    return out;
  }
  const Tensor source = matrix.to(cpu()).contiguous();
  const Tensor exact = Tensor::empty(matrix.shape(), fp64);
  const int64_t width = exact.size(1);
  const auto* codes = static_cast<const int8_t*>(source.data());
  const auto* scales = static_cast<const float*>(source.scales().data());
  auto* values = static_cast<double*>(exact.data());
  parallel_for(exact.size(0), rows_per_task, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      for (int64_t j = i * width; j < (i + 1) * width; ++j) {
        values[j] = codes[j] * double(scales[i]);
      }
    }
  });
  return exact.to(format).to(matrix.device());
}

}  // namespace guardbit::detail
