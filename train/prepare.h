#pragma once

#include "train/train.h"

namespace guardbit::detail {

/// A request with every input read and checked, and every default chosen. Nothing has been written,
/// and the model is not yet filled.
struct Prepared {
  RunInfo info;
  Recipe recipe;
  Assembly assembly;
  Dataset data;
  std::optional<Dataset> eval_data;
  Plan plan;
  std::optional<Checkpoint> checkpoint;
  Progress progress;
  /// Where `epochs` ends in the order of examples.
  int64_t end_position = INT64_MAX;
  std::vector<std::string> notes;
  int64_t cut_rows = 0, dropped_rows = 0, held_out_in_training = 0;
  /// Every file and folder that it reads.
  std::vector<fs::path> inputs;
};

Prepared prepare(const TrainRequest& request, const Worker& worker);

/// Chooses `micro_batch` and `lr` if they are open, and checks the result.
void choose_defaults(Settings& settings, const Assembly& assembly, int64_t longest_row);

/// For the model in `shards`, with the state of the run's checkpoint if it has one.
Optimizer make_optimizer(const Prepared& run, const Recipe& recipe, const Shards& shards,
                         double lr_factor = 1);

inline bool has_blown_up(double loss, double first_loss) { return loss > 2 * first_loss + 1; }

struct DiskUse {
  /// What the run adds at its peak, and once it has ended.
  double peak = 0, at_end = 0;
};
/// For a run that has `existing` checkpoints of its own already.
DiskUse disk_use(const Prepared& run, int64_t existing);

inline Order example_order(const Prepared& run) {
  const Settings& s = run.info.settings;
  return {run.data.size(), !s.no_shuffle, Seed{uint64_t(s.seed)}.with("order")};
}

/// For the step that follows `done` others.
inline Seed step_seed(const Settings& s, int64_t done) { return s.seed_for("step").with(done); }

}  // namespace guardbit::detail
