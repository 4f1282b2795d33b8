#pragma once

// What the file of an architecture provides, and what it is built from.

#include "dist/layout.h"
#include "engine/context.h"
#include "engine/error.h"
#include "io/json_object.h"
#include "models/config.h"
#include "ops/ops.h"
#include "ops/transformer.h"

namespace guardbit {

class KvCache;

/// Where the tokens of one pass lie, for the ops that need to know.
struct Sequence {
  /// x is [tokens, heads * n], where n is the number of elements that RoPE turns in a head.
  Tensor rope(const Tensor& x) const { return guardbit::rope(x, *rotary, rows); }
  /// Causal attention, over the cached keys and values too if there are any. It takes any number of
  /// heads, since under tensor parallelism a rank has only some.
  Tensor attend(const Tensor& q, const Tensor& k, const Tensor& v) const;

  const Rows& rows;
  const std::optional<Rotary>& rotary;
  int64_t head_size = 0;
  KvCache* cache = nullptr;
  int64_t layer = 0;
};

/// One layer of the stack. Its code names no format, rank or adapter: those are applied to the
/// finished model.
class Block : public Module {
 public:
  using Module::Module;
  /// x is [tokens, width]: the rows of a micro-batch, end to end.
  virtual Tensor operator()(const Tensor& x, const Sequence& sequence) const = 0;

  /// For `plan`, the numbers that the tape keeps of each token: how many are on the residual
  /// stream, and how many each module makes. Norms and activations are computed again instead.
  struct Saved {
    int64_t on_stream = 0;
    std::vector<std::pair<const Module*, int64_t>> inside;
  };
  Saved saved;
};

struct Family {
  /// In config.json: its "model_type", and the "architectures" with and without a head.
  std::string_view model_type, with_head, without_head;
  /// Reads the sizes and options, refuses those that would be computed wrongly, and sets
  /// `make_block`. What the file leaves out has the default that transformers gives it.
  void (*read)(const detail::JsonObject& file, ModelConfig& config);

  /// Hugging Face's names for the modules around the blocks. A family with RoPE has no `positions`.
  std::string_view body, embedding, positions, blocks, final_norm;
  Norm::Kind norm = Norm::Kind::rms;
  std::vector<ShardingPlan::Rule> tensor_parallel;
  /// The layers that PEFT adapts if none are named.
  std::vector<std::string> lora_targets;

  /// The head's name in a checkpoint. Its module is always `lm_head`.
  std::string_view stored_head = "lm_head.weight";
  /// Whether a checkpoint holds the blocks' matrices as [in, out].
  bool stores_transposed = false;
  /// Whether `read` deals with the keys for a sliding window.
  bool reads_window = false;

  std::string embedding_path() const { return fmt::format("{}.{}", body, embedding); }
};

namespace detail {

// Far above any real model, and low enough that no count of bytes overflows.
inline constexpr int64_t max_width = 1 << 18, max_mlp_width = 1 << 20, max_layers = 1 << 10;
inline constexpr int64_t max_heads = 1 << 10, max_head_size = 1 << 12, max_positions = 1 << 30;
inline constexpr std::string_view no_windows =
    "Sliding windows are not supported: use full attention.";

inline bool is_tanh_gelu(std::string_view activation) {
  return activation == "gelu_new" || activation == "gelu_pytorch_tanh" || activation == "gelu_fast";
}

/// The object that has RoPE's keys. It is empty in older files, which have them at the top.
JsonObject rope_keys(const JsonObject& file);
/// Sets `rope_frequencies`, for turning `turned` elements of a head. `theta` is the default base.
void read_rope(const JsonObject& file, ModelConfig& config, int64_t turned, double theta);

}  // namespace detail
}  // namespace guardbit
