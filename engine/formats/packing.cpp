#include "engine/formats/packing.h"

#include <cstring>

#include "engine/error.h"
#include "engine/formats/packed_row.h"
#include "engine/parallel.h"

namespace guardbit::detail {

int64_t tensor_bytes(const Shape& shape, const Format& format) {
  if (format.storage != Storage::packed) return element_count(shape) * element_bytes(format);
  return shape[0] * element::PackedRow(format, shape[1]).bytes;
}

Quantised quantised(const Tensor& matrix, const Format& format, Seed seed, int64_t first,
                    const Placing& placing) {
  const Quantiser quantiser(as_rows(matrix), format, placing);
  return {quantiser.codes(fp32, seed, first), quantiser.scales};
}

Tensor pack(const Quantised& matrix, const Format& format) {
  const auto& [codes, scales] = matrix;
  Tensor out = Tensor::zeros(codes.shape(), format, codes.device());
  if (out.count() == 0) return out;
  out.device().pack_rows({blocks_for(codes, format), floats(scales.of_blocks),
                          floats(scales.zero_points), floats(scales.outer),
                          scales.outer && scales.outer.count() > 1, out.array()});
  return out;
}

Tensor pack(const Quantised& matrix, const Format& format, const Part& part) {
  const int64_t begin = part.first_column, end = begin + part.shape[1];
  const int64_t block = blocks_for(matrix.codes, format).width;
  const auto cut = [&](const Tensor& x) {
    return x ? x.sliced(1, begin / block, ceil_div(end, block)).contiguous() : x;
  };
  const Scales& scales = matrix.scales;
  const Tensor all = pack({matrix.codes.sliced(1, begin, end),
                           {cut(scales.of_blocks), cut(scales.zero_points), scales.outer}},
                          format);
  Tensor out = Tensor::empty(part.shape, format);
  const int64_t bytes = tensor_bytes({1, part.shape[1]}, format);
  for (int64_t i = 0; i < out.size(0); ++i) {
    memcpy(static_cast<char*>(out.data()) + i * bytes,
           static_cast<const char*>(all.data()) + part.row(i) * bytes, bytes);
  }
  return out;
}

Tensor quantise(const Tensor& matrix, const Format& format) {
  if (format.storage == Storage::packed) return pack(quantised(matrix, format, {}), format);
  const Quantiser quantiser(as_rows(matrix), format);
  return quantiser.codes(byte, {}).reinterpreted(
      0, matrix.shape(), format, quantiser.scales.of_blocks.reshaped({matrix.size(0)}));
}

Tensor dequantise(const Tensor& matrix, const Format& format) {
  if (matrix.format().storage == Storage::packed) {
    Tensor out = Tensor::empty(matrix.shape(), format, matrix.device());
    matrix.device().unpack({matrix.array(), out.size(0), out.size(1), out.array()});
    return out;
  }
  const Tensor source = matrix.to(cpu()).contiguous();
  const Tensor exact = Tensor::empty(matrix.shape(), fp64);
  const int64_t width = exact.size(1);
  const auto* codes = static_cast<const int8_t*>(source.data());
  const auto* scales = static_cast<const float*>(source.scales().data());
  auto* values = static_cast<double*>(exact.data());
  parallel_for(exact.size(0), 16, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      for (int64_t j = i * width; j < (i + 1) * width; ++j) {
        values[j] = codes[j] * double(scales[i]);
      }
    }
  });
  return exact.to(format).to(matrix.device());
}

}  // namespace guardbit::detail
