// A Python module as a workload, for the commands and for the optimizer.

#include "python/hosting.h"
#include "python/tree.h"

namespace guardbit::python {
namespace {

// What the engine has thrown to end a pass early, while it travels through Python's frames.
thread_local std::exception_ptr passing;

// A model, its data and its loss. guardbit/nn/_job.py fills it in.
struct Job {
  std::string name;
  std::vector<Tree::Part> parts;
  // The modules that are recomputed, and those that are gathered one at a time.
  std::vector<std::string> blocks, stages;
  int64_t examples = 0, held_out = 0;
  InputHashes hashes;
  std::function<Tensor(std::shared_ptr<Tree>, Tensors parameters, int64_t example,
                       bool is_training)>
      loss;
  // Called as each run begins.
  std::function<void()> on_open;
  // Optional. It is given each trained parameter by its place among all.
  std::function<void(size_t, Tensor)> on_trained;
};

Loss loss_of(const Job& job, const std::shared_ptr<Tree>& tree, int64_t example, double weight) {
  Tensors values;
  for (const Parameter* p : tree->parameters()) values.push_back(p->value);
  Tensor result;
  try {
    result = job.loss(tree, std::move(values), example, detail::ambient().tape != nullptr);
  } catch (const nb::python_error&) {
    if (!passing) throw;
  }
  if (passing) std::rethrow_exception(std::exchange(passing, {}));
  return result.count() == 1 ? as_loss(result, weight) : Loss{result};
}

// Runs one example to see in what order forward enters the stages. One can take a turn only if it
// is entered in one stretch, calls no other, and has weights that nothing else reads.
std::vector<size_t> find_turns(const Workload& w) {
  const std::vector<ShardingPlan::Stage>& stages = w.sharding.stages;
  std::vector<size_t> turns, open, staying;
  for (size_t i = 0; i < stages.size(); ++i) {
    stages[i].module->on_enter = [&, i](Pass) {
      staying.insert(staying.end(), open.begin(), open.end());
      open.push_back(i);
      if (turns.empty() || turns.back() != i)
        (std::ranges::count(turns, i) > 0 ? staying : turns).push_back(i);
    };
    stages[i].module->on_exit = [&](Pass) { open.pop_back(); };
  }
  const Observer note_readers = [&](const Event& event) {
    for (const Parameter* p : event.call.owners) {
      for (size_t i = 0; p != nullptr && i < stages.size(); ++i) {
        if (is_within(p->module, stages[i].module->path()) && (open.empty() || open.back() != i))
          staying.push_back(i);
      }
    }
  };
  for (Parameter* p : w.model->parameters()) {
    p->value = p->source(0, p->count()).reshaped(p->shape);
    p->value.set_owner(p);
  }
  {
    const Recipe recipe("fp32");
    const Context context(recipe, {}, {note_readers});
    const Tape tape;
    w.micro_batch(std::array{int64_t{0}}).loss(1);
  }
  for (Parameter* p : w.model->parameters()) p->value = {};
  for (const ShardingPlan::Stage& stage : stages)
    stage.module->on_enter = stage.module->on_exit = nullptr;
  std::erase_if(turns, [&](size_t i) { return std::ranges::count(staying, i) > 0; });
  return turns;
}

Workload open_job(const Job& job, const Opening& opening) {
  Settings& s = opening.info.settings;
  if (s.micro_batch != 1) {
    refuse(
        "micro_batch is {}, but each item of a module's data is one micro-batch. Put more rows in "
        "an item.",
        *s.micro_batch);
  }
  job.on_open();
  s.model = job.name;
  opening.info.inputs.insert(job.hashes.begin(), job.hashes.end());
  const auto tree = std::make_shared<Tree>(job.parts);
  Workload w{.model = tree, .examples = job.examples + job.held_out};
  w.micro_batch = [&job, tree](std::span<const int64_t> examples) {
    return MicroBatch{1, 1, [&job, tree, example = examples[0]](double weight) {
                        return loss_of(job, tree, example, weight);
                      }};
  };
  for (const std::string& path : job.blocks) w.blocks.push_back(&tree->at(path));
  for (const std::string& path : job.stages) w.sharding.stages.push_back({&tree->at(path)});
  if (s.fsdp > 1 && !job.stages.empty()) w.sharding.turns = find_turns(w);
  if (!job.on_trained) return w;
  w.on_trained = [&job, all = tree->parameters()](const Shards& shards) {
    for (size_t i = 0; i < all.size(); ++i) {
      if (all[i]->trainable) job.on_trained(i, shards.whole(*all[i], all[i]->master).clone());
    }
  };
  return w;
}

// With no `job`, the flags name a built-in model, and only the rule is Python's.
auto run_command(const Words& words, const Job* job, const Log& log,
                 std::function<bool()> should_stop, const OptimizerRule* rule) {
  cli::Options options = parse_words(words);
  if (rule != nullptr) options.settings.own_rule = *rule;
  if (job == nullptr) {
    if (!options.has("batch")) options.settings.batch = Settings().batch;
    return host_command(words, options, log, std::move(should_stop));
  }
  options.open = [job](const Opening& opening) { return open_job(*job, opening); };
  if (options.settings.tp > 1)
    refuse("tp needs a plan for splitting layers, which a module has not. Use fsdp.");
  options.settings.held_out_examples = job->held_out;
  options.given.emplace_back("held-out-examples");
  return host_command(words, options, log, std::move(should_stop));
}

// For a user's own loop. The weights stay Python's, and come and go with each step.
class OwnOptimizer {
 public:
  // `words` are `train` and its flags for the optimizer.
  OwnOptimizer(const std::vector<Tree::Part>& parts, std::string_view precision, const Words& words,
               const OptimizerRule* rule, uint64_t seed)
      : tree_(parts), recipe_(precision) {
    cli::Options asked = parse_words(words);
    Settings& s = asked.settings;
    if (rule != nullptr) s.own_rule = *rule;
    check(s);
    require_obeyed(s, asked.given, tree_);
    OptimizerOptions options = s.optimizer_options();
    options.schedule = {};
    options.seed = Seed{seed};
    for (const Tree::Part& part : parts) {
      for (const Tree::Weight& weight : std::get<3>(part)) device_ = &std::get<1>(weight).device();
    }
    fill(tree_, recipe_, *device_);
    optimizer_.emplace(tree_, options, LossScaler(recipe_.loss_scaling()));
    for (Parameter* p : tree_.parameters()) {
      p->source = nullptr;
      p->value = p->value_shard = {};
    }
  }

  double loss_scale() const { return optimizer_->scaler.scale; }

  // Returns the new weights, the gradient's norm, and whether the step was skipped.
  std::tuple<Tensors, double, bool> step(const Tensors& weights, const Optionals& gradients,
                                         double lr) {
    const detail::Bare bare;
    const std::vector<Parameter*> all = tree_.parameters();
    for (size_t i = 0; i < all.size(); ++i) {
      Parameter& p = *all[i];
      p.master = Tensor::empty({p.count()}, p.master.format(), *device_);
      p.master.reshaped(p.shape).assign(weights.at(i));
      p.gradient = {};
      if (const std::optional<Tensor>& gradient = gradients.at(i)) {
        p.accumulate(gradient->to(*device_).to(wide_for(gradient->format())),
                     Seed{uint64_t(optimizer_->updates)});
      }
    }
    optimizer_->schedule().peak = lr;
    const Update update = optimizer_->step(Tensor::zeros({1}, fp64, *device_));
    if (update.incurable)
      throw Diverged(
          "a gradient is not finite, and there is no loss scale left to lower. No weight has "
          "changed.");
    Tensors updated;
    for (const Parameter* p : all) updated.push_back(p->master.reshaped(p->shape));
    return {updated, update.gradient_norm, update.skipped};
  }

 private:
  Tree tree_;
  Recipe recipe_;
  Device* device_ = &cpu();
  std::optional<Optimizer> optimizer_;
};

}  // namespace

void define_own_models(nb::module_& m) {
  using nb::arg;
  const nb::call_guard<Released> released;
  // No `except Exception` in a model may catch it.
  m.attr("Passing") =
      nb::steal(PyErr_NewException("guardbit._engine.Passing", PyExc_BaseException, nullptr));
  nb::register_exception_translator(
      [](const std::exception_ptr& thrown, void* type) {
        try {
          std::rethrow_exception(thrown);
        } catch (const std::exception&) {
          throw;
        } catch (...) {
          passing = thrown;
          PyErr_SetNone(static_cast<PyObject*>(type));
        }
      },
      m.attr("Passing").ptr());

  nb::class_<Tree>(m, "Tree").def(
      "call", [](const Tree& tree, const std::string& path, const nb::callable& forward) {
        const Scope scope(tree.at(path));
        return forward();
      });
  nb::class_<Job>(m, "Job")
      .def(nb::init<>())
      .def_rw("name", &Job::name)
      .def_rw("parts", &Job::parts)
      .def_rw("blocks", &Job::blocks)
      .def_rw("stages", &Job::stages)
      .def_rw("examples", &Job::examples)
      .def_rw("held_out", &Job::held_out)
      .def_rw("loss", &Job::loss)
      .def_rw("on_open", &Job::on_open)
      .def_rw("on_trained", &Job::on_trained)
      .def("add_hash", [](Job& job, const std::string& key, std::string hash) {
        job.hashes[key] = std::move(hash);
      });
  nb::class_<OwnOptimizer>(m, "Optimizer")
      .def(nb::init<const std::vector<Tree::Part>&, std::string_view, const Words&,
                    const OptimizerRule*, uint64_t>(),
           arg(), arg(), arg(), arg().none(), arg())
      .def_prop_ro("loss_scale", &OwnOptimizer::loss_scale)
      .def("step", &OwnOptimizer::step, released);
  m.def("run_command", run_command, arg(), arg().none(), arg(), arg(), arg().none());
  m.def("leave", leave);
}

}  // namespace guardbit::python
