#include "dist/layout.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>
#include <unordered_map>

#include "engine/error.h"
#include "engine/formats/packing.h"
#include "engine/parallel.h"
#include "ops/kernels/kernels.h"

namespace guardbit {
namespace {

using detail::unit_size;
using Style = ShardingPlan::Style;
using Placements = std::unordered_map<const Parameter*, Placement>;

void check_tp(const ShardingPlan& plan, int tp) {
  const std::vector<int> sizes = plan.tp_sizes();
  if (std::find(sizes.begin(), sizes.end(), tp) != sizes.end()) return;
  for (const auto& [what, count] : plan.divided) {
    if (count % tp == 0) continue;
    refuse(
        "--tp {} does not divide this model's {} {}; the sizes that work are {}. Any --fsdp does.",
        tp, count, what, fmt::join(sizes, ", "));
  }
  refuse("this model has no plan for --tp {}. Use --fsdp.", tp);
}

// A rank rounds its part alone, so each block and rotation must lie within one part.
void check_blocks(const Parameter& p, const Cut& cut) {
  const int64_t run = cut.run();
  const auto check = [&](const Format& format, int64_t length, int64_t within) {
    if (length == 0 || within % length == 0) return;
    refuse(
        "--tp {} leaves runs of {} in {}, which cuts the blocks of {} that {} has. Use --fsdp, or "
        "blocks of {}.",
        cut.parts, within, p.name, length, format.name, std::gcd(within, length));
  };
  const auto operand = [&](const Format& format, bool along_k) {
    check(format, along_k || format.scaling.extent == Scaling::tile ? format.scaling.length : 0,
          run);
    check(format, along_k ? format.transform.hadamard : 0, run);
  };
  const Formats& f = p.formats;
  const bool by_inputs = cut.axis == 1;
  if (p.trainable) {
    const int64_t consecutive = by_inputs ? run : run * cut.width();
    for (const Format& state : {f.weights, f.grads, f.reduce, f.first_moment, f.second_moment}) {
      check(state, state.scaling.length, consecutive);
    }
  } else {
    operand(f.frozen, by_inputs);
  }
  if (cut.whole.size() < 2) return;
  operand(f.matmul.forward_weight, by_inputs);
  operand(f.matmul.dgrad_weight, !by_inputs);
  operand(by_inputs ? f.matmul.forward_input : f.matmul.dgrad_grad, true);
  operand(by_inputs ? f.matmul.wgrad_input : f.matmul.wgrad_grad, false);
}

// Cuts each of the layer's tensors that has the split features as an axis. LoRA's other factor
// stays whole, and gets its whole gradient on every rank, because the layer sums its low-rank terms
// across them.
void cut_layer(Linear& layer, const ShardingPlan::Rule& rule, int tp, Placements& placements) {
  const bool by_inputs = rule.style == Style::inputs;
  for (const Parameter* parameter :
       {layer.weight, by_inputs ? layer.lora_a : layer.lora_b, by_inputs ? nullptr : layer.bias}) {
    if (parameter == nullptr) continue;
    const Cut cut{parameter->shape, by_inputs ? 1 : 0, tp, rule.fused};
    if (cut.whole[cut.axis] % (int64_t{tp} * cut.fused) != 0) {
      refuse("--tp {} cannot split {}, which is {}.", tp, parameter->name, to_string(cut.whole));
    }
    check_blocks(*parameter, cut);
    placements.at(parameter).cut = cut;
  }
}

void add_to_bucket(std::vector<Bucket>& buckets, Placement placement) {
  const Parameter& parameter = *placement.parameter;
  const Formats& formats = parameter.formats;
  const Bucket kind = parameter.trainable
                          ? Bucket{true, formats.compute, formats.reduce, formats.grads}
                          : Bucket{false, detail::byte};
  auto bucket = std::find_if(buckets.begin(), buckets.end(), [&](const Bucket& other) {
    return other.format == kind.format && other.reduce == kind.reduce && other.grads == kind.grads;
  });
  if (bucket == buckets.end()) bucket = buckets.insert(bucket, kind);

  const auto take = [&](const Shape& shape, const Format& format) {
    const int64_t start = bucket->length;
    bucket->length +=
        round_up(detail::tensor_bytes(shape, format) / element_bytes(bucket->format), unit_size);
    return start;
  };
  placement.offset = take(placement.cut.shape(), parameter.value_format());
  if (parameter.value_format() == int8) {
    placement.scales_offset = take({placement.cut.shape()[0]}, fp32);
  }
  bucket->members.push_back(std::move(placement));
}

}  // namespace

std::vector<int> ShardingPlan::tp_sizes() const {
  int64_t common = 0;
  for (const Size& size : divided) common = std::gcd(common, size.count);
  std::vector<int> sizes{1};
  for (int tp = 2; tp <= common; ++tp) {
    if (common % tp == 0) sizes.push_back(tp);
  }
  return sizes;
}

Range owned_range(int64_t offset, int64_t count, int64_t chunk, int rank) {
  const auto clamp = [&](int64_t place) { return std::clamp<int64_t>(place - offset, 0, count); };
  return {clamp(rank * chunk), clamp((rank + 1) * chunk)};
}

Layout::Layout(Module& model, const ShardingPlan& plan, MeshShape mesh) {
  check_tp(plan, mesh.tp);
  Placements placements;
  for (Parameter* parameter : model.parameters()) {
    placements[parameter] = {parameter, {parameter->shape}};
  }
  for (Module* module : model.modules()) {
    for (const ShardingPlan::Rule& rule : plan.rules) {
      if (mesh.tp == 1 || !("." + module->path()).ends_with("." + rule.name)) continue;
      auto* layer = dynamic_cast<Linear*>(module);
      if (layer == nullptr)
        refuse("{} is not a linear layer, and cannot be split.", module->path());
      cut_layer(*layer, rule, mesh.tp, placements);
      split_layers.push_back({layer, rule.style == Style::inputs, rule.fused});
    }
  }

  const auto fill = [&](Stage& stage, Module& module) {
    for (const Parameter* parameter : module.parameters()) {
      if (auto node = placements.extract(parameter)) add_to_bucket(stage.buckets, node.mapped());
    }
    for (Bucket& bucket : stage.buckets) {
      bucket.chunk = ceil_div(bucket.length / unit_size, mesh.fsdp) * unit_size;
    }
  };
  stages.emplace_back();
  for (const ShardingPlan::Stage& stage : plan.stages) {
    fill(stages.emplace_back(Stage{stage}), *stage.module);
  }
  fill(stages.front(), model);

  staying.resize(stages.size());
  std::iota(staying.begin(), staying.end(), 0);
  for (size_t i = 0; i < (plan.turns ? plan.turns->size() : plan.stages.size()); ++i) {
    const size_t stage = (plan.turns ? (*plan.turns)[i] : i) + 1;
    if (stage == 0 || std::erase(staying, stage) == 0)
      refuse("turn {} names no stage, or one that has had its turn.", i);
    turns.push_back(stage);
  }
}

}  // namespace guardbit
