#pragma once

#include <functional>
#include <optional>
#include <string>

#include "train/settings.h"
#include "train/step.h"

namespace guardbit {

inline constexpr const char* hashes_file = "hashes.jsonl";

/// A line of hashes.jsonl: the bits of one step, and what `replay` needs to take it again.
struct StepHashes {
  int64_t step = 0;

  // What a resumed run may have changed.

  int64_t last_step = 0, rows = 0, micro_batch = 0;
  /// 0 if the step has the CPU's bits. Otherwise a GPU's own kernels took it, under this `--tp`.
  int64_t gpu_tp = 0;

  /// Absent if it is not finite.
  std::optional<double> loss;
  /// Of the loss, the loss scale, and every tensor's full hash.
  std::string hash;
  /// For each trainable tensor, in the model's order: the last `digits` of the hash of its weights
  /// before the step, and of its gradient. They are short, and serve only to name a tensor.
  std::string weights, gradients;
  static constexpr size_t digits = 4;

  static StepHashes of(const StepRecord& record, const Settings& settings, int64_t rows);
  std::string line() const;
};

/// Calls `visit` on each step of a run, in order, until it returns false. Runs of older releases
/// have none.
void for_each_step_hash(const fs::path& run, const std::function<bool(const StepHashes&)>& visit);

}  // namespace guardbit
