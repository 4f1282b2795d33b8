#include "lab/diagnose/workload_subject.h"

#include "lab/diagnose/remedies.h"
#include "lab/diagnose/update_check.h"
#include "lab/telemetry/first_bad.h"
#include "lab/telemetry/recorder.h"

namespace guardbit::detail {
namespace {

// Loading and comparing cost about as much as this many tokens do.
constexpr double overhead_tokens = 512;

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
  Node node{module.path(), module.reach, {{"residual", module.reach}}};
  for (const Parameter* p : module.own_parameters()) {
    node.parameters += p->count();
    if (!p->trainable) node.roles.emplace("frozen", p->reach);
    for (const char* role : {"weights", "reduce", "grads", "moments"}) {
      if (p->trainable) node.roles.emplace(role, p->reach);
    }
  }
  for (const auto& [name, op] : trace.ops_in(node.path)) {
    node.computes |= op.output != Role::residual;
    if (op.kind == OpKind::product)
      node.roles.insert({{"matmul", node.reach}, {"accumulate", node.reach}});
    if (op.kind == OpKind::attention)
      node.roles.insert({{"attention", node.reach}, {"accumulate.attention", node.reach}});
    if (!op.inner_role.empty()) node.roles.emplace(op.inner_role, node.reach);
    if (op.reads && !is_within(*op.reads, node.path)) node.borrows_from = op.reads;
  }
  for (const Module* child : module.children()) node.children.push_back(tree_of(*child, trace));
  return node;
}

WorkloadSubject::WorkloadSubject(const Prepared& run, Device& device,
                                 const DiagnoseRequest& request, int64_t rows,
                                 const Settings& on_mesh)
    : subject{.sites = run.workload.sites,
              .has_known_parts = !run.info.has_own_model() || !run.workload.sites.empty(),
              .counts_activations = bool(run.workload.activations)},
      run_(run),
      device_(device),
      request_(request) {
  const Workload& workload = run.workload;
  const double cost = workload.flops(double(rows) * workload.mean_length + overhead_tokens);
  const int64_t count = subject.plan_passes(cost, request.batches, workload.examples / rows);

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
  subject.batches = batches_.size();
  subject.load = [this](const std::string& recipe) {
    return [this, recipe, loaded = std::shared_ptr<Loaded>()](const Trial& trial) mutable {
      if (!loaded)
        loaded = load(trial.reshuffles ? reshuffling(recipe, *trial.reshuffles) : recipe);
      return measured(trial.loss_scale ? pass(*loaded, trial) : settle(*loaded, trial.batch),
                      trial);
    };
  };
  subject.swap_with_first = [this](size_t batch) {
    std::swap(batches_[0], batches_[batch]);
    run_reference(1);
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

// The first module to round does so at random. Its format is its own, or one that is coarse enough
// to add a thousandth of the recipe's error.
std::string WorkloadSubject::reshuffling(const std::string& recipe, double error) const {
  const std::string path = trace_.first_to_round.value_or("");
  const Format own = Recipe(recipe).at(path).compute;
  const int bits = -std::ilogb(std::clamp(1e-3 * error, 0x1p-22, 0x1p-4));
  const std::string format =
      own.grid.fraction_bits <= bits ? std::string(own.name) : fmt::format("e8m{}", bits);
  return with_possible_sums(subject.model, fmt::format("{},{}{}compute={}/stochastic", recipe, path,
                                                       path.empty() ? "" : ":", format));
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
  if (!subject.judges_output)
    subject.largest_gradient = std::max(trace_.largest_gradient, of_logits);
  subject.first = {first().step, first().rows, first().tokens, first().reference};
  if (first().reference.first_nonfinite) return;

  truth_ = results();
  double squares = 0, elements = 0;
  for (const Tensor& x : truth_) {
    squares += difference(x, x).truth;
    elements += double(x.count());
  }
  const double scale = first().reference.loss_scale;
  subject.first.gradient_norm = std::sqrt(squares) / scale;
  std::vector<Sample>& samples = subject.first.samples;
  for (const Parameter* p : model().parameters()) {
    if (p->trainable && !subject.judges_output)
      samples.push_back(sample_of(*p, truth_.at(samples.size()), scale, elements));
  }
}

Outcome WorkloadSubject::pass(Loaded& loaded, const Trial& trial, const Observer& watcher) {
  subject.begin_pass(request_);
  Batch& batch = batches_[trial.batch];
  BadValueWatch watch(loaded.shards.mesh().tensor);
  Outcome outcome{.loss_scale = subject.judges_output ? 1 : *trial.loss_scale};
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
    subject.judges_output = true;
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
  for (int64_t j = 0; subject.judges_output && j < std::ssize(batch.parts); ++j) {
    const Context context(loaded.recipe, seed.with(j), {probe.observer(j)});
    const Tape tape;  // Without one, the model would take this for an evaluation.
    outputs_.push_back(batch.parts[j].loss(1).total.clone());
  }
  if (subject.judges_output) return NAN;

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
  if (subject.judges_output) return outputs_;
  Tensors gradients;
  for (const Parameter* p : model().parameters()) {
    if (p->trainable)
      gradients.push_back(p->gradient ? p->gradient : Tensor::zeros({p->count()}, fp32));
  }
  return gradients;
}

Outcome WorkloadSubject::settle(Loaded& loaded, size_t batch,
                                const std::function<Observer(double)>& watcher_at) {
  LossScaler scaler(loaded.recipe.loss_scaling());
  if (run_.checkpoint && scaler.dynamic && run_.checkpoint->scaler().dynamic) {
    scaler.scale = run_.checkpoint->scaler().scale;
  }
  return detail::settle(scaler, [&](double scale) {
    return pass(loaded, {batch, scale}, watcher_at ? watcher_at(scale) : Observer());
  });
}

// Adds the errors of the last pass.
Outcome WorkloadSubject::measured(Outcome outcome, const Trial& trial) const {
  if (outcome.first_nonfinite || truth_.empty()) return outcome;
  const Tensors found = results();
  if (trial.batch != 0 || trial.rounding_seed != 0)
    outcome.compare(found, batches_[trial.batch].sketches, trial.rounding_seed != 0);
  if (trial.batch != 0) return outcome;
  const double factor = first().reference.loss_scale / outcome.loss_scale;
  std::vector<Difference> exact;
  exact.reserve(found.size());
  for (size_t i = 0; i < found.size(); ++i)
    exact.push_back(difference(found[i], truth_.at(i), factor));
  outcome.measure(exact);
  return outcome;
}

Examination WorkloadSubject::examine(const std::string& recipe, double loss_scale) {
  const std::shared_ptr<Loaded> loaded = load(recipe);
  ErrorMap map(trace_, subject.first.gradient_norm, loss_scale);
  Recorder recorder(model(), loaded->shards, true);
  const Outcome outcome = pass(*loaded, {0, loss_scale}, [&](const Event& event) {
    map.see(event);
    recorder.see(event);
  });
  recorder.see_parameters();
  return {measured(outcome, {}), map.errors(outcome.first_nonfinite, run_.workload.blocks),
          outcome.first_nonfinite ? 0 : map.reduction_error(model()), recorder.gather()};
}

}  // namespace guardbit::detail
