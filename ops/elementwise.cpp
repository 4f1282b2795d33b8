#include "engine/context.h"
#include "ops/kernels/element_math.h"
#include "ops/operands.h"
#include "ops/ops.h"
#include "ops/transformer.h"

namespace guardbit {
namespace {

using detail::empty_like;
using detail::kernels;

Shape common_shape(std::string_view op, const Shape& a, const Shape& b) {
  Shape shape = a.size() >= b.size() ? a : b;
  const Shape& shorter = a.size() >= b.size() ? b : a;
  for (size_t i = 0; i < shorter.size(); ++i) {
    int64_t& size = shape[shape.size() - shorter.size() + i];
    if (size != shorter[i] && size != 1 && shorter[i] != 1) {
      refuse("{}: the shapes {} and {} do not broadcast.", op, to_string(a), to_string(b));
    }
    if (size == 1) size = shorter[i];
  }
  return shape;
}

Tensor spread(const Tensor& x, const Shape& shape) {
  return x ? x.broadcast(shape).contiguous() : x;
}

Tensors map(int function, const Shape& shape, const Call& c) {
  const bool b_is_scalar = c.inputs[1] && c.inputs[1].count() == 1;
  const Tensor a = spread(c.inputs[0], shape);
  const Tensor b = b_is_scalar ? c.inputs[1] : spread(c.inputs[1], shape);
  Tensor out = empty_like(a, c.output);
  if (out.count() == 0) return {out};
  kernels(a).map({.function = function,
                  .a = a.array(),
                  .b = b.array(),
                  .out = out.array(),
                  .count = out.count(),
                  .b_is_scalar = b_is_scalar});
  return {out};
}

Tensors map_gradient(int function, const Call& c) {
  const Tensor dy = c.dy.contiguous();
  const Tensor a = spread(c.inputs[0], dy.shape());
  const Tensor b = spread(c.inputs[1], dy.shape());
  Tensors gradients(2);
  for (int i = 0; i < 2; ++i) {
    if (!c.wanted[i]) continue;
    // The terms of a broadcast input's gradient stay wide until they are summed.
    const bool summed = c.inputs[i].shape() != dy.shape();
    gradients[i] = empty_like(dy, summed ? wide_for(*c.wanted[i]) : *c.wanted[i]);
  }
  if (dy.count() > 0) {
    kernels(dy).map({function, a.array(), b.array(), dy.array(), gradients[0].array(),
                     gradients[1].array(), dy.count()});
  }
  for (int i = 0; i < 2; ++i) {
    if (c.wanted[i]) gradients[i] = detail::sum_to(gradients[i], c.inputs[i].shape(), *c.wanted[i]);
  }
  return gradients;
}

template <class F>
Op elementwise(const Tensor& a, const Tensor& b) {
  constexpr int function = element::index_of<F>();
  const Shape shape =
      element::is_binary<F> ? common_shape(F::name, a.shape(), b.shape()) : a.shape();
  return {.name = F::name,
          .forward = [shape](const Call& c) { return map(function, shape, c); },
          .gradient = [](const Call& c) { return map_gradient(function, c); }};
}

template <class F>
Tensor apply_formula(const Tensor& a, const Tensor& b = {}) {
  return apply(elementwise<F>(a, b), {{a}, {b}})[0];
}

// At the width of the work, which is fp64 if the recipe says so, whatever the format of `a`.
Input number_beside(const Tensor& a, double number) {
  const detail::Ambient& now = detail::ambient();
  const Format& worked_in = now.recipe != nullptr ? now.frame->formats.compute : a.format();
  return {Tensor::scalar(number, wide_for(worked_in), a.device()), Role::stored};
}

template <class F>
Tensor apply_formula(const Tensor& a, double number) {
  const Input b = number_beside(a, number);
  return apply(elementwise<F>(a, b.tensor), {{a}, b})[0];
}

// The gradient of a sum reads neither input, so the tape need not keep them.
Op sum_of(const Tensor& a, const Tensor& b) {
  Op op = elementwise<element::Add>(a, b);
  op.gradient = [shapes = std::array{a.shape(), b.shape()}](const Call& c) {
    Tensors gradients{c.dy, c.dy};
    for (int i = 0; i < 2; ++i) {
      if (c.wanted[i] && shapes[i] != c.dy.shape())
        gradients[i] = detail::sum_to(c.dy, shapes[i], *c.wanted[i]);
    }
    return gradients;
  };
  return op;
}

// Rounding first would make different numbers equal, such as two positions of a long row.
template <class F>
Tensor compared(const Tensor& a, const Tensor& b) {
  const auto as_stored = [](const Tensor& x) {
    return Input{x, is_floating(x.format()) ? Role::stored : Role::compute};
  };
  return apply(elementwise<F>(a, b), {as_stored(a), as_stored(b)})[0];
}

// An activation costs less to compute again than its result costs to keep.
template <class F>
Tensor activation(const Tensor& a, const Tensor& b = {}) {
  Op op = elementwise<F>(a, b);
  op.cheap = true;
  return apply(std::move(op), {{a}, {b}})[0];
}

}  // namespace

Tensor operator+(const Tensor& a, const Tensor& b) {
  return apply(sum_of(a, b), {{a, Role::compute, false}, {b, Role::compute, false}})[0];
}
Tensor operator-(const Tensor& a, const Tensor& b) {
  return apply_formula<element::Subtract>(a, b);
}
Tensor operator*(const Tensor& a, const Tensor& b) {
  return apply_formula<element::Multiply>(a, b);
}
Tensor operator/(const Tensor& a, const Tensor& b) { return apply_formula<element::Divide>(a, b); }
Tensor operator+(const Tensor& a, double b) { return apply_formula<element::Add>(a, b); }
Tensor operator-(const Tensor& a, double b) { return apply_formula<element::Subtract>(a, b); }
Tensor operator*(const Tensor& a, double b) { return apply_formula<element::Multiply>(a, b); }
Tensor operator/(const Tensor& a, double b) { return apply_formula<element::Divide>(a, b); }
Tensor pow(const Tensor& a, const Tensor& b) { return apply_formula<element::Power>(a, b); }
Tensor pow(const Tensor& a, double b) {
  return b == 2 ? apply_formula<element::Square>(a) : apply_formula<element::Power>(a, b);
}
Tensor equal(const Tensor& a, const Tensor& b) { return compared<element::Equal>(a, b); }
Tensor less(const Tensor& a, const Tensor& b) { return compared<element::Less>(a, b); }
Tensor less_equal(const Tensor& a, const Tensor& b) { return compared<element::LessEqual>(a, b); }
Tensor abs(const Tensor& x) { return apply_formula<element::Abs>(x); }
Tensor sign(const Tensor& x) { return apply_formula<element::Sign>(x); }
Tensor operator-(const Tensor& x) { return apply_formula<element::Negate>(x); }
Tensor exp(const Tensor& x) { return apply_formula<element::Exp>(x); }
Tensor log(const Tensor& x) { return apply_formula<element::Log>(x); }
Tensor sqrt(const Tensor& x) { return apply_formula<element::Sqrt>(x); }
Tensor relu(const Tensor& x) { return activation<element::Relu>(x); }
Tensor sigmoid(const Tensor& x) { return activation<element::Sigmoid>(x); }
Tensor tanh(const Tensor& x) { return activation<element::Tanh>(x); }
Tensor silu(const Tensor& x) { return activation<element::Silu>(x); }
Tensor gelu(const Tensor& x) { return activation<element::Gelu>(x); }
Tensor exact_gelu(const Tensor& x) { return activation<element::ExactGelu>(x); }
Tensor swiglu(const Tensor& gate, const Tensor& up) {
  return activation<element::Swiglu>(gate, up);
}

Tensor clamp(const Tensor& x, double low, double high) {
  if (std::isnan(low) || std::isnan(high)) refuse("clamp: a limit is NaN.");
  return apply_formula<element::ClampMax>(apply_formula<element::ClampMin>(x, low), high);
}

Tensor where(const Tensor& condition, const Tensor& a, const Tensor& b) {
  detail::require_floating("where", {condition});
  common_shape("where", condition.shape(), common_shape("where", a.shape(), b.shape()));
  // Multiplying by 0 or 1 would turn an infinity that is left out into a NaN.
  const auto part = [](const Call& c, int side, const Tensor& x) {
    const Tensor& chosen = c.inputs[2];
    const Tensor mask = side == 0 ? chosen : equal(chosen, Tensor::scalar(0, fp32, x.device()));
    return apply_formula<element::Keep>(x, mask);
  };
  const auto forward = [=](const Call& c) {
    return Tensors{(part(c, 0, c.inputs[0]) + part(c, 1, c.inputs[1])).to(c.output)};
  };
  const auto gradient = [=, shapes = std::array{a.shape(), b.shape()}](const Call& c) {
    Tensors gradients(2);
    for (int i = 0; i < 2; ++i) {
      if (c.wanted[i]) gradients[i] = detail::sum_to(part(c, i, c.dy), shapes[i], *c.wanted[i]);
    }
    return gradients;
  };
  return apply(
      {.name = "where", .forward = forward, .gradient = gradient},
      {{a, Role::compute, false}, {b, Role::compute, false}, {condition, Role::stored}})[0];
}

Tensor add_residual(const Tensor& stream, const Tensor& branch) {
  if (stream.shape() != branch.shape()) {
    refuse("add_residual: the shapes {} and {} differ.", to_string(stream.shape()),
           to_string(branch.shape()));
  }
  detail::require_floating("add_residual", {stream, branch});
  Op op = sum_of(stream, branch);
  op.name = "add_residual";
  op.output = Role::residual;
  // Casting the branch here would undo an override that widened its module to stop an overflow.
  return apply(std::move(op), {{stream, Role::stored, false}, {branch, Role::stored, false}})[0];
}

Tensor detail::drop(const Tensor& x, double probability, Seed seed, const Format& format,
                    const Split& split, int64_t first_row) {
  const Tensor in = x.contiguous();
  Tensor out = empty_like(x, format);
  if (x.count() == 0) return out;
  const int64_t columns = x.rank() > 0 ? x.size(-1) : 1;
  const int64_t width = columns * split.parts, first = first_row * width + columns * split.part;
  kernels(x).dropout(
      {in.array(), out.array(), x.count() / columns, columns, width, first, probability, seed});
  return out;
}

Tensor dropout(const Tensor& x, double probability) {
  if (!(probability >= 0 && probability < 1)) {
    refuse("dropout: the probability is {}, and must be at least 0 and below 1.", probability);
  }
  const auto forward = [=](const Call& c) {
    return Tensors{detail::drop(c.inputs[0], probability, c.seed, c.output, c.split)};
  };
  const auto gradient = [=](const Call& c) {
    return Tensors{detail::drop(c.dy, probability, c.seed, *c.wanted[0], c.split)};
  };
  return apply({.name = "dropout", .forward = forward, .gradient = gradient},
               {{x, Role::compute, false}})[0];
}

}  // namespace guardbit
