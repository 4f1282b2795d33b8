#include "train/optimizers/optimizer.h"

#include <map>
#include <utility>

#include "engine/parallel.h"
#include "engine/profile.h"
#include "ops/operands.h"
#include "train/optimizers/wide_step.h"

namespace guardbit {
namespace {

using detail::kernels;

void add_up(const Tensor& terms, Array total) {
  kernels(terms).reduce({.in = terms.array(), .out = total, .length = terms.count()});
}

// One partial sum for each unit, added in order: the same bits however the tensors are divided.
void sum_squares(const Tensors& tensors, Array total) {
  std::vector<detail::Run> runs;
  int64_t units = 0;
  for (const Tensor& tensor : tensors) {
    runs.push_back({tensor.array(), tensor.count()});
    units += ceil_div(tensor.count(), detail::unit_size);
  }
  const Tensor partials = Tensor::empty({units}, fp64, tensors[0].device());
  kernels(partials).square_sums(runs, static_cast<double*>(partials.data()));
  add_up(partials, total);
}

// 1 - beta^t
double bias_correction(double beta, int64_t t) { return -math::expm1(double(t) * math::log(beta)); }

}  // namespace

Optimizer::Optimizer(Module& model, OptimizerOptions options, LossScaler scaler)
    : scaler(scaler), options_(std::move(options)) {
  for (Parameter* p : model.parameters()) {
    if (!p->trainable) continue;
    const auto zeros = [&](const Format& format) {
      return Tensor::zeros(p->master.shape(), carrier(format), p->master.device());
    };
    p->remainder = p->formats.update == UpdateRule::kahan ? zeros(p->formats.weights) : Tensor();
    states.push_back({p, zeros(p->formats.first_moment), zeros(p->formats.second_moment)});
  }
  if (states.empty()) refuse("AdamW: the model has no trainable parameter.");
  missed_.resize(states.size());
}

Update Optimizer::step(const Tensor& losses) {
  Tensors gradients;
  for (const State& state : states) {
    if (state.parameter->gradient) gradients.push_back(state.parameter->gradient);
  }
  const Tensor totals = Tensor::zeros({2}, fp64, losses.device());
  if (!gradients.empty()) sum_squares(gradients, totals.array());
  add_up(losses, totals.array() + 1);
  const Update update = apply(totals);
  for (const State& state : states) state.parameter->gradient = {};
  return update;
}

Update Optimizer::step(Shards& shards) {
  const detail::Section section("optimizer");
  const Update update = apply(shards.totals());
  shards.clear_gradients();
  return update;
}

element::AdamSettings Optimizer::settings_after(int64_t missed) const {
  return {.lr = options_.schedule.rate(updates),
          .beta1 = options_.beta1,
          .beta2 = options_.beta2,
          .eps = options_.eps,
          .weight_decay = options_.weight_decay,
          .correction1 = bias_correction(options_.beta1, updates - missed + 1),
          .correction2 = bias_correction(options_.beta2, updates - missed + 1),
          .clip = options_.clip,
          .loss_scale = scaler.scale};
}

// `totals` is laid out as element::StepTotals.
Update Optimizer::apply(const Tensor& totals) {
  // One fused pass serves all tensors that have had as many updates.
  std::map<int64_t, std::vector<detail::AdamTensor>> by_missed;
  for (size_t i = 0; i < states.size(); ++i) {
    const auto& [p, first, second] = states[i];
    if (!p->gradient || p->master.count() == 0 || detail::steps_wide(p->formats)) continue;
    by_missed[missed_[i]].push_back({.weights = p->master.array(),
                                     .gradient = p->gradient.array(),
                                     .first = first.array(),
                                     .second = second.array(),
                                     .value_shard = p->value_shard.array(),
                                     .count = p->master.count(),
                                     .decays = p->shape.size() > 1});
  }
  for (const auto& [missed, tensors] : by_missed) {
    kernels(totals).adamw(tensors, settings_after(missed),
                          static_cast<const element::StepTotals*>(totals.data()));
  }

  const std::vector<double> values = totals.to_vector<double>();
  const element::StepTotals seen{values[0], values[1]};
  const Update update{.loss_sum = seen.loss,
                      .gradient_norm = seen.gradient_norm(scaler.scale),
                      .lr = options_.schedule.rate(updates),
                      .loss_scale = scaler.scale,
                      .skipped = !seen.finite(),
                      .incurable = !seen.finite() && !scaler.can_back_off()};
  for (size_t i = 0; i < states.size() && !update.skipped; ++i) {
    const auto& [p, first, second] = states[i];
    if (!p->gradient) {
      ++missed_[i];
    } else if (detail::steps_wide(p->formats)) {
      detail::step_wide(*p, first, second, settings_after(missed_[i]), totals,
                        options_.seed.with(updates));
    }
  }
  scaler.update(update.skipped);
  if (!update.skipped) ++updates;
  return update;
}

bool Optimizer::weights_are_finite() const {
  Tensors masters;
  for (const State& state : states) {
    if (state.parameter->master.count() > 0) masters.push_back(state.parameter->master);
  }
  if (masters.empty()) return true;
  const Tensor total = Tensor::empty({}, fp64, masters[0].device());
  sum_squares(masters, total.array());
  return std::isfinite(total.item<double>());
}

}  // namespace guardbit
