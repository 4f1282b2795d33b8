#include "train/step.h"

#include <chrono>

#include "engine/tape.h"
#include "ops/ops.h"

namespace guardbit {
namespace {

// Returns each counted token's loss.
Tensor accumulate_gradients(const Transformer& model, const Recipe& recipe, const MicroBatch& batch,
                            double weight, Seed seed) {
  const Context context(recipe, seed);
  Tape tape;
  const Loss loss =
      model.loss(batch.inputs, batch.targets, Rows(batch.lengths, model.device()), weight);
  tape.backward(loss.total);
  return loss.per_token;
}

}  // namespace

StepRecord train_step(const Transformer& model, const Recipe& recipe, Optimizer& optimizer,
                      std::span<const MicroBatch> batches, Seed seed) {
  const auto start = std::chrono::steady_clock::now();
  StepRecord record{.update = {.loss_scale = optimizer.scaler.scale, .skipped = true}};
  for (const MicroBatch& batch : batches) {
    record.tokens += batch.counted();
    record.input_tokens += std::ssize(batch.inputs);
  }
  if (record.tokens == 0) return record;

  // Every token has the same weight, so the way that rows are grouped does not change the mean.
  const double weight = optimizer.scaler.scale / double(record.tokens);
  const Tensor losses = Tensor::zeros({std::ssize(batches)}, fp64, model.device());
  for (int64_t j = 0; j < std::ssize(batches); ++j) {
    if (batches[j].counted() == 0) continue;
    const Tensor each = accumulate_gradients(model, recipe, batches[j], weight, seed.with(j));
    losses.sliced(0, j, j + 1).assign(sum(each.to(fp64), 0));
  }
  record.update = optimizer.step(losses);
  record.loss = record.update.loss_sum / double(record.tokens);
  record.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  return record;
}

}  // namespace guardbit
