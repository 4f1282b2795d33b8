#pragma once

// Finding the first infinity or NaN of a step, and the format that is to blame for it.

#include "lab/telemetry/telemetry.h"

namespace guardbit::detail {

/// Checks each op of a step. Under tensor parallelism every rank of the group has one.
class BadValueWatch {
 public:
  BadValueWatch(Transformer& model, const Shards& shards, std::span<const MicroBatch> batches)
      : model_(model), shards_(shards), batches_(batches) {}

  /// Returns whether the step has gone bad by now.
  bool see(const Event& event, int64_t micro_batch);
  /// For a forward op that `see` has passed: a value of it that is over half its format's limit.
  std::optional<NonFinite> near_limit(const Event& event, int64_t micro_batch) const;
  /// After a whole backward pass: looks at the parameters' summed gradients.
  void see_gradients();

  /// This rank's, without its step and loss scale.
  const std::optional<NonFinite>& found() const { return found_; }
  /// The micro-batch that it was in; past the last, for a sum over them.
  int64_t micro_batch() const { return micro_batch_; }

 private:
  NonFinite explain(const Event& event, size_t result) const;

  Transformer& model_;
  const Shards& shards_;
  std::span<const MicroBatch> batches_;
  bool over_ = false;
  std::optional<NonFinite> found_;
  int64_t micro_batch_ = 0;
};

/// Runs a failed step again with checks, and changes no weight. Every rank calls it, and gets the
/// same answer. `last_update` is the last step that this process did not skip, or 0.
std::optional<NonFinite> replay(const StepView& step, int64_t last_update);

/// The module that holds a parameter, and the parameter's name inside it.
std::pair<std::string, std::string> split_name(const Parameter& parameter);

}  // namespace guardbit::detail
