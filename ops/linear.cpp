#include <utility>

#include "ops/linear_math.h"
#include "ops/ops.h"

namespace guardbit {
namespace detail {
namespace {

Tensor rows_or_absent(const Tensor& x) { return x ? as_rows(x) : x; }

// The transpose of a row-major matrix is read where it lies, since a copy would cost far more than
// a thin product. Operands that are rounded apart are copied anyway.
bool is_read_flipped(const Tensor& weight, const MatmulFormats& f) {
  return is_floating(weight.format()) && weight.strides()[0] == 1 && weight.strides()[1] > 1 &&
         !rounds_apart(f.forward_weight) && !rounds_apart(f.dgrad_weight);
}

// A factor that every rank has all of.
Factor whole(const Tensor& x, const Format& format, bool transposed = false) {
  return {x, format, transposed};
}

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
  // `linear` also takes a bias with a row for each row of x, as the sum that a product starts from.
  // The head cannot, since it works on a few rows at a time.
  const bool per_row = op == "linear" && x.rank() == 2 && w.bias && w.bias.rank() == 2;
  require_shape(op, "the bias", w.bias,
                per_row ? Shape{x.size(0), w.weight.size(0)} : Shape{w.weight.size(0)});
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
    : call_(call),
      formats_(call.formats),
      options_(options),
      seed_(call.seed),
      first_token_(first_token),
      is_flipped_(is_read_flipped(call.inputs[input_weight], formats_.matmul)),
      weight_(as_rows(is_flipped_ ? call.inputs[input_weight].transposed()
                                  : call.inputs[input_weight])),
      bias_(contiguous_or_absent(call.inputs[input_bias])),
      a_(rows_or_absent(call.inputs[input_a])),
      b_(rows_or_absent(call.inputs[input_b])) {}

Tensor LinearMath::dropped(const Tensor& x) const {
  if (options_.lora_dropout == 0) return x;
  const Split split = splits_inputs() ? options_.split.features : Split{};
  return drop(x, options_.lora_dropout, seed_, x.format(), split, first_token_);
}

Factor LinearMath::with_inputs(int axis, const Tensor& x, const Format& format,
                               bool transposed) const {
  return {x, format, transposed, splits_inputs() ? axis : -1};
}

Factor LinearMath::with_outputs(int axis, const Tensor& x, const Format& format,
                                bool transposed) const {
  return {x, format, transposed, splits_outputs() ? axis : -1};
}

Factor LinearMath::weight(const Format& format, bool transposed) const {
  transposed = transposed != is_flipped_;
  return splits_inputs() ? with_inputs(1, weight_, format, transposed)
                         : with_outputs(0, weight_, format, transposed);
}

Factor LinearMath::delayed(Factor factor, LayerHistories::Operand operand) const {
  factor.history = history_of(call_, operand);
  return factor;
}

Term LinearMath::forward_term(const Tensor& x) const {
  const MatmulFormats& base = formats_.matmul;
  return {delayed(with_inputs(1, x, base.forward_input), LayerHistories::forward_input),
          delayed(weight(base.forward_weight, true), LayerHistories::forward_weight)};
}

Sum LinearMath::sum_for(std::string_view what, const Term& main, const Term& extra,
                        const Matrix& addend) const {
  const Seed seed = seed_.with(what).with(first_token_);
  return {main, extra, addend, formats_.accumulate, seed, &options_.split};
}

void LinearMath::multiply(std::string_view what, const Tensor& out, const Term& main,
                          const Term& extra, const Matrix& addend) const {
  detail::multiply(sum_for(what, main, extra, addend), out);
}

Tensor LinearMath::forward(const Tensor& x, const Tensor& y) const {
  const MatmulFormats& lora = formats_.unscaled_matmul;
  Tensor low;
  if (a_) low = Tensor::empty({x.size(0), a_.size(0)}, formats_.compute, x.device());
  if (x.count() == 0) return low;
  Term adapter;
  if (a_) {
    multiply("low", low,
             {with_inputs(1, dropped(x), lora.forward_input),
              with_inputs(1, a_, lora.forward_weight, true)});
    adapter = {whole(low, lora.forward_input), with_outputs(0, b_, lora.forward_weight, true),
               options_.lora_scale};
  }
  multiply("y", y, forward_term(x), adapter, bias_ ? matrix(bias_.broadcast(y.shape())) : Matrix{});
  return low;
}

void LinearMath::backward(const Tensor& x, const Tensor& low, const Tensor& dy, const Tensors& out,
                          bool adding) const {
  const MatmulFormats &base = formats_.matmul, &lora = formats_.unscaled_matmul;
  const double scale = options_.lora_scale;
  const auto wgrad = [&](std::string_view what, const Tensor& to, const Term& term) {
    multiply(what, to, term, {}, adding ? matrix(to) : Matrix{});
  };

  const auto reusing = [&](Factor factor, const Factor Term::* in_forward) {
    if (factor.format.transform.reuse)
      factor.x = rounded_factor(sum_for("y", forward_term(x)), in_forward);
    return factor;
  };

  Tensor dlow;
  if (a_ && (out[input_x] || out[input_a])) {
    dlow = Tensor::empty({dy.size(0), a_.size(0)}, formats_.compute, dy.device());
    multiply("dlow", dlow,
             {with_outputs(1, dy, lora.dgrad_grad), with_outputs(0, b_, lora.dgrad_weight), scale});
  }
  if (const Tensor& db = out[input_b]) {
    wgrad("db", db,
          {with_outputs(1, dy, lora.wgrad_grad, true), whole(low, lora.wgrad_input), scale});
  }
  if (const Tensor& da = out[input_a]) {
    wgrad("da", da,
          {whole(dlow, lora.wgrad_grad, true), with_inputs(1, dropped(x), lora.wgrad_input)});
  }
  if (const Tensor& db = out[input_bias]) {
    // One column alone would be summed in another order than it is beside the other ranks' columns.
    const int64_t columns = dy.size(1) == 1 && splits_outputs() ? 2 : 0;
    const Tensor column_sums =
        columns > 0
            ? sum_to(dy.broadcast({dy.size(0), columns}), {columns}, db.format()).sliced(0, 0, 1)
            : sum_to(dy, db.shape(), db.format());
    db.assign(adding ? db + column_sums : column_sums);
  }

  // The two large products go together, since both round dy.
  std::vector<SumInto> large;
  if (const Tensor& dw = out[input_weight]) {
    const Term term{delayed(with_outputs(1, dy, base.wgrad_grad, true), LayerHistories::wgrad_grad),
                    delayed(reusing(with_inputs(1, x, base.wgrad_input), &Term::a),
                            LayerHistories::wgrad_input)};
    large.push_back({sum_for("dw", term, {}, adding ? matrix(dw) : Matrix{}), dw});
  }
  Tensor masked;
  if (const Tensor& dx = out[input_x]) {
    const Term through_base{
        delayed(with_outputs(1, dy, base.dgrad_grad), LayerHistories::dgrad_grad),
        delayed(reusing(weight(base.dgrad_weight, false), &Term::b), LayerHistories::dgrad_weight)};
    Term through_adapter;
    if (a_) through_adapter = {whole(dlow, lora.dgrad_grad), with_inputs(1, a_, lora.dgrad_weight)};
    if (a_ && options_.lora_dropout > 0) {
      // Dropout's mask applies to the adapter's term alone, so that term is computed first,
      // unrounded, and added to the base's.
      masked = empty_like(dx, wide_for(formats_.accumulate));
      multiply("masked", masked, std::exchange(through_adapter, {}));
      masked = dropped(masked);
    }
    large.push_back(
        {sum_for("dx", through_base, through_adapter, masked ? matrix(masked) : Matrix{}), dx});
  }
  detail::multiply(large);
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
  std::optional<Split> split;
  if (weights.split.features) split = weights.split.by_inputs ? Split{} : weights.split.features;
  return apply({.name = "linear",
                .output = output,
                .forward = forward,
                .gradient = gradient,
                .kind = OpKind::product,
                .split = split},
               std::move(inputs))[0];
}

}  // namespace guardbit
