#pragma once

// One head's attention over one row of tokens, written with products and the general ops. It obeys
// any recipe on any device, and is the definition that docs/reference/attention.md states.

#include "ops/product.h"

namespace guardbit::detail {

/// Whether a back end's fused kernel rounds as the recipe says.
bool is_fused_attention(const Formats& formats);

/// Calls `work` on each of `count` independent heads, or groups of them, side by side if it can.
void share_heads(const Call& call, int64_t count, const std::function<void(int64_t)>& work);

class AttentionHead {
 public:
  /// q: [queries, n], k: [keys, n] and v: [keys, m]. `mask` is optional, [queries, keys], and is
  /// added to the scaled scores. If `is_causal`, the last query sees all the keys, and each earlier
  /// one sees one fewer. Call it all from inside an op.
  AttentionHead(const Formats& formats, Seed seed, const Tensor& q, const Tensor& k,
                const Tensor& v, Tensor mask, bool is_causal);

  /// Writes the result, and under `softmax=flash` the log of each softmax's denominator, which is
  /// wide and [queries, 1].
  void forward(const Tensor& out, const Tensor& log_sums) const;

  /// All are wide, and shaped as what they are the gradient of. `mask` is optional.
  struct Gradients {
    Tensor q, k, v, mask;
  };
  /// Adds to `k` and `v`, which other heads may share, and writes the others.
  void backward(const Tensor& dy, const Tensor& out, const Tensor& log_sums,
                const Gradients& to) const;

 private:
  /// Queries [begin, end), which see the first `keys` keys.
  struct Tile {
    int64_t begin, end, keys;

    Tensor rows_of(const Tensor& x) const { return x.sliced(0, begin, end); }
    Tensor keys_of(const Tensor& x) const { return x.sliced(0, 0, keys); }
  };

  std::vector<Tile> tiles() const;
  Tensor product(Seed seed, Term term, const Tensor& addend = {}) const;
  Tensor scaled_scores(const Tile& tile) const;
  void flash_forward(const Tile& tile, const Tensor& out, const Tensor& log_sums) const;

  const Formats& formats_;
  const AttentionFormats& f_;
  Seed seed_;
  Tensor q_, k_, v_, mask_;
  bool is_causal_;
  double scale_;
};

}  // namespace guardbit::detail
