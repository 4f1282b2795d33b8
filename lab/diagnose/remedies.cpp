#include "lab/diagnose/remedies.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "engine/formats/tensor_core.h"
#include "engine/text.h"
#include "train/warnings.h"

namespace guardbit::detail {
namespace {

// Whether `role` is narrower than `target` somewhere in this module itself.
bool falls_short(std::string_view role, const Node& node, const Recipe& recipe,
                 const Format& target) {
  const auto is_narrow = [&](Reach reach) {
    return std::ranges::any_of(recipe.at(node.path, reach).of(role), [&](const Format& format) {
      return !holds(format, target) || format.accumulator.core != Core::none;
    });
  };
  if (role == "compute") return is_narrow(node.reach);
  return std::ranges::any_of(
      node.roles, [&](const auto& use) { return use.first == role && is_narrow(use.second); });
}

// Whether `sum` is a tensor core that has no model for some of the `operands` at this module.
bool cannot_multiply(const Node& node, const Recipe& recipe, const char* sum,
                     const char* operands) {
  // LoRA's products have the formats of a tensor that no scaled format reaches.
  return std::ranges::any_of(std::array{node.reach, Reach::none}, [&](Reach reach) {
    const Formats f = recipe.at(node.path, reach);
    const Core core = f.of(sum)[0].accumulator.core;
    return core != Core::none && std::ranges::any_of(f.of(operands), [&](const Format& operand) {
             return core_model(core, operand, operand) == nullptr;
           });
  });
}

// An entry for each of the roles that falls short of `target` inside `module`.
std::vector<std::string> widening(const Node& module, const std::string& text,
                                  const std::vector<std::string_view>& roles,
                                  const Format& target) {
  Remedy remedy{.module = module.path.empty() ? nullptr : &module};
  Recipe recipe(text);
  for (const std::string_view role : roles) {
    const auto is_narrow = [&](const Node* n) { return falls_short(role, *n, recipe, target); };
    if (std::ranges::none_of(module.all(), is_narrow)) continue;
    remedy.entries.push_back(fmt::format("{}={}", role, target.name));
    // `matmul` and `accumulate` may follow `compute`, and then need no entry of their own.
    recipe = Recipe(text + "," + remedy.text());
  }
  return remedy.entries;
}

}  // namespace

std::string Remedy::text() const {
  const std::string glob = module != nullptr ? module->path + ":" : "";
  return fmt::format("{}{}", glob, fmt::join(entries, "," + glob));
}

std::string with_remedies(const std::string& recipe, Remedies remedies) {
  // Then by layer, as a reader expects.
  const auto order = [](const Remedy& r) {
    const std::string path = r.module != nullptr ? r.module->path : "";
    const size_t digit = std::min(path.find_first_of("0123456789"), path.size());
    return std::tuple(!path.empty(), std::strtol(path.c_str() + digit, nullptr, 10), path);
  };
  std::stable_sort(remedies.begin(), remedies.end(),
                   [&](const Remedy& a, const Remedy& b) { return order(a) < order(b); });
  std::string text = recipe;
  for (const Remedy& remedy : remedies) text += "," + remedy.text();
  return text;
}

std::string with_possible_sums(const Node& model, std::string text) {
  Recipe recipe(text);
  if (recipe.spelled_out().find("accumulate") == std::string::npos) return text;
  for (const Node* node : model.all()) {
    for (const auto& [sum, operands] :
         {std::pair{"accumulate", "matmul"}, {"accumulate.attention", "attention"}}) {
      if (!cannot_multiply(*node, recipe, sum, operands)) continue;
      text += fmt::format(",{}{}{}=fp32", node->path, node->path.empty() ? "" : ":", sum);
      recipe = Recipe(text);
    }
  }
  return text;
}

std::vector<const Node*> sites_of(const Subject& subject) {
  const std::vector<const Node*> all = subject.model.all();
  std::vector<const Node*> sites;
  for (const Node* node : all) {
    const bool is_inside_one = !sites.empty() && is_within(node->path, sites.back()->path);
    if (node->path.empty() || (is_inside_one && !subject.is_external)) continue;
    const bool is_site =
        !subject.sites.empty()
            ? std::ranges::count(subject.sites, node->path) > 0
            : node->children.empty() || (node->computes && 2 * node->all().size() <= all.size());
    if (is_site) sites.push_back(node);
  }
  return sites;
}

std::vector<std::string> full_widening(const Node& module, const std::string& recipe,
                                       const Format& target) {
  std::vector<std::string_view> roles{
      "compute", "scores", "logits", "matmul", "accumulate", "attention", "accumulate.attention",
      "frozen",  "weights"};
  if (module.path.empty()) roles.insert(roles.end(), {"residual", "reduce", "grads"});
  return widening(module, recipe, roles, target);
}

std::vector<std::string> each_alone(const Node& model, const std::string& recipe,
                                    const std::vector<std::string_view>& roles) {
  std::vector<std::string> entries;
  for (const std::string_view role : roles) {
    for (std::string& entry : widening(model, recipe, {role}, fp32)) {
      entries.push_back(std::move(entry));
    }
  }
  return entries;
}

std::vector<std::string> part_of(const Node& module, const std::string& recipe,
                                 const std::vector<std::string>& entries) {
  std::vector<std::string_view> roles;
  roles.reserve(entries.size());
  for (const std::string& entry : entries) roles.push_back(split(entry, '=')[0]);
  return widening(module, recipe, roles, parse_format(split(entries[0], '=')[1]));
}

std::vector<std::vector<std::string>> partial_widenings(const Node& module,
                                                        const std::string& recipe) {
  const Format around = Recipe(recipe).at(module.path).compute;
  const Format usual = Recipe(recipe.substr(0, recipe.find(','))).at("").compute;
  using Step = std::pair<std::vector<std::string_view>, Format>;
  std::vector<Step> steps{{{"scores"}, fp32},
                          {{"logits"}, fp32},
                          {{"accumulate"}, fp32},
                          {{"matmul"}, around},
                          {{"accumulate.attention"}, fp32},
                          {{"attention"}, around},
                          {{"frozen"}, around},
                          {{"matmul", "frozen"}, around},
                          {{"compute"}, usual},
                          {{"compute", "matmul", "frozen"}, usual}};
  // bf16 has the range of fp32 in the memory of fp16.
  if (has_short_range(around)) {
    steps.insert(steps.end(), {{{"compute"}, bf16}, {{"compute", "matmul", "frozen"}, bf16}});
  }
  steps.insert(steps.end(), {{{"compute"}, fp32}, {{"compute", "matmul", "accumulate"}, fp32}});
  std::vector<std::vector<std::string>> ways;
  for (const auto& [roles, target] : steps) {
    std::vector<std::string> way = widening(module, recipe, roles, target);
    if (way.empty() || std::find(ways.begin(), ways.end(), way) != ways.end()) continue;
    ways.push_back(std::move(way));
  }
  std::stable_sort(ways.begin(), ways.end(),
                   [](const auto& a, const auto& b) { return a.size() < b.size(); });
  return ways;
}

}  // namespace guardbit::detail
