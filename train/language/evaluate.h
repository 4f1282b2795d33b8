#pragma once

#include <functional>
#include <optional>
#include <span>

#include "dist/shards.h"
#include "models/transformer.h"
#include "train/data/dataset.h"

namespace guardbit {

/// A filled model, and the recipe that it was filled with.
struct Runnable {
  const Transformer& model;
  const Recipe& recipe;
  /// If these hold its tensors, every rank of their mesh takes part, and gets the result.
  Shards* shards = nullptr;
};

struct EvalOptions {
  int64_t micro_batch = 1;
  /// The same model under another recipe.
  std::optional<Runnable> reference;
  /// After each micro-batch: the examples done so far, and its counted tokens' losses.
  std::function<void(int64_t, std::span<const double>)> on_batch;
};

struct Evaluation {
  /// The mean over the counted tokens, in nats.
  double loss = 0;
  int64_t tokens = 0;
  /// The mean of KL(reference || model) over the same tokens.
  std::optional<double> kl;
};

Evaluation evaluate(const Runnable& subject, const Dataset& data, const EvalOptions& options);

}  // namespace guardbit
