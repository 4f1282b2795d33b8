#include "lab/telemetry/telemetry.h"

#include "engine/text.h"
#include "lab/report/report.h"
#include "lab/telemetry/first_bad.h"
#include "lab/telemetry/recorder.h"
#include "lab/telemetry/records.h"
#include "lab/wording.h"

namespace guardbit {
namespace {

using namespace detail;

// The command that examines the latest state from which the run could still take a step.
std::string diagnose_command(const TrainRequest& request, const Divergence& event) {
  const fs::path state = event.save ? request.out / diverged_folder : request.out;
  if (request.settings.own_rule)
    return "diagnose, with the same model, data and optimizer, from " + state.string();
  if (request.open) return "diagnose, with the same model and data, from " + state.string();
  return "guardbit diagnose --from " + shell_word(state);
}

class Microscope {
 public:
  Microscope(const TrainRequest& request, const Mesh& mesh) : request_(request), mesh_(mesh) {}

  StepProbe probe(const StepView& step) {
    if (!std::exchange(begun_, true) && mesh_.leads()) rewind_records(request_.out, step.step - 1);
    const int64_t every = step.settings.observe;
    StepProbe probe{
        .after_update = [this, step](const StepRecord& record) { finish(step, record); }};
    if (every == 0 || step.step % every != 0) return probe;
    recorder_.emplace(step.model, step.shards, !std::exchange(observed_, true));
    probe.observer = [this](int64_t) { return [this](const Event& e) { recorder_->see(e); }; };
    probe.before_update = [this] { recorder_->see_parameters(); };
    return probe;
  }

  [[noreturn]] void explain(const Divergence& event) const {
    const std::optional<NonFinite> first = replay(event.step, last_update_);
    std::string message = event.message + "\n";
    if (first) message += "\n" + describe(*first);
    if (const auto last = latest_checkpoint(request_.out)) {
      message += fmt::format("\nThe last good checkpoint is {}.", last->string());
    }
    message += "\nTo find the smallest cure:\n  " + diagnose_command(request_, event);

    if (event.save) event.save(request_.out / diverged_folder);
    if (first && mesh_.leads()) write_first_nonfinite(request_.out, *first);
    if (mesh_.leads()) write_train_report(request_.out, message);
    mesh_.world.barrier();  // The first to throw ends the job.
    throw DivergedAt(message, first);
  }

  void write_observation() {
    const std::optional<Observation> observation = std::exchange(observation_, {});
    if (observation && mesh_.leads()) append_telemetry(request_.out, *observation);
  }

 private:
  void finish(const StepView& step, const StepRecord& record) {
    if (!record.update.skipped) last_update_ = step.step;
    if (!recorder_) return;
    if (!record.update.skipped && record.update.lr > 0) recorder_->see_update();
    observation_ = {step.step, step.loss_scale, recorder_->gather()};
    recorder_.reset();
  }

  const TrainRequest& request_;
  const Mesh& mesh_;
  std::optional<Recorder> recorder_;
  std::optional<Observation> observation_;
  bool begun_ = false, observed_ = false;
  int64_t last_update_ = 0;
};

}  // namespace

Summary train_observed(const TrainRequest& request, const TrainCallbacks& callbacks) {
  const Settings s = settings_of(request);
  return train_observed(request, callbacks, join(s.mesh(), s.device, s.timeout, s.exact));
}

Summary train_observed(const TrainRequest& request, const TrainCallbacks& callbacks,
                       const Worker& worker) {
  Microscope microscope(request, worker.mesh);
  TrainCallbacks all = callbacks;
  all.probe = [&](const StepView& step) { return microscope.probe(step); };
  all.on_divergence = [&](const Divergence& event) { microscope.explain(event); };
  all.on_step = [&](const StepRecord& record) {
    microscope.write_observation();
    if (callbacks.on_step) callbacks.on_step(record);
  };
  all.on_end = [&](const Summary& summary) {
    if (worker.mesh.leads()) write_train_report(request.out);
    if (callbacks.on_end) callbacks.on_end(summary);
  };
  return train(request, all, worker);
}

}  // namespace guardbit
