#pragma once

// Very small models of each family, for any suite.

#include <fmt/format.h>

#include <array>
#include <string>

#include "models/model.h"

namespace guardbit::testing {

enum class ModelType { llama, qwen2, qwen3, gpt2, gpt_neox };

inline constexpr std::array families{ModelType::llama, ModelType::qwen2, ModelType::qwen3,
                                     ModelType::gpt2, ModelType::gpt_neox};

/// A config.json with two layers of width 32, four heads, 64 positions and room for the byte
/// tokenizer. `extra` is more members, such as `"vocab_size": 8`, which override these.
inline std::string small_config(ModelType family, std::string_view extra = {}) {
  const std::array types{"llama", "qwen2", "qwen3", "gpt2", "gpt_neox"};
  const char* sizes =
      family == ModelType::gpt2
          ? R"("n_embd": 32, "n_inner": 48, "n_layer": 2, "n_head": 4, "n_positions": 64)"
          : R"("hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 8,
               "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64)";
  return fmt::format(R"({{"model_type": "{}", "vocab_size": 260, "initializer_range": 0.1,
                          "eos_token_id": 256, {}{}{}}})",
                     types[size_t(family)], sizes, extra.empty() ? "" : ", ", extra);
}

/// As `find_model` gives it for a bare config.json.
inline ModelSpec small_spec(ModelType family, std::string_view extra = {}) {
  return {.name = "small", .config = parse_config(small_config(family, extra), "config.json")};
}

/// A parameter as its source has it, in fp64.
inline Tensor source_of(const Parameter& parameter) {
  return parameter.read(0, parameter.count(), fp64, cpu()).reshaped(parameter.shape);
}

/// Adds noise to every trainable parameter's source, so that no bias, gain or LoRA factor has a
/// value that would hide a mistake.
inline void disturb(Module& model, Seed seed) {
  for (Parameter* parameter : model.parameters()) {
    if (!parameter->trainable) continue;
    std::vector<double> values = source_of(*parameter).to_vector<double>();
    const Seed own = seed.with(parameter->name);
    for (size_t i = 0; i < values.size(); ++i) values[i] += 0.05 * own.normal(i);
    parameter->source = tensor_source(Tensor::from(values, parameter->shape, fp32));
  }
}

/// Writes a checkpoint with seeded weights and the byte tokenizer, and returns its folder.
inline fs::path write_small_model(const fs::path& folder, ModelType family,
                                  const Format& format = fp32, std::string_view extra = {}) {
  const ModelSpec spec = small_spec(family, extra);
  const std::unique_ptr<Transformer> model = describe(spec, Seed{1});
  disturb(*model, Seed{2});
  save_model(*model, spec, Tokenizer::bytes(), folder,
             [&](const Parameter& parameter) { return source_of(parameter).to(format); });
  return folder;
}

}  // namespace guardbit::testing
