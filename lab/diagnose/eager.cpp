#include "lab/diagnose/eager.h"

#include <algorithm>

#include "engine/text.h"
#include "lab/diagnose/tolerance.h"
#include "lab/wording.h"

namespace guardbit::detail {
namespace {

bool has_scaled_format(const Node& model, const Recipe& recipe) {
  return std::ranges::any_of(model.all(), [&](const Node* module) {
    return scaled_tolerance(recipe.at(module->path, module->reach)) > 0;
  });
}

// The greatest magnitude that an inner role has, and where.
std::pair<double, const Node*> largest_of(std::string_view role, const Node& model,
                                          const Trace& trace) {
  std::pair<double, const Node*> most{};
  for (const Node* node : model.all()) {
    for (const auto& [name, op] : trace.ops_in(node->path)) {
      if (op.inner_role == role && op.inner_peak >= most.first) most = {op.inner_peak, node};
    }
  }
  return most;
}

// `under` says what was run, if that was not the user's recipe.
std::string finding_of(const EagerCheck& c, const Format& format, std::string_view under) {
  const std::string reach = fmt::format("They reach {} in {}", magnitude(c.largest), c.module);
  const char* remedy =
      c.role == "scores" ? "with q.k in fp32, as in fused attention" : "with the head in fp32";
  const std::string remedied = fmt::format("{} {}", percent(c.remedied_error), remedy);
  if (c.verdict == "overflows") {
    const std::string cause = c.largest > c.limit
                                  ? fmt::format("{} holds at most {}", c.format, magnitude(c.limit))
                                  : fmt::format("in {} the step overflows", c.format);
    return fmt::format("{}, and {}. {} error is {}.", reach, cause, under, remedied);
  }
  const double gap = std::ldexp(2 * unit_roundoff(format), std::ilogb(std::max(c.largest, 1e-30)));
  return fmt::format("{}, where {} values lie {} apart. {} error is then {}, and {}.", reach,
                     c.format, magnitude(gap, 2), under, percent(c.gradient_error), remedied);
}

}  // namespace

void check_eager(Trials& trials, const Trace& trace, Diagnosis& d) {
  const Format narrow = Recipe(d.recipe).at("").compute;
  const Node& model = trials.subject.model;
  // A narrow reference has errors of its own that are as large as those in question.
  const Recipe reference(d.reference);
  if (holds(narrow, fp32) || !holds(reference.at("").compute, fp32) ||
      has_scaled_format(model, reference))
    return;
  // Each role is judged with the other wide.
  const auto wide = [&](std::string recipe) {
    const Formats f = Recipe(recipe).at("");
    if (!holds(f.scores, fp32)) recipe += ",scores=fp32";
    if (!holds(f.logits, fp32)) recipe += ",logits=fp32";
    return recipe;
  };
  trials.subject.purpose = "the recipe as PyTorch would run it";
  std::string base = wide(d.recipe), under = "The";
  double tolerance = d.tolerance;
  // Under scaled formats any change at all draws new rounding errors, which would drown these.
  if (has_scaled_format(model, Recipe(base))) {
    if (lower_case(base).find("attention") != std::string::npos)
      base += fmt::format(",attention={}", narrow.name);
    base += fmt::format(",matmul={0},frozen={0}", narrow.name);
    under = "Without the scaled formats, the";
    tolerance = tolerance_for(narrow);
  }
  // So would an error of ten times the tolerance.
  const Outcome& own = trials.run(base);
  if (own.first_nonfinite || (d.fix && own.error > 10 * tolerance)) {
    if (!d.fix) return;
    base = wide(*d.fix);
    under = own.first_nonfinite ? "The recipe overflows anyway. Under the fix, the"
                                : "Under the fix, the";
    tolerance = d.tolerance;
  }

  for (const std::string role : {"scores", "logits"}) {
    const auto [largest, module] = largest_of(role, model, trace);
    if (module == nullptr) continue;
    std::string remedied = base;
    if (role == "logits") {
      remedied += fmt::format(",{0}:compute=fp32,{0}:matmul=fp32", module->path);
      // In PyTorch an fp32 head reads its weights unrounded, also where they are the embedding's.
      if (module->borrows_from) remedied += fmt::format(",{}:compute=fp32", *module->borrows_from);
    }
    EagerCheck check{
        role,     std::string(narrow.name),  largest, module->path, largest_finite(narrow),
        INFINITY, trials.run(remedied).error};
    trials.subject.purpose = fmt::format("{} in {}, as in PyTorch", role, narrow.name);
    if (largest <= check.limit) {
      check.gradient_error = trials.run(fmt::format("{},{}={}", base, role, narrow.name)).error;
    }
    // A recipe that is over its tolerance for another reason is not made inaccurate by this role.
    const bool is_harmed = check.gradient_error > std::max(tolerance, 1.25 * check.remedied_error);
    check.verdict = std::isinf(check.gradient_error) ? "overflows"
                    : is_harmed                      ? "inaccurate"
                                                     : "fine";
    check.finding = finding_of(check, narrow, fmt::format("{} {}", under, d.judged()));
    d.pytorch.push_back(std::move(check));
  }
  d.not_modelled = {"the roundings between the small ops of a norm, RoPE or an activation",
                    "the scores of masked pairs", "16-bit partial sums inside cuBLAS or NCCL"};
}

}  // namespace guardbit::detail
