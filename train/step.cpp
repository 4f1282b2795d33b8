#include "train/step.h"

#include <chrono>

namespace guardbit {

StepRecord train_step(const Transformer& model, const Recipe& recipe, Shards& shards,
                      Optimizer& optimizer, std::span<const MicroBatch> batches, Seed seed) {
  const auto start = std::chrono::steady_clock::now();
  StepRecord record{.update = {.loss_scale = optimizer.scaler.scale, .skipped = true}};
  for (const MicroBatch& batch : batches) {
    record.tokens += batch.counted();
    record.input_tokens += std::ssize(batch.inputs);
  }
  if (record.tokens == 0) return record;

  // Every token has the same weight, so the way that rows are grouped does not change the mean.
  const double weight = optimizer.scaler.scale / double(record.tokens);
  std::vector<size_t> counting;
  for (size_t j = 0; j < batches.size(); ++j) {
    if (batches[j].counted() > 0) counting.push_back(j);
  }
  shards.backward(std::ssize(counting), [&](int64_t i) {
    const MicroBatch& batch = batches[counting[i]];
    const Context context(recipe, seed.with(counting[i]));
    return model.loss(batch.inputs, batch.targets, Rows(batch.lengths, model.device()), weight);
  });
  record.update = optimizer.step(shards);
  record.loss = record.update.loss_sum / double(record.tokens);
  record.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  return record;
}

}  // namespace guardbit
