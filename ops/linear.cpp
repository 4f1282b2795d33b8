#include "ops/linear_math.h"
#include "ops/ops.h"

namespace guardbit {
namespace detail {
namespace {

Tensor rows_or_absent(const Tensor& x) { return x ? as_rows(x) : x; }

void require_shape(std::string_view op, std::string_view what, const Tensor& x,
                   const Shape& shape) {
  if (x && x.shape() != shape) {
    refuse("{}: {} has the shape {}, and should have {}.", op, what, to_string(x.shape()),
           to_string(shape));
  }
}

}  // namespace

std::vector<Input> linear_inputs_for(std::string_view op, const Tensor& x, const LinearWeights& w) {
  if (!w.weight) refuse("{}: the layer has no weight.", op);
  if (w.weight.rank() != 2 || w.weight.count() == 0 || x.rank() == 0 ||
      x.size(-1) != w.weight.size(1)) {
    refuse("{}: an input of {} does not fit a weight of {}, which is [out, in].", op,
           to_string(x.shape()), to_string(w.weight.shape()));
  }
  require_shape(op, "the bias", w.bias, {w.weight.size(0)});
  if (bool(w.lora_a) != bool(w.lora_b) || (w.lora_a && w.lora_a.count() == 0)) {
    refuse("{}: LoRA needs both of its factors, with a rank of at least 1.", op);
  }
  if (w.lora_a) {
    require_shape(op, "LoRA's A", w.lora_a, {w.lora_a.size(0), w.weight.size(1)});
    require_shape(op, "LoRA's B", w.lora_b, {w.weight.size(0), w.lora_a.size(0)});
  }
  if (!(w.lora_dropout >= 0 && w.lora_dropout < 1)) {
    refuse("{}: LoRA's dropout is {}, and must be at least 0 and below 1.", op, w.lora_dropout);
  }
  require_floating(op,
                   {w.bias, w.lora_a, w.lora_b, w.weight.format() == int32 ? w.weight : Tensor()});
  const bool x_is_read = needs_gradient(w.weight) || needs_gradient(w.lora_a);
  return {{x, Role::compute, x_is_read},
          {w.weight, Role::stored},
          {w.bias, Role::stored},
          {w.lora_a, Role::stored},
          {w.lora_b, Role::stored}};
}

LinearMath::LinearMath(const Call& call, const LinearOptions& options, int64_t first_token)
    : formats_(call.formats),
      options_(options),
      seed_(call.seed),
      first_token_(first_token),
      weight_(as_rows(call.inputs[input_weight])),
      bias_(contiguous_or_absent(call.inputs[input_bias])),
      a_(rows_or_absent(call.inputs[input_a])),
      b_(rows_or_absent(call.inputs[input_b])) {}

Tensor LinearMath::dropped(const Tensor& x) const {
  if (options_.lora_dropout == 0) return x;
  const LinearSplit& split = splits_inputs() ? options_.split : LinearSplit{};
  const int64_t width = x.size(1) * split.parts;
  return drop(x, options_.lora_dropout, seed_, x.format(), width,
              first_token_ * width + x.size(1) * split.part);
}

void LinearMath::multiply(const Product& main, const Tensor& out, const Product& extra,
                          const Matrix& addend) const {
  kernels(out).gemm({main, extra, addend, matrix(out), formats_.accumulate});
}

void LinearMath::multiply_across(bool across, const Product& main, const Tensor& out,
                                 const Product& extra, const Matrix& addend) const {
  if (!across) return multiply(main, out, extra, addend);
  const Tensor partial = empty_like(out, formats_.accumulate);
  options_.split.part == 0 ? multiply(main, partial, extra, addend) : multiply(main, partial);
  out.assign(options_.split.sum(partial, out.format()));
}

Tensor LinearMath::forward(const Tensor& x, const Tensor& y) const {
  const auto product = [&](const Tensor& input, const Tensor& weight, double scale = 1) {
    return Product{matrix(input), matrix(weight).transposed(), formats_.matmul.forward_input,
                   formats_.matmul.forward_weight, scale};
  };
  Tensor low;
  if (a_) low = Tensor::empty({x.size(0), a_.size(0)}, formats_.compute, x.device());
  if (x.count() == 0) return low;
  if (a_) multiply_across(splits_inputs(), product(dropped(x), a_), low);
  multiply_across(splits_inputs(), product(x, weight_), y,
                  a_ ? product(low, b_, options_.lora_scale) : Product{},
                  bias_ ? Matrix{bias_.array(), y.size(0), y.size(1), 0, 1} : Matrix{});
  return low;
}

void LinearMath::backward(const Tensor& x, const Tensor& low, const Tensor& dy, const Tensors& out,
                          bool adding) const {
  const auto dgrad = [&](const Tensor& grad, const Tensor& weight, double scale = 1) {
    return Product{matrix(grad), matrix(weight), formats_.matmul.dgrad_grad,
                   formats_.matmul.dgrad_weight, scale};
  };
  const auto wgrad = [&](const Tensor& grad, const Tensor& input, const Tensor& to,
                         double scale = 1) {
    multiply({matrix(grad).transposed(), matrix(input), formats_.matmul.wgrad_grad,
              formats_.matmul.wgrad_input, scale},
             to, {}, adding ? matrix(to) : Matrix{});
  };

  Tensor dlow;
  if (a_ && (out[input_x] || out[input_a])) {
    dlow = Tensor::empty({dy.size(0), a_.size(0)}, formats_.compute, dy.device());
    multiply_across(splits_outputs(), dgrad(dy, b_, options_.lora_scale), dlow);
  }
  if (out[input_b]) wgrad(dy, low, out[input_b], options_.lora_scale);
  if (out[input_a]) wgrad(dlow, dropped(x), out[input_a]);
  if (out[input_weight]) wgrad(dy, x, out[input_weight]);
  if (const Tensor& db = out[input_bias]) {
    const Tensor column_sums = sum_to(dy, db.shape(), db.format());
    db.assign(adding ? db + column_sums : column_sums);
  }

  const Tensor& dx = out[input_x];
  if (!dx) return;
  if (!a_ || options_.lora_dropout == 0) {
    return multiply_across(splits_outputs(), dgrad(dy, weight_), dx,
                           a_ ? dgrad(dlow, a_) : Product{});
  }
  // The mask comes between the adapter's product and the sum, so that term is made first, wide.
  Tensor term = empty_like(dx, formats_.accumulate);
  multiply(dgrad(dlow, a_), term);
  term = dropped(term);
  multiply_across(splits_outputs(), dgrad(dy, weight_), dx, {}, matrix(term));
}

}  // namespace detail

Tensor linear(const Tensor& x, const LinearWeights& weights, Role output) {
  using namespace detail;
  std::vector<Input> inputs = linear_inputs_for("linear", x, weights);
  const LinearOptions options{weights.lora_scale, weights.lora_dropout, weights.split};

  const auto forward = [options](const Call& c) {
    Shape shape = c.inputs[input_x].shape();
    shape.back() = c.inputs[input_weight].size(0);
    const Tensor y = Tensor::empty(shape, c.output, c.inputs[input_x].device());
    return Tensors{y, LinearMath(c, options).forward(as_rows(c.inputs[input_x]), as_rows(y))};
  };
  const auto gradient = [options, x_shape = x.shape()](const Call& c) {
    const auto make = c.dy.count() > 0 ? &Tensor::empty : &Tensor::zeros;
    Tensors gradients(linear_inputs);
    for (size_t i = 0; i < gradients.size(); ++i) {
      if (!c.wanted[i]) continue;
      gradients[i] =
          make(i == input_x ? x_shape : c.inputs[i].shape(), *c.wanted[i], c.dy.device());
    }
    Tensors out = gradients;
    out[input_x] = rows_or_absent(out[input_x]);
    if (c.dy.count() > 0) {
      LinearMath(c, options)
          .backward(rows_or_absent(c.inputs[input_x]), c.outputs[1], as_rows(c.dy), out);
    }
    return gradients;
  };
  return apply({.name = "linear", .output = output, .forward = forward, .gradient = gradient},
               std::move(inputs))[0];
}

}  // namespace guardbit
