#pragma once

// The constants that fix the order of wide sums, and so their bits. The CPU's kernels follow them,
// and so do CUDA's exact ones.

#include <cstdint>

namespace guardbit::detail {

/// A sum along k is a chain of FMAs within a chunk, and the chunks' sums are added in order.
inline constexpr int64_t k_chunk = 256;
/// The same for attention's dk and dv, which are sums over the queries.
inline constexpr int64_t query_block = 24;
/// Integers with block scales are summed exactly in runs of this many terms.
inline constexpr int64_t integer_block = 32;
/// How many tokens' logits the head holds at once. Its gradient is added up in these pieces.
inline constexpr int64_t exact_head_chunk = 256;

/// Along a row, element i is added to lane i % 32, and the lanes are folded in halves.
inline constexpr int sum_lanes = 32;

/// A long sum is halved first, so that its error grows with the logarithm of its length.
struct Halving {
  /// The most terms that are not halved, and the multiple at which a longer sum is cut.
  int64_t longest, unit;

  /// The length of the first half, or 0 if `count` terms are summed as they are.
  constexpr int64_t operator()(int64_t count) const {
    return count > longest ? (count / 2 + unit - 1) / unit * unit : 0;
  }
};

/// For a row of a norm or a softmax.
inline constexpr Halving row_halving{2048, sum_lanes};
/// For `reduce` along consecutive elements.
inline constexpr Halving run_halving{512, 512};
/// For sums of whole rows, which are added one after another.
inline constexpr Halving column_halving{16, 1};

/// A norm's gain gets its gradient in groups of this many tokens. Those of a group are added one
/// after another, and the groups as `reduce` adds rows.
constexpr int64_t norm_group(int64_t width) { return width < 1024 ? (16383 + width) / width : 16; }

}  // namespace guardbit::detail
