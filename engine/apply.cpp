#include "engine/apply.h"

#include "engine/error.h"
#include "engine/tape.h"

namespace guardbit {
namespace {

using detail::ambient;

// The format of an op outside any recipe: the narrowest that holds every input. Inputs that the op
// reads as they are stored count only if there are no others.
Format widest(const std::vector<Input>& inputs) {
  std::optional<Format> found;
  for (const bool stored_too : {false, true}) {
    for (const Input& input : inputs) {
      if (!input.tensor || !is_floating(input.tensor.format())) continue;
      if (input.role == Role::stored && !stored_too) continue;
      const Format& format = input.tensor.format();
      if (!found || holds(format, *found)) found = format;
      if (!holds(*found, format)) found = fp32;
    }
    if (found) return *found;
  }
  return fp32;
}

Format format_of(Role role, const Formats& formats, const Tensor& stored) {
  switch (role) {
    case Role::compute: return formats.compute;  // NOLINT(bugprone-branch-clone)
    case Role::residual: return formats.residual;
    case Role::logits: return formats.logits;
    case Role::wide: return formats.wide();
    case Role::stored: break;
  }
  return stored.format();
}

void check_devices(const Op& op, const std::vector<Input>& inputs) {
  if (inputs.empty() || !inputs[0].tensor) refuse("{}: the first input is absent.", op.name);
  const Device& device = inputs[0].tensor.device();
  for (const Input& input : inputs) {
    if (input.tensor && &input.tensor.device() != &device) {
      refuse("{}: its inputs are on {} and on {}. Move one with Tensor::to.", op.name,
             device.name(), input.tensor.device().name());
    }
  }
}

Tensor converted(const Tensor& x, const Format& format) {
  if (x.format() == format) return x;
  Op op{.name = "cast",
        .forward = [](const Call& c) { return Tensors{c.inputs[0].to(c.output)}; },
        .format = format,
        .kind = OpKind::cast};
  if (is_floating(format)) op.gradient = [](const Call& c) { return Tensors{c.dy}; };
  return apply(std::move(op), {{x, Role::stored, false}})[0];
}

}  // namespace

Tensors apply(Op op, std::vector<Input> inputs) {
  check_devices(op, inputs);
  const std::shared_ptr<detail::Frame> frame = ambient().frame;
  Tape* const tape = ambient().tape;
  uint64_t* const ops = frame ? frame->own_ops : nullptr;
  const uint64_t place = frame ? *ops : 0;

  Call call{.formats = ambient().recipe != nullptr ? frame->formats : Formats::all(widest(inputs)),
            .seed = (frame ? frame->seed : Seed{}).with(place),
            .is_training = tape != nullptr};
  call.inputs.reserve(inputs.size());
  call.owners.reserve(inputs.size());
  call.wanted.reserve(inputs.size());
  bool differentiable = false;
  for (Input& input : inputs) {
    Tensor& x = input.tensor;
    if (x && (x.owner() == nullptr || !is_floating(x.format()))) {
      x = converted(x, format_of(input.role, call.formats, x));
    }
    call.inputs.push_back(x);
    call.owners.push_back(x ? x.owner() : nullptr);
    call.wanted.emplace_back();
    if (op.gradient && needs_gradient(x)) {
      // A parameter's gradient stays wide until all its uses are summed.
      call.wanted.back() = x.owner() != nullptr ? wide_for(x.format()) : x.format();
      differentiable = true;
    }
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!call.inputs[i] || !call.inputs[i].split()) continue;
    call.input_splits.resize(inputs.size());
    call.input_splits[i] = call.inputs[i].split();
    if (!call.split) call.split = call.input_splits[i];
  }
  call.split = op.split.value_or(call.split);
  call.output = op.format.value_or(format_of(op.output, call.formats, call.inputs[0]));
  // An op's seed comes from its place in its module. The casts above do not count as places, since
  // they differ between recipes, and dropout should draw the same numbers under all.
  if (frame) *ops = place + 1;

  Tensors outputs = detail::run(op, Pass::forward, call, frame.get());
  if (differentiable || call.split) {
    // The tape tells tensors apart by their handles. An op may return its own input, so the result
    // gets a new handle.
    outputs[0] = outputs[0].broadcast(outputs[0].shape());
    outputs[0].set_split(call.split);
  }
  if (differentiable) tape->record(std::move(op), std::move(call), inputs, outputs, frame);
  return outputs;
}

Tensor cast(const Tensor& x, const Format& format) {
  // A cast that the model asks for keeps its place even where the recipe leaves it nothing to do.
  // The ops after it then have the same seeds under every recipe.
  if (const auto& frame = ambient().frame; frame && x.format() == format) {
    ++*frame->own_ops;
  }
  return converted(x, format);
}

bool needs_gradient(const Tensor& x) {
  return x && ambient().tape != nullptr && ambient().tape->tracks(x);
}

}  // namespace guardbit
