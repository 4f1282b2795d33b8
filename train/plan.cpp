#include "train/plan.h"

#include <fmt/format.h>

#include <algorithm>

#include "engine/error.h"
#include "engine/text.h"
#include "train/warnings.h"

namespace guardbit {
namespace {

double bytes_of(const Parameter& p, const Format& format) {
  const int64_t scales = format.scaling == Scaling::row ? p.shape[0] * element_bytes(fp32) : 0;
  return double(p.count() * element_bytes(format) + scales);
}

void add_parameter(Plan& plan, const Parameter& p, bool training) {
  const Formats& f = p.formats;
  std::string description = fmt::format("frozen, {}", f.frozen.name);
  MemoryPlan& memory = plan.memory;
  if (p.trainable) {
    description = fmt::format("trained, {}", f.weights.name);
    memory.weights += bytes_of(p, f.weights);
    if (training) {
      memory.gradients += bytes_of(p, f.grads);
      memory.moments += bytes_of(p, f.first_moment) + bytes_of(p, f.second_moment);
    }
    if (f.compute != f.weights) {
      description += fmt::format(" with a working copy in {}", f.compute.name);
      memory.working_copies += bytes_of(p, f.compute);
    }
  } else {
    memory.frozen += bytes_of(p, f.frozen);
  }
  auto group = std::find_if(plan.groups.begin(), plan.groups.end(),
                            [&](const ParameterGroup& g) { return g.description == description; });
  if (group == plan.groups.end()) group = plan.groups.insert(group, {description});
  ++group->tensors;
  group->count += p.count();
}

// For one token: what the tape keeps of a block. The norms' and the activation's results are not
// among it, since backward computes them again.
double block_bytes(const ModelConfig& c, const Formats& f) {
  const int64_t q = c.heads * c.head_size;
  const int64_t kv = c.kv_heads * c.head_size;
  const int64_t attention = 2 * q + 2 * kv + (c.family == Family::qwen3 ? q + kv : 0);
  const int64_t mlp = (c.family == Family::gpt2 ? 1 : 2) * c.mlp_width;
  return double(2 * c.width * element_bytes(f.residual) +
                (attention + mlp) * element_bytes(f.compute));
}

void add_activations(MemoryPlan& memory, const Assembly& a, const Recipe& recipe, const Settings& s,
                     double tokens, bool training) {
  const ModelConfig& c = a.spec.config;
  double largest_block = 0;
  for (const Module* block : a.model->blocks()) {
    const Formats f = recipe.at(block->path());
    const double kept = tokens * block_bytes(c, f);
    const double input = tokens * double(c.width * element_bytes(f.residual));
    if (training) memory.activations += s.recompute ? input : kept;
    // The activation's result and three gradients, or with nothing kept, the block itself.
    const double passing =
        tokens * double((4 * c.mlp_width + 4 * c.width) * element_bytes(f.compute));
    largest_block = std::max(largest_block, training ? passing + (s.recompute ? kept : 0) : kept);
  }

  const Linear& head = a.model->head();
  const Formats f = recipe.at(head.path());
  const bool on_cpu = s.device == "cpu";
  const double chunk = std::min(tokens, on_cpu ? 256.0 : 4096.0) * double(c.vocabulary);
  const int64_t per_logit =
      element_bytes(f.logits) + (training && f.compute != f.logits ? element_bytes(f.compute) : 0);
  // A trained head's wide gradient exists twice for a moment, and a tied one's three times.
  const double head_gradient = training && head.weight->trainable
                                   ? bytes_of(*head.weight, f.wide()) * (head.is_tied() ? 2 : 1)
                                   : 0;
  memory.temporaries = std::max({largest_block, chunk * double(per_logit), head_gradient});
  memory.overhead = on_cpu ? 50e6 : 100e6;
}

void require_something_frozen(const std::vector<Parameter*>& parameters, const Recipe& recipe) {
  const auto is_frozen = [](const Parameter* p) { return !p->trainable; };
  if (std::any_of(parameters.begin(), parameters.end(), is_frozen)) return;
  for (const Parameter* p : parameters) {
    if (p->formats.frozen.scaling == Scaling::none) continue;
    refuse(
        "recipe \"{}\": \"{}\" would be stored as {}, which cannot be trained. Add --lora-rank 8 "
        "to train an adapter over it, or train everything with --precision bf16-mixed.",
        recipe.text(), p->name, p->formats.frozen.name);
  }
}

}  // namespace

Plan make_plan(const Assembly& assembly, const Recipe& recipe, const Settings& settings,
               int64_t longest_row, Purpose purpose) {
  const bool training = purpose == Purpose::training;
  resolve(*assembly.model, recipe);
  const std::vector<Parameter*> parameters = assembly.model->parameters();
  require_something_frozen(parameters, recipe);

  Plan plan{.warnings = recipe_warnings(assembly, recipe, settings, training)};
  for (const Parameter* parameter : parameters) add_parameter(plan, *parameter, training);
  add_activations(plan.memory, assembly, recipe, settings,
                  double(std::min(settings.batch, *settings.micro_batch) * longest_row), training);
  return plan;
}

void require_fit(const Plan& plan, const Settings& s, const Device& device) {
  const MemoryPlan& m = plan.memory;
  const auto limit = double(device.memory_limit());
  if (m.total() <= limit) return;
  const double flowing = m.activations + m.temporaries;
  const double state = m.weights + m.working_copies + m.gradients + m.moments;
  std::vector<std::string_view> cures;
  if (m.total() - flowing < limit) {
    cures = {"a smaller --micro-batch or --seq-len"};
    if (!s.recompute && m.activations > 0) cures.emplace_back("--recompute");
  }
  if (m.moments > m.frozen) cures.emplace_back("--lora-rank 8");
  if (m.frozen > 0) cures.emplace_back("--precision int8");
  cures.emplace_back("a smaller model");
  refuse(
      "{} needs about {} on the {}, which has {}: {} of frozen weights, {} of trained weights "
      "with their optimizer state, and {} of activations. Try {}. `guardbit plan` shows the "
      "effect of each.",
      s.model, byte_size(m.total()), device.name(), byte_size(limit), byte_size(m.frozen),
      byte_size(state), byte_size(flowing), fmt::join(cures, ", or "));
}

}  // namespace guardbit
