#pragma once

#include <optional>
#include <span>

#include "train/optimizers/optimizer.h"
#include "train/workload.h"

namespace guardbit {

/// A line of metrics.jsonl.
struct StepRecord {
  int64_t step = 0;
  /// The mean over the counted tokens.
  double loss = 0;
  Update update;
  /// The tokens that count in the loss, and all that went in.
  int64_t tokens = 0, input_tokens = 0;
  double seconds = 0;
  std::optional<double> eval_loss;
};

/// Ways to watch a step, none of which may change it. All are optional.
struct StepProbe {
  /// Asked before each micro-batch that this rank runs, with its place in the step.
  std::function<Observer(int64_t)> observer;
  /// When the gradients are summed, and the weights still as they were.
  std::function<void()> before_update;
  std::function<void(const StepRecord&)> after_update;
};

/// Leaves in the parameters the gradient of `scale` times the mean loss of the counted tokens, of
/// which there is at least one.
void find_gradients(const Recipe& recipe, Shards& shards, std::span<const MicroBatch> batches,
                    Seed seed, double scale, const StepProbe& probe = {});

/// Forward and backward on each micro-batch in turn, then one update. With no counted token it
/// changes nothing, and reports a skip. Every rank passes all the micro-batches, and runs its
/// share.
StepRecord train_step(const Recipe& recipe, Shards& shards, Optimizer& optimizer,
                      std::span<const MicroBatch> batches, Seed seed, const StepProbe& probe = {});

}  // namespace guardbit
