#include "lab/telemetry/first_bad.h"

#include <algorithm>

#include "lab/telemetry/measure.h"
#include "lab/telemetry/records.h"
#include "lab/wording.h"
#include "train/warnings.h"

namespace guardbit::detail {
namespace {

bool is_bad(const Tensor& x) { return x && x.format() != int32 && std::isinf(peak(x)); }

// A mask's -infinity is on purpose. An op that only passes it on has not gone wrong.
bool passes_on_a_mask(const Event& event) {
  const auto is_a_mask = [](const Tensor& x) {
    if (!is_bad(x) || x.owner() != nullptr) return false;
    return std::ranges::all_of(x.to_vector<double>(),
                               [](double value) { return value < INFINITY; });
  };
  return event.pass == Pass::forward && !event.op.is_loss && is_a_mask(event.results[0]) &&
         std::ranges::any_of(event.call.inputs, is_a_mask);
}

// `what` was too large for the format of `role`. A `size` that the format can hold is left out,
// since it cannot be that of the value that overflowed.
NonFinite too_large(NonFinite place, std::string_view what, std::string_view role,
                    const Format& format, double size = 0) {
  place.role = role;
  place.format = format.name;
  place.limit = largest_finite(format);
  const bool known = std::isfinite(size) && size > place.limit;
  if (known) place.magnitude = size;
  place.finding =
      fmt::format("{} {}{}, and {} holds at most {}.", what, known ? "reached " : "overflowed",
                  known ? magnitude(size) : "", format.name, magnitude(place.limit));
  return place;
}

NonFinite bad_weight(NonFinite place, const Parameter& p) {
  const double size = peak(p.trainable ? p.master : p.read(0, p.count(), fp64, cpu()));
  place = too_large(std::move(place), "The tensor " + p.name, p.trainable ? "compute" : "frozen",
                    p.value_format(), size);
  if (std::isinf(size)) {
    place.finding = fmt::format("The tensor {} holds a NaN or an infinity as loaded.", p.name);
  }
  return place;
}

// Of the roles that round inside the op, where no observer sees it, the one that must be wider.
// All are tried, to keep a tensor-parallel group in step.
std::string_view inner_cause(const Event& event, size_t result) {
  const Formats& own = event.call.formats;
  std::string_view cause;
  const auto try_wider = [&](std::string_view role, const auto& widen) {
    Call call = event.call;
    widen(call.formats);
    if (call.formats == own) return;
    const Tensors again = rerun(event, call);
    if (cause.empty() && result < again.size() && !is_bad(again[result])) cause = role;
  };
  if (const auto& inner = event.op.inner) {
    try_wider(inner->role, [&](Formats& f) { f.*inner->format = own.wide(); });
  }
  if (event.op.kind == OpKind::attention &&
      own.attention != AttentionFormats::following(own.compute)) {
    try_wider("accumulate.attention", [&](Formats& f) { f.attention.accumulate = own.wide(); });
    try_wider("attention",
              [&](Formats& f) { f.attention = AttentionFormats::following(own.wide()); });
  }
  if (event.op.kind != OpKind::product) return cause;
  try_wider("accumulate", [&](Formats& f) { f.accumulate = own.wide(); });
  try_wider("matmul", [&](Formats& f) {
    f.matmul = f.unscaled_matmul = Formats::all(own.wide()).matmul;
    // A tensor core takes no wide operands.
    if (f.accumulate.accumulator.core != Core::none) f.accumulate = own.wide();
  });
  return cause;
}

std::string_view one_of(const InnerValues& inner) {
  return inner.role == "scores" ? "A score q.k" : "A logit";
}

// The operand that is furthest past its format, as that format and the operand's size.
std::pair<Format, double> worst_operand(const Event& event) {
  const MatmulFormats& m = event.call.formats.matmul;
  const double x = peak(event.call.inputs[0]), w = peak(event.call.inputs[1]);
  const double dy = peak(event.call.dy);
  using Operands = std::vector<std::pair<Format, double>>;
  const AttentionFormats& a = event.call.formats.attention;
  const Operands all =
      event.op.kind == OpKind::attention
          ? Operands{{a.query, x}, {a.key, w}, {a.value, peak(event.call.inputs[2])}, {a.grad, dy}}
      : event.pass == Pass::forward
          ? Operands{{m.forward_input, x}, {m.forward_weight, w}}
          : Operands{
                {m.dgrad_grad, dy}, {m.dgrad_weight, w}, {m.wgrad_grad, dy}, {m.wgrad_input, x}};
  const auto excess = [](const std::pair<Format, double>& operand) {
    return is_scaled(operand.first) ? 0 : operand.second / largest_finite(operand.first);
  };
  return *std::max_element(all.begin(), all.end(),
                           [&](const auto& a, const auto& b) { return excess(a) < excess(b); });
}

std::string_view role_of(const Format& format, const Event& event) {
  const Formats& f = event.call.formats;
  const bool on_stream =
      event.pass == Pass::forward
          ? event.op.output == Role::residual
          : event.op.kind != OpKind::product && format == f.residual && format != f.compute;
  return on_stream ? "residual" : "compute";
}

NonFinite explain(const Event& event, size_t result) {
  const Call& call = event.call;
  const Formats& f = call.formats;
  const Tensors exact = rerun(event, widened(event, call, fp64));
  const std::string_view cause = inner_cause(event, result);
  if (result >= event.results.size()) return {};

  const bool forward = event.pass == Pass::forward && !(event.op.is_loss && result > 1);
  NonFinite place{.module = std::string(event.scope),
                  .op = std::string(event.op.name),
                  .pass = forward ? "forward" : "backward"};
  for (const Tensor& input : call.inputs) {
    if (input && input.owner() != nullptr && is_bad(input))
      return bad_weight(place, *input.owner());
  }
  if (is_bad(call.dy)) {
    return too_large(place, "Summed over its uses, the gradient of its result",
                     event.op.output == Role::residual ? "residual" : "compute", call.dy.format());
  }
  const Format& format = event.results[result].format();
  const double size = peak(exact[result]);
  if (std::isinf(size)) {
    place = too_large(place, "", "compute", format);
    place.finding = "Its result is not finite in fp64 either, so no format is at fault.";
    return place;
  }
  if (size > largest_finite(format)) {
    return too_large(place, forward ? "Its result" : "The gradient of its input",
                     role_of(format, event), format, size);
  }
  if (const auto& inner = event.op.inner; inner && cause == inner->role) {
    return too_large(place, one_of(*inner), cause, f.*inner->format, inner->peak(call));
  }
  if (cause.starts_with("accumulate"))
    return too_large(place, "A running sum", cause, f.of(cause)[0], size);
  if (cause == "matmul" || cause == "attention") {
    const auto [operand, operand_size] = worst_operand(event);
    return too_large(place, "An operand of its product", cause, operand, operand_size);
  }
  return too_large(place, forward ? "A value inside it" : "A gradient inside it", "compute",
                   f.compute);
}

std::optional<NonFinite> bad_update(const StepView& step, int64_t last_update) {
  for (const Optimizer::State& state : step.optimizer.states) {
    const Parameter& p = *state.parameter;
    if (last_update == 0 || !is_bad(p.master)) continue;
    const OptimizerRule& rule = *state.rule;
    const NonFinite place{.module = p.module, .op = rule.name, .pass = "update"};
    NonFinite found = too_large(place, "The updated " + p.name, "weights", p.formats.weights);
    // With too few digits, as with too short a range, an iteration can run away.
    if (rule.inner && !holds(rule.inner->format(p.formats), bf16)) {
      found = too_large(place, fmt::format("A value inside {}'s step of {}", rule.title, p.name),
                        rule.inner->role, rule.inner->format(p.formats));
    }
    std::string cause;
    for (size_t i = rule.state.size(); i-- > 0;) {
      const auto& [name, role, is_divisor] = rule.state[i];
      const Format& format = p.formats.*role;
      if (is_divisor && has_short_range(format)) {
        cause = fmt::format(" {} divides by the root of a {} that {} flushes to zero.", rule.title,
                            name, format.name);
      } else if (is_bad(state.moments[i].values())) {
        found = too_large(place, fmt::format("The {} of {}", name, p.name), "moments", format);
      }
    }
    found.finding += cause;
    found.step = last_update;
    return found;
  }
  return std::nullopt;
}

}  // namespace

bool BadValueWatch::see(const Event& event, int64_t micro_batch) {
  if (over_) return true;
  const size_t bad =
      std::find_if(event.results.begin(), event.results.end(), is_bad) - event.results.begin();
  const bool here = bad < event.results.size() && !passes_on_a_mask(event);
  const std::vector<double> group = tensor_ranks_.gather({double(here)});
  over_ = std::find(group.begin(), group.end(), 1) != group.end();
  if (!over_) return false;
  micro_batch_ = micro_batch;
  // Running the op again may need the whole group, whichever of them saw the value.
  NonFinite found = explain(event, bad);
  if (here) found_ = std::move(found);
  return true;
}

std::optional<NonFinite> near_limit(const Event& event) {
  if (event.pass != Pass::forward || event.op.kind == OpKind::view) return {};
  const Call& call = event.call;
  std::optional<NonFinite> found;
  const auto check = [&](std::string_view what, std::string_view role, const Format& format,
                         const auto& measure) {
    if (found || !has_short_range(format)) return;
    const double size = measure(), limit = largest_finite(format);
    if (size <= limit / 2 || std::isinf(size)) return;  // An infinity here is a mask's.
    found = {std::string(event.scope),
             std::string(event.op.name),
             "forward",
             std::string(role),
             std::string(format.name),
             size,
             limit};
    found->finding = fmt::format("{} reached {}, over half of the {} that {} holds.", what,
                                 magnitude(size), magnitude(limit), format.name);
  };
  const Tensor& result = event.results[0];
  check("Its result", role_of(result.format(), event), result.format(),
        [&] { return peak(result); });
  if (const auto& inner = event.op.inner) {
    check(one_of(*inner), inner->role, call.formats.*inner->format,
          [&] { return inner->peak(call); });
  }
  if (event.op.kind == OpKind::product && !event.op.is_loss &&
      call.formats.matmul.forward_input != call.inputs[0].format()) {
    check("Its input", "matmul", call.formats.matmul.forward_input,
          [&] { return peak(call.inputs[0]); });
  }
  return found;
}

void BadValueWatch::see_gradients(Module& model) {
  for (const Parameter* p : model.parameters()) {
    if (over_ || !is_bad(p->gradient)) continue;
    const Formats& f = p->formats;
    const bool on_the_way = largest_finite(f.reduce) < largest_finite(f.grads);
    found_ = too_large({.module = p->module, .op = "reduce", .pass = "backward"},
                       "The summed gradient of " + p->name, on_the_way ? "reduce" : "grads",
                       on_the_way ? f.reduce : f.grads);
    micro_batch_ = INT32_MAX;
    over_ = true;
  }
}

std::optional<NonFinite> replay(const StepView& step, int64_t last_update) {
  const Group& world = step.shards.mesh().world;
  // Of the ranks' findings, the one that a single rank would have met first.
  const auto earliest = [&](std::optional<NonFinite> own, int64_t order) {
    if (own) {
      own->rank = world.rank();
      own->loss_scale = step.loss_scale;
      if (own->step == 0) own->step = step.step;
    }
    const std::vector<double> all = world.gather({own ? double(order) : INFINITY});
    return from_rank(world, int(std::min_element(all.begin(), all.end()) - all.begin()), own);
  };
  if (auto found = earliest(bad_update(step, last_update), 0)) return found;

  BadValueWatch watch(step.shards.mesh().tensor);
  const auto observer = [&](int64_t j) {
    return [&watch, j](const Event& event) { watch.see(event, j); };
  };
  find_gradients(step.recipe, step.shards, step.batches, step.seed, step.loss_scale, {observer});
  watch.see_gradients(step.model);
  step.shards.clear_gradients();
  return earliest(watch.found(), watch.micro_batch());
}

}  // namespace guardbit::detail
