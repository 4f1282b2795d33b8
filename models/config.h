#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ops/layers.h"

namespace guardbit {

class Block;
struct Family;

/// What a Hugging Face `config.json` says about a transformer.
struct ModelConfig {
  const Family* family = nullptr;
  /// Adds a block of this name to the stack. It knows the options that only this family has.
  std::function<std::unique_ptr<Block>(Module&, const std::string&, const ModelConfig&,
                                       const Init&)>
      make_block;

  int64_t vocabulary = 0, width = 0, mlp_width = 0, layers = 0;
  int64_t heads = 0, kv_heads = 0, head_size = 0;
  /// The longest row that the model was made for.
  int64_t positions = 0;
  double norm_eps = 0;
  /// The deviation of fresh weights.
  double init_deviation = 0;
  bool tied = false;
  /// In radians a position, scaling included. Empty for a model with a table of positions.
  std::vector<double> rope_frequencies;

  std::optional<int32_t> bos, padding;
  /// Any of these ends a text.
  std::vector<int32_t> eos;
  /// What the file claims the weights are stored in. The safetensors' own header decides.
  std::optional<Format> declared_format;
  /// The whole file, so that an export keeps what is not read here.
  std::string json;

  /// A model with a table of positions cannot go past its end. One with RoPE can.
  std::optional<int64_t> position_limit() const {
    return rope_frequencies.empty() ? std::optional(positions) : std::nullopt;
  }
};

/// Refuses, by name, every architecture and option that would be computed wrongly, and sizes that
/// are absurd or disagree. Messages start with `where`.
ModelConfig parse_config(std::string_view json, std::string_view where);

/// The `config.json` of an export whose tensors `format` holds.
std::string config_json(const ModelConfig& config, const Format& format);

namespace detail {

class JsonObject;

/// The token ids under a key, without those outside the vocabulary: shrunken configs often keep the
/// ids of a larger one, which can never come up.
std::vector<int32_t> read_ids(const JsonObject& file, const char* key, int64_t vocabulary);

}  // namespace detail
}  // namespace guardbit
