#pragma once

#include <functional>
#include <string>
#include <vector>

#include "dist/job.h"
#include "train/plan.h"
#include "train/run/run_folder.h"

namespace guardbit {

struct TrainRequest {
  Settings settings;
  /// With `resume` or `from`: the settings that were given, by name. The rest are the stored ones.
  std::vector<std::string> given;
  fs::path out;
  /// Carry on in `out` from its latest checkpoint.
  bool resume = false;
  /// Branch from this checkpoint, or from this run's latest.
  fs::path from;
  /// Replace a run that is in `out`.
  bool overwrite = false;
  /// A run that finishes saves no weights, and removes the checkpoints that it made on the way.
  bool no_weights = false;
  /// Hashes that the inputs must have, as all runs of a comparison share them.
  InputHashes pinned;
  /// Makes what is trained. By default, the language model and data that the settings name. It may
  /// be called many times, and must make a new model each time.
  std::function<Workload(const Opening&)> open;
};

/// One step of a run, for those who look inside it.
struct StepView {
  const Settings& settings;
  Module& model;
  const Recipe& recipe;
  Shards& shards;
  const Optimizer& optimizer;
  std::span<const MicroBatch> batches;
  Seed seed;
  /// From 1, as in the metrics.
  int64_t step = 0;
  double loss_scale = 1;
};

/// A step on which a run cannot go on.
struct Divergence {
  StepView step;
  /// A sentence that says what is not finite.
  std::string message;
  /// Writes a checkpoint from which the same step comes next. Empty if a weight is not finite.
  std::function<void(const fs::path&)> save;
};

/// All are optional.
struct TrainCallbacks {
  /// Once everything has been checked, with the resolved settings.
  std::function<void(const Settings&, const Plan&, const Progress&)> on_start;
  /// A WriteError from it ends the run as a full disk does: with all that can still be saved.
  std::function<void(const StepRecord&)> on_step;
  /// A sentence for the user.
  std::function<void(const std::string&)> on_note;
  /// Asked after each step. True on any rank saves a checkpoint and ends the run there.
  std::function<bool()> should_stop;
  /// Asked before each step. The view lasts until that step is over.
  std::function<StepProbe(const StepView&)> probe;
  /// Called on every rank before `Diverged` is thrown. It may throw one that says more.
  std::function<void(const Divergence&)> on_divergence;
  /// Once the run has finished or stopped, while its folder is still locked.
  std::function<void(const Summary&)> on_end;
};

/// The request's settings over the stored ones, checked. They say which mesh and device to join.
/// Refuses an `out` that the run may not write.
Settings settings_of(const TrainRequest& request);

/// Trains into `request.out`. Bad input is an InputError before anything is written. A run that
/// turns non-finite beyond the scaler's cure is `Diverged`, and keeps its last checkpoint.
Summary train(const TrainRequest& request, const TrainCallbacks& callbacks = {});
/// The same as one rank of a job. Each rank gets the callbacks and the summary; the first writes.
Summary train(const TrainRequest& request, const TrainCallbacks& callbacks, const Worker& worker);

}  // namespace guardbit
