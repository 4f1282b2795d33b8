#include "train/optimizers/rule.h"

#include <fmt/ranges.h>

#include <set>

#include "engine/error.h"

namespace guardbit::detail {
namespace {

void check(const OptimizerRule& rule) {
  if (rule.name.empty() || !rule.step) refuse("an optimizer's rule needs a `name` and a `step`.");
  // A state's name keys its tensor in a checkpoint, and its random numbers.
  std::set<std::string> taken{".", ".weights", ".remainder"};
  for (const OptimizerRule::State& state : rule.state) {
    if (taken.insert(suffix_of(state)).second) continue;
    refuse("{} cannot call a state \"{}\", since that name is empty or taken. Give it another.",
           rule.name, state.name);
  }
  for (const std::string& flag : rule.flags) {
    if (std::ranges::count(rule_flags, flag) > 0) continue;
    refuse("{} lists the flag \"{}\". A rule can obey {}.", rule.name, flag,
           fmt::join(rule_flags, ", "));
  }
}

}  // namespace

RuleOfEach assign_rules(Module& model, const OptimizerRule& chosen) {
  check(chosen);
  RuleOfEach rules;
  bool is_used = false;
  for (const Module* module : model.modules()) {
    for (const Parameter* p : module->own_parameters()) {
      if (!p->trainable) continue;
      const bool is_covered = !chosen.covers || chosen.covers(*module, *p);
      rules[p] = is_covered ? &chosen : &adamw();
      is_used |= is_covered;
    }
  }
  if (!is_used && !rules.empty()) {
    refuse("{} covers none of the trained parameters, so AdamW would take them all. Use adamw.",
           chosen.name);
  }
  return rules;
}

std::string suffix_of(const OptimizerRule::State& state) {
  std::string suffix = "." + state.name;
  std::ranges::replace(suffix, ' ', '_');
  return suffix;
}

}  // namespace guardbit::detail
