#pragma once

// What the fused and the plain attention share. Both work a tile at a time and keep no T x T
// matrix. Backward is two kernels, one that owns queries and one that owns keys, so that no two
// blocks add to one element: the scores are computed twice, and the bits repeat.

#include "ops/cuda/kernels/elements.h"

namespace guardbit::detail::cuda {

/// One block's share: a tile of one head of one row.
struct Share {
  int64_t start;  ///< The row's first token.
  int length;     ///< The row's tokens.
  int first;      ///< The tile's first token, counted in the row. It may be past the end.
  int head;
};

struct AttentionLayout {
  const int32_t* offsets;
  int rows, longest = 0, past, heads, kv_heads, head_size;
  int64_t tokens, q_stride, k_stride, v_stride;
  double scale;

  explicit AttentionLayout(const Attention& a)
      : offsets(a.device_offsets),
        rows(int(a.offsets.size()) - 1),
        past(int(a.past)),
        heads(int(a.heads)),
        kv_heads(int(a.kv_heads)),
        head_size(int(a.head_size)),
        tokens(a.offsets.back()),
        q_stride(a.q.row_stride),
        k_stride(a.k.row_stride),
        v_stride(a.v.row_stride),
        scale(1 / std::sqrt(double(a.head_size))) {
    for (int r = 0; r < rows; ++r) longest = std::max(longest, a.offsets[r + 1] - a.offsets[r]);
  }

  constexpr int group() const { return heads / kv_heads; }
  constexpr int64_t width() const { return int64_t{heads} * head_size; }
  constexpr int64_t kv_width() const { return int64_t{kv_heads} * head_size; }

  int64_t query_blocks(int tile) const { return divide_up(longest, tile) * rows * heads; }
  int64_t key_blocks(int tile) const { return divide_up(longest, tile) * rows * kv_heads; }

  /// The longest jobs start first: a row's last queries see the most keys.
  __device__ __forceinline__ Share query_share(unsigned block, int tile) const {
    Share s = share(block, tile, heads);
    s.first = (longest - 1) / tile * tile - s.first;
    return s;
  }
  __device__ __forceinline__ Share key_share(unsigned block, int tile) const {
    return share(block, tile, kv_heads);
  }

 private:
  __device__ __forceinline__ Share share(unsigned block, int tile, int head_count) const {
    const unsigned row = block / head_count % rows;
    return {offsets[row], offsets[row + 1] - offsets[row], int(block / head_count / rows) * tile,
            int(block % head_count)};
  }
};

}  // namespace guardbit::detail::cuda
