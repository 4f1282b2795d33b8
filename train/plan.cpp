#include "train/plan.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "dist/job.h"
#include "engine/error.h"
#include "engine/parallel.h"
#include "engine/text.h"
#include "train/optimizers/optimizer.h"
#include "train/warnings.h"

namespace guardbit {
namespace {

void add_to_groups(Plan& plan, const Parameter& p) {
  const Formats& f = p.formats;
  std::string description = fmt::format("{}, {}", p.trainable ? "trained" : "frozen",
                                        (p.trainable ? f.weights : f.frozen).name);
  if (p.trainable && f.compute != f.weights) {
    description += fmt::format(" with a working copy in {}", f.compute.name);
  }
  auto group = std::find_if(plan.groups.begin(), plan.groups.end(),
                            [&](const ParameterGroup& g) { return g.description == description; });
  if (group == plan.groups.end()) group = plan.groups.insert(group, {description});
  ++group->tensors;
  group->count += p.count();
}

// Adds what the first rank holds. No rank holds more.
void add_shards(MemoryPlan& memory, const Layout& layout, const detail::RuleOfEach& rules,
                bool training) {
  for (const Layout::Stage& stage : layout.stages) {
    for (const Bucket& bucket : stage.buckets) {
      if (!bucket.trainable) {
        memory.frozen += double(bucket.chunk);
        continue;
      }
      for (const Placement& member : bucket.members) {
        const Formats& f = member.parameter->formats;
        const int64_t count =
            owned_range(member.offset, member.cut.count(), bucket.chunk, 0).count();
        const auto bytes = [&](const Format& format) {
          return double(count * element_bytes(carrier(format)));
        };
        memory.weights += bytes(f.weights);
        if (f.compute != f.weights) memory.working_copies += bytes(f.compute);
        if (!training) continue;
        memory.gradients += bytes(f.grads);
        memory.moments += double(count) * state_bytes(f, *rules.at(member.parameter));
      }
    }
  }
}

// The bytes of a stage's buckets on all ranks together.
struct StageBytes {
  double values = 0, gradients = 0;
};

StageBytes bytes_of(const Layout::Stage& stage, int64_t ranks, bool training) {
  StageBytes bytes;
  for (const Bucket& bucket : stage.buckets) {
    bytes.values += double(ranks * bucket.chunk * element_bytes(bucket.format));
    if (!training || !bucket.trainable) continue;
    bytes.gradients += double(ranks * bucket.chunk * element_bytes(carrier(bucket.reduce)));
  }
  return bytes;
}

double largest_passing(const Activations& a) {
  return std::max({a.in_block, a.in_last_stage, a.in_first_stage});
}

void add_fsdp(Plan& plan, const Layout& layout, Activations passing, int64_t ranks,
              double micro_steps, bool training) {
  StageBytes root;
  for (const size_t stage : layout.staying) {
    const StageBytes own = bytes_of(layout.stages[stage], ranks, training);
    root = {root.values + own.values, root.gradients + own.gradients};
  }
  double moved = root.values + root.gradients;
  StageBytes block, first, last;
  for (const size_t i : layout.turns) {
    const StageBytes stage = bytes_of(layout.stages[i], ranks, training);
    const bool is_block = layout.stages[i].read_in_backward;
    // The last stage of forward is the first of backward, and stays.
    const bool twice = training && is_block && i != layout.turns.back();
    moved += stage.values * (twice ? 2 : 1) + stage.gradients;
    StageBytes& kind = is_block ? block : (i == layout.turns[0] ? first : last);
    kind = {std::max(kind.values, stage.values), std::max(kind.gradients, stage.gradients)};
  }
  plan.fsdp_traffic = micro_steps * moved * double(ranks - 1) / double(ranks);

  // A block runs beside the next one's prefetched weights. In backward, the last stage's gradients
  // are also being sent and received.
  passing.in_block +=
      2 * block.values + block.gradients + 2 * std::max(block.gradients, last.gradients);
  passing.in_last_stage += last.values + block.values;
  passing.in_first_stage +=
      std::max(first.values + block.values, first.gradients + 2 * block.gradients);
  plan.memory.collectives = root.values + std::max(largest_passing(passing), 2 * root.gradients) -
                            plan.memory.temporaries;
}

// A split layer sums its outputs in forward, or its inputs' gradients in backward. They travel
// wide, and come back rounded.
void add_tp(Plan& plan, const Layout& layout, const Settings& s, double tokens, bool training) {
  for (const auto& [layer, by_inputs, fused] : layout.split_layers) {
    if (!by_inputs && !training) continue;
    const Formats& f = layer->weight->formats;
    const auto wide = double(element_bytes(wide_for(f.accumulate))),
               narrow = double(element_bytes(f.compute));
    // In a relay, a rank gets the running totals once for each of its runs. Of two ranks, the one
    // that gets the most of those makes the result, and need not receive it.
    const double bytes = s.has_cpu_bits() ? fused * wide + (s.tp > 2 ? narrow : 0)
                                          : (wide + narrow) * double(s.tp - 1) / double(s.tp);
    plan.tp_traffic += tokens * double(layer->weight->shape[by_inputs ? 0 : 1]) * bytes;
  }
}

// A rule that takes whole tensors has wide copies of one parameter at a time, by when the
// activations are gone. Among ranks, each steps its share of the parameters.
void add_whole_steps(Plan& plan, const detail::RuleOfEach& rules, MeshShape mesh) {
  constexpr double rule_temporaries = 6;  // As measured for Muon, in copies of the matrix.
  double peak = 0, moved = 0;
  for (const auto& [p, rule] : rules) {
    if (!rule->takes_whole) continue;
    const auto bytes = double(p->count() * element_bytes(wide_for(p->formats.weights)));
    const auto tensors = double(2 + rule->state.size());
    // The shards that a rank sends, the parts that it gets, and those in the order of the whole.
    const int copies = 1 + (mesh.ranks() > 1 ? 1 : 0) + (mesh.tp > 1 ? 1 : 0);
    peak = std::max(peak, bytes * (tensors * copies + rule_temporaries));
    moved += bytes * (2 * tensors - 1);  // The gradient does not come back.
  }
  MemoryPlan& m = plan.memory;
  m.temporaries = std::max(m.temporaries, peak - m.activations - m.collectives);
  const auto ranks = double(mesh.ranks());
  (mesh.fsdp > 1 ? plan.fsdp_traffic : plan.tp_traffic) += moved / ranks * (ranks - 1) / ranks;
}

// The memory and the traffic.
Plan size_up(const Workload& workload, const Recipe& recipe, const Settings& s, bool training) {
  const Layout layout(*workload.model, workload.sharding, s.mesh());
  const auto tokens = double(std::min(s.batch, *s.micro_batch) * workload.longest);
  const auto micro_steps = double(ceil_div(ceil_div(s.batch, *s.micro_batch), s.fsdp));
  Plan plan;
  const OptimizerRule chosen = s.rule();
  const detail::RuleOfEach rules = detail::assign_rules(*workload.model, chosen);
  add_shards(plan.memory, layout, rules, training);
  const Activations passing =
      workload.activations ? workload.activations(recipe, s, tokens, training) : Activations{};
  plan.memory.activations = passing.saved;
  plan.memory.temporaries = largest_passing(passing);
  plan.memory.overhead = passing.overhead + (s.device == "cpu" ? 25e6 : 100e6);
  if (s.fsdp > 1) add_fsdp(plan, layout, passing, s.fsdp, micro_steps, training);
  add_tp(plan, layout, s, micro_steps * tokens, training);
  if (training) add_whole_steps(plan, rules, s.mesh());
  // MPI's or NCCL's own buffers.
  if (s.mesh().ranks() > 1) plan.memory.overhead += s.device == "cpu" ? 8e6 : 500e6;
  return plan;
}

void warn_of_idle_ranks(Plan& plan, const Settings& s) {
  const int64_t count = ceil_div(s.batch, *s.micro_batch);
  if (count % s.fsdp == 0) return;
  int64_t rows = std::min(*s.micro_batch, s.batch / s.fsdp);
  while (rows > 0 && ceil_div(s.batch, rows) % s.fsdp != 0) --rows;
  plan.warnings.push_back(fmt::format(
      "A step has {} micro-batch{} for --fsdp {}, so some ranks will idle. {} fills them.", count,
      count == 1 ? "" : "es", s.fsdp,
      rows > 0 ? fmt::format("--micro-batch {}", rows)
               : fmt::format("--batch {} --micro-batch 1", round_up(s.batch, s.fsdp))));
}

void require_something_frozen(const std::vector<Parameter*>& parameters, const Recipe& recipe) {
  const auto is_frozen = [](const Parameter* p) {
    return !p->trainable && p->reach != Reach::none;
  };
  if (std::any_of(parameters.begin(), parameters.end(), is_frozen)) return;
  for (const Parameter* p : parameters) {
    // Under w8a8, the products round a trained weight to that same format as they read it.
    const MatmulFormats& read = p->formats.matmul;
    if (!is_scaled(p->formats.frozen) ||
        (p->formats.frozen == read.forward_weight && is_scaled(read.dgrad_weight))) {
      continue;
    }
    refuse(
        "recipe \"{}\": \"{}\" would be stored as {}, which cannot be trained. Add --lora-rank 8 "
        "to train an adapter over it (in a model of your own, freeze it), or train everything with "
        "--precision bf16-mixed.",
        recipe.text(), p->name, p->formats.frozen.name);
  }
  if (const Format asked = recipe.at("", Reach::always).frozen;
      is_scaled(asked) && std::ranges::count(parameters, Reach::always, &Parameter::reach) == 0) {
    refuse("recipe \"{}\": frozen={} would reach nothing, since the model has no Linear layer.",
           recipe.text(), asked.name);
  }
}

}  // namespace

Plan make_plan(const Workload& workload, const Recipe& recipe, const Settings& settings,
               Purpose purpose) {
  const bool training = purpose == Purpose::training;
  resolve(*workload.model, recipe);
  const std::vector<Parameter*> parameters = workload.model->parameters();
  require_something_frozen(parameters, recipe);

  Plan plan = size_up(workload, recipe, settings, training);
  plan.warnings = recipe_warnings(workload, recipe, settings, training);
  if (training) warn_of_idle_ranks(plan, settings);
  for (const Parameter* parameter : parameters) add_to_groups(plan, *parameter);
  return plan;
}

std::optional<MeshShape> smallest_mesh(const Workload& workload, const Recipe& recipe, Settings s,
                                       double limit) {
  const auto fits = [&](int fsdp) {
    s.fsdp = fsdp;
    return size_up(workload, recipe, s, true).memory.total() <= limit;
  };
  std::optional<MeshShape> best;
  for (const int tp : workload.sharding.tp_sizes()) {
    s.tp = tp;
    // Binary search for the fewest ranks that fit. From two ranks on, memory per rank falls as
    // ranks are added.
    int low = 0, high = 1;
    for (; high <= max_ranks / tp && !fits(high); high *= 2) low = high;
    if (high > max_ranks / tp) continue;
    while (high - low > 1) {
      const int middle = (low + high) / 2;
      (fits(middle) ? high : low) = middle;
    }
    if (!best || high * tp < best->ranks()) best = {high, tp};
  }
  return best;
}

void require_fit(const Plan& plan, const Settings& s, const Device& device, int local_ranks) {
  const MemoryPlan& m = plan.memory;
  const double limit = double(device.memory_limit()) / (device.name() == "cpu" ? local_ranks : 1);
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
  if (device.name() != "cpu") cures.emplace_back("more GPUs with --fsdp");
  cures.emplace_back("a smaller model");
  refuse(
      "{} needs about {} on the {}, which has {}{}: {} of frozen weights, {} of trained weights "
      "with their optimizer state, and {} of activations. Try {}. `guardbit plan` shows the "
      "effect of each.",
      s.model, byte_size(m.total()), device.name(), byte_size(limit),
      s.mesh().ranks() > 1 ? " for each rank" : "", byte_size(m.frozen), byte_size(state),
      byte_size(flowing), fmt::join(cures, ", or "));
}

}  // namespace guardbit
