#include "train/warnings.h"

#include <algorithm>

#include "engine/error.h"
#include "engine/formats/rounding.h"
#include "engine/text.h"

namespace guardbit {
namespace {

bool has_few_digits(const Format& f) { return f.grid.fraction_bits < fp32.grid.fraction_bits; }

std::optional<Format> where_gradients_underflow(const Formats& f) {
  for (const Format& format : gradient_formats(f)) {
    if (has_short_range(format)) return format;
  }
  return {};
}

// Where a running average of ones stops growing.
double stalls_at(const Format& f, double beta) {
  const Rounder<double> round(f);
  double average = 0;
  for (int step = 0; step < 1'000'000; ++step) {
    const double next = round(beta * average + (1 - beta));
    if (next == average) break;
    average = next;
  }
  return average;
}

class Warnings {
 public:
  template <class... Args>
  void add(bool applies, fmt::format_string<Args...> text, Args&&... args) {
    if (!applies) return;
    std::string line = fmt::format(text, std::forward<Args>(args)...);
    if (std::find(lines.begin(), lines.end(), line) == lines.end())
      lines.push_back(std::move(line));
  }

  std::vector<std::string> lines;
};

void warn_about_divisor(Warnings& w, const OptimizerRule& rule, const OptimizerRule::State& state,
                        const Format& f, double beta) {
  const std::string what = fmt::format("{}'s {}", rule.title, state.name);
  const char* role = state.format == &Formats::second_moment ? "moments.second" : "moments.first";
  if (has_short_range(f) || (is_scaled(f) && f.grid.exponent_bits < 4)) {
    w.add(true,
          "{} is {}, which flushes the squares of small gradients to zero. The run is likely to "
          "diverge; {} cures it.",
          what, f.name,
          is_scaled(f) ? fmt::format("{}=e5m2/block256/stochastic", role) : "moments=fp32");
  } else if (!is_stochastic(f) && 1 - beta < unit_roundoff(f) &&
             std::ranges::count(rule.flags, "betas") > 0) {
    const std::string where =
        is_scaled(f) ? "away from" : fmt::format("at {:.2g} of", stalls_at(f, beta));
    w.add(true,
          "{0} is {1}, too coarse for beta2 = {2}: it cannot decay, and stalls {3} its true value. "
          "{4}={1}/stochastic or {4}=fp32 cures it.",
          what, f.name, beta, where, role);
  }
}

bool has_scaled_state(const Formats& f, const OptimizerRule& rule) {
  return is_scaled(f.weights) || is_scaled(f.grads) || is_scaled(f.reduce) ||
         std::ranges::any_of(rule.state, [&](const auto& s) { return is_scaled(f.*s.format); });
}

// A recipe may be shared by runs with several optimizers, so a role that one lacks is no error.
void warn_about_idle_roles(Warnings& w, const Recipe& recipe, const OptimizerRule& chosen,
                           const detail::RuleOfEach& rules) {
  const auto sets = [&](std::string_view role) {
    return std::ranges::any_of(split(recipe.text(), ','), [&](std::string_view entry) {
      const std::string_view target = split(split(entry, '=')[0], ':').back();
      return lower_case(trim(target)).starts_with(role);
    });
  };
  const auto is_stateless = [](const auto& each) { return each.second->state.empty(); };
  w.add(sets("moments") && std::ranges::all_of(rules, is_stateless),
        "{} keeps no state here, so the role moments changes nothing.", chosen.title);
  w.add(sets("muon") && !chosen.inner, "The role muon changes nothing without --optimizer muon.");
}

void warn_about_products(Warnings& w, const Formats& f) {
  const Format& sum = f.accumulate;
  w.add(has_few_digits(sum) && sum.accumulator.promote == 0,
        "Linear layers sum in {0}, so a long sum stops growing. accumulate={0}/promote128 bounds "
        "that.",
        sum.name);
  for (const Format& operand : {f.matmul.forward_input, f.matmul.forward_weight}) {
    w.add(!is_scaled(operand) && operand.grid.exponent_bits < fp16.grid.exponent_bits,
          "Operands are {0} with no scale, so only sizes from {1:.3g} to {2:.3g} survive. "
          "matmul={0}/tensor adds one.",
          operand.name, smallest_subnormal(operand), largest_finite(operand));
  }
  const Format& of_attention = f.attention.accumulate;
  w.add(has_few_digits(of_attention) && of_attention.accumulator.promote == 0,
        "Attention sums in {0}, so a long row's sum stops growing. "
        "accumulate.attention={0}/promote128 bounds that.",
        of_attention.name);
  const Format& p = f.attention.probabilities;
  w.add(!is_scaled(p) && p != f.compute && smallest_subnormal(p) > smallest_subnormal(fp16),
        "Attention's probabilities are {0} with no scale, so those below {1:.3g} become zero. "
        "attention={0}/row adds one.",
        p.name, smallest_subnormal(p) / 2);
}

void warn_about_training(Warnings& w, const Formats& f, const OptimizerRule& rule,
                         const Settings& s) {
  w.add(
      has_few_digits(f.weights) && f.update == UpdateRule::nearest && !is_stochastic(f.weights),
      "Trained weights are {}: an update smaller than about {:.2g} of its weight is rounded away. "
      "weights=fp32, update=kahan or update=stochastic keeps it.",
      f.weights.name, unit_roundoff(f.weights));
  for (const OptimizerRule::State& state : rule.state) {
    if (state.is_divisor) warn_about_divisor(w, rule, state, f.*state.format, s.betas[1]);
  }
  w.add(has_few_digits(f.grads) && s.batch > *s.micro_batch,
        "Gradients are summed over micro-batches in {}, with a rounding for each. grads=fp32 "
        "avoids that.",
        f.grads.name);
}

}  // namespace

void require_scaled_state_in_use(const Workload& workload, const Recipe& recipe,
                                 const Settings& s) {
  const OptimizerRule chosen = s.rule();
  const detail::RuleOfEach rules = detail::assign_rules(*workload.model, chosen);
  bool is_asked = false, is_reached = false;
  for (const Module* module : workload.model->modules()) {
    is_asked |= has_scaled_state(recipe.at(module->path(), module->reach), adamw());
    for (const Parameter* p : module->own_parameters()) {
      if (!p->trainable) continue;
      if (has_scaled_state(p->formats, *rules.at(p))) return;
      is_reached |= has_scaled_state(p->formats, adamw());
    }
  }
  if (is_reached) {
    refuse("\"{}\" cannot be obeyed: {} does not keep the moment that it scales. Drop that entry.",
           recipe.text(), chosen.title);
  }
  // An adapter that was trained so goes on as it began.
  if (!is_asked || workload.trained_under == recipe.text()) return;
  refuse(
      "\"{}\" cannot be obeyed: scaled weights, grads, reduce and moments reach only the blocks' "
      "base weights, and none of those is trained here. Give a format with no scale, such as "
      "moments=bf16/stochastic, or train every weight.",
      recipe.text());
}

void warn_of_idle_tensor_cores(std::vector<std::string>& warnings, const Recipe& recipe,
                               const Device& device) {
  const Format type = recipe.at("", Reach::always).matmul.forward_input;
  if ((type != bf16 && type != tf32) || device.has_tensor_cores_for(type) ||
      !device.has_tensor_cores_for(fp16)) {
    return;
  }
  const Format frozen = recipe.at("", Reach::always).frozen;
  warnings.push_back(fmt::format(
      "This GPU ({}) has no tensor cores for {}, so products run in fp32, several times more "
      "slowly. --precision fp16-mixed{} uses them.",
      device.description(), type.name,
      is_scaled(frozen) ? fmt::format(",frozen={}", frozen.name) : ""));
}

std::vector<std::string> recipe_warnings(const Workload& workload, const Recipe& recipe,
                                         const Settings& s, bool training) {
  Warnings w;
  const OptimizerRule chosen = s.rule();
  const detail::RuleOfEach rules = detail::assign_rules(*workload.model, chosen);
  if (training) warn_about_idle_roles(w, recipe, chosen, rules);
  std::optional<Format> can_underflow;
  for (const Module* module : workload.model->modules()) {
    const Formats f = recipe.at(module->path(), module->reach);
    if (!can_underflow) can_underflow = where_gradients_underflow(f);
    warn_about_products(w, f);
    w.add(
        training && (f.cached_key != f.compute || f.cached_value != f.compute),
        "Training steps have no cache, so the role cache changes only a built-in model's held-out "
        "loss. attention.key and attention.value round keys and values in training.");
    w.add(has_few_digits(f.scores),
          "Attention scores are rounded to {} before the softmax, which {}. scores=fp32 avoids it.",
          f.scores.name, has_short_range(f.scores) ? "can overflow" : "blurs large ones");
    w.add(has_few_digits(f.logits),
          "Logits are rounded to {}, which blurs large ones. logits=fp32 avoids it.",
          f.logits.name);
    for (const Parameter* p : module->own_parameters()) {
      if (!training || !p->trainable) continue;
      warn_about_training(w, p->formats, *rules.at(p), s);
      if (!workload.stored_format) continue;
      const Format stored = workload.stored_format(*p).value_or(p->formats.weights);
      w.add(
          !holds(stored, p->formats.weights) && holds(p->formats.weights, stored),
          "The checkpoint is {0}. The tensors that are trained, and only those, are upcast to {1} "
          "masters; weights={0} turns that off.",
          stored.name, p->formats.weights.name);
    }
  }
  const bool scaled = recipe.loss_scaling().dynamic || recipe.loss_scaling().initial != 1;
  w.add(training && can_underflow && !scaled,
        "Gradients pass through {} with no loss scale, so small ones become zero. Add "
        "scale=dynamic.",
        can_underflow.value_or(fp16).name);
  w.add(training && !can_underflow && scaled,
        "{} needs no loss scale, since it has at least the range of fp32. The scale is applied, "
        "and does no harm.",
        recipe.at("").compute.name);
  w.lines.insert(w.lines.end(), workload.warnings.begin(), workload.warnings.end());
  return w.lines;
}

}  // namespace guardbit
