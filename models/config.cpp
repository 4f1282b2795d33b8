#include "models/config.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "engine/error.h"
#include "engine/math.h"
#include "io/json_object.h"

namespace guardbit {
namespace {

using detail::JsonObject;

// Far above any real model, and low enough that no count of bytes overflows.
constexpr int64_t max_vocabulary = 1 << 24, max_width = 1 << 18, max_mlp_width = 1 << 20;
constexpr int64_t max_layers = 1 << 10, max_heads = 1 << 10, max_head_size = 1 << 12;
constexpr int64_t max_positions = 1 << 30;

struct Architecture {
  Family family;
  std::string_view model_type, with_head, without_head;
};

constexpr std::array<Architecture, 4> architectures{{
    {Family::llama, "llama", "LlamaForCausalLM", "LlamaModel"},
    {Family::qwen2, "qwen2", "Qwen2ForCausalLM", "Qwen2Model"},
    {Family::qwen3, "qwen3", "Qwen3ForCausalLM", "Qwen3Model"},
    {Family::gpt2, "gpt2", "GPT2LMHeadModel", "GPT2Model"},
}};

constexpr std::array<std::pair<std::string_view, Format>, 4> torch_dtypes{
    {{"float16", fp16}, {"bfloat16", bf16}, {"float32", fp32}, {"float64", fp64}}};

Family read_family(const JsonObject& file) {
  const std::string type = file.text("model_type", "");
  for (const Architecture& known : architectures) {
    if (known.model_type != type) continue;
    for (const std::string& name : file.texts("architectures")) {
      if (name == known.with_head || name == known.without_head) continue;
      file.reject("architectures", fmt::format("Of this family, use a {}.", known.with_head));
    }
    return known.family;
  }
  file.reject("model_type",
              "The supported architectures are llama (Llama 3, SmolLM2), qwen2, qwen3 and gpt2.");
}

// Llama 3.1 stretches the long wavelengths by `factor`, keeps the short ones, and blends between.
void stretch_as_llama3(std::vector<double>& frequencies, const JsonObject& rope, double trained) {
  const double factor = rope.number("factor", 1e-6, 1e9);
  const double low = rope.number("low_freq_factor", 0, 1e9);
  const double high = rope.number("high_freq_factor", 0, 1e9);
  if (high <= low) rope.reject("high_freq_factor", "It must be above \"low_freq_factor\".");
  for (double& frequency : frequencies) {
    const double turns = trained * frequency / math::two_pi;
    const double kept = std::clamp((turns - low) / (high - low), 0.0, 1.0);
    frequency = (1 - kept) * frequency / factor + kept * frequency;
  }
}

std::vector<double> read_rope(const JsonObject& file, const ModelConfig& config) {
  // transformers 5 moved theta and the scaling into one object.
  const JsonObject rope =
      file.object(file.is_set("rope_scaling") ? "rope_scaling" : "rope_parameters");
  for (const JsonObject* place : {&file, &rope}) {
    if (place->number("partial_rotary_factor", 0, 1, 1) != 1) {
      place->reject("partial_rotary_factor", "Use a model whose RoPE turns the whole head.");
    }
  }
  if (file.flag("rope_interleaved", false)) {
    file.reject("rope_interleaved", "Use a model whose RoPE pairs the two halves of a head.");
  }

  const double theta = rope.number("rope_theta", 1, 1e30, file.number("rope_theta", 1, 1e30, 1e4));
  std::vector<double> frequencies;
  for (int64_t i = 0; i < config.head_size; i += 2) {
    frequencies.push_back(math::pow(theta, -double(i) / double(config.head_size)));
  }

  const char* key = rope.find("rope_type") != nullptr ? "rope_type" : "type";
  const std::string type = rope.text(key, "default");
  if (type == "llama3") {
    // As in transformers, the length at the top of the file wins over the one in the object.
    const char* length = "original_max_position_embeddings";
    const int64_t inner = rope.integer(length, 1, max_positions, config.positions);
    stretch_as_llama3(frequencies, rope, double(file.integer(length, 1, max_positions, inner)));
  } else if (type != "default") {
    rope.reject(key, "The supported RoPE types are \"default\" and \"llama3\".");
  }
  return frequencies;
}

void require_full_attention(const JsonObject& file, const ModelConfig& config) {
  constexpr std::string_view reason = "Sliding windows are not supported: use full attention.";
  const std::vector<std::string> types = file.texts("layer_types");
  for (const std::string& type : types) {
    if (type != "full_attention") file.reject("layer_types", reason);
  }
  if (!types.empty()) return;
  if (config.family == Family::qwen2 || config.family == Family::qwen3) {
    // The window starts at layer `max_window_layers`, which is often past the last.
    if (file.flag("use_sliding_window", false) && !file.is_null("sliding_window") &&
        file.integer("max_window_layers", 0, max_positions, 28) < config.layers) {
      file.reject("use_sliding_window", reason);
    }
    return;
  }
  // These families have no window, yet transformers would cut their key-value cache to one.
  for (const char* key : {"sliding_window", "attention_chunk_size"}) {
    if (file.integer(key, 0, max_positions, config.positions) < config.positions) {
      file.reject(key, reason);
    }
  }
}

// Llama and the Qwens. What may be left out has the default that transformers gives it.
void read_llama(const JsonObject& file, ModelConfig& config) {
  const Family family = config.family;
  const bool llama = family == Family::llama;
  config.width = file.integer("hidden_size", 1, max_width);
  config.mlp_width = file.integer("intermediate_size", 1, max_mlp_width);
  config.layers = file.integer("num_hidden_layers", 1, max_layers);
  config.heads = file.integer("num_attention_heads", 1, max_heads);
  config.kv_heads = file.integer("num_key_value_heads", 1, max_heads, config.heads);
  if (config.heads % config.kv_heads != 0) {
    file.reject("num_key_value_heads",
                fmt::format("It must divide the {} attention heads.", config.heads));
  }
  const bool derived = file.find("head_dim") == nullptr && family != Family::qwen3;
  config.head_size =
      file.integer("head_dim", 2, max_head_size, derived ? config.width / config.heads : 128);
  if (derived && config.width % (2 * config.heads) != 0) {
    file.reject("num_attention_heads",
                fmt::format("It must cut the width {} into heads of an even size.", config.width));
  }
  if (config.head_size % 2 != 0) file.reject("head_dim", "RoPE needs an even size.");

  config.positions =
      file.integer("max_position_embeddings", 1, max_positions, llama ? 2048 : 32768);
  config.norm_eps = file.number("rms_norm_eps", 0, 1, 1e-6);
  config.tied = file.flag("tie_word_embeddings", false);
  config.output_bias = family != Family::qwen2 && file.flag("attention_bias", false);
  config.qkv_bias = family == Family::qwen2 || config.output_bias;
  config.mlp_bias = llama && file.flag("mlp_bias", false);
  config.rope_frequencies = read_rope(file, config);

  const std::string activation = file.text("hidden_act", "silu");
  if (activation != "silu" && activation != "swish") {
    file.reject("hidden_act", "The supported activation of this family is \"silu\".");
  }

  const int64_t padding =
      file.integer("pad_token_id", -config.vocabulary, max_positions, config.vocabulary);
  // PyTorch counts a negative row from the end.
  if (padding < config.vocabulary) {
    config.padding = int32_t((padding + config.vocabulary) % config.vocabulary);
  }
}

void read_gpt2(const JsonObject& file, ModelConfig& config) {
  const auto key = [&](const char* own, const char* common) {
    return file.find(common) != nullptr ? common : own;
  };
  config.width = file.integer(key("n_embd", "hidden_size"), 1, max_width);
  config.mlp_width = file.integer("n_inner", 1, max_mlp_width, 4 * config.width);
  config.layers = file.integer(key("n_layer", "num_hidden_layers"), 1, max_layers);
  const char* heads = key("n_head", "num_attention_heads");
  config.heads = config.kv_heads = file.integer(heads, 1, max_heads);
  if (config.width % config.heads != 0) {
    file.reject(heads, fmt::format("It must divide the width {}.", config.width));
  }
  config.head_size = config.width / config.heads;
  config.positions =
      file.integer(key("n_positions", "max_position_embeddings"), 1, max_positions, 1024);
  config.norm_eps = file.number("layer_norm_epsilon", 0, 1, 1e-5);
  config.tied = file.flag("tie_word_embeddings", true);
  config.qkv_bias = config.output_bias = config.mlp_bias = true;

  const std::string activation = file.text("activation_function", "gelu_new");
  if (activation != "gelu_new" && activation != "gelu_pytorch_tanh" && activation != "gelu_fast") {
    file.reject("activation_function", "The supported activation of GPT-2 is \"gelu_new\".");
  }
  for (const auto& [name, usual] : {std::pair{"scale_attn_weights", true},
                                    {"scale_attn_by_inverse_layer_idx", false},
                                    {"add_cross_attention", false}}) {
    if (file.flag(name, usual) != usual) {
      file.reject(name, fmt::format("Use a GPT-2 in which it is {}.", usual));
    }
  }
}

}  // namespace

std::vector<int32_t> detail::read_ids(const JsonObject& file, const char* key, int64_t vocabulary) {
  std::vector<int32_t> ids;
  for (const int64_t id : file.integers(key)) {
    if (id >= 0 && id < vocabulary) ids.push_back(int32_t(id));
  }
  return ids;
}

ModelConfig parse_config(std::string_view json, std::string_view where) {
  const Json parsed = parse_json(json, where);
  const JsonObject file(parsed, std::string(where));
  ModelConfig config{.family = read_family(file), .json = std::string(json)};
  if (file.is_set("quantization_config")) {
    refuse(
        "{}: \"quantization_config\" says that the checkpoint is quantised ({}), which cannot "
        "be read. Use the unquantised model; the recipe int8 quantises it as it loads.",
        where, file.object("quantization_config").text("quant_method", "method not named"));
  }

  config.vocabulary = file.integer("vocab_size", 1, max_vocabulary);
  config.init_deviation = file.number("initializer_range", 0, 1e3, 0.02);
  if (config.family == Family::gpt2) {
    read_gpt2(file, config);
  } else {
    read_llama(file, config);
  }
  require_full_attention(file, config);
  if (!file.flag("is_causal", true)) {
    file.reject("is_causal", "Use a model in which a token sees only those before it.");
  }
  if (file.integer("num_kv_shared_layers", 0, max_layers, 0) > 0) {
    file.reject("num_kv_shared_layers", "Use a model in which each layer has its own keys.");
  }
  if (file.is_set("per_layer_config")) {
    file.reject("per_layer_config", "Use a model whose layers are all alike.");
  }
  if (const std::string weights = file.text("transformers_weights", "model.safetensors");
      weights != "model.safetensors") {
    file.reject("transformers_weights",
                "The weights are read from model.safetensors: rename them, and remove this key.");
  }

  const std::vector<int32_t> bos = detail::read_ids(file, "bos_token_id", config.vocabulary);
  if (!bos.empty()) config.bos = bos.front();
  config.eos = detail::read_ids(file, "eos_token_id", config.vocabulary);
  const std::string dtype = file.text("dtype", file.text("torch_dtype", ""));
  for (const auto& [name, format] : torch_dtypes) {
    if (name == dtype) config.declared_format = format;
  }
  return config;
}

std::string config_json(const ModelConfig& config, const Format& format) {
  Json file = parse_json(config.json, "the model's config");
  for (const Architecture& known : architectures) {
    if (known.family == config.family) file["architectures"] = Json::array({known.with_head});
  }
  file["tie_word_embeddings"] = config.tied;
  file["vocab_size"] = config.vocabulary;
  if (!config.eos.empty()) {
    file["eos_token_id"] = config.eos.size() == 1 ? Json(config.eos.front()) : Json(config.eos);
  }
  // transformers 5 reads the first, and earlier versions the second.
  for (const auto& [name, known] : torch_dtypes) {
    if (known.storage == format.storage) file["dtype"] = file["torch_dtype"] = name;
  }
  return file.dump(2) + "\n";
}

}  // namespace guardbit
