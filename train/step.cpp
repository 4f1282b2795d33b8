#include "train/step.h"

#include <chrono>

namespace guardbit {

void find_gradients(const Recipe& recipe, Shards& shards, std::span<const MicroBatch> batches,
                    Seed seed, double scale, const StepProbe& probe) {
  std::vector<int64_t> counting;
  int64_t tokens = 0;
  for (int64_t j = 0; j < std::ssize(batches); ++j) {
    if (batches[j].counted > 0) counting.push_back(j);
    tokens += batches[j].counted;
  }
  // The weight is one over the whole step's count, so that the mean does not depend on how the rows
  // fall into micro-batches.
  const double weight = scale / double(tokens);
  shards.backward(
      std::ssize(counting),
      [&](int64_t i) {
        std::vector<Observer> observers;
        if (probe.observer) observers.push_back(probe.observer(counting[i]));
        const Context context(recipe, seed.with(counting[i]), std::move(observers));
        return batches[counting[i]].scalar_loss(weight);
      },
      seed);
}

StepRecord train_step(const Recipe& recipe, Shards& shards, Optimizer& optimizer,
                      std::span<const MicroBatch> batches, Seed seed, const StepProbe& probe) {
  const auto start = std::chrono::steady_clock::now();
  StepRecord record{.update = {.loss_scale = optimizer.scaler.scale, .skipped = true}};
  for (const MicroBatch& batch : batches) {
    record.tokens += batch.counted;
    record.input_tokens += batch.inputs;
  }
  if (record.tokens == 0) return record;

  find_gradients(recipe, shards, batches, seed, optimizer.scaler.scale, probe);
  if (probe.before_update) probe.before_update();
  record.update = optimizer.step(shards);
  record.loss = record.update.loss_sum / double(record.tokens);
  if (probe.after_update) probe.after_update(record);
  record.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  return record;
}

}  // namespace guardbit
