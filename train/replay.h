#pragma once

// Taking a run's steps again, to see whether they give the bits that it recorded.

#include "train/train.h"

namespace guardbit {

struct ReplayRequest {
  /// The run is in `out`, and has `open` if its model is your own. `settings` say where to replay
  /// it: on `device`, `threads`, `fsdp` and `tp`, whichever the run itself had.
  TrainRequest run;
  /// The last step to take. By default, the last that was recorded.
  std::optional<int64_t> step;
  /// Optional, and called with each step that has the recorded bits. False ends the replay there.
  std::function<bool(int64_t)> on_step;
};

struct Replay {
  /// The steps that were taken. Only the last can differ.
  int64_t first_step = 0, last_step = 0;

  struct Difference {
    /// The first thing that differs: "weights", as the step found them, "loss" or "gradient". It is
    /// "step" where the short hashes of the tensors cannot tell.
    std::string what;
    /// For weights, the first tensor in the model's order; for gradients, the first in backward's.
    std::string tensor;
    /// How many tensors differ in the same way, of how many.
    int64_t tensors = 0, of = 0;
  };
  std::optional<Difference> difference;

  /// A sentence.
  std::string text() const;
  std::string json() const;
};

/// The settings that say which mesh and device to join. Refuses a step that the run has not
/// recorded, and a machine that cannot have its bits.
Settings settings_of(const ReplayRequest& request);

/// Takes the steps from the latest checkpoint before `step`, or else from the run's start, until
/// one differs. It writes nothing. Every rank calls it, and gets the same result.
Replay replay(const ReplayRequest& request);
Replay replay(const ReplayRequest& request, const Worker& worker);

}  // namespace guardbit
