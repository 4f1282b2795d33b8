#pragma once

#include <map>
#include <optional>
#include <string>

#include "train/optimizer.h"
#include "train/settings.h"
#include "train/shard_files.h"

namespace guardbit {

/// Of run.json, guardbit.json and checkpoints.
inline constexpr int format_version = 2;

/// What a run is: its resolved settings, and what they named when it began.
struct RunInfo {
  Settings settings;
  /// A hash of the files behind each of "model", "adapter", "data" and "eval_data".
  std::map<std::string, std::string> inputs;
  /// The seed that draws a model with no weights. A branch with a new seed keeps it.
  int64_t base_seed = 0;
  /// Whether the model is trained on questions and answers, and not on text alone.
  bool has_chats = false;
  /// The tokens that it is trained to end with, the answers' first.
  std::vector<int32_t> end_tokens;
  /// The most tokens that one pass over held-out rows takes.
  int64_t pass_tokens = 0;
};

/// How far a run has come.
struct Progress {
  int64_t step = 0;
  /// The place in the order of examples. It counts over all ranks.
  int64_t position = 0;
  int64_t skipped = 0;
  std::optional<double> first_loss, loss, first_eval_loss, eval_loss;
};

void write_run_info(const fs::path& file, const RunInfo& info);
/// Any format version, brought up to today's.
RunInfo read_run_info(const fs::path& file);
/// A recipe as format version 1 stored it, with the meaning that it had then.
std::string recipe_of_version_1(const std::string& recipe);

/// A folder with everything that a run needs to go on: run.json, state.json and each rank's
/// shards. Any mesh can go on from it.
class Checkpoint {
 public:
  /// Refuses a folder that is no checkpoint, is from a later release, or fails its checksums. The
  /// `readers` share the checking, without waiting for each other.
  explicit Checkpoint(fs::path folder, const Group& readers = {});

  /// Every rank calls it. The folder appears whole or not at all.
  static void save(const fs::path& folder, const RunInfo& info, const Progress& progress,
                   const Shards& shards, const Optimizer& optimizer);

  const fs::path& folder() const { return folder_; }
  const RunInfo& info() const { return info_; }
  const Progress& progress() const { return progress_; }
  const LossScaler& scaler() const { return scaler_; }

  /// Before loading: makes the trainable parameters read from here.
  void supply_weights(Module& model) const;
  /// The moments, the count of updates, and the loss scale if both runs have a dynamic one.
  void restore(const Shards& shards, Optimizer& optimizer) const;

 private:
  fs::path folder_;
  RunInfo info_;
  Progress progress_;
  int64_t updates_ = 0;
  LossScaler scaler_;
  std::optional<detail::ShardFiles> tensors_;
};

}  // namespace guardbit
