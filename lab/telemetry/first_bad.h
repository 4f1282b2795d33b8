#pragma once

// Finding the first infinity or NaN of a step, and the format that is to blame for it.

#include "lab/telemetry/telemetry.h"

namespace guardbit::detail {

/// Checks each op of a step. Under tensor parallelism every rank of the group has one.
class BadValueWatch {
 public:
  explicit BadValueWatch(const Group& tensor_ranks) : tensor_ranks_(tensor_ranks) {}

  /// Returns whether the step has gone bad by now.
  bool see(const Event& event, int64_t micro_batch);
  /// After a whole backward pass: looks at the parameters' summed gradients.
  void see_gradients(Module& model);

  /// This rank's, without its step and loss scale.
  const std::optional<NonFinite>& found() const { return found_; }
  /// The micro-batch that it was in; past the last, for a sum over them.
  int64_t micro_batch() const { return micro_batch_; }

 private:
  const Group& tensor_ranks_;
  bool over_ = false;
  std::optional<NonFinite> found_;
  int64_t micro_batch_ = 0;
};

/// Runs a failed step again with checks, and changes no weight. Every rank calls it, and gets the
/// same answer. `last_update` is the last step that this process did not skip, or 0.
std::optional<NonFinite> replay(const StepView& step, int64_t last_update);

/// For a forward op whose values are finite: one of them that is over half its format's limit.
std::optional<NonFinite> near_limit(const Event& event);

}  // namespace guardbit::detail
