#pragma once

// The fused ops of a transformer block. Activations are [tokens, width]: the rows of a micro-batch
// end to end, with no padding.

#include <memory>
#include <span>
#include <vector>

#include "engine/apply.h"

namespace guardbit {

/// Where each row of a micro-batch starts. Cheap to copy.
class Rows {
 public:
  /// No row is empty. `past` tokens of a single row are already in a key-value cache.
  explicit Rows(const std::vector<int32_t>& lengths, Device& device = cpu(), int32_t past = 0);

  int64_t tokens() const { return offsets().back(); }
  int32_t past() const { return state_->past; }
  /// One more than the largest position.
  int32_t longest() const { return state_->longest; }
  std::span<const int32_t> offsets() const { return state_->offsets; }
  /// Each token's place in its row.
  std::span<const int32_t> positions() const { return state_->positions; }
  const Tensor& device_offsets() const { return state_->device_offsets; }
  const Tensor& device_positions() const { return state_->device_positions; }

 private:
  struct State {
    std::vector<int32_t> offsets, positions;
    Tensor device_offsets, device_positions;
    int32_t past = 0, longest = 0;
  };
  std::shared_ptr<const State> state_;
};

/// RoPE's angles, position times frequency, computed in fp64 and never stored below fp32.
/// Copies share their tables.
class Rotary {
 public:
  /// In radians a position; there are half as many as a head has elements.
  explicit Rotary(std::vector<double> frequencies);

  int64_t head_size() const;
  /// At least [positions, head_size]: each position's cosines, then its sines.
  Tensor table(int64_t positions, const Format& wide, Device& device) const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

/// Rows of a floating or int8 table, in `residual`.
Tensor embedding(const Tensor& table, std::span<const int32_t> ids);

/// stream + branch, each read as it is stored, in `residual`.
Tensor add_residual(const Tensor& stream, const Tensor& branch);

/// These read x as it is stored, and normalise each run of gain.count() elements of its last axis:
/// the whole width, or each head.
Tensor rms_norm(const Tensor& x, const Tensor& gain, double eps);
Tensor layer_norm(const Tensor& x, const Tensor& gain, const Tensor& bias, double eps);

/// x: [tokens, heads * head_size]. Element i of a head is paired with element i + head_size / 2.
Tensor rope(const Tensor& x, const Rotary& rotary, const Rows& rows);

/// q: [tokens, heads * head_size]; k and v: [past + tokens, kv_heads * head_size], where kv_heads
/// divides heads. A token sees its own row up to itself. q.k is rounded to `scores` and divided by
/// sqrt(head_size); the probabilities, and in backward the scores' gradient, are rounded to
/// `compute` before their products. The roles `attention` and `softmax` can change that; see
/// docs/reference/attention.md. There is no gradient when `past` is not zero.
Tensor causal_attention(const Tensor& q, const Tensor& k, const Tensor& v, const Rows& rows,
                        int64_t head_size);

/// The same where each query sees every key: q is [..., queries, n], k [..., keys, n] and v
/// [..., keys, m]. A mask is added to the scaled scores, so -infinity hides a key. It is slower.
Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& mask = {});

/// Keys or values, [tokens, heads * head_size], as a cache holds them under the role `cache`, which
/// is `&Formats::cached_key` or `cached_value`. In up to 8 bits they are packed, with a row for
/// each token and head. `past` tokens come before them. Training has no cache, so under a tape it
/// is x.
Tensor to_cache(const Tensor& x, Format Formats::* role, int64_t head_size, int64_t past = 0);
/// What a cache holds of `tokens` tokens, as attention takes it.
Tensor from_cache(const Tensor& held, int64_t tokens);

}  // namespace guardbit
