#include "lab/diagnose/remedies.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "engine/text.h"
#include "lab/telemetry/measure.h"
#include "train/warnings.h"

namespace guardbit::detail {
namespace {

bool is_linear(const Module* module) { return dynamic_cast<const Linear*>(module) != nullptr; }

// A block's children are a norm, the attention, a norm and the MLP.
bool is_attention(Transformer& model, const Module& module) {
  const std::vector<Module*> blocks = model.blocks();
  return std::any_of(blocks.begin(), blocks.end(),
                     [&](const Module* block) { return block->children()[1] == &module; });
}

// The formats that `role` has in one module, if anything there uses it.
std::vector<Format> formats_of(std::string_view role, Transformer& model, const Module& module,
                               const Recipe& recipe) {
  const Formats f = recipe.at(module.path(), module.reach);
  const MatmulFormats& m = f.matmul;
  if (role == "compute") return {f.compute};
  if (role == "residual") return {f.residual};
  if (role == "scores" && is_attention(model, module)) return {f.scores};
  if (role == "logits" && &module == &model.head()) return {f.logits};
  if (role == "accumulate" && is_linear(&module)) return {f.accumulate};
  if (role == "matmul" && is_linear(&module)) {
    return {m.forward_input, m.forward_weight, m.dgrad_grad,
            m.dgrad_weight,  m.wgrad_grad,     m.wgrad_input};
  }
  std::vector<Format> found;
  for (const Parameter* p : module.own_parameters()) {
    const Formats own = recipe.at(module.path(), p->reach);
    if (role == "frozen" && !p->trainable) found.push_back(own.frozen);
    if (role == "weights" && p->trainable) found.push_back(own.weights);
    if (role == "reduce" && p->trainable) found.push_back(own.reduce);
    if (role == "grads" && p->trainable) found.push_back(own.grads);
    if (role == "moments" && p->trainable) {
      found.insert(found.end(), {own.first_moment, own.second_moment});
    }
  }
  return found;
}

// An entry for each of the roles that falls short of `target` inside `module`.
std::vector<std::string> widening(Transformer& model, Module& module, const std::string& text,
                                  const std::vector<std::string_view>& roles,
                                  const Format& target) {
  Remedy remedy{.module = &module == &model ? nullptr : &module};
  Recipe recipe(text);
  for (const std::string_view role : roles) {
    bool falls_short = false;
    for (const Module* inside : module.modules()) {
      for (const Format& format : formats_of(role, model, *inside, recipe)) {
        falls_short |= !holds(format, target) || format.accumulator.core != Core::none;
      }
      if (falls_short) break;
    }
    if (!falls_short) continue;
    remedy.entries.push_back(fmt::format("{}={}", role, target.name));
    // `matmul` and `accumulate` may follow `compute`, and then need no entry of their own.
    recipe = Recipe(text + "," + remedy.text());
  }
  return remedy.entries;
}

}  // namespace

std::string Remedy::text() const {
  const std::string glob = module != nullptr ? module->path() + ":" : "";
  return fmt::format("{}{}", glob, fmt::join(entries, "," + glob));
}

std::string with_remedies(const std::string& recipe, Remedies remedies) {
  // Then by layer, as a reader expects.
  const auto order = [](const Remedy& r) {
    const std::string path = r.module != nullptr ? r.module->path() : "";
    const size_t digit = std::min(path.find_first_of("0123456789"), path.size());
    return std::tuple(!path.empty(), std::strtol(path.c_str() + digit, nullptr, 10), path);
  };
  std::stable_sort(remedies.begin(), remedies.end(),
                   [&](const Remedy& a, const Remedy& b) { return order(a) < order(b); });
  std::string text = recipe;
  for (const Remedy& remedy : remedies) text += "," + remedy.text();
  return text;
}

std::vector<Module*> sites_of(Transformer& model) {
  std::vector<Module*> sites;
  const std::vector<Module*> blocks = model.blocks();
  for (Module* part : model.children()[0]->children()) {
    if (part->children().empty()) sites.push_back(part);
  }
  for (const Module* block : blocks) {
    sites.insert(sites.end(), block->children().begin(), block->children().end());
  }
  sites.push_back(&model.head());
  return sites;
}

std::vector<std::string> full_widening(Transformer& model, Module& module,
                                       const std::string& recipe, const Format& target) {
  std::vector<std::string_view> roles{"compute",    "scores", "logits", "matmul",
                                      "accumulate", "frozen", "weights"};
  if (&module == &model) roles.insert(roles.end(), {"residual", "reduce", "grads"});
  return widening(model, module, recipe, roles, target);
}

std::vector<std::string> each_alone(Transformer& model, const std::string& recipe,
                                    const std::vector<std::string_view>& roles) {
  std::vector<std::string> entries;
  for (const std::string_view role : roles) {
    for (std::string& entry : widening(model, model, recipe, {role}, fp32)) {
      entries.push_back(std::move(entry));
    }
  }
  return entries;
}

std::vector<std::string> part_of(Transformer& model, Module& module, const std::string& recipe,
                                 const std::vector<std::string>& entries) {
  std::vector<std::string_view> roles;
  roles.reserve(entries.size());
  for (const std::string& entry : entries) roles.push_back(split(entry, '=')[0]);
  return widening(model, module, recipe, roles, parse_format(split(entries[0], '=')[1]));
}

std::vector<std::vector<std::string>> partial_widenings(Transformer& model, Module& module,
                                                        const std::string& recipe) {
  const Format around = Recipe(recipe).at(module.path()).compute;
  const Format usual = Recipe(recipe.substr(0, recipe.find(','))).at("").compute;
  using Step = std::pair<std::vector<std::string_view>, Format>;
  std::vector<Step> steps{{{"scores"}, fp32},     {{"logits"}, fp32},
                          {{"accumulate"}, fp32}, {{"matmul"}, around},
                          {{"frozen"}, around},   {{"matmul", "frozen"}, around},
                          {{"compute"}, usual},   {{"compute", "matmul", "frozen"}, usual}};
  // bf16 has the range of fp32 in the memory of fp16.
  if (has_short_range(around)) {
    steps.insert(steps.end(), {{{"compute"}, bf16}, {{"compute", "matmul", "frozen"}, bf16}});
  }
  steps.insert(steps.end(), {{{"compute"}, fp32}, {{"compute", "matmul", "accumulate"}, fp32}});
  std::vector<std::vector<std::string>> ways;
  for (const auto& [roles, target] : steps) {
    std::vector<std::string> way = widening(model, module, recipe, roles, target);
    if (way.empty() || std::find(ways.begin(), ways.end(), way) != ways.end()) continue;
    ways.push_back(std::move(way));
  }
  std::stable_sort(ways.begin(), ways.end(),
                   [](const auto& a, const auto& b) { return a.size() < b.size(); });
  return ways;
}

}  // namespace guardbit::detail
