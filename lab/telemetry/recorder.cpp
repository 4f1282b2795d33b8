#include "lab/telemetry/recorder.h"

#include <algorithm>

#include "engine/formats/quantise.h"
#include "lab/telemetry/measure.h"
#include "lab/telemetry/records.h"
#include "train/warnings.h"

namespace guardbit::detail {
namespace {

// Erased updates are counted on this many units of each tensor, so that no weight is held twice.
constexpr int64_t recorded_units = 16;

// With more zeros than this share, the op is run again wide to count how many were flushed.
constexpr double few_zeros = 1.0 / 64;

std::string key_of(const TensorStats& s) {
  return fmt::format("{} {} {} {}", s.module, s.op, s.kind, s.format);
}

double zeros_in(const Tensor& x) { return measure(x, x.format()).zero; }

// `rounded` was made from `exact` element by element.
TensorStats measure_rounding(const Tensor& rounded, const Format& format, const Tensor& exact) {
  TensorStats stats = measure(rounded, format);
  if (stats.zero > 0) stats.flushed = std::max(0.0, stats.zero - zeros_in(exact));
  return stats;
}

// If a tensor has subnormal values, its zeros were probably small values too, which rounding
// flushed.
void guess_flushed(TensorStats& stats) { stats.flushed = stats.subnormal > 0 ? stats.zero : 0; }

}  // namespace

Recorder::Recorder(Module& model, const Shards& shards, bool with_frozen)
    : shards_(shards), with_frozen_(with_frozen && shards.mesh().data.rank() == 0) {
  for (const Parameter* p : model.parameters()) {
    if (p->trainable) trained_.push_back(p);
  }
  erased_.resize(2 * trained_.size());
}

// A tensor that is whole on every rank of a tensor-parallel group is counted by the first.
bool Recorder::is_own(const Event& event, bool on_input_side) const {
  return shards_.mesh().tensor.rank() == 0 ||
         (on_input_side ? event.call.split_of(0) : event.call.split);
}

bool Recorder::is_own(const Parameter& p) const {
  return shards_.mesh().tensor.rank() == 0 || shards_.placement(p).cut.parts > 1;
}

void Recorder::add(std::string_view module, std::string_view op, std::string_view kind,
                   TensorStats stats) {
  stats.module = module;
  stats.op = op;
  stats.kind = kind;
  const auto [place, fresh] = places_.try_emplace(key_of(stats), rows_.size());
  if (!fresh) return merge(rows_[place->second], stats);
  rows_.push_back(std::move(stats));
}

void Recorder::see(const Event& event) {
  if (event.op.kind == OpKind::view) return;
  for (size_t i = 0; with_frozen_ && event.pass == Pass::forward && i < event.call.owners.size();
       ++i) {
    const Parameter* p = event.call.owners[i];
    if (p == nullptr || p->trainable || !is_own(*p) || !frozen_seen_.insert(p).second) continue;
    const Tensor& input = event.call.inputs[i];
    TensorStats stats = measure(input, input.format());
    guess_flushed(stats);
    if (is_scaled(input.format())) stats.flushed = stats.zero;
    add(p->module, p->name_in_module(), "weight", std::move(stats));
  }
  if (event.op.kind == OpKind::product && !event.op.is_loss) see_operand(event);
  if (event.pass == Pass::backward) see_contributions(event);
  if (event.pass == Pass::backward || !event.op.is_loss) see_results(event);
}

void Recorder::see_results(const Event& event) {
  const Call& call = event.call;
  const bool forward = event.pass == Pass::forward, is_cast = event.op.kind == OpKind::cast;
  std::vector<std::pair<size_t, TensorStats>> found;
  std::vector<std::optional<Format>> wanted(call.wanted.size());
  bool unsure = false;
  for (size_t i = 0; i < (forward ? 1 : event.results.size()); ++i) {
    const Tensor& x = event.results[i];
    if (!x || (!forward && call.owners[i] != nullptr)) continue;
    wanted[i] = call.wanted[i];
    // A gradient that is handed on as it came has been measured where it was made.
    if (!forward && x.id() == call.dy.id()) continue;
    TensorStats& stats = found.emplace_back(i, measure(x, x.format())).second;
    guess_flushed(stats);
    // Every term that reaches a loss counts, so none of its gradients is truly zero.
    if (event.op.is_loss) stats.flushed = stats.zero;
    unsure |= !event.op.is_loss && stats.zero > few_zeros &&
              (has_short_range(x.format()) || stats.subnormal > 0);
  }
  if (event.op.kind == OpKind::product && !event.op.is_loss)
    unsure = shards_.mesh().tensor.any(unsure);
  if (unsure) {
    Call wide = widened(event, call, call.formats.wide());
    for (size_t i = 0; i < wanted.size(); ++i) {
      if (!wanted[i]) wide.wanted[i].reset();
    }
    const Tensors exact = rerun(event, wide);
    for (auto& [i, stats] : found) stats.flushed = std::max(0.0, stats.zero - zeros_in(exact[i]));
  }
  if (!is_own(event, !forward || is_cast)) return;
  for (auto& [i, stats] : found) {
    add(event.scope, event.op.name, forward ? "activation" : "gradient", std::move(stats));
  }
}

void Recorder::see_operand(const Event& event) {
  const Call& call = event.call;
  const bool forward = event.pass == Pass::forward;
  const Tensor& x = forward ? call.inputs[0] : call.dy;
  const Format& format =
      forward ? call.formats.matmul.forward_input : call.formats.matmul.dgrad_grad;
  // With outliers set aside, an operand is two tensors in two formats.
  if (format.transform.outliers > 0) return;
  if ((!is_scaled(format) && holds(format, x.format())) || !is_own(event, forward)) return;
  add(event.scope, event.op.name, forward ? "operand" : "gradient_operand",
      measure_rounding(rounded(x, format, call.seed), format, x));
}

void Recorder::see_contributions(const Event& event) {
  const std::vector<const Parameter*>& owners = event.call.owners;
  for (size_t i = 0; i < event.results.size(); ++i) {
    const Tensor& wide = event.results[i];
    if (!wide || owners[i] == nullptr) continue;
    const Formats& f = owners[i]->formats;
    if (!has_short_range(f.reduce) && !has_short_range(f.grads)) continue;
    auto& [count, flushed] = contributions_[owners[i]];
    count += wide.count();
    flushed += measure_rounding(wide.to(f.reduce).to(f.grads), f.grads, wide).flushed *
               double(wide.count());
  }
}

std::vector<double> Recorder::sample_of(const Parameter& p, const Source& shard) const {
  return sample(shard, shards_.range(p), shards_.placement(p).cut.count(), recorded_units);
}

void Recorder::see_parameters() {
  for (const Parameter* p : trained_) {
    Before& before = before_.emplace_back();
    if (!is_own(*p)) continue;
    const std::string &module = p->module, name = p->name_in_module();
    add(module, name, "weight",
        p->value_shard ? measure_rounding(p->value_shard, p->value_shard.format(), p->master)
                       : measure(p->master, p->master.format()));
    if (!p->gradient) continue;
    TensorStats stats = measure(p->gradient, p->gradient.format());
    if (const auto found = contributions_.find(p); found != contributions_.end()) {
      stats.flushed = std::min(stats.zero, found->second.second / double(found->second.first));
    }
    add(module, name, "weight_gradient", std::move(stats));
    before = {sample_of(*p, weights_of(*p)), sample_of(*p, slices_of(p->gradient))};
  }
}

void Recorder::see_update() {
  for (size_t i = 0; i < trained_.size(); ++i) {
    const auto& [weights, gradient] = before_[i];
    if (weights.empty()) continue;
    const std::vector<double> after = sample_of(*trained_[i], weights_of(*trained_[i]));
    for (size_t j = 0; j < after.size(); ++j) {
      erased_[2 * i] += gradient[j] != 0 && after[j] == weights[j];
      erased_[2 * i + 1] += gradient[j] != 0;
    }
  }
}

std::vector<TensorStats> Recorder::gather() {
  const Group& world = shards_.mesh().world;
  const std::vector<double> counts = world.gather(erased_);
  for (const TensorStats& s : from_other_ranks(world, rows_)) add(s.module, s.op, s.kind, s);
  if (!shards_.mesh().leads()) return {};
  for (size_t i = 0; i < trained_.size(); ++i) {
    double erased = 0, all = 0;
    for (size_t at = 2 * i; at < counts.size(); at += erased_.size()) {
      erased += counts[at];
      all += counts[at + 1];
    }
    if (all == 0) continue;
    const std::string &module = trained_[i]->module, name = trained_[i]->name_in_module();
    const std::string format(trained_[i]->value_format().name);
    rows_[places_.at(key_of({module, name, "weight", format}))].erased = erased / all;
  }
  return std::move(rows_);
}

}  // namespace guardbit::detail
