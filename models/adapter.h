#pragma once

// PEFT's adapter folder: adapter_config.json and adapter_model.safetensors.

#include "models/lora.h"
#include "models/model.h"

namespace guardbit {

/// The model that the adapter names as its base, with `@REVISION` if it names one of a hub id.
/// Empty if it names none.
std::string base_of_adapter(const fs::path& folder);

/// Before `describe`: takes the vocabulary's size from the tables that the adapter brings, if any.
void fit_vocabulary(ModelSpec& spec, const fs::path& folder);

/// Before `fill`: `add_lora` as the folder says, with the factors and saved modules reading from
/// it. Refuses options that would be computed wrongly, and a tensor that is missing or has no
/// place in the model. The result is what `save_adapter` needs to write the adapter again.
LoraOptions load_adapter(Transformer& model, const fs::path& folder);

/// Writes a folder that PEFT loads over the model `base`, making it if need be. `whole` is
/// called once for each trainable parameter, in the order of `model.parameters()`.
void save_adapter(Transformer& model, const LoraOptions& options, const ModelSpec& base,
                  const fs::path& folder, const Whole& whole);

}  // namespace guardbit
