#pragma once

#include "dist/layout.h"
#include "models/transformer.h"

namespace guardbit {

/// A stage for each block, attention split by heads, and the MLP by columns and then rows. Call it
/// after `add_lora`, which may untie the head.
ShardingPlan sharding_plan(Transformer& model);

}  // namespace guardbit
