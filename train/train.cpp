#include "train/train.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "engine/error.h"
#include "io/hash.h"
#include "train/prepare.h"

namespace guardbit {
namespace {

double largest(const Group& group, double value) {
  const std::vector<double> all = group.gather({value});
  return *std::max_element(all.begin(), all.end());
}

std::string fingerprint(const Shards& shards, const Optimizer& optimizer) {
  Hash hash;
  for (const Optimizer::State& state : optimizer.states) {
    const Tensor master = shards.whole(*state.parameter, state.parameter->master);
    hash.add(state.parameter->name);
    hash.add({static_cast<const char*>(master.data()), size_t(master.bytes())});
  }
  return hash.hex();
}

// Checks that all ranks have the same input, since hosts can have different files under one name.
// No rank, and so not the first, goes on to write before all have accepted it.
void require_same_run(const detail::Prepared& run, const Group& world) {
  std::map<std::string, std::string> facts = run.info.inputs;
  if (const auto& turns = run.workload.sharding.turns)
    facts["order of stages"] = fmt::to_string(fmt::join(*turns, " "));
  std::string differing;
  for (const auto& [name, own] : facts) {
    if (world.gather_text(own)[0] != own) differing = name;
  }
  world.together([&] {
    if (differing.empty()) return;
    if (run.info.has_own_model()) {
      refuse(
          "rank {} and rank 0 differ in the {}. Give every rank the same model, weights and data, "
          "from the same seeds.",
          world.rank(), differing == "start" ? "starting weights" : differing);
    }
    refuse("rank {} and rank 0 read different files for the {}. Give every host the same ones.",
           world.rank(), differing);
  });
}

class Loop {
 public:
  // Only the first rank has the `folder`.
  Loop(const detail::Prepared& run, Shards& shards, Optimizer& optimizer,
       const TrainRequest& request, std::optional<RunFolder>& folder,
       const TrainCallbacks& callbacks)
      : run_(run),
        work_(run.workload),
        s_(run.info.settings),
        shards_(shards),
        world_(shards.mesh().world),
        optimizer_(optimizer),
        out_(request.out),
        no_weights_(request.no_weights),
        folder_(folder),
        callbacks_(callbacks),
        order_(example_order(run)),
        at_(run.progress) {}

  Summary run() {
    if (work_.held_out_loss && !at_.first_eval_loss) measure_start();
    bool stop = false;
    while (at_.step < *s_.steps && !stop) {
      const std::optional<double> eval_loss = step();
      const bool is_asked = callbacks_.should_stop && callbacks_.should_stop();
      stop = world_.any(is_asked || !write_failure_.empty());
      const bool is_scheduled = stop || is_due(s_.save_every);
      const bool is_best = eval_loss && *eval_loss < (at_.best ? at_.best->eval_loss : INFINITY) &&
                           (is_scheduled || s_.save_every > 0);
      if (no_weights_ && at_.step == *s_.steps) break;
      if (is_scheduled || is_best) stop |= !save(is_best, !is_scheduled);
    }
    if (optimizer_.updates == 0) {
      note(
          "Every step overflowed and was skipped, so no weight has changed. Train for longer, or "
          "start from a lower scale.");
    }
    return end();
  }

 private:
  void measure_start() {
    at_.eval_loss = at_.first_eval_loss = work_.held_out_loss(run_.recipe, shards_);
    at_.first_eval_step = at_.step;
    note(fmt::format("Held-out loss {}: {:.4f}",
                     at_.step == 0 ? "before training" : fmt::format("after step {}", at_.step),
                     *at_.eval_loss));
  }

  // A full disk ends the run, but only once it has tried to save its weights.
  bool try_writing(const std::function<void()>& write) {
    try {
      write();
      return true;
    } catch (const WriteError& error) {
      if (write_failure_.empty()) write_failure_ = error.what();
      return false;
    }
  }

  Summary end() {
    Summary summary{.folder = out_,
                    .progress = at_,
                    .tokens_per_second = timed_seconds_ > 0 ? timed_tokens_ / timed_seconds_ : 0,
                    .fingerprint = fingerprint(shards_, optimizer_),
                    .cut_rows = work_.cut_rows,
                    .dropped_rows = work_.dropped_rows,
                    .held_out_in_training = work_.held_out_in_training,
                    .device = run_.info.device};
    if (s_.eval_split > 0) summary.held_out = out_ / held_out_file;
    for (const std::string& failure : world_.gather_text(write_failure_)) {
      if (write_failure_.empty()) write_failure_ = failure;
    }
    if (work_.on_trained) work_.on_trained(shards_);
    const bool finished = at_.step == *s_.steps;
    // The export is a third of a checkpoint's size, so it may fit where that did not.
    const auto export_weights = [&] {
      summary.exported = work_.export_weights(shards_, run_.info, out_, finished);
    };
    if (finished && no_weights_) {
      if (!write_failure_.empty()) throw WriteError(write_failure_);
      if (world_.any(!optimizer_.weights_are_finite())) diverged("a weight");
      if (folder_) folder_->remove_checkpoints();
      summary.progress.best.reset();
    } else if ((finished || lacks_checkpoint_) && !try_writing(export_weights)) {
      throw WriteError(write_failure_);
    }
    summary.is_finished = finished;
    summary.peak_memory_bytes = int64_t(largest(world_, double(shards_.device().peak_memory())));
    try_writing([&] {
      if (finished && folder_) folder_->finish(summary);
      if (callbacks_.on_end) callbacks_.on_end(summary);
    });
    world_.barrier();  // The first rank to throw ends the job.
    if (write_failure_.empty()) return summary;
    if (finished && no_weights_) throw WriteError(write_failure_);
    const fs::path saved =
        summary.exported.empty() ? checkpoint_path(out_, at_.step) : summary.exported;
    throw WriteError(fmt::format("{} The weights of step {} are saved in {}.", write_failure_,
                                 at_.step, saved.string()));
  }

  void note(const std::string& text) const {
    if (callbacks_.on_note) callbacks_.on_note(text);
  }

  bool is_due(int64_t every) const {
    return at_.step == *s_.steps || (every > 0 && at_.step % every == 0);
  }

  // Describes the step that is under way, or else the last one.
  StepView view() const {
    return {s_,
            *work_.model,
            run_.recipe,
            shards_,
            optimizer_,
            batches_,
            detail::step_seed(s_, before_.step),
            before_.step + 1,
            scaler_before_.scale};
  }

  // Returns the held-out loss, if that was due.
  std::optional<double> step() {
    const int64_t end = std::min(at_.position + s_.batch, run_.end_position);
    batches_ = batches_at(run_, order_, at_.position, end - at_.position);
    before_ = at_;
    scaler_before_ = optimizer_.scaler;
    const StepView step = view();
    StepRecord record = train_step(run_.recipe, shards_, optimizer_, batches_, step.seed,
                                   callbacks_.probe ? callbacks_.probe(step) : StepProbe{});
    record.step = ++at_.step;
    at_.position = end;
    at_.skipped += record.update.skipped;
    at_.loss = record.loss;
    if (!at_.first_loss && std::isfinite(record.loss)) at_.first_loss = record.loss;
    // The first step pays for page faults and plans, so it counts only while it is the only one.
    if (at_.step == run_.progress.step + 2) timed_tokens_ = timed_seconds_ = 0;
    timed_tokens_ += double(record.input_tokens);
    timed_seconds_ += record.seconds;

    // A lower loss scale cannot cure a loss that is not finite, so one on the last step ends the
    // run as diverged.
    const bool fatal =
        record.update.incurable || (at_.step == *s_.steps && !std::isfinite(record.loss));
    if (work_.held_out_loss && is_due(s_.eval_every) && !fatal) {
      at_.eval_loss = record.eval_loss = work_.held_out_loss(run_.recipe, shards_);
    }
    try_writing([&] {
      if (folder_) folder_->append(record, StepHashes::of(record, s_, end - before_.position));
      if (callbacks_.on_step) callbacks_.on_step(record);
    });
    if (fatal) diverged(std::isfinite(record.loss) ? "a gradient" : "the loss");
    if (!flagged_ && at_.first_loss && detail::has_blown_up(record.loss, *at_.first_loss)) {
      flagged_ = true;
      note(
          fmt::format("The loss has blown up, from {:.4g} to {:.4g} at step {}. The run goes on; a "
                      "lower --lr or a wider recipe may be needed.",
                      *at_.first_loss, record.loss, at_.step));
    }
    return record.eval_loss;
  }

  // Returns, on every rank, whether the checkpoint could be written.
  bool save(bool is_best, bool is_extra) {
    // A bad checkpoint would push the last good one out.
    if (world_.any(!optimizer_.weights_are_finite())) diverged("a weight");
    Progress saved = at_;
    if (is_best) saved.best = {at_.step, *at_.eval_loss, is_extra};
    lacks_checkpoint_ = !try_writing([&] {
      Checkpoint::save(checkpoint_path(out_, at_.step), run_.info, saved, shards_, optimizer_);
    });
    if (lacks_checkpoint_) return false;
    const std::optional<Progress::Best> former = std::exchange(at_.best, saved.best);
    if (folder_ && is_best && former && former->is_extra) {
      remove_output(checkpoint_path(out_, former->step), checkpoint_folder);
    }
    if (folder_) folder_->prune(s_.keep, at_.best);
    return true;
  }

  [[noreturn]] void diverged(std::string_view what) const {
    const char* scale = optimizer_.scaler.dynamic ? "lowering the loss scale has not cured it"
                                                  : "there is no dynamic loss scale to lower";
    Divergence event{view(), fmt::format("step {}: {} is not finite under \"{}\", and {}.",
                                         at_.step, what, s_.precision, scale)};
    // With finite weights the step was skipped, so only the scaler has moved.
    if (!world_.any(!optimizer_.weights_are_finite())) {
      event.save = [this](const fs::path& folder) {
        optimizer_.scaler = scaler_before_;
        Checkpoint::save(folder, run_.info, before_, shards_, optimizer_);
      };
    }
    if (callbacks_.on_divergence) callbacks_.on_divergence(event);
    world_.barrier();  // The first to throw ends the job, so the records must be written by then.
    throw Diverged(event.message + " Try a lower --lr, or a wider --precision.");
  }

  const detail::Prepared& run_;
  const Workload& work_;
  const Settings& s_;
  Shards& shards_;
  const Group& world_;
  Optimizer& optimizer_;
  fs::path out_;
  bool no_weights_;
  std::optional<RunFolder>& folder_;
  const TrainCallbacks& callbacks_;
  Order order_;
  Progress at_;
  // The last step's input, and the state that it began in.
  std::vector<MicroBatch> batches_;
  Progress before_;
  LossScaler scaler_before_;
  double timed_tokens_ = 0, timed_seconds_ = 0;
  bool flagged_ = false;
  std::string write_failure_;
  bool lacks_checkpoint_ = false;
};

}  // namespace

Summary train(const TrainRequest& request, const TrainCallbacks& callbacks) {
  const Settings s = settings_of(request);
  if (s.observe > 0 && !callbacks.probe) refuse("`observe` needs train_observed.");
  return train(request, callbacks, join(s.mesh(), s.device, s.timeout, s.exact));
}

Summary train(const TrainRequest& request, const TrainCallbacks& callbacks, const Worker& worker) {
  const Mesh& mesh = worker.mesh;
  if (request.out.empty()) refuse("train needs a folder to write to: give `out`.");
  // A run that is carried on is locked before it is read; a new one, only once it is known to
  // start.
  std::optional<RunFolder> folder;
  mesh.world.together([&] {
    if (mesh.leads() && request.resume && run_folder.describes(request.out))
      folder.emplace(request.out);
  });
  detail::Prepared run;
  OutputRules rules;
  mesh.world.together([&] {
    run = detail::prepare(request, worker);
    rules = {run.workload.inputs, request.overwrite || request.resume};
    if (!mesh.leads()) return;
    const double replaced = check_output(request.out, run_folder, rules);
    const int64_t existing = request.resume ? std::ssize(checkpoints_of(request.out)) : 0;
    require_room(request.out,
                 detail::disk_use(run, existing, request.no_weights).peak -
                     (request.overwrite ? replaced : 0),
                 "A lower --keep, or --save-every 0, needs less.");
  });
  const Settings& s = run.info.settings;
  if (callbacks.on_start) callbacks.on_start(s, run.plan, run.progress);
  for (const std::string& note : run.workload.notes) {
    if (callbacks.on_note) callbacks.on_note(note);
  }
  for (Module* block : run.workload.blocks) block->recompute = s.recompute;
  Shards shards(*run.workload.model, run.workload.sharding, run.recipe, *worker.device, mesh);
  Optimizer optimizer = detail::make_optimizer(run, run.recipe, shards);
  require_same_run(run, mesh.world);

  mesh.world.together([&] {
    if (mesh.leads() && !folder) {
      folder.emplace(request.out);
      check_output(request.out, run_folder, rules);  // Another command may have come first.
      folder->clear();
    }
    if (folder) folder->begin(run.info, run.progress.step);
    if (folder && s.eval_split > 0) run.workload.save_held_out(request.out / held_out_file);
  });
  return Loop(run, shards, optimizer, request, folder, callbacks).run();
}

}  // namespace guardbit
