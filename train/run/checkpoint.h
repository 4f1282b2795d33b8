#pragma once

#include <map>
#include <optional>
#include <string>

#include "train/optimizers/optimizer.h"
#include "train/run/shard_files.h"
#include "train/settings.h"

namespace guardbit {

/// Of run.json, guardbit.json and checkpoints.
inline constexpr int format_version = 2;

using InputHashes = std::map<std::string, std::string>;

/// Whether both have a hash for `key`, and those differ.
inline bool differs(const InputHashes& a, const InputHashes& b, const std::string& key) {
  return a.contains(key) && b.contains(key) && a.at(key) != b.at(key);
}

/// What a run is: its resolved settings, and what they named when it began.
struct RunInfo {
  Settings settings;
  /// A hash of what lies behind each of "model", "tokenizer", "adapter", "adapter_weights", "data",
  /// "eval_data" and "from". A model of the user's own has "module", for its shapes and frozen
  /// weights, and "start", for the other weights before the first step.
  InputHashes inputs;
  /// The seed that draws a model with no weights. A branch with a new seed keeps it.
  int64_t base_seed = 0;
  /// Whether the model is trained on questions and answers, and not on text alone.
  bool has_chats = false;
  /// The tokens that it is trained to end with, the answers' first.
  std::vector<int32_t> end_tokens;
  /// The most tokens that one pass over held-out rows takes.
  int64_t pass_tokens = 0;
  /// The checkpoint that it branched from, if it did.
  fs::path from;
  /// The description of the device that trains it. It is written, and never read.
  std::string device;

  bool has_own_model() const { return inputs.contains("module"); }
};

/// How far a run has come.
struct Progress {
  int64_t step = 0;
  /// The place in the order of examples. It counts over all ranks.
  int64_t position = 0;
  int64_t skipped = 0;
  std::optional<double> first_loss, loss, first_eval_loss, eval_loss;
  /// The steps that came before `first_eval_loss` was measured.
  int64_t first_eval_step = 0;
  /// The steps and updates that came before this data. The schedule and `first_loss` start there.
  int64_t earlier_steps = 0, earlier_updates = 0;

  struct Best {
    int64_t step = 0;
    double eval_loss = 0;
    /// Whether it was saved only for being the best, and so goes when a better one comes.
    bool is_extra = false;
  };
  /// This run's checkpoint with the lowest held-out loss.
  std::optional<Best> best;
};

namespace detail {
class JsonObject;
}
/// Calls `read` on the JSON of a file that has a format version, and blames the file for whatever
/// it lacks. Refuses one from a later release.
void read_versioned(const fs::path& file,
                    const std::function<void(const Json&, const detail::JsonObject&)>& read);

/// The text of the run.json of a run or checkpoint that lies in `folder`.
Json run_info_to_json(const RunInfo& info, const fs::path& folder);
/// Any format version, brought up to today's. Inputs that were moved with it get their new paths.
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

  /// Every rank calls it. The folder appears whole or not at all, and a WriteError on one rank is
  /// thrown on all.
  static void save(const fs::path& folder, const RunInfo& info, const Progress& progress,
                   const Shards& shards, const Optimizer& optimizer);

  const fs::path& folder() const { return folder_; }
  const RunInfo& info() const { return info_; }
  const Progress& progress() const { return progress_; }
  const LossScaler& scaler() const { return scaler_; }
  int64_t updates() const { return updates_; }
  /// state.json has the checksums of all the tensors, so its hash identifies them.
  fs::path state_file() const { return folder_ / "state.json"; }

  /// Before loading: makes the trainable parameters read from here.
  void supply_weights(Module& model) const;
  /// The optimizer's state, the count of updates, the scales' histories, and the loss scale if both
  /// runs have a dynamic one.
  void restore(const Shards& shards, Optimizer& optimizer) const;

 private:
  fs::path folder_;
  RunInfo info_;
  Progress progress_;
  int64_t updates_ = 0;
  std::map<std::string, int64_t> missed_;
  std::map<std::string, std::shared_ptr<const LayerHistories>> histories_;
  LossScaler scaler_;
  std::optional<detail::ShardFiles> tensors_;
};

}  // namespace guardbit
