#include "ops/layers.h"

#include <algorithm>

#include "engine/context.h"
#include "engine/error.h"
#include "ops/transformer.h"

namespace guardbit {
namespace {

Tensor value_of(const Parameter* parameter) {
  if (parameter == nullptr) return {};
  if (!parameter->value) {
    refuse("\"{}\" is described but not loaded. Call fill() on the model first.", parameter->name);
  }
  return parameter->value;
}

Source fresh(const Init& init, const Module& module) {
  return normal_source(init.deviation, init.seed.with(module.path()));
}

// `source` with zeros in [first, last).
Source with_zeros(Source source, int64_t first, int64_t last) {
  return [source = std::move(source), first, last](int64_t begin, int64_t end) {
    Tensor piece = source(begin, end);
    const int64_t low = std::max(first, begin), high = std::min(last, end);
    if (low < high) {
      piece.sliced(0, low - begin, high - begin)
          .assign(Tensor::zeros({high - low}, piece.format()));
    }
    return piece;
  };
}

// x itself, with no gradient for the given rows.
Tensor detach_rows(const Tensor& x, std::vector<int64_t> rows) {
  const auto forward = [](const Call& call) {
    return Tensors{call.inputs[0].reshaped(call.inputs[0].shape())};
  };
  const auto gradient = [rows = std::move(rows)](const Call& call) {
    const Tensor dx = call.dy.clone();
    const Tensor zero = Tensor::zeros({1, dx.size(1)}, dx.format(), dx.device());
    for (const int64_t row : rows) dx.sliced(0, row, row + 1).assign(zero);
    return Tensors{dx};
  };
  return apply({.name = "detach_rows",
                .output = Role::stored,
                .forward = forward,
                .gradient = gradient,
                .kind = OpKind::view},
               {{x, Role::stored, false}})[0];
}

}  // namespace

Linear::Linear(Module& parent, std::string_view name, int64_t in, int64_t out, bool has_bias,
               const Init& init, Reach reach)
    : Module(parent, name), weight(add_parameter("weight", {out, in}, fresh(init, *this), reach)) {
  this->reach = reach;
  if (has_bias) bias = add_parameter("bias", {out}, constant_source(0));
}

Linear::Linear(Module& parent, std::string_view name, Parameter* shared)
    : Module(parent, name), weight(shared) {
  reach = Reach::named;
}

Tensor Linear::operator()(const Tensor& x, Role output) const {
  const Scope scope(*this);
  return linear(x, weights(), output);
}

Loss Linear::loss(const Tensor& x, std::span<const int32_t> targets, double loss_weight) const {
  const Scope scope(*this);
  return head_loss(x, weights(), targets, loss_weight);
}

LinearWeights Linear::weights() const {
  const bool training = lora_a != nullptr && needs_gradient(value_of(lora_a));
  return {value_of(weight),
          value_of(bias),
          value_of(lora_a),
          value_of(lora_b),
          lora_scale,
          training ? lora_dropout : 0,
          split};
}

bool Linear::is_tied() const {
  const std::vector<Parameter*> own = own_parameters();
  return std::find(own.begin(), own.end(), weight) == own.end();
}

void Linear::untie() {
  if (!is_tied()) return;
  const Parameter& shared = *weight;
  weight = add_parameter("weight", shared.shape, shared.source, shared.reach);
  weight->trainable = shared.trainable;
}

Embedding::Embedding(Module& parent, std::string_view name, int64_t count, int64_t width,
                     const Init& init, std::optional<int32_t> padding)
    : Module(parent, name),
      weight(add_parameter("weight", {count, width}, fresh(init, *this), Reach::named)),
      padding_(padding) {
  if (padding)
    weight->source = with_zeros(weight->source, *padding * width, (*padding + 1) * width);
}

Tensor Embedding::operator()(std::span<const int32_t> ids) const {
  const Scope scope(*this);
  const Tensor x = embedding(value_of(weight), ids);
  std::vector<int64_t> padded;
  for (size_t i = 0; i < ids.size(); ++i) {
    if (ids[i] == padding_) padded.push_back(int64_t(i));
  }
  return padded.empty() || !needs_gradient(x) ? x : detach_rows(x, std::move(padded));
}

Norm::Norm(Module& parent, std::string_view name, Kind kind, int64_t width, double eps)
    : Module(parent, name),
      weight(add_parameter("weight", {width}, constant_source(1))),
      eps_(eps) {
  if (kind == Kind::layer) bias = add_parameter("bias", {width}, constant_source(0));
}

Tensor Norm::operator()(const Tensor& x) const {
  const Scope scope(*this);
  return bias == nullptr ? rms_norm(x, value_of(weight), eps_)
                         : layer_norm(x, value_of(weight), value_of(bias), eps_);
}

}  // namespace guardbit
