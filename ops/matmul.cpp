#include "ops/ops.h"
#include "ops/product.h"

namespace guardbit {
namespace {

using detail::Factor;
using detail::Term;

// A stack of matrices, [batch, rows, columns]. One that was transposed is read where it lies.
class Stack {
 public:
  Stack(const Tensor& x, int64_t batch)
      : flipped_(x.rank() == 2 && !x.scales() && x.strides()[0] == 1 && x.strides()[1] > 1),
        rows_(detail::as_rows(flipped_ ? x.transposed() : x)),
        height_(rows_.size(0) / batch) {}

  Factor operator()(int64_t i, const Format& format, bool transposed = false) const {
    return {rows_.sliced(0, i * height_, (i + 1) * height_), format, flipped_ != transposed};
  }

 private:
  bool flipped_;
  Tensor rows_;
  int64_t height_;
};

// `product(i)` gives the operands of the i-th matrix of the result.
template <class Product>
Tensor multiply(const Call& c, std::string_view what, const Shape& shape, const Format& format,
                int64_t batch, const Product& product) {
  Device& device = c.inputs[0].device();
  Tensor out = Tensor::empty(shape, format, device);
  const Stack results(out, batch);
  for (int64_t i = 0; i < batch; ++i) {
    detail::multiply(
        {.main = product(i), .accumulate = c.formats.accumulate, .seed = c.seed.with(what).with(i)},
        results(i, format).x);
  }
  return out;
}

Tensors zero_gradients(const Call& c) {
  Tensors gradients(c.inputs.size());
  for (size_t i = 0; i < gradients.size(); ++i) {
    if (c.wanted[i]) gradients[i] = Tensor::zeros(c.inputs[i].shape(), *c.wanted[i], c.dy.device());
  }
  return gradients;
}

}  // namespace

Tensor matmul(const Tensor& a, const Tensor& b) {
  const auto leading = [](const Tensor& x) {
    return Shape(x.shape().begin(), x.shape().end() - 2);
  };
  if (a.rank() < 2 || b.rank() < 2 || a.size(-1) != b.size(-2) ||
      (b.rank() > 2 && leading(a) != leading(b))) {
    refuse("matmul: {} x {} is not [..., m, k] x [..., k, n].", to_string(a.shape()),
           to_string(b.shape()));
  }
  // With one `b` for all, the rows of `a` are one tall matrix.
  const int64_t batch = element_count(leading(b));
  Shape shape = a.shape();
  shape.back() = b.size(-1);

  // A sum of no terms is zero.
  const bool is_empty = a.count() == 0 || b.count() == 0;
  const auto forward = [=](const Call& c) {
    if (is_empty) return Tensors{Tensor::zeros(shape, c.output, c.inputs[0].device())};
    const MatmulFormats& f = c.formats.matmul;
    const Stack x(c.inputs[0], batch);
    const Stack w(c.inputs[1], batch);
    return Tensors{multiply(c, "y", shape, c.output, batch, [&](int64_t i) {
      return Term{x(i, f.forward_input), w(i, f.forward_weight)};
    })};
  };
  const auto gradient = [=](const Call& c) {
    if (is_empty) return zero_gradients(c);
    const MatmulFormats& f = c.formats.matmul;
    const Stack x(c.inputs[0], batch);
    const Stack w(c.inputs[1], batch);
    const Stack dy(c.dy, batch);
    Tensors gradients(2);
    if (c.wanted[0]) {
      gradients[0] = multiply(c, "da", c.inputs[0].shape(), *c.wanted[0], batch, [&](int64_t i) {
        return Term{dy(i, f.dgrad_grad), w(i, f.dgrad_weight, true)};
      });
    }
    if (c.wanted[1]) {
      gradients[1] = multiply(c, "db", c.inputs[1].shape(), *c.wanted[1], batch, [&](int64_t i) {
        return Term{x(i, f.wgrad_input, true), dy(i, f.wgrad_grad)};
      });
    }
    return gradients;
  };
  return apply(
      {.name = "matmul", .forward = forward, .gradient = gradient, .kind = OpKind::product},
      {{a}, {b, b.scales() ? Role::stored : Role::compute}})[0];
}

}  // namespace guardbit
