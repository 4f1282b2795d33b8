#include "models/adapter.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "engine/error.h"
#include "models/pattern.h"
#include "models/stored_tensors.h"

namespace guardbit {
namespace {

using detail::JsonObject;
using detail::matching;
using detail::Selector;

constexpr std::string_view config_name = "adapter_config.json";
constexpr std::string_view weights_name = "adapter_model.safetensors";
const std::string prefix = "base_model.model.";

void require_files(const fs::path& folder) {
  if (!is_there(folder / config_name)) {
    refuse("{} is not an adapter: there is no {} in it. {}", folder.string(), config_name,
           is_there(folder / "adapter" / config_name)
               ? fmt::format("The run's adapter is {}.", (folder / "adapter").string())
               : "Name a folder that LoRA training or PEFT's save_pretrained wrote.");
  }
  if (!is_there(folder / weights_name) && is_there(folder / "adapter_model.bin")) {
    refuse(
        "{} has its tensors as adapter_model.bin, and only safetensors are read. Load it in "
        "PEFT and call save_pretrained.",
        folder.string());
  }
}

void require_plain_lora(const Json& json, const JsonObject& file, const Transformer& model) {
  constexpr std::string_view fix = "That is not supported: merge the adapter in PEFT instead.";
  if (file.text("peft_type") != "LORA") file.reject("peft_type", "Only \"LORA\" is supported.");
  if (file.text("task_type", "CAUSAL_LM") != "CAUSAL_LM") {
    file.reject("task_type", "Only \"CAUSAL_LM\" is supported.");
  }
  if (file.text("bias", "none") != "none") file.reject("bias", fix);
  for (const char* key : {"lora_bias", "layer_replication", "target_parameters",
                          "trainable_token_indices", "alora_invocation_tokens"}) {
    if (file.is_set(key)) file.reject(key, fix);
  }
  // DoRA, Arrow, and the variants to come, which PEFT names alike. The harmless ones say how the
  // factors were first drawn, or where they are kept.
  const std::set<std::string> harmless{"use_rslora", "eva_config", "loftq_config", "corda_config",
                                       "runtime_config"};
  for (const auto& [key, value] : json.items()) {
    const bool is_variant = key.starts_with("use_") || key.ends_with("_config");
    if (is_variant && !harmless.contains(key) && JsonObject::is_on(value)) file.reject(key, fix);
  }
  // PiSSA, OLoRA, LoftQ and CorDA change the base weights as well.
  if (const Json* init = file.find("init_lora_weights"); init != nullptr && init->is_string() &&
                                                         *init != "gaussian" && *init != "eva" &&
                                                         *init != "orthogonal") {
    file.reject("init_lora_weights", fix);
  }
  if (model.config().tied && file.is_set("ensure_weight_tying")) {
    for (const std::string& name : file.texts("modules_to_save")) {
      if (name == "embed_tokens" || name == "lm_head") file.reject("ensure_weight_tying", fix);
    }
  }
}

Selector any_of(std::vector<std::string> names) {
  return [names = std::move(names)](const std::string& path) {
    return std::any_of(names.begin(), names.end(),
                       [&](const std::string& name) { return detail::names_module(name, path); });
  };
}

// In PEFT, one string is a regular expression, and a list holds ends of paths.
Selector read_selector(const JsonObject& file, const std::string& key) {
  const Json* value = file.find(key);
  return value != nullptr && value->is_string() ? matching(file.text(key), file, key)
                                                : any_of(file.texts(key));
}

Selector read_layers(const JsonObject& file) {
  const std::vector<int64_t> layers = file.integers("layers_to_transform");
  if (layers.empty()) return [](const std::string& /*path*/) { return true; };
  std::vector<std::string> lists = file.texts("layers_pattern");
  if (!file.is_set("layers_pattern")) lists = {"[^.]*"};
  return matching(
      fmt::format(R"(.*\.(?:{})\.(?:{})\..*)", fmt::join(lists, "|"), fmt::join(layers, "|")), file,
      "layers_pattern");
}

// The paths of the modules that PEFT would adapt.
std::vector<std::string> read_targets(const JsonObject& file, Transformer& model,
                                      const std::vector<std::string>& saved) {
  const Json* given = file.find("target_modules");
  const bool all_linear = given != nullptr && *given == "all-linear";
  const Selector usual = any_of(model.config().family->lora_targets);
  const Selector named = given == nullptr ? usual : read_selector(file, "target_modules");
  const Selector excluded = read_selector(file, "exclude_modules");
  const Selector in_layers = read_layers(file);
  const std::vector<std::string> spelled = file.texts("target_modules");

  std::vector<std::string> paths;
  for (const Module* module : model.modules()) {
    const std::string& path = module->path();
    if (path.empty() || excluded(path) || detail::is_inside_named(saved, path)) continue;
    const bool is_linear = dynamic_cast<const Linear*>(module) != nullptr;
    const bool in_full = std::find(spelled.begin(), spelled.end(), path) != spelled.end();
    if (all_linear ? !is_linear || module == &model.head()
                   : !in_full && !(named(path) && in_layers(path))) {
      continue;
    }
    if (!is_linear) {
      file.reject("target_modules", fmt::format("It matches {}, and only linear layers can be "
                                                "adapted: merge the adapter in PEFT instead.",
                                                path));
    }
    paths.push_back(path);
  }
  if (paths.empty()) {
    file.reject("target_modules", "It selects no layer. Use the model that it was trained on.");
  }
  return paths;
}

// Calls `set` for each target with the first key of a pattern object that matches its path's end.
void read_pattern(const JsonObject& file, const std::string& key,
                  const std::vector<std::string>& targets,
                  const std::function<void(const std::string& path, const JsonObject& pattern,
                                           const std::string& name)>& set) {
  if (!file.is_set(key)) return;
  const JsonObject pattern = file.object(key);
  std::set<std::string> left(targets.begin(), targets.end());
  for (const auto& entry : file.find(key)->items()) {
    const Selector matches = matching(fmt::format(R"((.*\.)?({}))", entry.key()), file, key);
    std::erase_if(left, [&](const std::string& path) {
      const bool is_named = matches(path);
      if (is_named) set(path, pattern, entry.key());
      return is_named;
    });
  }
}

LoraOptions read_options(const fs::path& path, Transformer& model) {
  const Json json = read_json(path);
  const JsonObject file(json, path.string());
  require_plain_lora(json, file, model);
  LoraOptions options{.rank = file.integer("r", 1, detail::max_lora_rank, 8),
                      .alpha = file.number("lora_alpha", 0, 1e30, 8),
                      .dropout = file.number("lora_dropout", 0, 1, 0),
                      .modules_to_save = file.texts("modules_to_save"),
                      .rank_stabilised = file.flag("use_rslora", false)};
  // PEFT passes over names that the model lacks.
  const std::vector<Module*> modules = model.modules();
  std::erase_if(options.modules_to_save, [&](const std::string& name) {
    return std::none_of(modules.begin(), modules.end(),
                        [&](const Module* module) { return module->path().ends_with(name); });
  });
  options.targets = read_targets(file, model, options.modules_to_save);
  read_pattern(file, "rank_pattern", options.targets, [&](auto& layer, auto& pattern, auto& name) {
    options.ranks[layer] = pattern.integer(name, 1, detail::max_lora_rank);
  });
  read_pattern(file, "alpha_pattern", options.targets, [&](auto& layer, auto& pattern, auto& name) {
    options.alphas[layer] = pattern.number(name, 0, 1e30);
  });
  return options;
}

// Where PEFT stores the base's embedding or head, which it does when the vocabulary has changed or
// one of them is a target.
std::array<std::string, 2> table_names(std::string_view path) {
  return {fmt::format("{}{}.weight", prefix, path),
          fmt::format("{}{}.base_layer.weight", prefix, path)};
}

// With a table that is also a module to save, PEFT writes both halves of its wrapper besides. It
// reads neither.
bool is_spare_copy(std::string_view name, const std::set<std::string>& landed) {
  for (const std::string_view end : {".original_module.weight", ".modules_to_save.weight"}) {
    if (!name.ends_with(end)) continue;
    return landed.contains(fmt::format("{}.weight", name.substr(0, name.size() - end.size())));
  }
  return false;
}

// As in PEFT, such a table replaces the base's, and of two that are tied the head's wins.
void load_tables(Transformer& model, const Safetensors& file, LoraOptions& options) {
  for (const auto& [path, weight] : {std::pair{model.embedding().path(), model.embedding().weight},
                                     {model.head().path(), model.head().weight}}) {
    for (const std::string& name : table_names(path)) {
      if (weight->trainable || file.find(name) == nullptr) continue;
      weight->source = file.at(name, weight->shape).source();
      options.tables[name] = weight;
    }
  }
}

// The last parts of the adapted layers' paths where those select no other layer, else the paths.
std::set<std::string> target_names(Transformer& model, const LoraOptions& options) {
  const auto last_part = [](const std::string& path) { return path.substr(path.rfind('.') + 1); };
  std::vector<std::string> adapted;
  std::set<std::string> partly;
  for (const Module* module : model.modules()) {
    const auto* layer = dynamic_cast<const Linear*>(module);
    if (layer != nullptr && layer->lora_a != nullptr) {
      adapted.push_back(module->path());
    } else if (!detail::is_inside_named(options.modules_to_save, module->path())) {
      partly.insert(last_part(module->path()));
    }
  }
  std::set<std::string> names;
  for (const std::string& path : adapted) {
    names.insert(partly.contains(last_part(path)) ? path : last_part(path));
  }
  return names;
}

}  // namespace

std::string base_of_adapter(const fs::path& folder) {
  require_files(folder);
  const Json json = read_json(folder / config_name);
  const JsonObject file(json, (folder / config_name).string());
  std::string base = file.text("base_model_name_or_path", "");
  // A revision means nothing to a folder, in PEFT too.
  if (!file.is_set("revision") || !is_hub_id(base) || is_there(base)) return base;
  base += "@" + file.text("revision");
  if (!is_hub_id(base)) file.reject("revision", "It must be a branch, a tag or a commit.");
  return base;
}

void fit_vocabulary(ModelSpec& spec, const fs::path& folder) {
  require_files(folder);
  const Safetensors file = detail::open_unwrapped(folder / weights_name);
  for (const std::string& name : table_names(spec.config.family->embedding_path())) {
    const StoredTensor* table = file.find(name);
    if (table == nullptr || table->shape.size() != 2 || table->shape[0] == 0) continue;
    if (table->shape[0] == spec.config.vocabulary || table->shape[1] != spec.config.width) continue;
    spec.config.vocabulary = table->shape[0];
    spec.is_resized = true;
  }
}

LoraOptions load_adapter(Transformer& model, const fs::path& folder) {
  require_files(folder);
  LoraOptions options = read_options(folder / config_name, model);
  const Safetensors file = detail::open_unwrapped(folder / weights_name);
  try {
    add_lora(model, options, Seed{});
  } catch (const InputError& error) {
    refuse("{}: {}", (folder / config_name).string(), error.what());
  }

  std::set<std::string> landed;
  for (Parameter* parameter : model.parameters()) {
    if (!parameter->trainable) continue;
    parameter->source = detail::stored_source(model, *parameter, file, prefix + parameter->name);
    parameter->read_codes = nullptr;
    landed.insert(prefix + parameter->name);
  }
  load_tables(model, file, options);
  for (const auto& [name, tensor] : file.tensors()) {
    if (landed.contains(name) || options.tables.contains(name) || is_spare_copy(name, landed))
      continue;
    refuse(
        "{} has a tensor \"{}\", for which this model and {} have no place. Use the model that "
        "the adapter was trained on.",
        file.path().string(), tensor.name, config_name);
  }
  return options;
}

void save_adapter(Transformer& model, const LoraOptions& options, const ModelSpec& base,
                  const fs::path& folder, const Whole& whole) {
  std::vector<TensorEntry> entries;
  for (const Parameter* parameter : model.parameters()) {
    if (!parameter->trainable) continue;
    entries.push_back(detail::stored_entry(model, *parameter, prefix + parameter->name, whole));
  }
  for (const auto& [name, table] : options.tables) {
    entries.push_back(detail::stored_entry(
        model, *table, name, [](const Parameter& p) { return p.source(0, p.count()); }));
  }
  detail::make_folder(folder);
  write_safetensors(folder / weights_name, entries);

  // PEFT declares alpha an integer, and some readers insist on it.
  const bool is_integer = options.alpha < 0x1p53 && options.alpha == std::floor(options.alpha);
  write_json(folder / config_name,
             {{"peft_type", "LORA"},
              {"task_type", "CAUSAL_LM"},
              {"base_model_name_or_path",
               base.commit.empty() ? base.name : base.name.substr(0, base.name.find('@'))},
              {"revision", base.commit.empty() ? Json() : Json(base.commit)},
              {"r", options.rank},
              {"lora_alpha", is_integer ? Json(int64_t(options.alpha)) : Json(options.alpha)},
              {"rank_pattern", options.ranks},
              {"alpha_pattern", options.alphas},
              {"lora_dropout", options.dropout},
              {"use_rslora", options.rank_stabilised},
              {"target_modules", target_names(model, options)},
              {"modules_to_save",
               options.modules_to_save.empty() ? Json() : Json(options.modules_to_save)},
              {"bias", "none"},
              {"fan_in_fan_out", model.config().family->stores_transposed}});
}

}  // namespace guardbit
