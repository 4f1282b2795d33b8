#include "engine/quantise.h"

#include <algorithm>

#include "engine/math.h"
#include "engine/parallel.h"

namespace guardbit::detail {
namespace {

constexpr int64_t rows_per_task = 16;

template <class T>
float quantise_row(const T* values, int64_t count, T largest_code, int8_t* codes) {
  // Magnitudes order as their bits do, with NaN on top, and a maximum of integers vectorises.
  math::Bits<T> top = 0;
#pragma omp simd reduction(max : top)
  for (int64_t j = 0; j < count; ++j) top = std::max(top, math::to_bits(std::fabs(values[j])));
  const auto scale = float(math::from_bits<T>(top) / largest_code);
  if (scale == 0 || !math::is_finite(scale)) {
    std::fill_n(codes, count, 0);
    return scale == 0 ? 0 : math::not_a_number<float>;
  }
#pragma omp simd
  for (int64_t j = 0; j < count; ++j) {
    // The clamp matters only for a subnormal scale, which may have been rounded far down.
    const T ratio = std::min(largest_code, std::max(-largest_code, values[j] / scale));
    codes[j] = int8_t(math::nearest_integer(ratio));
  }
  return scale;
}

template <class T>
void quantise_rows(const Tensor& wide, const Tensor& out) {
  const int64_t width = out.size(1);
  const T largest_code = T((1 << out.format().fraction_bits) - 1);
  const auto* values = static_cast<const T*>(wide.data());
  auto* codes = static_cast<int8_t*>(out.data());
  auto* scales = static_cast<float*>(out.scales().data());
  parallel_for(out.size(0), rows_per_task, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      scales[i] = quantise_row(values + i * width, width, largest_code, codes + i * width);
    }
  });
}

}  // namespace

Tensor quantise(const Tensor& matrix, const Format& format) {
  Tensor out = Tensor::empty(matrix.shape(), format);
  const Tensor wide = matrix.to(wide_for(matrix.format())).contiguous();
  wide.format() == fp64 ? quantise_rows<double>(wide, out) : quantise_rows<float>(wide, out);
  return out;
}

Tensor dequantise(const Tensor& matrix) {
  const Tensor source = matrix.contiguous();
  Tensor out = Tensor::empty(matrix.shape(), fp64);
  const int64_t width = out.size(1);
  const auto* codes = static_cast<const int8_t*>(source.data());
  const auto* scales = static_cast<const float*>(source.scales().data());
  auto* values = static_cast<double*>(out.data());
  parallel_for(out.size(0), rows_per_task, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      for (int64_t j = i * width; j < (i + 1) * width; ++j) {
        values[j] = codes[j] * double(scales[i]);
      }
    }
  });
  return out;
}

}  // namespace guardbit::detail
