#pragma once

// From settings to a described model and its data.

#include <memory>
#include <optional>

#include "models/lora.h"
#include "models/model.h"
#include "train/data/dataset.h"
#include "train/run/provenance.h"
#include "train/workload.h"

namespace guardbit {

/// A model with its adapter, described but not filled.
struct Assembly {
  ModelSpec spec;
  Tokenizer tokenizer;
  std::shared_ptr<Transformer> model;
  std::optional<LoraOptions> lora;
  /// Of the adapter, or else of the model.
  std::optional<Provenance> provenance;
  int64_t base_seed = 0;
  /// What the settings and the provenance say about reading data for this model.
  DataOptions reading;
  /// Whether the base's weights come from files, and not from a seed.
  bool is_pretrained = false;
  /// The files that identify the "model", and any "adapter" and "adapter_weights".
  std::map<std::string, std::vector<fs::path>> files;
  /// Every file and folder that the model and tokenizer are read from, under any of its names.
  std::vector<fs::path> inputs;
};

/// Finds the model and attaches `settings.adapter`, or a new one if `lora_rank` is set. It fills in
/// the settings that follow from them, and from how they were trained. `base_seed` draws a model
/// that has no weights; by default it is the adapter's, or the run's seed.
///
/// The model and the adapter may each be a run or a checkpoint. A base that is no longer the one
/// they were trained on is refused.
Assembly assemble(Settings& settings, Fetch what, Purpose purpose = Purpose::inference,
                  std::optional<int64_t> base_seed = {});

/// Whether a run, a checkpoint or an export is a LoRA adapter's, and not a whole model's.
bool holds_adapter(const fs::path& folder);

/// For a model that is only run.
void freeze(Module& model);

struct Data {
  Dataset train;
  std::optional<Dataset> held_out;
  /// For the user. One sentence each.
  std::vector<std::string> notes;
  int64_t cut_rows = 0, dropped_rows = 0;
};

/// Loads `data`, with `eval_data` or `eval_split`, and fills in the settings that follow from the
/// rows. Refuses ids and lengths that the model cannot take.
Data load_data(const Assembly& assembly, Settings& settings);

/// The rows that fit a token budget, which depends on the kind of device alone.
int64_t default_micro_batch(const Settings& settings, int64_t longest_row);
/// Chooses `micro_batch` and `lr` if they are open, and checks the result.
void choose_defaults(Settings& settings, const Assembly& assembly, int64_t longest_row);

/// Without any examples, which a plan does not need.
Workload workload_of(const Assembly& assembly, const Settings& settings, int64_t longest_row);

}  // namespace guardbit
