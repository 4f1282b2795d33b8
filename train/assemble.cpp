#include "train/assemble.h"

#include <nlohmann/json.hpp>

#include "engine/error.h"
#include "models/adapter.h"

namespace guardbit {
namespace {

constexpr std::string_view provenance_file = "guardbit.json";

bool is_there(const fs::path& path) {
  std::error_code unreadable;
  return fs::exists(path, unreadable);
}

template <class T>
std::optional<T> entry(const Json& json, const char* key) {
  const auto found = json.find(key);
  const bool fits = found != json.end() &&
                    (std::is_integral_v<T> ? found->is_number_integer() : found->is_string());
  return fits ? std::optional(found->get<T>()) : std::nullopt;
}

Provenance read_provenance(const fs::path& folder) {
  if (folder.empty() || !is_there(folder / provenance_file)) return {};
  const Json json = read_json(folder / provenance_file);
  return {entry<std::string>(json, "template").value_or(""),
          entry<std::string>(json, "precision").value_or(""),
          entry<std::string>(json, "tokenizer").value_or(""), entry<int64_t>(json, "base_seed")};
}

// People name the run's folder when they mean the export inside it, and an adapter knows its base.
void find_exports(Settings& s) {
  const auto is_run = [](const std::string& path) {
    return !path.empty() && is_there(fs::path(path) / "run.json");
  };
  if (is_run(s.adapter)) s.adapter = fs::path(s.adapter) / "adapter";
  if (is_run(s.model) && is_there(fs::path(s.model) / "adapter")) {
    refuse("--model {0} is a LoRA run. Pass it as --adapter {0}.", s.model);
  }
  if (is_run(s.model)) s.model = fs::path(s.model) / "model";
  if (s.model.empty() && !s.adapter.empty()) {
    const Json config = read_json(fs::path(s.adapter) / "adapter_config.json");
    s.model = entry<std::string>(config, "base_model_name_or_path").value_or("");
  }
  if (s.model.empty()) refuse("--model is needed: tiny, a folder, a config.json or a hub id.");
}

std::optional<LoraOptions> attach_adapter(Transformer& model, Settings& s) {
  if (!s.adapter.empty()) {
    LoraOptions found = load_adapter(model, s.adapter);
    const bool differs =
        (s.lora_rank != 0 && s.lora_rank != found.rank) ||
        s.lora_alpha.value_or(found.alpha) != found.alpha ||
        (s.lora_dropout != 0 && s.lora_dropout != found.dropout) ||
        (s.lora_targets != Settings().lora_targets && s.lora_targets != found.targets) ||
        (!s.modules_to_save.empty() && s.modules_to_save != found.modules_to_save);
    if (differs) {
      refuse(
          "{} has LoRA settings of its own (rank {}, alpha {}, dropout {}), and the flags "
          "differ. Drop the LoRA flags, or --adapter.",
          s.adapter, found.rank, found.alpha, found.dropout);
    }
    return found;
  }
  if (s.lora_rank == 0) {
    if (s.lora_alpha || s.lora_dropout != 0 || !s.modules_to_save.empty() ||
        s.lora_targets != Settings().lora_targets) {
      refuse(
          "LoRA flags were given without --lora-rank, which would train every weight. Add "
          "--lora-rank 8, or drop them.");
    }
    return std::nullopt;
  }
  if (!s.lora_alpha) s.lora_alpha = 2.0 * double(s.lora_rank);
  LoraOptions options{s.lora_rank, *s.lora_alpha, s.lora_dropout, s.lora_targets,
                      s.modules_to_save};
  add_lora(model, options, Seed{uint64_t(s.seed)}.with("lora"));
  return options;
}

}  // namespace

Assembly assemble(Settings& s, Fetch what, std::optional<int64_t> base_seed) {
  find_exports(s);
  ModelSpec spec = find_model(s.model, what);
  const Provenance provenance =
      read_provenance(s.adapter.empty() ? spec.folder : fs::path(s.adapter));
  if (s.tokenizer.empty()) s.tokenizer = provenance.tokenizer;
  // A plan needs a tokenizer only when that sets the model's size.
  const bool needs_tokenizer = what != Fetch::config || s.model == "tiny";
  Tokenizer tokenizer = needs_tokenizer ? find_tokenizer(spec, s.tokenizer) : Tokenizer::bytes();
  if (!base_seed) base_seed = provenance.base_seed.value_or(s.seed);

  std::unique_ptr<Transformer> model = describe(spec, Seed{uint64_t(*base_seed)});
  std::optional<LoraOptions> lora = attach_adapter(*model, s);
  for (Module* block : model->blocks()) block->recompute = s.recompute;

  const ModelConfig& config = spec.config;
  if (!s.seq_len) s.seq_len = std::min<int64_t>(s.model == "tiny" ? 128 : 512, config.positions);
  if (*s.seq_len > config.position_limit().value_or(*s.seq_len)) {
    refuse("--seq-len is {}, but {} has only {} positions. Use --seq-len {}.", *s.seq_len, s.model,
           config.positions, config.positions);
  }
  if (s.template_name.empty() && provenance.template_name != "none") {
    s.template_name = provenance.template_name;
  }
  return {std::move(spec), std::move(tokenizer), std::move(model),
          std::move(lora), provenance,           *base_seed};
}

void freeze(Module& model) {
  for (Parameter* parameter : model.parameters()) parameter->trainable = false;
}

Dataset load_data(const std::string& path, const Assembly& assembly, const Settings& s) {
  Dataset data = Dataset::load(path, assembly.tokenizer, {s.encoding, s.template_name, *s.seq_len});
  if (data.largest_id() >= assembly.spec.config.vocabulary) {
    refuse(
        "{} has the token id {}, but the model knows only {} tokens. Give the --tokenizer or "
        "--model that the file was made for.",
        path, data.largest_id(), assembly.spec.config.vocabulary);
  }
  return data;
}

void write_provenance(const fs::path& folder, const Provenance& p) {
  Json json{{"template", p.template_name}, {"precision", p.precision}};
  if (!p.tokenizer.empty()) json["tokenizer"] = p.tokenizer;
  if (p.base_seed) json["base_seed"] = *p.base_seed;
  write_json(folder / provenance_file, json);
}

fs::path export_trained(const Assembly& a, const Shards& shards, const Settings& s,
                        bool trained_on_text, const fs::path& run) {
  const Whole master = [&](const Parameter& p) { return shards.whole(p, p.master); };
  Provenance provenance{trained_on_text ? "none" : s.template_name, s.precision};
  fs::path folder = run / (a.lora ? "adapter" : "model");
  if (!shards.mesh().leads()) {
    for (const Parameter* p : a.model->parameters()) {
      if (p->trainable) master(*p);
    }
    return folder;
  }
  if (a.lora) {
    save_adapter(*a.model, *a.lora, s.model, folder, master);
    provenance.tokenizer = s.tokenizer;
    if (!a.spec.has_weights()) provenance.base_seed = a.base_seed;
  } else {
    save_model(*a.model, a.spec, a.tokenizer, folder, master);
  }
  write_provenance(folder, provenance);
  return folder;
}

}  // namespace guardbit
