#pragma once

// Runs a rule that takes whole tensors on parameters that lie in shards.

#include "dist/shards.h"
#include "train/optimizers/rule.h"

namespace guardbit::detail {

/// `round` has this rank's widened shards of some parameters, at most one for each rank. The i-th
/// is put together on rank i, which calls `step(i, whole)`. The new weights and state then replace
/// those in the shards. So no matrix is stepped twice, and each has the bits of a run on one rank.
/// Every rank calls it. With no `shards`, this rank has everything.
void step_whole(const Shards* shards, std::span<const OptimizerRule::Piece> round,
                const std::function<void(size_t, const OptimizerRule::Piece&)>& step);

}  // namespace guardbit::detail
