#include "lab/diagnose/workload_subject.h"

#include "lab/telemetry/first_bad.h"
#include "lab/telemetry/recorder.h"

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
struct IsNoLoss {};

// While it lives, this thread's discrete choices are added to `choices`, or else taken from there.
class Choosing {
 public:
  Choosing(std::vector<std::vector<int32_t>>& choices, bool records) {
    if (records) choices.clear();
    ambient().on_choice = [this, &choices, records](std::vector<int32_t>& own, int64_t k) {
      if (records) choices.push_back(own);
      if (next_ >= choices.size() || choices[next_].size() != own.size()) return;
      const std::vector<int32_t>& given = choices[next_++];
      for (int64_t at = 0; at < std::ssize(own); at += k, ++rows_) {
        flips_ += !std::is_permutation(&own[at], &own[at] + k, &given[at]);
      }
      own = given;
    };
  }
  ~Choosing() { ambient().on_choice = nullptr; }
  Choosing(const Choosing&) = delete;
  Choosing& operator=(const Choosing&) = delete;

  std::optional<double> flipped() const {
    return rows_ > 0 ? std::optional(flips_ / rows_) : std::nullopt;
  }

 private:
  size_t next_ = 0;
  double rows_ = 0, flips_ = 0;
};

}  // namespace

Loaded::Loaded(const Workload& workload, Recipe text, Device& device, bool recompute)
    : recipe(std::move(text)),
      shards(*workload.model, workload.sharding, recipe, device),
      model_(*workload.model) {
  for (Module* block : workload.blocks) block->recompute = recompute;
}

Loaded::~Loaded() {
  for (Parameter* p : model_.parameters()) {
    p->value = p->master = p->value_shard = p->remainder = p->gradient = {};
  }
}

Node tree_of(const Module& module, const Trace& trace) {
  Node node{module.path(), module.reach};
  for (const Parameter* p : module.own_parameters()) {
    node.parameters += p->count();
    if (!p->trainable) node.roles.emplace("frozen", p->reach);
    for (const char* role : {"weights", "reduce", "grads", "moments"}) {
      if (p->trainable) node.roles.emplace(role, p->reach);
    }
  }
  for (const auto& [name, op] : trace.ops_in(node.path)) {
    node.computes |= op.output != Role::residual;
    if (op.is_product) node.roles.insert({{"matmul", node.reach}, {"accumulate", node.reach}});
    if (!op.inner_role.empty()) node.roles.emplace(op.inner_role, node.reach);
    if (op.reads && !is_within(*op.reads, node.path)) node.borrows_from = op.reads;
  }
  for (const Module* child : module.children()) node.children.push_back(tree_of(*child, trace));
  return node;
}

WorkloadSubject::WorkloadSubject(const Prepared& run, Device& device,
                                 const DiagnoseRequest& request, int64_t rows,
                                 const Settings& on_mesh)
    : subject{.sites = run.workload.sites, .purpose = "the reference"},
      run_(run),
      device_(device),
      request_(request) {
  const Workload& workload = run.workload;
  const double cost = workload.flops(double(rows) * workload.mean_length + overhead_tokens);
  const auto affordable = int64_t(std::clamp(budget / cost, fewest_passes, most_passes));
  // A batch that repeats the rows of another would confirm nothing.
  const int64_t count = std::min(request.batches.value_or(affordable < 40 ? 3 : 4),
                                 std::max<int64_t>(1, workload.examples / rows));
  subject.affordable_passes = affordable * std::max<int64_t>(1, count / 2) + 2 * (count - 1);

  Order order = example_order(run);
  for (int64_t i = 0; i < count; ++i) {
    Batch& batch = batches_.emplace_back(
        Batch{.parts = batches_at(run, order, run.progress.position + i * rows, rows),
              .step = run.progress.step + i + 1,
              .rows = rows,
              .seed = step_seed(run.info.settings, run.progress.step + i)});
    for (const MicroBatch& part : batch.parts) batch.tokens += part.counted;
  }
  run_reference(batches_.size());
  // With no finite reference, another batch has nothing to say about a recipe.
  const auto has_none = [](const Batch& b) { return b.reference.first_nonfinite.has_value(); };
  batches_.erase(std::remove_if(batches_.begin() + 1, batches_.end(), has_none), batches_.end());

  subject.model = tree_of(model(), trace_);
  subject.first_to_round = trace_.first_to_round.value_or("");
  subject.batches = batches_.size();
  subject.load = [this](const std::string& recipe) {
    return [this, loaded = load(recipe)](const Trial& trial) {
      return measured(trial.loss_scale ? pass(*loaded, trial) : settle(*loaded, trial.batch),
                      trial.batch);
    };
  };
  subject.examine = std::bind_front(&WorkloadSubject::examine, this);
  subject.bytes = [&workload, on_mesh](const std::string& recipe) {
    return make_plan(workload, Recipe(recipe), on_mesh).memory.total();
  };
}

std::shared_ptr<Loaded> WorkloadSubject::load(const std::string& recipe) const {
  return std::make_shared<Loaded>(run_.workload, Recipe(recipe), device_,
                                  run_.info.settings.recompute);
}

// Batch 0 comes last, so that the gradient that is kept whole never lies beside another.
void WorkloadSubject::run_reference(size_t batches) {
  const Recipe recipe(request_.reference);
  Settings lean = run_.info.settings;
  lean.recompute |= make_plan(run_.workload, recipe, lean).memory.activations > most_activations;
  Plan plan = make_plan(run_.workload, recipe, lean);
  plan.memory.moments = 0;
  require_fit(plan, lean, device_);

  truth_.clear();
  Loaded loaded(run_.workload, recipe, device_, lean.recompute);
  is_reference_ = true;
  for (size_t i = batches; i-- > 0;) {
    Batch& batch = batches_[i];
    batch.reference = settle(loaded, i, [&](double scale) {
      trace_.forget_values();
      return [&, scale](const Event& event) {
        trace_.see_op(event);
        if (i == 0) trace_.see_values(event, scale);
      };
    });
    batch.sketches.clear();
    if (batch.reference.first_nonfinite) continue;
    for (const Tensor& x : results())
      batch.sketches.emplace_back(x, 1 / batch.reference.loss_scale);
  }
  is_reference_ = false;
  const double of_logits = trace_.hides_logits ? 1 / double(first().tokens) : 0;
  if (!judges_output_) subject.largest_gradient = std::max(trace_.largest_gradient, of_logits);
  if (first().reference.first_nonfinite) return;

  truth_ = results();
  double squares = 0;
  for (const Tensor& x : truth_) squares += difference(x, x).truth;
  gradient_norm_ = std::sqrt(squares) / first().reference.loss_scale;
}

void WorkloadSubject::swap_with_first(size_t batch) {
  std::swap(batches_[0], batches_[batch]);
  run_reference(1);
}

Outcome WorkloadSubject::pass(Loaded& loaded, const Trial& trial, const Observer& watcher) {
  ++subject.passes;
  if (request_.on_progress)
    request_.on_progress(fmt::format("pass {}: {}", subject.passes, subject.purpose));
  Batch& batch = batches_[trial.batch];
  BadValueWatch watch(loaded.shards.mesh().tensor);
  Outcome outcome{.loss_scale = judges_output_ ? 1 : *trial.loss_scale};
  const auto observer = [&](int64_t j) {
    return [&, j](const Event& event) {
      if (request_.should_stop && request_.should_stop()) throw Stopped{};
      if (watch.see(event, j)) throw WentBad{};
      if (!outcome.near_limit) outcome.near_limit = near_limit(event);
      if (watcher) watcher(event);
    };
  };
  try {
    const Choosing choosing(batch.choices, is_reference_);
    outcome.loss = run_parts(loaded, trial, {observer});
    outcome.flipped = choosing.flipped();
    watch.see_gradients(model());
  } catch (const WentBad&) {
    loaded.shards.clear_gradients();
  } catch (const IsNoLoss&) {
    judges_output_ = true;
    loaded.shards.clear_gradients();
    return pass(loaded, trial, watcher);
  }
  outcome.first_nonfinite = watch.found();
  if (outcome.first_nonfinite) {
    outcome.first_nonfinite->step = batch.step;
    outcome.first_nonfinite->loss_scale = outcome.loss_scale;
  }
  return outcome;
}

// Returns the mean loss, if there is one.
double WorkloadSubject::run_parts(Loaded& loaded, const Trial& trial, const StepProbe& probe) {
  const Batch& batch = batches_[trial.batch];
  const Seed seed = batch.seed.with_rounding(trial.rounding_seed);
  outputs_.clear();
  for (int64_t j = 0; judges_output_ && j < std::ssize(batch.parts); ++j) {
    const Context context(loaded.recipe, seed.with(j), {probe.observer(j)});
    const Tape tape;  // Without one, the model would take this for an evaluation.
    outputs_.push_back(batch.parts[j].loss(1).total.clone());
  }
  if (judges_output_) return NAN;

  double loss_sum = 0;
  std::vector<MicroBatch> parts = batch.parts;
  for (MicroBatch& part : parts) {
    part.loss = [&, run = std::move(part.loss)](double weight) {
      Loss loss = run(weight);
      if (loss.total.count() != 1) {
        if (is_reference_) throw IsNoLoss{};
        return loss;
      }
      for (const double term : loss.per_token.to_vector<double>()) loss_sum += term;
      return loss;
    };
  }
  find_gradients(loaded.recipe, loaded.shards, parts, seed, *trial.loss_scale, probe);
  return loss_sum / double(batch.tokens);
}

Tensors WorkloadSubject::results() const {
  if (judges_output_) return outputs_;
  Tensors gradients;
  for (const Parameter* p : model().parameters()) {
    if (p->trainable)
      gradients.push_back(p->gradient ? p->gradient : Tensor::zeros({p->count()}, fp32));
  }
  return gradients;
}

// Runs passes until the loss scale is one that training would keep.
Outcome WorkloadSubject::settle(Loaded& loaded, size_t batch,
                                const std::function<Observer(double)>& watcher_at) {
  LossScaler scaler(loaded.recipe.loss_scaling());
  if (run_.checkpoint && scaler.dynamic && run_.checkpoint->scaler().dynamic) {
    scaler.scale = run_.checkpoint->scaler().scale;
  }
  for (;;) {
    Outcome outcome =
        pass(loaded, {batch, scaler.scale}, watcher_at ? watcher_at(scaler.scale) : Observer());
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

// Adds the errors of the last pass.
Outcome WorkloadSubject::measured(Outcome outcome, size_t batch) const {
  if (outcome.first_nonfinite || truth_.empty()) return outcome;
  Difference all;
  std::vector<double> each;
  const Tensors found = results();
  for (size_t i = 0; i < found.size(); ++i) {
    const Difference own =
        batch == 0
            ? difference(found[i], truth_.at(i), first().reference.loss_scale / outcome.loss_scale)
            : Sketch(found[i], 1 / outcome.loss_scale).from(batches_[batch].sketches.at(i));
    all += own;
    if (own.truth > 0) each.push_back(own.relative());
  }
  std::sort(each.begin(), each.end());
  outcome.error = all.relative();
  outcome.typical_error = each.empty() ? 0 : each[each.size() / 2];
  return outcome;
}

Examination WorkloadSubject::examine(const std::string& recipe, double loss_scale) {
  const std::shared_ptr<Loaded> loaded = load(recipe);
  ErrorMap map(trace_, gradient_norm_, loss_scale);
  Recorder recorder(model(), loaded->shards, true);
  const Outcome outcome = pass(*loaded, {0, loss_scale}, [&](const Event& event) {
    map.see(event);
    recorder.see(event);
  });
  recorder.see_parameters();
  return {measured(outcome, 0), map.errors(outcome.first_nonfinite, run_.workload.blocks),
          outcome.first_nonfinite ? 0 : map.reduction_error(model()), recorder.gather()};
}

std::pair<double, double> WorkloadSubject::bias_and_noise(const std::string& recipe,
                                                          double loss_scale) {
  const std::shared_ptr<Loaded> loaded = load(recipe);
  Sketch sum;
  double draws = 0, squares = 0;
  for (int64_t draw = 1; draw <= std::clamp<int64_t>(subject.affordable_passes / 8, 4, 16);
       ++draw) {
    if (pass(*loaded, {0, loss_scale, uint64_t(draw)}).first_nonfinite) continue;
    Sketch error, truth;
    for (const Tensor& x : results()) error.append(Sketch(x, 1 / loss_scale));
    for (const Sketch& sketch : first().sketches) truth.append(sketch);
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
