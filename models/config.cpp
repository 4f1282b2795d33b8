#include "models/config.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "engine/error.h"
#include "engine/math.h"
#include "models/families/family.h"

namespace guardbit {

extern const Family llama, qwen2, qwen3, gpt2, gpt_neox;

namespace {

using namespace detail;

constexpr std::array families{&llama, &qwen2, &qwen3, &gpt2, &gpt_neox};

constexpr int64_t max_vocabulary = 1 << 24;

constexpr std::array<std::pair<std::string_view, Format>, 4> torch_dtypes{
    {{"float16", fp16}, {"bfloat16", bf16}, {"float32", fp32}, {"float64", fp64}}};

const Family* read_family(const JsonObject& file) {
  const std::string type = file.text("model_type", "");
  std::vector<std::string_view> types;
  for (const Family* known : families) {
    types.push_back(known->model_type);
    if (known->model_type != type) continue;
    for (const std::string& name : file.texts("architectures")) {
      if (name == known->with_head || name == known->without_head) continue;
      file.reject("architectures", fmt::format("Of this family, use a {}.", known->with_head));
    }
    return known;
  }
  file.reject("model_type",
              fmt::format("The supported architectures are {}.", fmt::join(types, ", ")));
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

void require_full_attention(const JsonObject& file, const ModelConfig& config) {
  const std::vector<std::string> types = file.texts("layer_types");
  for (const std::string& type : types) {
    if (type != "full_attention") file.reject("layer_types", no_windows);
  }
  if (!types.empty() || config.family->reads_window) return;
  // The family has no window, yet transformers would cut its key-value cache to one.
  for (const char* key : {"sliding_window", "attention_chunk_size"}) {
    if (file.integer(key, 0, max_positions, config.positions) < config.positions) {
      file.reject(key, no_windows);
    }
  }
}

}  // namespace

JsonObject detail::rope_keys(const JsonObject& file) {
  return file.object(file.is_set("rope_scaling") ? "rope_scaling" : "rope_parameters");
}

void detail::read_rope(const JsonObject& file, ModelConfig& config, int64_t turned, double theta) {
  if (file.flag("rope_interleaved", false)) {
    file.reject("rope_interleaved", "Use a model whose RoPE pairs the two halves of a head.");
  }
  const JsonObject rope = rope_keys(file);
  theta = rope.number("rope_theta", 1, 1e30, theta);
  std::vector<double>& frequencies = config.rope_frequencies;
  for (int64_t i = 0; i < turned; i += 2) {
    frequencies.push_back(math::pow(theta, -double(i) / double(turned)));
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
}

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
    const std::string method =
        file.object("quantization_config").text("quant_method", "method not named");
    if (method != "compressed-tensors") {
      refuse(
          "{}: \"quantization_config\" says that the checkpoint is quantised ({}), and only "
          "compressed-tensors can be read. Use the unquantised model; the recipe int8 quantises it "
          "as it loads.",
          where, method);
    }
  }

  config.vocabulary = file.integer("vocab_size", 1, max_vocabulary);
  config.init_deviation = file.number("initializer_range", 0, 1e3, 0.02);
  config.family->read(file, config);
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
  file.erase("quantization_config");
  file["architectures"] = Json::array({config.family->with_head});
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
