#pragma once

// What a model's generation_config.json says about choosing tokens.

#include <optional>
#include <string>
#include <vector>

#include "io/files.h"
#include "models/generate.h"

namespace guardbit {

struct GenerationConfig {
  /// The whole file, so that an export keeps what is not read here. Empty if there is none.
  std::string json, where;
  /// Any of these ends a text. They replace those of config.json, as they do in transformers.
  std::vector<int32_t> eos;

  /// From the file in `folder`, or else with the end tokens of `model`.
  static GenerationConfig read(const fs::path& folder, const ModelConfig& model);

  /// How the file, or else config.json, asks for tokens to be chosen at this temperature, after a
  /// prompt of this length. Refuses by name each key that would change the choice and is not
  /// obeyed.
  Sampling sampling(const ModelConfig& model, double temperature, int64_t prompt_tokens) const;

  /// The temperature that the file suggests, if it is for sampling.
  std::optional<double> suggested_temperature() const;

  void save(const fs::path& folder) const;
};

}  // namespace guardbit
