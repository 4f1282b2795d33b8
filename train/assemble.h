#pragma once

// From settings to a described model and its data, and from a trained model to its export.

#include <memory>
#include <optional>

#include "dist/shards.h"
#include "models/lora.h"
#include "models/model.h"
#include "train/data.h"
#include "train/settings.h"

namespace guardbit {

/// What an export remembers of its training, in a guardbit.json that PEFT and transformers ignore.
struct Provenance {
  std::string template_name, precision;
  /// For an adapter: what it takes to make its base again, should that be drawn from a seed.
  std::string tokenizer;
  std::optional<int64_t> base_seed;
};

/// A model with its adapter, described but not filled.
struct Assembly {
  ModelSpec spec;
  Tokenizer tokenizer;
  std::unique_ptr<Transformer> model;
  std::optional<LoraOptions> lora;
  /// Of the adapter, or else of the model. Empty for one that Guardbit did not write.
  Provenance provenance;
  int64_t base_seed = 0;
};

/// Finds the model and attaches `settings.adapter`, or a new one if `lora_rank` is set. It fills in
/// the settings that follow from them. `base_seed` draws a model that has no weights; by default it
/// is the adapter's, or the run's seed.
Assembly assemble(Settings& settings, Fetch what, std::optional<int64_t> base_seed = {});

/// For a model that is only run.
void freeze(Module& model);

/// Loads a data file, and refuses ids or lengths that the model cannot take.
Dataset load_data(const std::string& path, const Assembly& assembly, const Settings& settings);

/// Writes `adapter/` or `model/` inside `run`, and returns that folder. Every rank calls it, and
/// the first writes, a tensor at a time.
fs::path export_trained(const Assembly& assembly, const Shards& shards, const Settings& settings,
                        bool trained_on_text, const fs::path& run);

void write_provenance(const fs::path& folder, const Provenance& provenance);

}  // namespace guardbit
