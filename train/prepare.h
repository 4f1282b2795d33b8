#pragma once

#include "train/train.h"

namespace guardbit::detail {

/// A request with every input read and checked, and every default chosen. Nothing has been written,
/// and the model is not yet filled.
struct Prepared {
  RunInfo info;
  Recipe recipe = Recipe();
  Workload workload;
  Plan plan;
  std::optional<Checkpoint> checkpoint;
  Progress progress;
  /// Where `epochs` ends in the order of examples.
  int64_t end_position = INT64_MAX;
};

/// Refuses `resume` together with a setting that starts a new run.
void check_resume_flags(const TrainRequest& request);

/// With `before_step`, a resumed run goes back to its latest state before that step.
Prepared prepare(const TrainRequest& request, const Worker& worker,
                 std::optional<int64_t> before_step = {});

/// For the model in `shards`, with the state of the run's checkpoint if it has one.
Optimizer make_optimizer(const Prepared& run, const Recipe& recipe, const Shards& shards,
                         double lr_factor = 1);

/// A user's own loss may be negative.
inline bool has_blown_up(double loss, double first_loss) {
  return loss > first_loss + std::abs(first_loss) + 1;
}

struct DiskUse {
  /// What the run adds at its peak, and once it has ended.
  double peak = 0, at_end = 0;
};
/// For a run that has `existing` checkpoints of its own already.
DiskUse disk_use(const Prepared& run, int64_t existing, bool no_weights);

/// The micro-batches of `rows` examples, from a place in the run's order on.
inline std::vector<MicroBatch> batches_at(const Prepared& run, Order& order, int64_t place,
                                          int64_t rows) {
  return run.workload.micro_batches(order.take(place, place + rows),
                                    *run.info.settings.micro_batch);
}

inline Order example_order(const Prepared& run) {
  const Settings& s = run.info.settings;
  return {run.workload.examples, !s.no_shuffle, Seed{uint64_t(s.seed)}.with("order")};
}

/// For the step that follows `done` others.
inline Seed step_seed(const Settings& s, int64_t done) { return s.seed_for("step").with(done); }

}  // namespace guardbit::detail
