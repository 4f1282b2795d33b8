#include "lab/diagnose/findings.h"

#include <algorithm>
#include <climits>

#include "lab/telemetry/measure.h"
#include "lab/wording.h"
#include "train/warnings.h"

namespace guardbit::detail {
namespace {

// A normal distribution's largest value is under ten times its median magnitude.
constexpr double outlier_ratio = 100;

// "down_proj" for a layer inside the site, and otherwise the op.
std::string actor(const std::string& module, const std::string& op, const Node* site) {
  if (site != nullptr && module.empty()) return op + ", which takes its result,";
  if (site == nullptr) return module.empty() ? op : fmt::format("{} ({})", module, op);
  return module == site->path ? op : module.substr(site->path.size() + 1);
}

std::string overflow_finding(const NonFinite& bad, const Node* site) {
  std::string cause = bad.finding;
  cause[0] = char(std::tolower(cause[0]));
  return fmt::format("In the {} pass of {}, {}", bad.pass, actor(bad.module, bad.op, site), cause);
}

// The median of what the same op adds in the other blocks.
std::optional<double> usual_error(const OpError& op, const std::vector<OpError>& map) {
  std::vector<double> others;
  for (const OpError& e : map) {
    if (e.column == op.column && e.pass == op.pass && e.layer != op.layer)
      others.push_back(e.added);
  }
  if (others.empty()) return std::nullopt;
  std::sort(others.begin(), others.end());
  return others[(others.size() - 1) / 2];
}

std::string error_finding(const Suspect& suspect, const Diagnosis& d) {
  const OpError& op = *suspect.worst;
  std::string text =
      fmt::format("The {} pass of {} ", op.pass, actor(op.module, op.op, suspect.site));
  if (suspect.error_before) {
    text += fmt::format("magnifies an error of at most {} in its inputs to {}",
                        percent(*suspect.error_before), percent(op.inherited));
  } else {
    const std::optional<double> usual = usual_error(op, d.map);
    text += "adds an error of " + percent(op.added);
    if (usual) text += fmt::format(", against {} in a typical block", percent(*usual));
  }
  text += ".";
  for (const OpError& other : d.map) {
    const double ratio = other.largest_input / other.median_input;
    if (other.module != op.module || !(ratio >= outlier_ratio)) continue;
    text += fmt::format(" Its input has an outlier of {}, about {} times the median.",
                        magnitude(other.largest_input), magnitude(ratio, 1));
  }
  if (op.inner_role.empty()) return text;
  return text + fmt::format(" Its {}{} reach {}.", op.inner_role,
                            op.inner_role == "scores" ? " q.k" : "", magnitude(op.inner_peak));
}

std::string underflow_finding(const Diagnosis& d) {
  TensorStats all;
  for (const TensorStats& stats : d.tensors) {
    if (!stats.kind.starts_with("gradient") || stats.range.smallest_normal < 0x1p-100) continue;
    merge(all, stats);
    all.format = stats.format;
    all.range = stats.range;
  }
  if (all.count == 0) return "Gradients underflow: the loss scale is too low for their format.";
  return fmt::format(
      "At a loss scale of {}, {} of the gradients in {} are zero, and {} more lie below {}, where "
      "it starts to lose digits.",
      magnitude(d.loss_scale), percent(all.zero), all.format, percent(all.subnormal),
      magnitude(all.range.smallest_normal));
}

std::string role_finding(const Suspect& suspect, const Diagnosis& d) {
  const std::string role = suspect.role();
  if (role == "scale") return underflow_finding(d);
  if (std::isinf(suspect.error))
    return "The value overflows again wherever it is read, unless this is wider in the whole "
           "model.";
  const std::string adds = percent(suspect.error);
  if (role == "reduce")
    return fmt::format("Rounding each micro-batch's gradient adds an error of {}.", adds);
  if (role == "grads")
    return fmt::format("Summing the micro-batches' gradients adds an error of {}.", adds);
  return fmt::format(
      "It adds an error of {}, spread over the model, so it has to be wider in all of it.", adds);
}

// The moment that is likeliest to be at fault: a divisor that underflows, or else the coarsest.
std::string worst_moment(const Recipe& recipe, const Node& model,
                         std::span<const OptimizerRule> rules) {
  std::string found = "the moments as they are";
  std::pair<bool, int> worst{false, INT_MIN};
  for (const OptimizerRule& rule : rules) {
    for (const OptimizerRule::State& state : rule.state) {
      for (const Node* module : model.all()) {
        const Format format = recipe.at(module->path, module->reach).*state.format;
        const bool flushes = state.is_divisor && has_short_range(format);
        const std::pair<bool, int> harm{flushes, -format.grid.fraction_bits};
        if (harm <= worst) continue;
        worst = harm;
        found = fmt::format("{}'s moments in {}, which {}", rule.title, format.name,
                            flushes ? "flushes the squares of small gradients to zero"
                                    : "rounds their small changes away");
      }
    }
  }
  return found;
}

std::string what_goes_wrong(const Diagnosis& d) {
  const Site& site = d.sites[0];
  const std::string more =
      d.sites.size() > 1 ? fmt::format(" and {}", counted(d.sites.size() - 1, "other site")) : "";
  if (d.figure == "retraining") {
    const char* what = site.role == "moments" ? "{1}'s moments are too narrow, and ruin"
                                              : "The role {0} is too narrow, and ruins";
    return fmt::format(fmt::runtime(what), site.role, d.optimizer) + " the weights";
  }
  if (site.role == "scale") {
    return d.first_nonfinite ? "The loss scale makes gradients overflow" : "Gradients underflow";
  }
  if (d.figure == "updates") {
    if (site.role == "weights") return "Rounding erases the weight updates";
    return site.role == "moments" ? fmt::format("{}'s moments are too narrow", d.optimizer)
                                  : fmt::format("The role {} is too narrow", site.role);
  }
  if (d.first_nonfinite) {
    return site.module.empty() ? fmt::format("The role {} overflows", site.role)
                               : fmt::format("A value overflows in {}{}", site.module, more);
  }
  if (d.gradient_error <= d.tolerance && d.typical_error <= d.typical_tolerance) {
    return fmt::format("Training does not survive the role {}", site.role);
  }
  const bool hidden = d.gradient_error <= d.tolerance;
  const bool is_spread = site.module.empty() && site.role != "grads" && site.role != "reduce";
  return fmt::format("{} {} is off by {}, {}because of {}{}", hidden ? "A median tensor's" : "The",
                     d.judged(), percent(hidden ? d.typical_error : d.gradient_error),
                     is_spread ? "spread over the model, " : "",
                     site.module.empty() ? "the role " + site.role : site.module,
                     is_spread ? "" : more);
}

// What a reader would otherwise take for a contradiction of "All is well".
std::string large_numbers(const Diagnosis& d, double worst) {
  constexpr double large = 0.05;
  std::string text;
  if (worst > large) {
    text += fmt::format(
        " That is a large error, but it is under the tolerance of {}; compare measures what it "
        "costs in loss.",
        percent(d.tolerance));
  }
  if (d.typical_error > std::max(large, 2 * worst)) {
    text += fmt::format(" A median tensor's is off by {}, under its limit of {}.",
                        percent(d.typical_error), percent(d.typical_tolerance));
  }
  const auto op = std::max_element(d.map.begin(), d.map.end(),
                                   [](auto& a, auto& b) { return a.added < b.added; });
  if (op != d.map.end() && op->added > std::max(large, 2 * worst)) {
    text += fmt::format(
        " The {} pass of {} is off by {}, but of a result that is only a small part of the "
        "{}.",
        op->pass, actor(op->module, op->op, nullptr), percent(op->added), d.judged());
  }
  if (d.flipped > large) {
    text += fmt::format(
        " Rounding would change {} of the discrete choices, which were kept as the reference made "
        "them.",
        percent(*d.flipped));
  }
  if (d.update.erased > large) {
    text += fmt::format(
        " Although {} of the first updates leave their weight as it was, later steps bring the "
        "weights' movement to within {} of fp64's.",
        percent(d.update.erased), percent(d.update.error));
  } else if (d.update.error > large) {
    text += fmt::format(" The weights' movement is off by {}, under its limit of {}.",
                        percent(d.update.error), percent(d.update.tolerance));
  }
  return text;
}

std::string about_the_rate(const Retraining& r) {
  return r.lower_lr ? fmt::format("With --lr {:.3g} it does not, and the recipe needs no change.",
                                  *r.lower_lr)
                    : "No lower --lr that was tried prevents that.";
}

std::string without_history(const Diagnosis& d) {
  if (d.healthy) {
    const double worst = *std::max_element(d.batch_errors.begin(), d.batch_errors.end());
    std::string text = fmt::format(
        "All is well: the {} is within {} of {}'s{}{}.{}", d.judged(), percent(worst), d.reference,
        d.batch_errors.size() > 1 ? fmt::format(" on {} batches", d.batch_errors.size()) : "",
        std::isnan(d.update.error) ? "" : ", and the updates reach the weights",
        large_numbers(d, worst));
    for (const EagerCheck& check : d.pytorch) {
      if (check.verdict == "fine") continue;
      text += fmt::format(" But in eager PyTorch the {} would {}.", check.role,
                          check.verdict == "overflows" ? "overflow" : "lose accuracy");
    }
    return text;
  }
  if (!d.fix || d.sites.empty()) {
    const std::string state =
        std::isfinite(d.gradient_error)
            ? fmt::format("The {} is off by {}", d.judged(), percent(d.gradient_error))
            : "The step overflows";
    if (d.is_stopped) return state + ". The search was stopped before it had a fix.";
    return fmt::format("{}, and no wider recipe that was tried {}.", state,
                       d.retraining ? "is healthy and gets past the step that failed"
                                    : "brings it and the updates within tolerance");
  }
  size_t entries = 0;
  for (const Site& site : d.sites)
    entries += std::count(site.overrides.begin(), site.overrides.end(), '=');
  const bool is_unconfirmed = d.cure && d.cure->confirmed_on == 0 && !d.retraining;
  return fmt::format(
      "{}. {} it{}.", what_goes_wrong(d),
      entries == 1 ? "One override cures" : fmt::format("{} overrides cure", entries),
      !is_unconfirmed ? ""
      : d.is_stopped  ? " so far, but the search was stopped, and this is unconfirmed"
      : d.batch_errors.size() > 1
          ? " on all batches, but each had a part in the choice, so this is unconfirmed"
          : " on this batch, but with no other batch this is unconfirmed");
}

}  // namespace

Site site_for(const Suspect& suspect, const Diagnosis& d) {
  Site site{.module = suspect.site != nullptr ? suspect.site->path : "",
            .role = suspect.role(),
            .error = suspect.error,
            .overrides = suspect.text()};
  site.name = site.module.empty() ? site.role : site.module;
  if (suspect.overflow) {
    site.finding = overflow_finding(*suspect.overflow, suspect.site);
    site.source = suspect.overflow->source;
  } else if (suspect.worst) {
    site.source = suspect.worst->source;
    site.finding = error_finding(suspect, d);
  } else if (suspect.site == nullptr) {
    site.finding = role_finding(suspect, d);
  } else {
    site.finding = fmt::format("The {} is not finite unless this is wider.", d.judged());
  }
  if (!site.source.empty()) site.finding += fmt::format(" It is called at {}.", site.source);
  return site;
}

Site update_site_for(const Remedy& remedy, const Node& model, const Diagnosis& d,
                     std::span<const OptimizerRule> rules, double lr) {
  const Recipe recipe(d.recipe);
  const std::string role = remedy.role() == "update" ? "weights" : remedy.role();
  Site site{.name = role, .role = role, .error = d.update.error, .overrides = remedy.text()};
  if (role != "weights") {
    const std::string cause = role == "moments"
                                  ? worst_moment(recipe, model, rules)
                                  : fmt::format("the roundings inside {}'s step", rules[0].title);
    site.finding =
        fmt::format("With {}, the weights' movement is off by {}.", cause, percent(d.update.error));
    return site;
  }
  Format worst = recipe.at("").weights;
  for (const Node* module : model.all()) {
    const Format own = recipe.at(module->path, module->reach).weights;
    if (own.grid.fraction_bits < worst.grid.fraction_bits) worst = own;
  }
  site.finding = fmt::format(
      "At a learning rate of {}, {} of the updates leave their weight as it was: {} drops a change "
      "of less than about {} of a weight.",
      magnitude(lr), percent(d.update.erased), worst.name, percent(unit_roundoff(worst)));
  return site;
}

Site ruinous_site_for(const Remedy& remedy, const Node& model, const Diagnosis& d,
                      std::span<const OptimizerRule> rules) {
  Site site{
      .name = remedy.role(), .role = remedy.role(), .error = INFINITY, .overrides = remedy.text()};
  if (site.role == "moments" && !(d.update.error <= d.update.tolerance)) {
    site.finding = update_site_for(remedy, model, d, rules, 0).finding + " ";
  }
  site.finding +=
      fmt::format("Trained again from step {}, the run blows up unless this is wider.", d.step);
  return site;
}

Site wreck_site_for(const NonFinite& bad, const Subject& subject) {
  const std::vector<const Node*> sites = sites_of(subject);
  const auto found = std::find_if(sites.begin(), sites.end(), [&](const Node* site) {
    return is_within(bad.module, site->path);
  });
  const Node* site = found != sites.end() ? *found : nullptr;
  const std::string& module = site != nullptr ? site->path : bad.module;
  return {
      .name = module.empty() ? bad.role : module,
      .module = module,
      .role = bad.role,
      .error = INFINITY,
      .finding = fmt::format("This is where the damage showed, at step {}, and needs no change. {}",
                             bad.step, overflow_finding(bad, site))};
}

std::string verdict(const Diagnosis& d, const std::optional<NonFinite>& in_reference) {
  if (in_reference) {
    return fmt::format("The reference, {}, is not finite either, so nothing can be compared. {}",
                       d.reference, overflow_finding(*in_reference, nullptr));
  }
  if (!d.retraining || !d.retraining->blows_up_in_fp32) return without_history(d);
  return fmt::format("The loss blows up under fp32 too, so precision is not the cause. {}{}",
                     about_the_rate(*d.retraining),
                     d.cure ? " The fix below only keeps the blown-up run finite." : "");
}

}  // namespace guardbit::detail
