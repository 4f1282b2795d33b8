#include "train/language/open_model.h"

#include "engine/error.h"
#include "models/adapter.h"
#include "train/language/export.h"
#include "train/run/run_folder.h"

namespace guardbit {
namespace {

bool is_checkpoint(const fs::path& path) { return checkpoint_folder.describes(path); }

// A hub id with the commit that a run has pinned it to.
std::string pinned(const std::string& name, const std::string& commit) {
  return commit.empty() ? name : name.substr(0, name.find('@')) + "@" + commit;
}

// People name the run's folder when they mean the weights inside it.
void find_weights(std::string& name, bool is_adapter) {
  if (!run_folder.describes(name)) return;
  const fs::path weights = is_checkpoint(name) ? fs::path(name) : weights_of_run(name);
  if (holds_adapter(weights) != is_adapter) {
    is_adapter ? refuse("--adapter {0} has every weight trained. Pass it as --model {0}.", name)
               : refuse("--model {0} is a LoRA run. Pass it as --adapter {0}.", name);
  }
  name = weights;
}

fs::path find_adapter(Settings& s) {
  if (s.adapter.empty() || is_there(s.adapter)) return s.adapter;
  const std::string id = pinned(s.adapter, s.adapter_commit);
  require_hub_id(id, "adapter", "a run, a checkpoint, a PEFT folder");
  fs::path folder = fetch_adapter(id);
  s.adapter_commit = folder.filename();
  return folder;
}

// Whether --model leaves an adapter on the base that it was trained on. To name a hub id again
// does not undo the adapter's choice of its revision.
bool is_own_base(const std::string& given, const std::string& base) {
  std::error_code absent;
  return given.empty() || given == base || base.starts_with(given + "@") ||
         fs::equivalent(given, base, absent);
}

void require_same_base(const std::string& base, const std::vector<fs::path>& files,
                       const std::string& hash, const std::string& trained) {
  if (hash.empty() || hash_files(files) == hash) return;
  refuse("the files of {} have changed since {} was trained on them. Put them back{}.", base,
         trained, holds_adapter(trained) ? ", or choose a base with --model" : "");
}

// The model that a checkpoint's run assembled, reading its trained weights from the checkpoint.
// `s` may give it another tokenizer. `base` becomes the run's settings.
Assembly open_checkpoint(const std::string& folder, const Settings& s, Fetch what, Settings& base) {
  const Checkpoint checkpoint(folder);
  RunInfo info = checkpoint.info();
  base = info.settings;
  const bool keeps_base =
      folder == s.model || is_own_base(s.model, pinned(base.model, base.model_commit));
  if (!keeps_base) std::tie(base.model, base.model_commit) = std::tie(s.model, s.model_commit);
  if (!s.tokenizer.empty()) {
    std::tie(base.tokenizer, base.tokenizer_commit) = std::tie(s.tokenizer, s.tokenizer_commit);
  }
  Assembly a = assemble(base, what, Purpose::training, info.base_seed);
  if (keeps_base && what == Fetch::all) {
    require_same_base(base.model, a.files["model"], info.inputs["model"], folder);
  }
  if (const std::string& hash = info.inputs["tokenizer"];
      what != Fetch::config && s.tokenizer.empty() && !hash.empty() && a.tokenizer.hash() != hash) {
    refuse(
        "the tokenizer in {} has changed since {} was trained. Put it back, or give --tokenizer.",
        a.tokenizer.folder().string(), folder);
  }
  checkpoint.supply_weights(*a.model);
  // What has been trained is no longer what a quantised base holds.
  for (Parameter* parameter : a.model->parameters()) {
    if (parameter->trainable) parameter->read_codes = nullptr;
  }
  if (!a.lora) a.spec.compression.reset();
  if (!a.tokenizer.is_missing()) adopt_end_tokens(info.end_tokens, a.spec, a.tokenizer);
  a.provenance = Provenance::of(info);
  a.files[a.lora ? "adapter" : "model"].push_back(checkpoint.state_file());
  return a;
}

bool has_tokenizer(const fs::path& folder) {
  return is_there(folder / "tokenizer.json") || is_there(folder / "tokenizer_config.json");
}

Tokenizer choose_tokenizer(ModelSpec& spec, Settings& s, const fs::path& adapter,
                           const std::optional<Provenance>& trained) {
  const bool is_old = s.layout_version == 1 || (trained && trained->layout_version == 1);
  if (s.tokenizer.empty() && trained) s.tokenizer = trained->tokenizer;
  std::string choice = pinned(s.tokenizer, s.tokenizer_commit);
  // A run of format version 1 passed over the tokenizer of an adapter that it started from.
  if (choice.empty() && !adapter.empty() && s.layout_version > 1 && has_tokenizer(adapter)) {
    choice = adapter;
  }
  using enum Tokenizer::Declared;
  Tokenizer found = find_tokenizer(spec, choice, is_old ? in_tokenizer_json : anywhere);
  if (!choice.empty() && choice != "bytes" && !is_there(choice)) {
    s.tokenizer_commit = found.folder().filename();
  }
  return found.is_missing() && is_old ? find_tokenizer(spec, "bytes") : found;
}

// The base model, fitted to the folder of an adapter if there is one, and with its provenance.
Assembly open_base(Settings& s, Fetch what, const fs::path& adapter,
                   std::optional<Provenance> trained, int64_t base_seed) {
  if (is_checkpoint(s.model)) {
    Settings its_own;
    Assembly a = open_checkpoint(s.model, s, what, its_own);
    a.spec.name = s.model;
    a.spec.commit.clear();
    a.is_pretrained = true;
    if (trained) a.provenance = std::move(trained);
    return a;
  }
  ModelSpec spec = find_model(pinned(s.model, s.model_commit), what);
  s.model_commit = spec.commit;
  if (!trained && (adapter.empty() || !has_tokenizer(adapter))) {
    trained = Provenance::read(spec.folder);
  }
  if (!adapter.empty()) {
    fit_vocabulary(spec, adapter);
    const GenerationConfig own = GenerationConfig::read(adapter, spec.config);
    if (!own.json.empty()) spec.generation = own;
  }
  // A plan needs a tokenizer only when that sets the model's size.
  Tokenizer tokenizer = what != Fetch::config || s.model == "tiny"
                            ? choose_tokenizer(spec, s, adapter, trained)
                            : Tokenizer::missing("no tokenizer was asked for.");
  return {.spec = spec,
          .tokenizer = tokenizer,
          .model = describe(spec, Seed{uint64_t(base_seed)}),
          .provenance = std::move(trained),
          .base_seed = base_seed,
          .is_pretrained = !spec.folder.empty(),
          .files = {{"model", spec.files}},
          .inputs = {spec.folder, adapter}};
}

Assembly open_adapter(Settings& s, Fetch what, std::optional<int64_t> base_seed) {
  if (is_checkpoint(s.adapter)) {
    Settings its_own;
    Assembly a = open_checkpoint(s.adapter, s, what, its_own);
    std::tie(s.model, s.model_commit) = std::tie(its_own.model, its_own.model_commit);
    return a;
  }
  const fs::path folder = find_adapter(s);
  const std::optional<Provenance> trained = Provenance::read(folder);
  std::string base = base_of_adapter(folder);
  if (trained) base = trained->moved.find(base);
  const bool keeps_base = is_own_base(s.model, base);
  if (keeps_base) s.model = base;
  if (s.model.empty()) refuse("--model is needed, since {} names no base.", s.adapter);
  if (!base_seed && trained) base_seed = trained->base_seed;

  Assembly a = open_base(s, what, folder, trained, base_seed.value_or(s.seed));
  if (keeps_base && trained && what == Fetch::all) {
    require_same_base(s.model, a.files["model"], trained->base_hash, folder);
  }
  a.lora = load_adapter(*a.model, folder);
  a.files["adapter"] = {folder / "adapter_config.json"};
  a.files["adapter_weights"] = {folder / "adapter_model.safetensors"};
  return a;
}

}  // namespace

Assembly detail::open_model(Settings& s, Fetch what, std::optional<int64_t> base_seed) {
  if (s.model.empty() && s.adapter.empty()) {
    refuse("--model is needed: tiny, a folder, a config.json or a hub id.");
  }
  std::vector<fs::path> inputs = paths_of(s);
  if (s.model != "tiny") find_weights(s.model, false);
  find_weights(s.adapter, true);
  Assembly a = s.adapter.empty() ? open_base(s, what, {}, {}, base_seed.value_or(s.seed))
                                 : open_adapter(s, what, base_seed);
  for (const auto& more : {inputs, paths_of(s), a.files["model"]}) {
    a.inputs.insert(a.inputs.end(), more.begin(), more.end());
  }
  return a;
}

bool holds_adapter(const fs::path& folder) {
  if (!run_folder.describes(folder)) return is_there(folder / "adapter_config.json");
  const Settings trained = read_run_info(folder / "run.json").settings;
  return trained.lora_rank > 0 || !trained.adapter.empty();
}

}  // namespace guardbit
