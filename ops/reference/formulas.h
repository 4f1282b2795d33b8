#pragma once

// Each op and its gradient as plain mathematics, with every rounding that its header names. The
// last rounding, to the format of the result, is left to whoever compares.

#include <span>
#include <vector>

#include "engine/recipe.h"
#include "engine/tensor.h"
#include "ops/reference/bounded.h"

namespace guardbit::reference {

struct Given {
  /// As they are stored, with a tensor's last axis as the columns.
  std::vector<Bounded> inputs;
  /// Absent when no gradient is asked for.
  Bounded dy;
  Formats formats;
  Seed seed;
};

struct Expected {
  std::vector<Bounded> results;
  /// One for each input.
  std::vector<Bounded> gradients;
};

/// Where each element of a view lies in the row-major tensor of `shape` that it is taken from.
Indices broadcast_indices(const Shape& shape, const Shape& to);
Indices transpose_indices(Shape shape, int first, int second);
Indices slice_indices(Shape shape, int axis, int64_t begin, int64_t end);
Indices row_indices(std::span<const int32_t> rows, int64_t width);

/// Any op that only moves elements.
Expected moved(const Given& given, const Indices& from);
/// `places` says where each input's elements go.
Expected joined(const Given& given, const std::vector<Indices>& places);
/// Element i goes into result groups[i].
Expected summed(const Given& given, const Indices& groups, int64_t count, bool mean);
Expected maximum(const Given& given, const Indices& groups, int64_t count);

Expected dropout(const Given& given, double probability);
Expected softmax(const Given& given, bool logarithm);
/// `batches` is the number of matrices in the second input.
Expected matmul(const Given& given, int64_t batches);

struct Lora {
  double scale = 1, dropout = 0;
};

/// The inputs are x, the weight, the bias, and LoRA's A and B.
Expected linear(const Given& given, const Lora& lora);
/// The results are the total and each token's loss. The total's gradient is taken to be 1.
Expected cross_entropy(const Given& given, std::span<const int32_t> targets, double weight);
Expected head_loss(const Given& given, const Lora& lora, std::span<const int32_t> targets,
                   double weight);

/// The inputs are x and the gain, and for LayerNorm the bias.
Expected norm(const Given& given, double eps);
Expected rope(const Given& given, std::span<const double> frequencies,
              std::span<const int32_t> lengths, int32_t past);
/// Of one head.
Expected attention(const Given& given, bool is_causal);
Expected causal_attention(const Given& given, std::span<const int32_t> lengths, int32_t past,
                          int64_t head_size);

}  // namespace guardbit::reference
