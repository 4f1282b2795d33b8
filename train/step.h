#pragma once

#include <optional>
#include <span>

#include "models/transformer.h"
#include "train/batches.h"
#include "train/optimizer.h"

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

/// Forward and backward on each micro-batch in turn, then one update. With no counted token it
/// changes nothing, and reports a skip. Every rank passes all the micro-batches, and runs its
/// share.
StepRecord train_step(const Transformer& model, const Recipe& recipe, Shards& shards,
                      Optimizer& optimizer, std::span<const MicroBatch> batches, Seed seed);

}  // namespace guardbit
