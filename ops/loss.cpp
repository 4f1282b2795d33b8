#include "engine/context.h"
#include "engine/parallel.h"
#include "ops/linear_math.h"
#include "ops/ops.h"

namespace guardbit {
namespace {

using namespace detail;

Tensor checked_targets(std::string_view op, const Tensor& x, int64_t classes,
                       std::span<const int32_t> targets) {
  if (x.rank() != 2 || x.count() == 0 || x.size(0) != std::ssize(targets)) {
    refuse("{}: {} targets do not fit an input of {}, which has a row for each.", op,
           targets.size(), to_string(x.shape()));
  }
  for (const int32_t target : targets) {
    if (target >= classes) refuse("{}: the target {} is not below {}.", op, target, classes);
  }
  return Tensor::indices(targets, x.device());
}

// All losses work out their gradients in forward, for a dy of 1, as by-products after these two.
constexpr size_t first_gradient = 2;

Tensors scale_gradients(const Call& c) {
  Tensors gradients;
  for (size_t i = first_gradient; i < c.outputs.size(); ++i) {
    gradients.push_back(c.outputs[i] ? c.outputs[i] * c.dy : Tensor());
  }
  return gradients;
}

Loss apply_loss(Op op, std::vector<Input> inputs) {
  op.output = Role::wide;
  op.gradient = scale_gradients;
  op.is_loss = true;
  const Tensors out = apply(std::move(op), std::move(inputs));
  return {out[0], out[1]};
}

// Rows that start on a 128-byte boundary, which a vocabulary such as 50257 would not give.
Tensor padded_rows(int64_t rows, int64_t columns, const Format& format, Device& device) {
  return Tensor::empty({rows, round_up(columns, 64)}, format, device).sliced(1, 0, columns);
}

Tensors head_loss_forward(const Call& c, const LinearOptions& options, const Tensor& targets,
                          double weight) {
  const Tensor x = as_rows(c.inputs[input_x]);
  Device& device = x.device();
  const int64_t tokens = x.size(0);
  const int64_t classes = c.inputs[input_weight].size(0);
  const int64_t chunk = std::min(tokens, kernels(x).head_chunk());

  Tensors gradients(linear_inputs);
  bool differentiable = false;
  for (size_t i = 0; i < gradients.size(); ++i) {
    if (!c.wanted[i]) continue;
    gradients[i] = empty_like(c.inputs[i], i == input_x ? *c.wanted[i] : wide_for(*c.wanted[i]));
    differentiable = true;
  }
  const Tensor losses = Tensor::empty({tokens}, c.output, device);
  const Tensor logits = padded_rows(chunk, classes, c.formats.logits, device);
  const Tensor dlogits = !differentiable || c.formats.compute == c.formats.logits
                             ? logits
                             : padded_rows(chunk, classes, c.formats.compute, device);

  for (int64_t begin = 0; begin < tokens; begin += chunk) {
    const int64_t end = std::min(tokens, begin + chunk);
    const LinearMath head(c, options, begin);
    const Tensor rows = x.sliced(0, begin, end);
    const Tensor y = logits.sliced(0, 0, end - begin);
    const Tensor dy = dlogits.sliced(0, 0, end - begin);
    const Tensor low = head.forward(rows, y);
    kernels(x).cross_entropy({matrix(y), index_data(targets) + begin, losses.array() + begin,
                              differentiable ? matrix(dy) : Matrix{}, weight});
    if (!differentiable) continue;
    Tensors out = gradients;
    if (out[input_x]) out[input_x] = out[input_x].sliced(0, begin, end);
    head.backward(rows, low, dy, out, begin > 0);
  }
  gradients.insert(gradients.begin(), {sum(losses) * weight, losses});
  return gradients;
}

// It leaves out LoRA's term.
double largest_logit(const Call& c) {
  const Bare bare;
  const Tensor x = c.inputs[input_x].to(wide_for(c.inputs[input_x].format()));
  double most = 0;
  for (int64_t begin = 0, chunk = kernels(x).head_chunk(); begin < x.size(0); begin += chunk) {
    const Tensor y = linear(x.sliced(0, begin, std::min(x.size(0), begin + chunk)),
                            {c.inputs[input_weight], c.inputs[input_bias]});
    most = math::maximum(most, max(block_maxima(y, 1, y.size(1))).item<double>());
  }
  return most;
}

}  // namespace

Loss as_loss(const Tensor& terms, double weight) {
  require_floating("as_loss", {terms});
  const auto forward = [=](const Call& c) {
    const Tensor& x = c.inputs[0];
    const Tensor losses = x.to(c.output).reshaped({x.count()});
    return Tensors{sum(losses) * weight, losses,
                   Tensor::scalar(weight, c.output, x.device()).broadcast(x.shape())};
  };
  return apply_loss({.name = "loss", .forward = forward}, {{terms, Role::stored, false}});
}

Loss cross_entropy(const Tensor& logits, std::span<const int32_t> targets, double weight) {
  const Tensor on_device = checked_targets("cross_entropy", logits, logits.size(-1), targets);
  const auto forward = [=](const Call& c) {
    const Tensor x = as_rows(c.inputs[0]);
    const Tensor losses = Tensor::empty({x.size(0)}, c.output, x.device());
    const Tensor dx = c.wanted[0] ? empty_like(x, wide_for(x.format())) : Tensor();
    kernels(x).cross_entropy(
        {matrix(x), index_data(on_device), losses.array(), dx ? matrix(dx) : Matrix{}, weight});
    return Tensors{sum(losses) * weight, losses, dx};
  };
  return apply_loss({.name = "cross_entropy", .forward = forward}, {{logits, Role::logits, false}});
}

Loss head_loss(const Tensor& x, const LinearWeights& head, std::span<const int32_t> targets,
               double weight) {
  std::vector<Input> inputs = linear_inputs_for("head_loss", x, head);
  if (head.split.features) refuse("head_loss: the head cannot be split over ranks.");
  for (Input& input : inputs) input.keep = false;
  const Tensor on_device = checked_targets("head_loss", x, head.weight.size(0), targets);
  const LinearOptions options{head.lora_scale, head.lora_dropout};
  const auto forward = [=](const Call& c) {
    return head_loss_forward(c, options, on_device, weight);
  };
  return apply_loss({.name = "head_loss",
                     .forward = forward,
                     .kind = OpKind::product,
                     .inner = InnerValues{"logits", &Formats::logits, largest_logit}},
                    std::move(inputs));
}

}  // namespace guardbit
