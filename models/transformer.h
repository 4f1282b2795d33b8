#pragma once

#include <memory>
#include <span>
#include <vector>

#include "models/config.h"
#include "ops/layers.h"
#include "ops/transformer.h"

namespace guardbit {

/// The keys and values of one row's tokens so far. It starts empty, and grows as needed.
class KvCache {
 public:
  struct Entry {
    Tensor keys, values;  ///< [tokens, kv_heads * head_size]
  };

  /// Puts `fresh` after a layer's first `past` tokens, and returns them together.
  Entry extend(int64_t layer, int64_t past, const Entry& fresh);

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
  ~Transformer() override;

  const ModelConfig& config() const { return config_; }
  std::vector<Module*> blocks();
  Embedding& embedding();
  /// When tied, its weight is the embedding's.
  Linear& head();
  /// Where `fill` put the weights.
  Device& device() const;

  /// `targets[i]` follows `ids[i]`, and is negative where it does not count. At least one counts,
  /// and `per_token` has those that do, in order.
  Loss loss(std::span<const int32_t> ids, std::span<const int32_t> targets, const Rows& rows,
            double weight = 1) const;

  /// [tokens, width], after the final norm. A cache takes one row, and has `rows.past()` tokens.
  Tensor hidden(std::span<const int32_t> ids, const Rows& rows, KvCache* cache = nullptr) const;
  /// [tokens, vocabulary], in `logits`.
  Tensor logits(const Tensor& hidden) const;

  /// Whether Hugging Face's files hold this matrix as [in, out], as they do in GPT-2's blocks.
  bool is_stored_transposed(const Parameter& parameter) const;

 private:
  struct Parts;
  Tensor stream(std::span<const int32_t> ids, const Rows& rows, KvCache* cache) const;

  ModelConfig config_;
  std::unique_ptr<Parts> parts_;
};

}  // namespace guardbit
