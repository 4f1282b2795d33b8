#include "lab/diagnose/suspects.h"

#include <algorithm>

namespace guardbit::detail {
namespace {

Suspect widening_of(const Node& site, const std::string& recipe, const Format& target = fp32) {
  return {{&site, &site, full_widening(site, recipe, target)}};
}

// The ops of a site, less those of the sites inside it. With `and_loss`, also those outside all
// modules that run next, as a loss does after the head.
std::vector<OpError> ops_of(const Node& site, const std::vector<const Node*>& sites,
                            const std::vector<OpError>& map, bool and_loss = false) {
  std::vector<OpError> ops;
  bool is_own = false;
  for (const OpError& op : map) {
    const auto has_it = [&](const Node* inner) {
      return inner->path.size() > site.path.size() && is_within(op.module, inner->path);
    };
    if (!and_loss || !op.module.empty())
      is_own = is_within(op.module, site.path) && std::ranges::none_of(sites, has_it);
    if (is_own) ops.push_back(op);
  }
  return ops;
}

}  // namespace

Suspect role_wide(std::vector<std::string> entries, double error) {
  return {{nullptr, nullptr, std::move(entries), error}};
}

std::optional<Suspect> overflowing(const NonFinite& bad, const std::vector<const Node*>& sites,
                                   const std::string& recipe) {
  const Format target = bad.limit < largest_finite(bf16) ? fp32 : fp64;
  if (bad.role == "residual" || bad.role == "reduce" || bad.role == "grads")
    return role_wide({fmt::format("{}={}", bad.role, target.name)}, 0);
  for (const Node* site : sites) {
    if (!is_within(bad.module, site->path)) continue;
    Suspect found = widening_of(*site, recipe, target);
    if (!found.entries.empty()) return found;
  }
  return std::nullopt;
}

Suspects magnifying(const Examination& seen, const Subject& subject, const std::string& recipe) {
  constexpr double factor = 10;
  // A forward op's error stops growing at about 100%, where the gradient's does not.
  const double least = std::min(seen.outcome.error, 1.0) / factor;
  const std::vector<const Node*> sites = sites_of(subject);
  Suspects all;
  for (const Node* site : sites) {
    std::vector<OpError> ops = ops_of(*site, sites, seen.map, subject.is_external);
    std::erase_if(ops, [](const OpError& op) { return op.pass != "forward"; });
    // An op that runs many times has the place of its first call, so any of the others may feed it.
    double before = 0;
    for (const OpError& op : ops) before = std::fmax(before, op.added);
    for (const OpError& op : ops) {
      if (&op != ops.data() && op.inherited > std::max(factor * before, least)) {
        Suspect& found = all.emplace_back(widening_of(*site, recipe));
        found.error = op.inherited;
        found.worst = op;
        found.error_before = before;
        break;
      }
      before = std::fmax(before, op.inherited);
    }
  }
  std::erase_if(all, [](const Suspect& s) { return s.entries.empty(); });
  return all;
}

Suspects by_harm(const Examination& seen, const Subject& subject, const std::string& recipe) {
  Suspects all;
  const std::vector<const Node*> sites = sites_of(subject);
  for (const Node* site : sites) {
    const std::vector<OpError> ops = ops_of(*site, sites, seen.map);
    Suspect& suspect = all.emplace_back(widening_of(*site, recipe));
    suspect.error = harm_in(ops, site->path);
    suspect.worst = worst_in(ops, site->path);
  }
  // A tied head reads weights that were rounded for the embedding, which so shares its blame.
  for (const Node* node : subject.model.all()) {
    for (Suspect& lender : all) {
      if (!node->borrows_from || !is_within(*node->borrows_from, lender.site->path)) continue;
      lender.error = std::max(lender.error, harm_in(seen.map, node->path) / 2);
    }
  }
  if (!subject.is_external && !holds(Recipe(recipe).at("").residual, fp32)) {
    double squares = 0;
    for (const OpError& op : seen.map) squares += op.is_residual_sum ? op.weight : 0;
    all.push_back(role_wide({"residual=fp32"}, std::sqrt(squares)));
  }
  for (const std::string& entry : each_alone(subject.model, recipe, {"grads", "reduce"})) {
    all.push_back(role_wide({entry}, seen.reduction_error));
  }
  std::erase_if(all, [](const Suspect& s) { return s.entries.empty(); });
  std::stable_sort(all.begin(), all.end(),
                   [](const Suspect& a, const Suspect& b) { return a.error > b.error; });
  return all;
}

Suspect at_origin(Suspect s, const std::vector<OpError>& map) {
  const auto holds_the_fault = [&](const Node& part) {
    if (s.overflow) return is_within(s.overflow->module, part.path);
    if (s.error_before) return is_within(s.worst->module, part.path);
    return harm_in(map, part.path) > 0.9 * harm_in(map, s.site->path);
  };
  if (s.error_before && s.worst->module.empty()) return s;
  // An overflow in a module's own op can be cured in a child, whose wide result it then takes.
  if (s.overflow && s.module != nullptr && !holds_the_fault(*s.module)) return s;
  for (const Node* part = s.module; part != nullptr;) {
    s.site = part;
    const auto found = std::ranges::find_if(part->children, holds_the_fault);
    part = found != part->children.end() ? &*found : nullptr;
  }
  if (s.worst && !is_within(s.worst->module, s.site->path)) {
    s.worst = worst_in(map, s.site->path);
    s.error_before.reset();
  }
  return s;
}

double harm_in(const std::vector<OpError>& map, std::string_view path) {
  double squares = 0;
  for (const OpError& op : map) squares += is_within(op.module, path) ? op.weight : 0;
  return std::isnan(squares) ? INFINITY : std::sqrt(squares);
}

std::optional<OpError> worst_in(const std::vector<OpError>& map, std::string_view path) {
  std::optional<OpError> worst;
  for (const OpError& op : map) {
    if (op.overflows || !is_within(op.module, path)) continue;
    if (!worst || op.weight > worst->weight) worst = op;
  }
  return worst;
}

}  // namespace guardbit::detail
