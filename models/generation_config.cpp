#include "models/generation_config.h"

#include <nlohmann/json.hpp>

#include "io/json_object.h"

namespace guardbit {
namespace {

using detail::JsonObject;

constexpr std::string_view file_name = "generation_config.json";

// A key of transformers' GenerationConfig that is not obeyed, with the number at which it does
// nothing. False, an empty list and null count as 0.
struct Unsupported {
  const char* key;
  double neutral = 0;
  bool acts_on_greedy = true;
};

// clang-format off
constexpr auto unsupported = std::to_array<Unsupported>({
    {"num_beams", 1}, {"num_beam_groups", 1}, {"num_return_sequences", 1}, {"guidance_scale", 1},
    {"encoder_repetition_penalty", 1}, {"no_repeat_ngram_size"}, {"encoder_no_repeat_ngram_size"},
    {"min_length"}, {"min_new_tokens"}, {"max_time"}, {"stop_strings"}, {"bad_words_ids"},
    {"force_words_ids"}, {"constraints"}, {"suppress_tokens"}, {"begin_suppress_tokens"},
    {"sequence_bias"}, {"exponential_decay_length_penalty"}, {"token_healing"}, {"penalty_alpha"},
    {"dola_layers"}, {"watermarking_config"}, {"forced_bos_token_id", -1}, {"forced_eos_token_id", -1},
    {"min_p", 0, false}, {"top_h", 0, false}, {"typical_p", 1, false}, {"epsilon_cutoff", 0, false},
    {"eta_cutoff", 0, false},
});
// clang-format on

void require_supported(const JsonObject& file, bool is_greedy) {
  constexpr std::string_view fix = "That is not supported: remove the key, or use transformers.";
  for (const auto& [key, neutral, acts_on_greedy] : unsupported) {
    const Json* value = file.find(key);
    if (value == nullptr || (is_greedy && !acts_on_greedy)) continue;
    if (value->is_number() ? *value != neutral : JsonObject::is_on(*value)) file.reject(key, fix);
  }
  if (file.text("cache_implementation", "") == "quantized")
    file.reject("cache_implementation", fix);
}

}  // namespace

GenerationConfig GenerationConfig::read(const fs::path& folder, const ModelConfig& model) {
  const fs::path path = folder / file_name;
  if (folder.empty() || !fs::is_regular_file(path)) return {.eos = model.eos};
  GenerationConfig config{read_file(path, json_size_limit), path.string()};
  const Json json = parse_json(config.json, config.where);
  config.eos = detail::read_ids(JsonObject(json, config.where), "eos_token_id", model.vocabulary);
  return config;
}

Sampling GenerationConfig::sampling(const ModelConfig& model, double temperature,
                                    int64_t prompt_tokens) const {
  const std::string name = json.empty() ? "the model's config.json" : where;
  const Json parsed = parse_json(json.empty() ? model.json : json, name);
  const JsonObject file(parsed, name);
  require_supported(file, temperature == 0);
  Sampling sampling{.temperature = temperature,
                    .top_k = file.integer("top_k", -1, INT32_MAX, 0),
                    .top_p = file.number("top_p", 0, 1, 1),
                    .repetition_penalty = file.number("repetition_penalty", 1e-6, 1e6, 1),
                    .stop = eos};
  // Older versions of transformers wrote their default of 20 into every config.json.
  if (!json.empty() && file.find("max_length") != nullptr) {
    sampling.max_tokens =
        std::max<int64_t>(1, file.integer("max_length", 1, INT32_MAX) - prompt_tokens);
  }
  sampling.max_tokens = file.integer("max_new_tokens", 1, INT32_MAX, sampling.max_tokens);
  return sampling;
}

std::optional<double> GenerationConfig::suggested_temperature() const {
  if (json.empty()) return {};
  const Json parsed = parse_json(json, where);
  const JsonObject file(parsed, where);
  if (!file.flag("do_sample", false)) return {};
  return file.number("temperature", 0, 1e6, 1);
}

void GenerationConfig::save(const fs::path& folder) const {
  Json file = json.empty() ? Json::object() : parse_json(json, where);
  if (!eos.empty()) file["eos_token_id"] = eos.size() == 1 ? Json(eos.front()) : Json(eos);
  write_json(folder / file_name, file);
}

}  // namespace guardbit
