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

// The three products of the i-th pair of matrices.
class Products {
 public:
  Products(const Call& c, int64_t batch)
      : c_(c),
        f_(c.formats.matmul),
        batch_(batch),
        x_(c.inputs[0], batch),
        w_(c.inputs[1], batch) {}

  Tensor forward(const Shape& shape) const {
    return multiply("y", shape, c_.output, [&](int64_t i) { return forward_term(i); });
  }

  Tensors backward() const {
    const Stack dy(c_.dy, batch_);
    Tensors gradients(2);
    if (c_.wanted[0]) {
      gradients[0] = multiply("da", c_.inputs[0].shape(), *c_.wanted[0], [&](int64_t i) {
        return Term{delayed(dy(i, f_.dgrad_grad), LayerHistories::dgrad_grad),
                    delayed(reusing(w_(i, f_.dgrad_weight, true), i, &Term::b),
                            LayerHistories::dgrad_weight)};
      });
    }
    if (c_.wanted[1]) {
      gradients[1] = multiply("db", c_.inputs[1].shape(), *c_.wanted[1], [&](int64_t i) {
        return Term{
            delayed(reusing(x_(i, f_.wgrad_input, true), i, &Term::a), LayerHistories::wgrad_input),
            delayed(dy(i, f_.wgrad_grad), LayerHistories::wgrad_grad)};
      });
    }
    return gradients;
  }

 private:
  Factor delayed(Factor factor, LayerHistories::Operand operand) const {
    factor.history = detail::history_of(c_, operand);
    return factor;
  }

  Factor reusing(Factor factor, int64_t i, const Factor Term::* in_forward) const {
    if (factor.format.transform.reuse)
      factor.x = detail::rounded_factor(sum_for("y", i, forward_term(i)), in_forward);
    return factor;
  }

  Term forward_term(int64_t i) const {
    return {delayed(x_(i, f_.forward_input), LayerHistories::forward_input),
            delayed(w_(i, f_.forward_weight), LayerHistories::forward_weight)};
  }

  detail::Sum sum_for(std::string_view what, int64_t i, const Term& term) const {
    return {.main = term, .accumulate = c_.formats.accumulate, .seed = c_.seed.with(what).with(i)};
  }

  Tensor multiply(std::string_view what, const Shape& shape, const Format& format,
                  const std::function<Term(int64_t)>& term) const {
    Tensor out = Tensor::empty(shape, format, c_.inputs[0].device());
    const Stack results(out, batch_);
    for (int64_t i = 0; i < batch_; ++i)
      detail::multiply(sum_for(what, i, term(i)), results(i, format).x);
    return out;
  }

  const Call& c_;
  const MatmulFormats& f_;
  int64_t batch_;
  Stack x_, w_;
};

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
    return Tensors{is_empty ? Tensor::zeros(shape, c.output, c.inputs[0].device())
                            : Products(c, batch).forward(shape)};
  };
  const auto gradient = [=](const Call& c) {
    return is_empty ? zero_gradients(c) : Products(c, batch).backward();
  };
  return apply(
      {.name = "matmul", .forward = forward, .gradient = gradient, .kind = OpKind::product},
      {{a}, {b, b.scales() ? Role::stored : Role::compute}})[0];
}

}  // namespace guardbit
