#include "ops/cpu/targets.h"

#include "ops/cpu/kernels-inl.h"

HWY_BEFORE_NAMESPACE();
namespace guardbit::detail::HWY_NAMESPACE {
namespace {

// Writes (x - mean) / deviation for one row, and returns 1 / deviation.
template <class T>
T normalise(const RowNorm& n, int64_t row, T* unit) {
  const int64_t width = n.width;
  const T* x = read(n.x + row * width, width, unit);
  if (n.centred) {
    const T mean = sum_of(x, width) / T(width);
#pragma omp simd
    for (int64_t j = 0; j < width; ++j) unit[j] = x[j] - mean;
    x = unit;
  }
  const T inverse = 1 / std::sqrt(dot(x, x, width) / T(width) + T(n.eps));
#pragma omp simd
  for (int64_t j = 0; j < width; ++j) unit[j] = x[j] * inverse;
  return inverse;
}

template <class T>
void norm_as(const RowNorm& n, Array out) {
  const int64_t width = n.width;
  parallel_for(n.rows, rows_per_task(width), [&](int64_t begin, int64_t end) HWY_ATTR {
    const Scratch<T> buffers(3 * width);
    const T* gain = read<T>(n.gain, width, buffers);
    const T* bias = n.bias ? read<T>(n.bias, width, buffers + width) : nullptr;
    for (int64_t i = begin; i < end; ++i) {
      T* y = staging<T>(out + i * width, buffers + 2 * width);
      normalise(n, i, y);
#pragma omp simd
      for (int64_t j = 0; j < width; ++j) y[j] *= gain[j];
      if (bias != nullptr) {
#pragma omp simd
        for (int64_t j = 0; j < width; ++j) y[j] += bias[j];
      }
      write(y, width, out + i * width);
    }
  });
}

template <class T>
void norm_gradient_as(const RowNorm& n, const NormGradient& g) {
  const int64_t width = n.width;
  // Each group of tokens has its own sums for the gain and bias, which are then added in order.
  const bool has_sums = g.dgain || g.dbias;
  const int64_t group = has_sums ? norm_group(width) * g.heads : rows_per_task(width);
  const int64_t groups = ceil_div(n.rows, group), sums_width = g.heads * width;
  const Scratch<T> partials(has_sums ? 2 * groups * sums_width : 0);

  parallel_for(n.rows, group, [&](int64_t begin, int64_t end) HWY_ATTR {
    const Scratch<T> buffers(4 * width);
    const T* gain = read<T>(n.gain, width, buffers);
    T* const unit = buffers + width;
    for (int64_t i = begin; i < end; ++i) {
      const T inverse = normalise(n, i, unit);
      const T* dy = read<T>(g.dy + i * width, width, buffers + 2 * width);
      if (has_sums) {
        T* const dgain = partials + begin / group * sums_width + i % g.heads * width;
        T* const dbias = dgain + groups * sums_width;
        if (i < begin + g.heads) std::fill_n(dgain, width, T(0)), std::fill_n(dbias, width, T(0));
#pragma omp simd
        for (int64_t j = 0; j < width; ++j) {
          dgain[j] += dy[j] * unit[j];
          dbias[j] += dy[j];
        }
      }
      if (!g.dx) continue;
      T* dx = staging<T>(g.dx + i * width, buffers + 3 * width);
#pragma omp simd
      for (int64_t j = 0; j < width; ++j) dx[j] = dy[j] * gain[j];
      const T mean = n.centred ? sum_of(dx, width) / T(width) : 0;
      const T along = dot(dx, unit, width) / T(width);
#pragma omp simd
      for (int64_t j = 0; j < width; ++j) dx[j] = ((dx[j] - mean) - unit[j] * along) * inverse;
      write(dx, width, g.dx + i * width);
    }
  });
  const Array sums{partials, format_of<T>};
  if (g.dgain) reduce({sums, g.dgain, 1, groups, sums_width});
  if (g.dbias) reduce({sums + groups * sums_width, g.dbias, 1, groups, sums_width});
}

}  // namespace

void norm(const RowNorm& n, Array y) {
  any_fp64({n.x, n.gain, n.bias, y}) ? norm_as<double>(n, y) : norm_as<float>(n, y);
}

void norm_gradient(const RowNorm& n, const NormGradient& g) {
  any_fp64({n.x, n.gain, g.dy, g.dx, g.dgain, g.dbias}) ? norm_gradient_as<double>(n, g)
                                                        : norm_gradient_as<float>(n, g);
}

}  // namespace guardbit::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
