#pragma once

// Running an op that an observer has seen once more, wider.

#include "engine/context.h"
#include "train/language/batches.h"

namespace guardbit::detail {

/// The head works out its gradients in forward, and returns them after the loss and its terms.
inline bool is_head(const Event& event) { return event.op.name == "head_loss"; }
inline constexpr size_t head_first_gradient = 2;

/// Whether the op only moves values, and so rounds nothing.
inline bool is_view(const Event& event) {
  return event.op.output == Role::stored && event.op.name != "cast";
}

/// The event's call with every tensor and every role in `wide`.
Call widened(const Event& event, const Format& wide);

/// The event's pass on another call. Under tensor parallelism all of the group must do the same.
Tensors rerun(const Event& event, const Call& call);

/// For an attention: the greatest |q.k| of a query and a key that it sees.
double largest_score(const Call& call, const MicroBatch& batch, int64_t head_size);
/// For the head: the greatest |logit|, leaving out LoRA's term.
double largest_logit(const Call& call);

}  // namespace guardbit::detail
