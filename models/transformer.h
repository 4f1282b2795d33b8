#pragma once

#include <memory>
#include <span>
#include <vector>

#include "models/families/family.h"

namespace guardbit {

/// The keys and values of one row's tokens so far. It starts empty, and grows as needed.
class KvCache {
 public:
  struct Entry {
    Tensor keys, values;  ///< From `to_cache`.
  };

  /// Puts `fresh` after a layer's first `rows.past()` tokens, and returns them together.
  Entry extend(int64_t layer, const Rows& rows, const Entry& fresh);
  /// The memory that it holds, with its room to grow.
  int64_t bytes() const;

 private:
  struct Layer {
    Entry room;
    int64_t tokens = 0;
  };
  std::vector<Layer> layers_;
};

/// The decoder of every family, with the module paths and parameter names of Hugging Face's
/// `...ForCausalLM`. All its matrices are [out, in]. Call it inside a `Context`, after `fill`.
class Transformer : public Module {
 public:
  /// Describes a model with fresh weights, drawn as transformers draws them.
  Transformer(ModelConfig config, Seed seed);

  const ModelConfig& config() const { return config_; }
  std::vector<Module*> blocks() { return stack_->children(); }
  Embedding& embedding() { return *tokens_; }
  /// When tied, its weight is the embedding's.
  Linear& head() { return *head_; }
  /// Where `fill` put the weights.
  Device& device() const { return tokens_->weight->value.device(); }

  /// `targets[i]` follows `ids[i]`, and is negative where it does not count. At least one counts,
  /// and `per_token` has those that do, in order.
  Loss loss(std::span<const int32_t> ids, std::span<const int32_t> targets, const Rows& rows,
            double weight = 1) const;

  /// [tokens, width], after the final norm. A cache takes one row, and has `rows.past()` tokens.
  Tensor hidden(std::span<const int32_t> ids, const Rows& rows, KvCache* cache = nullptr) const;
  /// [tokens, vocabulary], in `logits`.
  Tensor logits(const Tensor& hidden) const;
  /// Each token's loss from its logits, with the bits that `loss` gives it.
  Tensor losses(const Tensor& logits, std::span<const int32_t> targets) const;

  /// Whether Hugging Face's files hold this matrix as [in, out], as they do in GPT-2's blocks.
  bool is_stored_transposed(const Parameter& parameter) const;

 private:
  Tensor stream(std::span<const int32_t> ids, const Rows& rows, KvCache* cache) const;

  ModelConfig config_;
  Module body_;
  std::optional<Embedding> tokens_, positions_;
  std::optional<Rotary> rotary_;
  std::optional<Module> stack_;
  std::vector<std::unique_ptr<Block>> blocks_;
  std::optional<Norm> final_norm_;
  std::optional<Linear> head_;
};

/// An FSDP stage for each block, and the family's rules for tensor parallelism. Call it after
/// `add_lora`, which may untie the head.
ShardingPlan sharding_plan(Transformer& model);

}  // namespace guardbit
