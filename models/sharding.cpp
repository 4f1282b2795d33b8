#include "models/sharding.h"

namespace guardbit {

ShardingPlan sharding_plan(Transformer& model) {
  using enum ShardingPlan::Style;
  const ModelConfig& config = model.config();
  ShardingPlan plan;

  // A tied table belongs to no stage, so that it has one owner and one gradient. Otherwise backward
  // reads neither table: the head's gradients are found along with the loss.
  const bool tied = model.head().is_tied();
  if (!tied) plan.stages.push_back({&model.embedding(), false});
  for (Module* block : model.blocks()) plan.stages.push_back({block});
  if (!tied) plan.stages.push_back({&model.head(), false});

  if (config.family == Family::gpt2) {
    plan.rules = {{"c_attn", outputs, 3}, {"c_fc", outputs}, {"c_proj", inputs}};
    plan.divided = {{"heads", config.heads}};
  } else {
    plan.rules = {{"q_proj", outputs},  {"k_proj", outputs},    {"v_proj", outputs},
                  {"q_norm", per_head}, {"k_norm", per_head},   {"o_proj", inputs},
                  {"up_proj", outputs}, {"gate_proj", outputs}, {"down_proj", inputs}};
    plan.divided = {{"key-value heads", config.kv_heads}};
  }
  plan.divided.push_back({"MLP features", config.mlp_width});
  return plan;
}

}  // namespace guardbit
