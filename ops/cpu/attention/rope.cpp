#include "ops/cpu/targets.h"

#include "ops/cpu/kernels-inl.h"

HWY_BEFORE_NAMESPACE();
namespace guardbit::detail::HWY_NAMESPACE {
namespace {

template <class T>
void rope_as(const Rope& r) {
  const int64_t width = r.heads * r.head_size;
  const int64_t half = r.head_size / 2;
  const T direction = r.inverse ? -1 : 1;
  // Short tasks, since shared keys are narrow.
  parallel_for(r.tokens, rows_per_task(4 * width), [&](int64_t begin, int64_t end) HWY_ATTR {
    const Scratch<T> buffers(2 * width + r.head_size);
    for (int64_t i = begin; i < end; ++i) {
      const T* cos =
          read<T>(r.table + r.positions[i] * r.head_size, r.head_size, buffers + 2 * width);
      const T* sin = cos + half;
      const T* x = read<T>(r.in + i * width, width, buffers);
      T* y = staging<T>(r.out + i * width, buffers + width);
      for (int64_t h = 0; h < width; h += r.head_size) {
#pragma omp simd
        for (int64_t j = 0; j < half; ++j) {
          y[h + j] = x[h + j] * cos[j] - x[h + half + j] * (direction * sin[j]);
          y[h + half + j] = x[h + half + j] * cos[j] + x[h + j] * (direction * sin[j]);
        }
      }
      write(y, width, r.out + i * width);
    }
  });
}

}  // namespace

void rope(const Rope& r) {
  any_fp64({r.in, r.out, r.table}) ? rope_as<double>(r) : rope_as<float>(r);
}

}  // namespace guardbit::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
