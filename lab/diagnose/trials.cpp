#include "lab/diagnose/trials.h"

#include <algorithm>
#include <numeric>

#include "lab/telemetry/first_bad.h"
#include "lab/telemetry/recorder.h"
#include "lab/telemetry/rerun.h"

namespace guardbit::detail {
namespace {

// What a search may spend, in floating-point operations rather than seconds, so that the answer is
// the same on every machine. Loading and comparing cost about as much as `overhead_tokens` do.
constexpr double budget = 1.2e13, overhead_tokens = 512;
constexpr double fewest_passes = 12, most_passes = 400;

// Past this many bytes of saved activations, the reference runs each block again instead.
constexpr double most_activations = 1e9;

// Nothing after the first bad value is worth computing.
struct WentBad {};

// Adding this share of the error at one early op changes how nearly every later value is rounded.
constexpr double nudge = 1e-3;

}  // namespace

Loaded::Loaded(Transformer& model, Recipe text, Device& device)
    : recipe(std::move(text)), shards(model, sharding_plan(model), recipe, device), model_(model) {}

Loaded::~Loaded() {
  for (Parameter* p : model_.parameters()) {
    p->value = p->master = p->value_shard = p->remainder = p->gradient = {};
  }
}

Trials::Trials(const Prepared& run, Device& device, const DiagnoseRequest& request, int64_t rows)
    : run_(run),
      model_(*run.assembly.model),
      device_(device),
      request_(request),
      reference_(request.reference) {
  const Settings& s = run.info.settings;
  const double inputs = double(rows) * double(run.data.tokens()) / double(run.data.size());
  double parameters = 0;
  for (const Parameter* p : model_.parameters()) parameters += double(p->count());
  const double cost = 6 * parameters * (inputs + overhead_tokens);
  affordable_ = int64_t(std::clamp(budget / cost, fewest_passes, most_passes));

  // A batch that repeats the rows of another would confirm nothing.
  const int64_t count = std::min(request.batches.value_or(affordable_ < 40 ? 3 : 4),
                                 std::max<int64_t>(1, run.data.size() / rows));
  affordable_ = affordable_ * std::max<int64_t>(1, count / 2) + 2 * (count - 1);
  Order order = example_order(run);
  for (int64_t i = 0; i < count; ++i) {
    const int64_t first = run.progress.position + i * rows;
    Batch& batch = batches_.emplace_back(
        Batch{.parts = micro_batches(run.data, order.take(first, first + rows), *s.micro_batch),
              .step = run.progress.step + i + 1,
              .rows = rows,
              .seed = step_seed(s, run.progress.step + i)});
    for (const MicroBatch& part : batch.parts) batch.tokens += part.counted();
  }
  run_reference(batches_.size());
  // With no finite reference, another batch has nothing to say about a recipe.
  const auto has_none = [](const Batch& b) { return b.reference.first_nonfinite.has_value(); };
  batches_.erase(std::remove_if(batches_.begin() + 1, batches_.end(), has_none), batches_.end());
}

// Batch 0 comes last, so that the gradient that is kept whole never lies beside another.
void Trials::run_reference(size_t batches) {
  const Settings& s = run_.info.settings;
  Settings lean = s;
  Plan plan = make_plan(run_.assembly, reference_, lean, run_.data.longest());
  if (plan.memory.activations > most_activations) {
    lean.recompute = true;
    plan = make_plan(run_.assembly, reference_, lean, run_.data.longest());
  }
  plan.memory.moments = 0;
  require_fit(plan, lean, device_);
  truth_.clear();
  for (Module* block : model_.blocks()) block->recompute = lean.recompute;
  Loaded loaded(model_, reference_, device_);
  const std::function<Watcher(double)> tracing = [&](double scale) {
    trace_ = {};
    return [this, scale](const Event& event, const MicroBatch& batch) {
      trace_.see(event, batch, model_.config().head_size, scale);
    };
  };
  for (size_t i = batches; i-- > 0;) {
    Batch& batch = batches_[i];
    batch.reference = settle(loaded, batch, i == 0 ? tracing : nullptr);
    for (const Parameter* p : model_.parameters()) {
      if (p->gradient) batch.sketches[p] = Sketch(p->gradient, 1 / batch.reference.loss_scale);
    }
  }
  for (Module* block : model_.blocks()) block->recompute = s.recompute;
  if (reference().first_nonfinite) return;

  double squares = 0;
  for (const Parameter* p : model_.parameters()) {
    if (!p->gradient) continue;
    truth_[p] = p->gradient;
    squares += difference(p->gradient, p->gradient).truth;
  }
  gradient_norm_ = std::sqrt(squares) / reference().loss_scale;
}

void Trials::focus_on(size_t batch) {
  std::swap(batches_[0], batches_[batch]);
  batches_[0].outcomes.clear();
  run_reference(1);
}

Outcome Trials::pass(Loaded& loaded, const Batch& batch, double scale, Seed seed,
                     const Watcher& watcher) {
  ++passes_;
  if (request_.on_progress) request_.on_progress(fmt::format("pass {}: {}", passes_, purpose_));
  BadValueWatch watch(model_, loaded.shards, batch.parts);
  Outcome outcome{.loss_scale = scale};
  double loss_sum = 0;
  const auto observer = [&](int64_t j) {
    return [&, j](const Event& event) {
      if (request_.should_stop && request_.should_stop()) throw Stopped{};
      if (watch.see(event, j)) throw WentBad{};
      if (!outcome.near_limit) outcome.near_limit = watch.near_limit(event, j);
      if (is_head(event) && event.pass == Pass::forward) {
        for (const double loss : event.results[1].to_vector<double>()) loss_sum += loss;
      }
      if (watcher) watcher(event, batch.parts[j]);
    };
  };
  try {
    find_gradients(model_, loaded.recipe, loaded.shards, batch.parts, seed, scale, {observer});
    outcome.loss = loss_sum / double(batch.tokens);
    watch.see_gradients();
  } catch (const WentBad&) {
    loaded.shards.clear_gradients();
  }
  outcome.first_nonfinite = watch.found();
  if (outcome.first_nonfinite) {
    outcome.first_nonfinite->step = batch.step;
    outcome.first_nonfinite->loss_scale = scale;
  }
  return outcome;
}

Outcome Trials::settle(Loaded& loaded, const Batch& batch,
                       const std::function<Watcher(double)>& watcher_at) {
  LossScaler scaler(loaded.recipe.loss_scaling());
  if (run_.checkpoint && scaler.dynamic && run_.checkpoint->scaler().dynamic) {
    scaler.scale = run_.checkpoint->scaler().scale;
  }
  for (;;) {
    Outcome outcome = pass(loaded, batch, scaler.scale, batch.seed,
                           watcher_at ? watcher_at(scaler.scale) : Watcher());
    const std::optional<NonFinite>& bad = outcome.first_nonfinite;
    if (!bad || bad->pass == "forward" || !scaler.can_back_off()) return outcome;
    // Gradients are proportional to the scale, so scales that must overflow too are not run.
    double excess = bad->magnitude.value_or(0) / bad->limit;
    do {
      scaler.update(true);
      excess /= 2;
    } while (excess > 1.01 && scaler.can_back_off());
  }
}

void Trials::measure_error(Outcome& outcome, const Batch& batch) const {
  if (outcome.first_nonfinite || truth_.empty()) return;
  Difference all;
  std::vector<double> each;
  for (const Parameter* p : model_.parameters()) {
    if (!p->gradient) continue;
    const Difference own =
        &batch == batches_.data()
            ? difference(p->gradient, truth_.at(p), reference().loss_scale / outcome.loss_scale)
            : Sketch(p->gradient, 1 / outcome.loss_scale).from(batch.sketches.at(p));
    all += own;
    if (own.truth > 0) each.push_back(own.relative());
  }
  std::sort(each.begin(), each.end());
  outcome.error = all.relative();
  outcome.typical_error = each.empty() ? 0 : each[each.size() / 2];
}

const Outcome& Trials::first_over(const std::string& recipe, const std::vector<size_t>& batches,
                                  double tolerance) {
  std::optional<Loaded> loaded;
  for (const size_t i : batches) {
    Batch& batch = batches_[i];
    if (!batch.outcomes.contains(recipe)) {
      if (!loaded) loaded.emplace(model_, Recipe(recipe), device_);
      Outcome outcome = settle(*loaded, batch);
      measure_error(outcome, batch);
      batch.outcomes[recipe] = std::move(outcome);
    }
    // Under an infinite tolerance an overflow's excess is NaN, and so no batch is over.
    if (batch.outcomes[recipe].excess(tolerance) > 1) return batch.outcomes[recipe];
  }
  return batches_[batches[0]].outcomes[recipe];
}

std::vector<Outcome> Trials::run_all(const std::string& recipe) {
  std::vector<size_t> all(batches_.size());
  std::iota(all.begin(), all.end(), 0);
  first_over(recipe, all, INFINITY);
  std::vector<Outcome> outcomes;
  outcomes.reserve(all.size());
  for (const Batch& batch : batches_) outcomes.push_back(batch.outcomes.at(recipe));
  return outcomes;
}

// The first block's first norm rounds at random, in its own format or in one that is just coarse
// enough to matter.
double Trials::reshuffled_error(const std::string& recipe, int draw) {
  const Outcome& plain = run(recipe);
  const std::string& path = model_.blocks()[0]->children()[0]->path();
  const Format own = Recipe(recipe).at(path).compute;
  const int bits = -std::ilogb(std::clamp(nudge * plain.error, 0x1p-22, 0x1p-4));
  const std::string format =
      own.grid.fraction_bits <= bits ? std::string(own.name) : fmt::format("e8m{}", bits);
  Loaded loaded(model_, Recipe(fmt::format("{},{}:compute={}/stochastic", recipe, path, format)),
                device_);
  Outcome outcome =
      pass(loaded, batches_[0], plain.loss_scale, batches_[0].seed.with_rounding(draw + 1));
  measure_error(outcome, batches_[0]);
  return outcome.error;
}

Examination Trials::examine(const std::string& recipe) {
  const LossScaling scaling = Recipe(recipe).loss_scaling();
  const double scale = scaling.dynamic ? run(recipe).loss_scale : scaling.initial;
  Batch& batch = batches_[0];
  Loaded loaded(model_, Recipe(recipe), device_);
  ErrorMap map(model_, trace_, gradient_norm_, scale);
  Recorder recorder(model_, loaded.shards, true);
  Outcome outcome =
      pass(loaded, batch, scale, batch.seed, [&](const Event& event, const MicroBatch&) {
        map.see(event);
        recorder.see(event);
      });
  if (!outcome.first_nonfinite) map.see_gradients();
  recorder.see_parameters();
  measure_error(outcome, batch);
  batch.outcomes[recipe] = outcome;
  return {std::move(outcome), std::move(map), recorder.gather()};
}

// Of the whole gradient. Empty if the pass overflows.
Sketch Trials::sketch(const Recipe& recipe, double scale, Seed seed) {
  Loaded loaded(model_, recipe, device_);
  Sketch whole;
  if (pass(loaded, batches_[0], scale, seed).first_nonfinite) return whole;
  for (const Parameter* p : model_.parameters()) {
    if (p->gradient) whole.append(Sketch(p->gradient, 1 / scale));
  }
  return whole;
}

std::pair<double, double> Trials::bias_and_noise(const std::string& recipe) {
  const double scale = run(recipe).loss_scale;
  Sketch truth;
  for (const Parameter* p : model_.parameters()) {
    if (truth_.contains(p)) truth.append(batches_[0].sketches.at(p));
  }
  Sketch sum;
  double draws = 0, squares = 0;
  for (int64_t draw = 0; draw < std::clamp<int64_t>(affordable_ / 8, 4, 16); ++draw) {
    Sketch error = sketch(Recipe(recipe), scale, batches_[0].seed.with_rounding(draw + 1));
    if (error.squared_norm() == 0) continue;
    error.add(truth, -1);
    sum.add(error);
    squares += error.squared_norm();
    ++draws;
  }
  if (draws < 2 || gradient_norm_ == 0) return {NAN, NAN};
  // The mean of n draws still holds 1/n of their variance.
  const double mean = sum.squared_norm() / (draws * draws);
  const double variance = std::max(0.0, (squares - draws * mean) / (draws - 1));
  return {std::sqrt(std::max(0.0, mean - variance / draws)) / gradient_norm_,
          std::sqrt(variance) / gradient_norm_};
}

}  // namespace guardbit::detail
