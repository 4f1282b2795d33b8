#pragma once

#include <optional>
#include <string>

#include "train/run/checkpoint.h"
#include "train/run/outputs.h"
#include "train/run/step_hashes.h"

namespace guardbit {

struct Summary {
  fs::path folder;
  /// The export. Empty if the run was stopped before its last step.
  fs::path exported;
  Progress progress;
  /// All input tokens, leaving out the first step that this process took.
  double tokens_per_second = 0;
  int64_t peak_memory_bytes = 0;
  /// A hash of all trainable tensors.
  std::string fingerprint;
  /// Of all the data, held-out rows included.
  int64_t cut_rows = 0, dropped_rows = 0;
  /// The file with the rows that `--eval-split` held out, if it did.
  fs::path held_out;
  /// The held-out rows that are training rows too.
  int64_t held_out_in_training = 0;
  /// The description of the device.
  std::string device;
  /// False if it was stopped before its last step.
  bool is_finished = false;

  /// The text of summary.json.
  std::string json() const;
};

inline constexpr const char* held_out_file = "held_out.jsonl";

fs::path checkpoint_path(const fs::path& run, int64_t step);

/// A run's checkpoints, by their steps.
std::map<int64_t, fs::path> checkpoints_of(const fs::path& run);
/// The checkpoint in a run's folder with the highest step below `before`.
std::optional<fs::path> latest_checkpoint(const fs::path& run, int64_t before = INT64_MAX);

/// Where a run's trained weights are: its export if it has finished, or else its latest checkpoint.
fs::path weights_of_run(const fs::path& run);

/// The lines of metrics.jsonl, in order.
void for_each_metric(const fs::path& run, const std::function<void(const Json&)>& visit);

/// The folder of a run that this process trains.
class RunFolder : public LockedFolder {
 public:
  explicit RunFolder(fs::path path) : LockedFolder(std::move(path), run_folder) {}

  /// Writes run.json, and cuts the metrics and the hashes back to `step`.
  void begin(const RunInfo& info, int64_t step);
  void append(const StepRecord& record, const StepHashes& hashes) const;
  /// Removes all but the best checkpoint and the newest `keep`; none, if that is 0.
  void prune(int64_t keep, const std::optional<Progress::Best>& best);
  void remove_checkpoints();
  void finish(const Summary& summary) const;
};

}  // namespace guardbit
