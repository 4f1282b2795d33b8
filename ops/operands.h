#pragma once

// From tensors to the descriptions that kernels take.

#include "engine/apply.h"
#include "engine/error.h"
#include "engine/formats/quantise.h"
#include "ops/kernels/kernels.h"

namespace guardbit::detail {

inline Kernels& kernels(const Tensor& x) { return kernels(x.device()); }

inline Tensor empty_like(const Tensor& x, const Format& format) {
  return Tensor::empty(x.shape(), format, x.device());
}

inline Tensor contiguous_or_absent(const Tensor& x) { return x ? x.contiguous() : x; }

inline const int32_t* index_data(const Tensor& x) { return static_cast<const int32_t*>(x.data()); }

/// For a tensor from `as_rows`, which must outlive the kernel's call.
inline Matrix matrix(const Tensor& x) {
  return {x.array(), x.size(0),
          x.size(1), x.strides()[0],
          1,         x.scales() ? static_cast<const float*>(x.scales().data()) : nullptr};
}

/// For inputs that an op reads as they are stored. Absent ones pass.
inline void require_floating(std::string_view op, const Tensors& inputs) {
  for (const Tensor& x : inputs) {
    if (x && !is_floating(x.format())) {
      refuse("{}: it cannot take {}. Cast it to a floating format.", op, x.format().name);
    }
  }
}

/// Sums x over the axes along which `shape` was broadcast to it, wide, and rounds once.
Tensor sum_to(const Tensor& x, const Shape& shape, const Format& format);

/// Dropout on x as [rows, its last axis], with the mask of a larger tensor: one that has
/// `first_row` rows before these, and the other ranks' columns beside them.
Tensor drop(const Tensor& x, double probability, Seed seed, const Format& format,
            const Split& split, int64_t first_row = 0);

}  // namespace guardbit::detail
