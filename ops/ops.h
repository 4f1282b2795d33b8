#pragma once

// The general ops. Each casts its inputs to `compute`, works in fp32 (fp64 for fp64), and rounds
// its result once to `compute`. Each has a gradient. Shapes that do not fit are an InputError.

#include "engine/apply.h"

namespace guardbit {

/// These broadcast as NumPy does. A number is used at full width, not rounded to `compute` first.
Tensor operator+(const Tensor& a, const Tensor& b);
Tensor operator-(const Tensor& a, const Tensor& b);
Tensor operator*(const Tensor& a, const Tensor& b);
Tensor operator/(const Tensor& a, const Tensor& b);
Tensor operator+(const Tensor& a, double b);
Tensor operator-(const Tensor& a, double b);
Tensor operator*(const Tensor& a, double b);
Tensor operator/(const Tensor& a, double b);
Tensor pow(const Tensor& a, const Tensor& b);
Tensor pow(const Tensor& a, double b);
/// 1 where it holds, else 0. The elements are compared as they are stored, with no cast.
Tensor equal(const Tensor& a, const Tensor& b);
Tensor less(const Tensor& a, const Tensor& b);
Tensor less_equal(const Tensor& a, const Tensor& b);
/// a where `condition` is not zero, else b.
Tensor where(const Tensor& condition, const Tensor& a, const Tensor& b);

Tensor operator-(const Tensor& x);
Tensor abs(const Tensor& x);
/// -1, 0 or 1. A NaN stays one.
Tensor sign(const Tensor& x);
/// Either limit may be infinite. An element that is at a limit still gets its gradient.
Tensor clamp(const Tensor& x, double low, double high);
Tensor exp(const Tensor& x);
Tensor log(const Tensor& x);
Tensor sqrt(const Tensor& x);
Tensor relu(const Tensor& x);
Tensor sigmoid(const Tensor& x);
Tensor tanh(const Tensor& x);
Tensor silu(const Tensor& x);
/// The tanh form, as in GPT-2.
Tensor gelu(const Tensor& x);
/// x times the normal distribution function, as PyTorch's `gelu` is by default.
Tensor exact_gelu(const Tensor& x);
/// silu(gate) * up.
Tensor swiglu(const Tensor& gate, const Tensor& up);

/// Zeroes elements at random, by the context's seed, and divides the rest by 1 - probability.
Tensor dropout(const Tensor& x, double probability);

/// Over all elements, giving shape []; or over one axis, which stays with size 1.
Tensor sum(const Tensor& x);
Tensor sum(const Tensor& x, int axis);
Tensor mean(const Tensor& x);
Tensor mean(const Tensor& x, int axis);
/// Equal maxima share the gradient evenly.
Tensor max(const Tensor& x);
Tensor max(const Tensor& x, int axis);

/// Along the last axis.
Tensor softmax(const Tensor& x);
Tensor log_softmax(const Tensor& x);

/// Views keep their input's format, and share its memory where they can. One size may be -1.
Tensor reshape(const Tensor& x, Shape shape);
Tensor transpose(const Tensor& x, int first = -2, int second = -1);
Tensor slice(const Tensor& x, int axis, int64_t begin, int64_t end);
Tensor broadcast_to(const Tensor& x, const Shape& shape);
Tensor concatenate(const Tensors& parts, int axis);

/// Rows of a matrix, in its own format. An index may repeat.
Tensor take_rows(const Tensor& x, std::span<const int32_t> indices);
/// The reverse: x, with row i of `rows` added to its row `indices[i]`.
Tensor scatter_add(const Tensor& x, std::span<const int32_t> indices, const Tensor& rows);
/// From each run of the last axis, the elements at its own `k` of the indices, in x's format.
Tensor gather(const Tensor& x, std::span<const int32_t> indices, int64_t k);

struct Top {
  /// Shaped as x, with k for its last axis, and in x's format.
  Tensor values;
  /// Where each of them lies along that axis.
  std::vector<int32_t> indices;
};
/// The k largest of each run of the last axis, the largest first. A NaN counts as largest, and of
/// equal elements the first. The choice is made on the host, so it waits for a GPU.
Top topk(const Tensor& x, int64_t k);
std::vector<int32_t> argmax(const Tensor& x);

/// [..., m, k] x [..., k, n], with equal leading axes or none on `b`. It follows a linear layer's
/// roles, with `a` as the input and `b` as the weight.
Tensor matmul(const Tensor& a, const Tensor& b);

}  // namespace guardbit
