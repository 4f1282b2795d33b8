#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "train/train.h"

namespace guardbit {

struct CompareRequest {
  /// What every run shares. Its `precision` is ignored, and its `seed` is the first. `out` gets
  /// compare.json, runs.csv, report.html and a folder for each run. With `resume`, the runs that
  /// had ended are kept.
  TrainRequest train;
  /// The first is the one that the others are measured against.
  std::vector<std::string> recipes;
  /// By default 3, or as many as the comparison that is resumed has.
  std::optional<int64_t> seeds;
  /// The largest difference in loss that is of no interest.
  std::optional<double> margin;
  /// Learning rates, in the place of `train`'s. Several make a sweep: each recipe runs at each.
  std::vector<double> rates;
  /// Whether a run's checkpoints and export are removed once it has ended. By default they stay,
  /// or go as in the comparison that is resumed.
  std::optional<bool> no_weights;
};

/// One recipe at one learning rate, with one seed.
struct ComparedRun {
  std::string recipe;
  int64_t seed = 0;
  fs::path folder;
  /// Why it diverged. Empty if it did not.
  std::string failure;
  int64_t steps = 0, skipped_steps = 0;
  /// The mean over the last tenth of the steps, and the last held-out loss. Neither, if it
  /// diverged.
  std::optional<double> loss, eval_loss;
  double tokens_per_second = 0;
  /// Measured on the CPU; on a GPU, what `plan` expects.
  int64_t peak_memory_bytes = 0;
  std::string fingerprint;
  double lr = 0;
  /// The mean width of the operands of the linear layers' forward products, if it has such layers.
  std::optional<double> bits;
  /// The time that its steps took. A comparison that an earlier release began has not recorded it.
  std::optional<double> seconds;

  /// As compare.json has it, for a comparison in the folder `out`.
  Json json(const fs::path& out) const;
  static ComparedRun from_json(const Json& json, const fs::path& out);
};

/// One recipe at one learning rate, over all seeds: a row of the table.
struct ComparedRecipe {
  std::string recipe;
  /// The mean of the held-out loss or, with no held-out data, of `ComparedRun::loss`.
  std::optional<double> loss;
  /// The mean of its differences from the first recipe at the same rate, seed by seed, and the
  /// half-width of that mean's interval. The interval and the p-value allow for the number of
  /// differences in the whole table, by Holm's method.
  std::optional<double> difference, margin, p_value;
  /// "baseline", "worse", "better", "equivalent", "within seed noise", "identical", "noise
  /// unknown", "diverged" or "no baseline".
  std::string verdict;
  int64_t diverged_runs = 0;
  /// Means over the runs, and the largest peak.
  double skipped_steps = 0, tokens_per_second = 0;
  int64_t peak_memory_bytes = 0;
  /// As its runs have them.
  double lr = 0;
  std::optional<double> bits;
  /// Whether this is the rate at which the recipe has its lowest `loss`.
  bool is_best_lr = false;
};

struct Comparison {
  fs::path folder;
  /// Whether the rows' losses are on held-out data.
  bool held_out = false;
  /// A few sentences, the most important first.
  std::vector<std::string> finding;
  /// Rate by rate from the lowest, each in the order of the recipes.
  std::vector<ComparedRecipe> recipes;
  /// Seed by seed, each in the order of those rows.
  std::vector<ComparedRun> runs;
  /// Whether it was stopped. The rest is then of the runs that had ended, and may be empty.
  bool is_stopped = false;
  /// The description of the device.
  std::string device;

  /// Whether the rows have more than one learning rate.
  bool is_sweep() const { return !recipes.empty() && recipes.front().lr != recipes.back().lr; }
  /// The texts of compare.json and runs.csv.
  std::string json() const;
  std::string csv() const;
};

/// All are optional.
struct CompareCallbacks {
  /// Before a run, when it has no results yet. It is run `number` of `count`.
  std::function<void(const ComparedRun&, int64_t number, int64_t count)> on_begin;
  std::function<void(const ComparedRun&)> on_end;
  /// For each run. `should_stop` stops the comparison too.
  TrainCallbacks train;
};

/// What the runs share, checked. It says which mesh and device to join.
Settings settings_of(const CompareRequest& request);

/// Trains each recipe at each rate with each seed. Runs with one seed share their starting weights
/// and the order of their data. Every recipe is checked before the first run. A run that diverges
/// is part of the result. Every rank of the job calls it.
Comparison compare(const CompareRequest& request, const CompareCallbacks& callbacks,
                   const Worker& worker);

/// The table and the finding, from runs in the order of `Comparison::runs`. Each rate has this many
/// `recipes`.
Comparison summarise(std::vector<ComparedRun> runs, size_t recipes, bool held_out,
                     std::optional<double> margin = {});

}  // namespace guardbit
