#include "train/optimizers/optimizer.h"

#include <map>
#include <utility>

#include "engine/formats/history.h"
#include "engine/parallel.h"
#include "engine/profile.h"
#include "ops/kernels/digest_math.h"
#include "ops/operands.h"
#include "ops/ops.h"
#include "train/optimizers/whole_tensors.h"

namespace guardbit {
namespace {

using detail::kernels;
using Piece = OptimizerRule::Piece;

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

bool can_fuse(const Optimizer::State& kept) {
  const Formats& f = kept.parameter->formats;
  const OptimizerRule& rule = *kept.rule;
  const auto is_rounded_apart = [&](const auto& state) { return rounds_apart(f.*state.format); };
  return rule.fused_step && !rule.takes_whole && f.update == UpdateRule::nearest &&
         !rounds_apart(f.weights) &&
         std::none_of(rule.state.begin(), rule.state.end(), is_rounded_apart);
}

Piece as_stored(const Optimizer::State& state) {
  const Parameter& p = *state.parameter;
  Piece piece{p.master, p.gradient, {}, p.shape.size() > 1, p.value_shard, &p};
  for (const Moment& moment : state.moments) piece.state.push_back(moment.values());
  return piece;
}

// A copy of elements [begin, end) of this rank's shard, which the rule may change in place.
Piece widened(const Optimizer::State& state, Range range, double gradient_factor, Seed step_seed) {
  const Parameter& p = *state.parameter;
  const Format wide = wide_enough(p.formats, *state.rule);
  const auto part = [&](const Tensor& x) { return x.sliced(0, range.begin, range.end); };
  Piece piece{
      .weights = p.master.format() == wide ? part(p.master).clone() : part(p.master).to(wide),
      .gradient = part(p.gradient).to(wide_for(p.gradient.format()) == fp64 ? fp64 : wide) *
                  gradient_factor,
      .decays = p.shape.size() > 1,
      .parameter = &p,
      .seed = p.seed_for("", step_seed)};
  if (p.remainder) piece.weights = piece.weights + part(p.remainder).to(wide);
  for (const Moment& moment : state.moments)
    piece.state.push_back(moment.read(range.begin, range.end, wide));
  return piece;
}

// The reverse, which rounds each tensor once.
void store(Optimizer::State& state, int64_t begin, const Piece& piece, Seed step_seed) {
  const Parameter& p = *state.parameter;
  const auto part = [&](const Tensor& x) {
    return x.sliced(0, begin, begin + piece.weights.count());
  };
  const auto round = [&](const Tensor& exact, const Format& format, std::string_view purpose) {
    return rounded(exact, format, p.seed_for(purpose, step_seed), p.first + begin, p.split);
  };
  Format weights = p.formats.weights;
  if (p.formats.update == UpdateRule::stochastic) weights.rounding.mode = Rounding::stochastic;
  part(p.master).assign(round(piece.weights, weights, "weights"));
  if (p.remainder) {
    const Tensor left_out = piece.weights - part(p.master).to(piece.weights.format());
    part(p.remainder).assign(round(left_out, p.formats.weights, "remainder"));
  }
  if (p.value_shard) part(p.value_shard).assign(part(p.master));
  for (size_t i = 0; i < piece.state.size(); ++i) {
    state.moments[i].write(begin, piece.state[i], p.seed_for(state.rule->state[i].name, step_seed));
  }
}

void step_in_pieces(Optimizer::State& state, const OptimizerRule::Step& step,
                    double gradient_factor, Seed step_seed) {
  const Tensor& master = state.parameter->master;
  const int64_t length = Moment::piece_length(master.device());
  for (int64_t begin = 0; begin < master.count(); begin += length) {
    const Range range{begin, std::min(master.count(), begin + length)};
    const Piece piece = widened(state, range, gradient_factor, step_seed);
    state.rule->step(piece, step);
    store(state, begin, piece, step_seed);
  }
}

}  // namespace

Optimizer::Optimizer(Module& model, OptimizerOptions options, LossScaler scaler)
    : scaler(scaler),
      options_(std::move(options)),
      rule_(std::make_shared<OptimizerRule>(options_.rule)) {
  const detail::RuleOfEach rules = detail::assign_rules(model, *rule_);
  for (Parameter* p : model.parameters()) {
    if (p->histories) (histories[p->name] = p->histories)->are_kept = true;
    if (!p->trainable) continue;
    p->remainder = p->formats.update == UpdateRule::kahan
                       ? Tensor::zeros(p->master.shape(), p->master.format(), p->master.device())
                       : Tensor();
    State& state = states.emplace_back(State{p, rules.at(p)});
    for (const auto& kept : state.rule->state)
      state.moments.emplace_back(*p, p->formats.*kept.format);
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
  const Update update = apply(totals, nullptr);
  for (const State& state : states) state.parameter->gradient = {};
  return update;
}

Update Optimizer::step(Shards& shards) {
  const detail::Section section("optimizer");
  const Update update = apply(shards.totals(), &shards);
  shards.clear_gradients();
  return update;
}

// `totals` starts with an element::StepTotals, and may go on with hashes.
Update Optimizer::apply(const Tensor& totals, const Shards* shards) {
  const double lr = options_.schedule.rate(updates);
  // One fused pass serves all of a rule's tensors that have had as many updates. It is queued
  // before the host waits for the totals, so that a GPU does not idle.
  std::map<std::pair<const OptimizerRule*, int64_t>, std::vector<Piece>> passes;
  for (size_t i = 0; i < states.size(); ++i) {
    const Parameter& p = *states[i].parameter;
    if (!p.gradient || p.master.count() == 0 || !can_fuse(states[i])) continue;
    passes[{states[i].rule, updates - missed[i] + 1}].push_back(as_stored(states[i]));
  }
  for (const auto& [key, pieces] : passes) {
    const auto& [rule, t] = key;
    rule->fused_step(pieces, {options_, lr, t}, totals, scaler.scale);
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
  if (!update.skipped) {
    step_unfused(lr, seen.gradient_factor(options_.clip, scaler.scale), shards);
    for (size_t i = 0; i < states.size(); ++i) missed[i] += states[i].parameter->gradient ? 0 : 1;
    ++updates;
  }
  advance_histories(update.skipped, shards != nullptr ? shards->mesh().world : Group());
  scaler.update(update.skipped);
  return update;
}

void Optimizer::advance_histories(bool skipped, const Group& world) {
  std::vector<ScaleHistory*> all;
  std::vector<double> seen;
  for (const auto& [name, layer] : histories) {
    for (ScaleHistory& history : layer->of) seen.push_back(all.emplace_back(&history)->take_seen());
  }
  if (skipped || all.empty()) return;
  // Each rank has seen only its own micro-batches.
  const std::vector<double> of_ranks = world.gather(seen);
  for (size_t i = 0; i < of_ranks.size(); ++i)
    seen[i % all.size()] = std::max(seen[i % all.size()], of_ranks[i]);
  for (size_t i = 0; i < all.size(); ++i) all[i]->advance(seen[i]);
}

void Optimizer::step_unfused(double lr, double gradient_factor, const Shards* shards) {
  const detail::Bare bare;
  const Group world = shards != nullptr ? shards->mesh().world : Group();
  const Seed seed = options_.seed.with(updates);
  const auto step_of = [&](size_t i) {
    return OptimizerRule::Step{options_, lr, updates - missed[i] + 1};
  };
  std::vector<size_t> in_pieces, whole;
  for (size_t i = 0; i < states.size(); ++i) {
    if (!states[i].parameter->gradient || can_fuse(states[i])) continue;
    (states[i].rule->takes_whole ? whole : in_pieces).push_back(i);
  }
  if (!in_pieces.empty()) {
    // A user's rule may throw on one rank alone, and the others must not wait for that one.
    world.together([&] {
      for (const size_t i : in_pieces) step_in_pieces(states[i], step_of(i), gradient_factor, seed);
    });
  }
  for (size_t first = 0; first < whole.size(); first += world.size()) {
    const auto chosen =
        std::span(whole).subspan(first, std::min<size_t>(world.size(), whole.size() - first));
    std::vector<Piece> round;
    for (const size_t i : chosen) {
      round.push_back(
          widened(states[i], {0, states[i].parameter->master.count()}, gradient_factor, seed));
    }
    detail::step_whole(shards, round, [&](size_t k, const Piece& piece) {
      rule_->step(piece, step_of(chosen[k]));
    });
    for (size_t k = 0; k < round.size(); ++k) store(states[chosen[k]], 0, round[k], seed);
  }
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

void step_alone(Optimizer::State state, const OptimizerRule::Step& step) {
  const detail::Bare bare;
  if (!can_fuse(state)) return step_in_pieces(state, step, 1, step.options.seed.with(step.t));
  const Piece piece = as_stored(state);
  state.rule->fused_step({&piece, 1}, step, Tensor::zeros({2}, fp64, piece.weights.device()), 1);
}

double state_bytes(const Formats& f, const OptimizerRule& rule) {
  double bytes = f.update == UpdateRule::kahan ? double(element_bytes(carrier(f.weights))) : 0;
  for (const auto& state : rule.state) bytes += Moment::bytes_per_element(f.*state.format);
  return bytes;
}

}  // namespace guardbit
