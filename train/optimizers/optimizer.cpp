#include "train/optimizers/optimizer.h"

#include <map>
#include <utility>

#include "engine/parallel.h"
#include "engine/profile.h"
#include "ops/kernels/digest_math.h"
#include "ops/operands.h"
#include "ops/ops.h"

namespace guardbit {
namespace {

using detail::kernels;

void add_up(const Tensor& terms, Array total) {
  kernels(terms).reduce({.in = terms.array(), .out = total, .length = terms.count()});
}

void sum_squares(const Tensors& tensors, const Tensor& total) {
  const Tensor sum = Tensor::zeros({element::ExactSum::digits}, fp64, total.device());
  auto* const digits = static_cast<double*>(sum.data());
  std::vector<detail::Run> runs;
  for (const Tensor& tensor : tensors) runs.push_back({tensor.array(), tensor.count(), digits});
  kernels(total).digest(runs);
  kernels(total).round_sum(digits, static_cast<double*>(total.data()));
}

// A copy, which the rule may change in place.
Tensor widened(const Tensor& x, const Format& wide) {
  return x.format() == wide ? x.clone() : x.to(wide);
}

Format wide_enough(const Formats& f, const OptimizerRule& rule) {
  // Kahan's and stochastic updates use what lies below a weight's last place. For an fp32 weight,
  // fp32 arithmetic would leave nothing there.
  const bool keeps_more = f.update != UpdateRule::nearest || is_stochastic(f.weights);
  if (keeps_more && f.weights.grid.fraction_bits > fp16.grid.fraction_bits) return fp64;
  for (const OptimizerRule::State& state : rule.state) {
    if (wide_for(f.*state.format) == fp64) return fp64;
  }
  return wide_for(f.weights);
}

bool can_fuse(const Formats& f, const OptimizerRule& rule) {
  const auto is_rounded_apart = [&](const auto& state) { return rounds_apart(f.*state.format); };
  return rule.fused_step && f.update == UpdateRule::nearest && !rounds_apart(f.weights) &&
         std::none_of(rule.state.begin(), rule.state.end(), is_rounded_apart);
}

// Widens the parameter a piece at a time, lets the rule step it, and rounds each tensor once.
void step_widened(const Optimizer::State& state, const OptimizerRule::Step& step, double factor,
                  Seed step_seed) {
  const OptimizerRule& rule = *step.options.rule;
  const detail::Bare bare;
  const Parameter& p = *state.parameter;
  const Formats& f = p.formats;
  const Format wide = wide_enough(f, rule);
  Format weights = f.weights;
  if (f.update == UpdateRule::stochastic) weights.rounding.mode = Rounding::stochastic;

  // Whole units, so that no scale block is cut. On the CPU, few enough to stay in cache.
  const int64_t length = (&p.master.device() == &cpu() ? 64 : 16384) * detail::unit_size;
  for (int64_t begin = 0; begin < p.master.count(); begin += length) {
    const auto part = [&](const Tensor& x) {
      return x.sliced(0, begin, std::min(x.count(), begin + length));
    };
    const auto store = [&](const Tensor& to, const Tensor& exact, const Format& format,
                           std::string_view purpose) {
      const Seed seed = p.seed_for(purpose, step_seed);
      part(to).assign(rounded(exact, format, seed, p.first + begin, p.split));
    };
    OptimizerRule::Piece piece{
        .weights = widened(part(p.master), wide),
        .gradient =
            part(p.gradient).to(wide_for(p.gradient.format()) == fp64 ? fp64 : wide) * factor,
        .decays = p.shape.size() > 1};
    if (p.remainder) piece.weights = piece.weights + part(p.remainder).to(wide);
    for (const Tensor& kept : state.tensors) piece.state.push_back(widened(part(kept), wide));

    rule.step(piece, step);

    store(p.master, piece.weights, weights, "weights");
    for (size_t i = 0; i < piece.state.size(); ++i) {
      store(state.tensors[i], piece.state[i], f.*rule.state[i].format, rule.state[i].name);
    }
    if (p.remainder) {
      store(p.remainder, piece.weights - part(p.master).to(wide), f.weights, "remainder");
    }
    if (p.value_shard) part(p.value_shard).assign(part(p.master));
  }
}

}  // namespace

Optimizer::Optimizer(Module& model, OptimizerOptions options, LossScaler scaler)
    : scaler(scaler), options_(std::move(options)) {
  for (Parameter* p : model.parameters()) {
    if (!p->trainable) continue;
    const auto zeros = [&](const Format& format) {
      return Tensor::zeros(p->master.shape(), carrier(format), p->master.device());
    };
    p->remainder = p->formats.update == UpdateRule::kahan ? zeros(p->formats.weights) : Tensor();
    Tensors& tensors = states.emplace_back(State{p}).tensors;
    for (const auto& kept : rule().state) tensors.push_back(zeros(p->formats.*kept.format));
  }
  if (states.empty()) refuse("Optimizer: the model has no trainable parameter.");
  missed.resize(states.size());
}

Update Optimizer::step(const Tensor& losses) {
  Tensors gradients;
  for (const State& state : states) {
    if (state.parameter->gradient) gradients.push_back(state.parameter->gradient);
  }
  const Tensor totals = Tensor::zeros({2}, fp64, losses.device());
  sum_squares(gradients, totals);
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

// `totals` starts with an element::StepTotals, and may go on with hashes.
Update Optimizer::apply(const Tensor& totals) {
  const double lr = options_.schedule.rate(updates);
  // One fused pass serves all tensors that have had as many updates. It is queued before the host
  // waits for the totals, so that a GPU does not idle.
  std::map<int64_t, std::vector<OptimizerRule::Piece>> by_update;
  for (size_t i = 0; i < states.size(); ++i) {
    const auto& [p, tensors] = states[i];
    if (!p->gradient || p->master.count() == 0 || !can_fuse(p->formats, rule())) continue;
    by_update[updates - missed[i] + 1].push_back(
        {p->master, p->gradient, tensors, p->shape.size() > 1, p->value_shard});
  }
  for (const auto& [t, pieces] : by_update) {
    rule().fused_step(pieces, {options_, lr, t}, totals, scaler.scale);
  }

  const std::vector<double> values = totals.to_vector<double>();
  const element::StepTotals seen{values[0], values[1]};
  Update update{.loss_sum = seen.loss,
                .gradient_norm = seen.gradient_norm(scaler.scale),
                .lr = lr,
                .loss_scale = scaler.scale,
                .skipped = !seen.finite(),
                .incurable = !seen.finite() && !scaler.can_back_off()};
  for (size_t i = 2; i < values.size(); i += 2) {
    // The gradients of a skipped step are never used, and a NaN's bits differ between machines.
    update.hashes.push_back(
        {uint32_t(uint64_t(values[i])), update.skipped ? 0 : uint32_t(uint64_t(values[i + 1]))});
  }
  for (size_t i = 0; i < states.size() && !update.skipped; ++i) {
    const Parameter& p = *states[i].parameter;
    if (!p.gradient) {
      ++missed[i];
    } else if (!can_fuse(p.formats, rule())) {
      step_widened(states[i], {options_, lr, updates - missed[i] + 1},
                   seen.gradient_factor(options_.clip, scaler.scale), options_.seed.with(updates));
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
  sum_squares(masters, total);
  return std::isfinite(total.item<double>());
}

void step_alone(const Optimizer::State& state, const OptimizerRule::Step& step) {
  const Parameter& p = *state.parameter;
  const OptimizerRule& rule = *step.options.rule;
  if (!can_fuse(p.formats, rule))
    return step_widened(state, step, 1, step.options.seed.with(step.t));
  const OptimizerRule::Piece piece{p.master, p.gradient, state.tensors, p.shape.size() > 1};
  rule.fused_step({&piece, 1}, step, Tensor::zeros({2}, fp64, p.master.device()), 1);
}

double state_bytes(const Formats& f, const OptimizerRule& rule) {
  int64_t bytes = f.update == UpdateRule::kahan ? element_bytes(carrier(f.weights)) : 0;
  for (const auto& state : rule.state) bytes += element_bytes(carrier(f.*state.format));
  return double(bytes);
}

}  // namespace guardbit
