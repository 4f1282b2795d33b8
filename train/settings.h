#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "dist/group.h"
#include "io/json.h"
#include "train/field.h"
#include "train/optimizers/rule.h"

namespace guardbit {

/// What a run is asked to do. docs/reference/commands.md describes each field as a flag. Those left
/// empty are chosen from the model and the data, and run.json records the choice.
struct Settings {
  std::string model, tokenizer, adapter;

  std::vector<fs::path> data, eval_data;
  double eval_split = 0;
  int64_t eval_every = 0;
  std::string encoding = "utf-8";
  std::vector<std::string> columns;
  std::string template_name, template_date;
  std::optional<int64_t> seq_len;
  bool no_shuffle = false;

  int64_t batch = 8;
  std::optional<int64_t> micro_batch;

  std::optional<int64_t> steps;
  std::optional<double> epochs, lr;
  double min_lr = 0;
  std::string schedule = "cosine";
  int64_t warmup = 0;
  std::string optimizer = "adamw";
  /// A rule of one's own, whose name then is `optimizer`. It cannot be stored, so whatever carries
  /// the run on needs it again.
  std::optional<OptimizerRule> own_rule;
  std::optional<double> momentum;
  std::vector<double> betas{0.9, 0.999};
  double eps = 1e-8, weight_decay = 0, clip = 1;
  int64_t seed = 0, rounding_seed = 0;

  int64_t lora_rank = 0;
  std::optional<double> lora_alpha;
  std::vector<std::string> lora_targets{"all-linear"};
  double lora_dropout = 0;
  std::vector<std::string> modules_to_save;

  std::string precision;
  std::string device = "cpu";
  bool exact = false;
  std::optional<int64_t> threads;
  int64_t fsdp = 1, tp = 1;
  /// In seconds: how long a rank may keep another waiting.
  double timeout = 300;
  bool recompute = false;
  /// Steps between records of telemetry, or 0 for none. `train_observed` makes them.
  int64_t observe = 0;

  int64_t save_every = 500, keep = 2;
  /// Of the export. Empty keeps each tensor's own format.
  std::string dtype;

  // These have no flag. A run records them, so that it goes on as it began.

  /// Whether `seq_len` was left to Guardbit, which then cuts no answer.
  bool fits_rows = false;
  /// The seed that chose the rows of `eval_split`. A branch with a new seed keeps it.
  std::optional<int64_t> split_seed;
  /// The format version whose rules turn rows into tokens.
  int64_t layout_version = 2;
  /// For each that is a hub id: the commit that it named when the run began.
  std::string model_commit, tokenizer_commit, adapter_commit;
  /// For a workload of one's own: how many of its examples, the last, are held out.
  int64_t held_out_examples = 0;

  /// For a purpose whose roundings may be stochastic.
  Seed seed_for(std::string_view purpose) const {
    return Seed{uint64_t(seed)}.with(purpose).with_rounding(rounding_seed);
  }
  /// The one that `own_rule` or `optimizer` names. Refuses an unknown name.
  OptimizerRule rule() const;
  /// Once `lr` has been chosen. The schedule is left without its length.
  OptimizerOptions optimizer_options() const {
    return {{schedule, lr.value_or(0), min_lr, warmup},
            betas[0],
            betas[1],
            eps,
            weight_decay,
            clip,
            seed_for("optimizer"),
            rule()};
  }

  bool holds_out() const { return !eval_data.empty() || eval_split > 0 || held_out_examples > 0; }
  /// Whether the run is bitwise identical on any machine and mesh.
  bool has_cpu_bits() const { return device == "cpu" || exact; }
  MeshShape mesh() const { return {int(fsdp), int(tp)}; }
};

/// A row for each member of `Settings`.
std::span<const Field<Settings>> setting_fields();

/// Refuses a value that is out of range, by its flag.
void check(const Settings& settings);

/// Refuses a flag that none of the rules of the model's parameters obeys, if it is among those
/// `given` or has left its default.
void require_obeyed(const Settings& settings, std::span<const std::string> given, Module& model);

/// The format that `--dtype` names. Any that a safetensors file cannot hold is refused.
Format export_format(std::string_view dtype);

/// Replaces each setting that names a file or folder, or may do so, by what `change` makes of it.
void change_paths(Settings& settings, const std::function<fs::path(const fs::path&)>& change);
/// Those settings' values.
std::vector<fs::path> paths_of(Settings settings);

/// With local paths made absolute, so that the run can be resumed from any folder.
Settings anchored(Settings settings);

/// `stored`, with the fields named in `names` taken from `given`. Refuses a change that `allowed`
/// does not cover. An input may always be named anew, for its content is checked later.
Settings overlay(Settings stored, const Settings& given, std::span<const std::string> names,
                 Changes allowed);

std::vector<Field<Settings>> differences(const Settings& a, const Settings& b);

Json settings_to_json(const Settings& settings);
/// Throws nlohmann's exceptions on a wrong type.
Settings settings_from_json(const Json& json);

}  // namespace guardbit
