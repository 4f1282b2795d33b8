#pragma once

#include <optional>
#include <string>
#include <vector>

#include "train/checkpoint.h"
#include "train/step.h"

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

  /// The text of summary.json.
  std::string json() const;
};

inline constexpr const char* held_out_file = "held_out.jsonl";

/// The files and folders that a run with these settings reads.
std::vector<fs::path> inputs_of(const Settings& settings, const fs::path& from);

fs::path checkpoint_path(const fs::path& run, int64_t step);

/// The checkpoint in a run's folder with the highest step.
std::optional<fs::path> latest_checkpoint(const fs::path& run);

/// Refuses a folder that holds a run, or files that a run would replace.
void require_unused(const fs::path& run);

/// A run's folder, which no other process can open while this lives.
class RunFolder {
 public:
  explicit RunFolder(fs::path path);
  ~RunFolder();
  RunFolder(const RunFolder&) = delete;
  RunFolder& operator=(const RunFolder&) = delete;

  const fs::path& path() const { return path_; }

  /// Removes what an earlier run wrote, and nothing else. Refuses if one of `inputs` is among it.
  void clear(const std::vector<fs::path>& inputs) const;
  /// Writes run.json, cuts the metrics back to `step`, and removes half-written checkpoints.
  void begin(const RunInfo& info, int64_t step) const;
  void append(const StepRecord& record) const;
  /// Removes all but the newest `keep` checkpoints; none, if that is 0.
  void prune(int64_t keep) const;
  void finish(const Summary& summary) const;

 private:
  fs::path path_;
  int lock_;
};

}  // namespace guardbit
