#pragma once

#include <span>

#include "engine/apply.h"

namespace guardbit {

/// One rank's part of a linear layer whose input or output features are split over ranks.
struct LinearSplit {
  bool by_inputs = false;
  Split features;
  /// Keeps `features.peers` alive.
  std::shared_ptr<const Peers> peers;
  /// Whether a sum across the ranks has one rank's order. Otherwise each rank sums its own terms
  /// and their totals are added, as other trainers do it.
  bool keeps_order = true;
};

/// The tensors of a linear layer. All but `weight` are optional.
struct LinearWeights {
  Tensor weight;  ///< [out, in], floating, int8 or packed.
  Tensor bias;    ///< [out]
  Tensor lora_a;  ///< [rank, in]
  Tensor lora_b;  ///< [out, rank]
  double lora_scale = 1;
  double lora_dropout = 0;
  LinearSplit split;
};

/// y = round(x W' + b + s round(dropout(x) A') B'), for x of [..., in], with each product's
/// operands rounded to `matmul`. The result has the format of `output`.
///
/// Backward has t = round(s dy B) and dx = round(dy W + dropout(t A)). dropout(x), round(x A')
/// and t are rounded to `compute`. A split layer has the bits of a whole one.
Tensor linear(const Tensor& x, const LinearWeights& weights, Role output = Role::compute);

struct Loss {
  /// weight * the sum of `per_token`: shape [], wide, differentiable.
  Tensor total;
  /// Each token's -log p(target): wide, 0 where the target is negative, with no gradient.
  Tensor per_token;
};

/// Any other loss, from a tensor of its terms.
Loss as_loss(const Tensor& terms, double weight = 1);

/// The loss of [tokens, classes] logits, which are cast to the role `logits`.
Loss cross_entropy(const Tensor& logits, std::span<const int32_t> targets, double weight = 1);

/// cross_entropy(linear(x, head, Role::logits), targets, weight), a chunk of tokens at a time, so
/// that the full logits never exist. It also works out its gradients as it goes, with those of the
/// logits rounded to `compute`: put the loss scale in `weight`, where it comes before that
/// rounding.
Loss head_loss(const Tensor& x, const LinearWeights& head, std::span<const int32_t> targets,
               double weight = 1);

}  // namespace guardbit
