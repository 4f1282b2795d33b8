#pragma once

#include <functional>
#include <unordered_map>
#include <vector>

#include "dist/layout.h"
#include "engine/tape.h"

namespace guardbit {

/// A model's tensors, spread over a mesh of any size, one rank included. It takes the place of
/// `fill`: each parameter's `master` and `gradient` are this rank's shard, and its `value` is this
/// rank's tensor-parallel part, which has memory only while its stage is gathered.
///
///     Shards shards(model, plan, recipe, device, mesh);
///     shards.backward(micro_batches, [&](int64_t j) { return loss(j); });
///
/// Every rank makes the same calls, except where a method says "local".
class Shards {
 public:
  /// Resolves the recipe, and reads this rank's shards from the parameters' sources. The model must
  /// outlive this.
  Shards(Module& model, const ShardingPlan& plan, const Recipe& recipe, Device& device,
         Mesh mesh = {});
  ~Shards();
  Shards(const Shards&) = delete;
  Shards& operator=(const Shards&) = delete;

  const Mesh& mesh() const { return mesh_; }
  Device& device() const { return device_; }

  /// Calls `work(j)` for each of `count` micro-batches that falls to this data rank, which may run
  /// the model forward once.
  void forward(int64_t count, const std::function<void(int64_t)>& work);

  /// Replaces the parameters' gradients with the sum, in order of j, of those of `loss(j).total`.
  /// `loss` runs under a tape, and opens its own `Context`. `seed` is for stochastic `reduce` and
  /// `grads`, and should differ between steps. A parameter that no micro-batch used has no
  /// gradient. If `loss` or `work` throws on one data rank, all of them throw.
  void backward(int64_t count, const std::function<Loss(int64_t)>& loss, Seed seed = {});
  /// After that: fp64, on the device, and the same on every rank of any mesh. It has the squared
  /// norm of the whole gradient and the sum of all tokens' losses. Then, for each trainable
  /// parameter, come two numbers whose low 32 bits are the hashes of its weights and its gradient.
  Tensor totals() const;
  /// Local: frees the gradients.
  void clear_gradients();

  /// Local: where a parameter lies, the size of its bucket's chunks, and this rank's elements of
  /// it.
  const Placement& placement(const Parameter& parameter) const;
  int64_t chunk(const Parameter& parameter) const;
  Range range(const Parameter& parameter) const;

  /// Local: this rank's shard of a tensor that is shaped like a trainable parameter.
  Tensor read(const Parameter& parameter, const Source& source, const Format& format) const;
  /// The reverse: the whole tensor, on the CPU, from each rank's shard.
  Tensor whole(const Parameter& parameter, const Tensor& shard) const;

 private:
  struct BucketShard;
  struct Visit {
    size_t stage;
    Pass pass;
  };

  void load(BucketShard& local);
  void load_frozen(const BucketShard& local, const Placement& member) const;

  void run_micro_step(int64_t micro_batches, bool with_backward, const std::function<void()>& work);
  void attempt(const std::function<void()>& work);
  void end_step();
  void enter(size_t stage, Pass pass);
  void advance();
  bool reads(const Visit& visit) const;
  void fetch(size_t stage);
  void bind(size_t stage);
  void release(size_t stage);

  void deliver(Parameter& parameter, Tensor gradient);
  void add_zeros_for_unused();
  void send_gradients(size_t stage);
  void add_gradients();
  void add_rounded_apart(BucketShard& local, const Tensor& terms) const;

  Device& device_;
  Mesh mesh_;
  Layout layout_;
  std::vector<std::vector<BucketShard>> buckets_;  // By stage, then bucket.
  std::unordered_map<const Parameter*, std::pair<BucketShard*, const Placement*>> places_;

  std::vector<const Parameter*> trained_;  // In the model's order.

  Seed seed_;
  Tensor losses_;  // Of each micro-batch in the last `backward`, or 0 if another data rank ran it.

  // The micro-step under way: one micro-batch on each of the first `active_` data ranks.
  std::vector<Visit> visits_;
  size_t visited_ = 0;
  int64_t active_ = 0, first_micro_batch_ = 0;
  std::vector<BucketShard*> in_flight_;
  bool is_advancing_ = false;
  // What the model has thrown on this rank in this step.
  std::exception_ptr failure_;
};

}  // namespace guardbit
