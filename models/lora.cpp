#include "models/lora.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "engine/error.h"
#include "ops/layers.h"

namespace guardbit {
namespace detail {

bool names_module(std::string_view name, std::string_view path) {
  return path.ends_with(name) &&
         (path.size() == name.size() || path[path.size() - name.size() - 1] == '.');
}

bool is_inside_named(const std::vector<std::string>& names, std::string_view path) {
  const std::string dotted = fmt::format(".{}.", path);
  return std::any_of(names.begin(), names.end(), [&](const std::string& name) {
    return dotted.find("." + name + ".") != std::string::npos;
  });
}

}  // namespace detail

namespace {

std::vector<Linear*> linear_layers(Module& model) {
  std::vector<Linear*> layers;
  for (Module* module : model.modules()) {
    if (auto* layer = dynamic_cast<Linear*>(module)) layers.push_back(layer);
  }
  return layers;
}

// The last parts of the modules' paths, for a message.
template <class Modules>
std::string choices(const Modules& modules) {
  std::set<std::string> names;
  for (const Module* module : modules) {
    if (module->children().empty()) {
      names.insert(module->path().substr(module->path().rfind('.') + 1));
    }
  }
  return fmt::to_string(fmt::join(names, ", "));
}

void check_numbers(const LoraOptions& options) {
  if (options.rank < 1 || options.rank > detail::max_lora_rank) {
    refuse("the LoRA rank is {}. Use 1 to {}.", options.rank, detail::max_lora_rank);
  }
  if (!(options.alpha >= 0) || !math::is_finite(options.alpha)) {
    refuse("the LoRA alpha is {}. Use a positive number, such as the rank.", options.alpha);
  }
  if (!(options.dropout >= 0 && options.dropout < 1)) {
    refuse("the LoRA dropout is {}. Use at least 0 and less than 1.", options.dropout);
  }
}

// The modules to save, with everything inside them. PEFT wraps each one that is named, so it
// cannot load an adapter that names a list of modules, or one module inside another.
std::set<const Module*> find_saved(Module& model, const std::vector<std::string>& names) {
  const std::vector<Module*> modules = model.modules();
  for (const std::string& name : names) {
    const auto matches = [&](const Module* module) { return module->path().ends_with(name); };
    if (name.empty() || std::none_of(modules.begin(), modules.end(), matches)) {
      refuse("the module to save \"{}\" is not in this model. Choose from {}, or give a path.",
             name, choices(modules));
    }
  }
  std::set<const Module*> saved;
  for (Module* module : modules) {
    const auto name = std::find_if(names.begin(), names.end(), [&](const std::string& end) {
      return module->path().ends_with(end);
    });
    if (name == names.end()) continue;
    if (saved.contains(module)) {
      refuse(
          "the module to save \"{}\" matches {}, which is inside another that is saved. Give a "
          "longer path, or name only the outer one.",
          *name, module->path());
    }
    if (!module->children().empty() && module->children().front()->path().ends_with(".0")) {
      refuse("the module to save \"{}\" is a list. Name its members, such as {}.", *name,
             module->children().front()->path());
    }
    for (const Module* inside : module->modules()) saved.insert(inside);
  }
  return saved;
}

std::vector<Linear*> find_targets(Module& model, const LoraOptions& options,
                                  const std::set<const Module*>& saved) {
  const std::vector<Linear*> layers = linear_layers(model);
  std::set<const Module*> named;
  for (const std::string& name : options.targets) {
    bool found = false;
    for (Module* module : model.modules()) {
      const auto* layer = dynamic_cast<const Linear*>(module);
      if (name == "all-linear" ? layer == nullptr || layer->weight->reach != Reach::always
                               : name.empty() || !detail::names_module(name, module->path())) {
        continue;
      }
      if (layer == nullptr) {
        refuse(
            "the LoRA target \"{}\" matches {}, which is not a linear layer. Train it whole with "
            "--modules-to-save, or choose from all-linear, {}.",
            name, module->path(), choices(layers));
      }
      named.insert(layer);
      found = true;
    }
    if (!found) {
      refuse("the LoRA target \"{}\" is not in this model. Choose from all-linear, {}.", name,
             choices(layers));
    }
  }

  std::vector<Linear*> targets;
  for (Linear* layer : layers) {
    if (layer->lora_a != nullptr) refuse("{} already has an adapter. Use one only.", layer->path());
    if (!named.contains(layer) || detail::is_inside_named(options.modules_to_save, layer->path()))
      continue;
    if (saved.contains(layer)) {
      refuse(
          "{} is a LoRA target, and is saved by a part of a name. Spell the module to save in "
          "full.",
          layer->path());
    }
    targets.push_back(layer);
  }
  if (targets.empty()) {
    refuse("LoRA has no layer to adapt. Name a target that is not saved whole, or use rank 0.");
  }
  return targets;
}

}  // namespace

void add_lora(Module& model, const LoraOptions& options, Seed seed) {
  check_numbers(options);
  const std::set<const Module*> saved = find_saved(model, options.modules_to_save);
  const std::vector<Linear*> targets = find_targets(model, options, saved);

  for (const Module* module : model.modules()) {
    for (Parameter* own : module->own_parameters()) own->trainable = saved.contains(module);
  }
  for (Linear* layer : linear_layers(model)) {
    if (!layer->is_tied() || !(saved.contains(layer) || layer->weight->trainable)) continue;
    layer->untie();
    layer->weight->trainable = saved.contains(layer);
  }
  for (Parameter* parameter : model.parameters()) {
    if (parameter->trainable) parameter->reach = Reach::none;
  }

  for (Linear* layer : targets) {
    const std::string& path = layer->path();
    const int64_t rank = options.ranks.contains(path) ? options.ranks.at(path) : options.rank;
    const double alpha = options.alphas.contains(path) ? options.alphas.at(path) : options.alpha;
    const int64_t out = layer->weight->shape[0], in = layer->weight->shape[1];
    const Seed own = seed.with("lora").with(path);
    layer->lora_a = layer->add_parameter("lora_A.weight", {rank, in},
                                         uniform_source(1 / std::sqrt(double(in)), own));
    layer->lora_b = layer->add_parameter("lora_B.weight", {out, rank}, constant_source(0));
    layer->lora_scale = alpha / (options.rank_stabilised ? std::sqrt(double(rank)) : double(rank));
    layer->lora_dropout = options.dropout;
  }
}

}  // namespace guardbit
