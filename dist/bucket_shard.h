#pragma once

#include <unordered_set>

#include "dist/shards.h"

namespace guardbit {

// This rank's side of one bucket.
struct Shards::BucketShard {
  const Bucket* bucket = nullptr;
  // One chunk of each: what ops read once it is gathered, and the step's sum so far.
  Tensor values, gradients;
  Transfer gathered;

  // This rank's gradients of one micro-batch for the whole bucket, in `reduce`.
  Tensor outgoing;
  Transfer incoming;
  // The members that this rank has a gradient for: from this micro-batch, and from any of the step.
  std::unordered_set<const Parameter*> delivered, used;

  // A member's tensor within the gathered bucket.
  static Tensor view(const Tensor& all, const Placement& member);
  // A member's shard within one of this rank's chunks.
  Tensor shard(const Tensor& chunk, const Placement& member, int rank) const;
};

}  // namespace guardbit
