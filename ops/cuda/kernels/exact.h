#pragma once

// What the exact kernels share: sums in the CPU's order, which ops/kernels/orders.h fixes.

#include "ops/cuda/kernels/elements.h"
#include "ops/kernels/orders.h"

namespace guardbit::detail::cuda {

static_assert(sum_lanes == warp_size);

/// The sum of `count` terms by halves, where leaf(begin, length) sums a part that is not halved. It
/// does not recurse, since a GPU keeps a call stack in slow memory.
template <class T, class Leaf>
__device__ __forceinline__ T by_halves(int64_t count, Halving halving, const Leaf& leaf) {
  // The first halves that wait for their second. They are moved along, and never indexed by a
  // variable, so that they stay in registers.
  constexpr int deepest = 28;
  T waiting[deepest] = {};
  // Bit d of the path is set if the leaf lies in the second half at depth d.
  for (uint32_t path = 0;;) {
    int64_t begin = 0, length = count;
    int depth = 0;
    for (int64_t half = 0; (half = halving(length)) > 0; ++depth) {
      const bool second = (path >> depth & 1) != 0;
      begin += second ? half : 0;
      length = second ? length - half : half;
    }
    T sum = leaf(begin, length);
    for (; depth > 0 && (path >> (depth - 1) & 1) != 0; path ^= 1U << --depth) {
      sum = waiting[0] + sum;
#pragma unroll
      for (int i = 1; i < deepest; ++i) waiting[i - 1] = waiting[i];
    }
    if (depth == 0) return sum;
#pragma unroll
    for (int i = deepest - 1; i > 0; --i) waiting[i] = waiting[i - 1];
    waiting[0] = sum;
    path |= 1U << (depth - 1);
  }
}

/// One thread's sum of term(0), term(1), ..., as the CPU adds up rows.
template <class T, class Term>
__device__ __forceinline__ T column_sum(int64_t count, const Term& term) {
  return by_halves<T>(count, column_halving, [&](int64_t begin, int64_t length) {
    T sum = term(begin);
#pragma unroll 4
    for (int64_t i = begin + 1; i < begin + length; ++i) sum += term(i);
    return sum;
  });
}

/// A block takes a row. It is one warp, unless the row is long enough for several to share its
/// leaves, whose sums then meet in shared memory.
inline constexpr int64_t most_leaves = 2048;

template <class T, auto Kernel, class... Arguments>
void launch_rows(Stream& stream, int64_t rows, int64_t width, const Arguments&... arguments) {
  // No leaf but the last is shorter than half of a run's longest.
  const bool shares =
      width > 2 * row_halving.longest && width < most_leaves * run_halving.longest / 2;
  launch<Kernel>(stream, rows, shares ? block_size : warp_size, shares ? sizeof(T[most_leaves]) : 0,
                 arguments...);
}

/// The block's sum of term(0), term(1), ..., as the CPU adds along a row. Every thread gets it.
template <class T, class Term>
__device__ __forceinline__ T row_sum(int64_t count, const Term& term,
                                     Halving halving = row_halving) {
  const unsigned lane = threadIdx.x % warp_size, warps = blockDim.x / warp_size;
  const auto fold = [&](int64_t begin, int64_t length) {
    T sum = 0;
#pragma unroll 4
    for (int64_t j = begin + lane; j < begin + length; j += warp_size) sum += term(j);
    return lane_sum(sum);
  };
  if (warps == 1) return by_halves<T>(count, halving, fold);
  auto& leaves = shared_memory<T[most_leaves]>();
  unsigned leaf = 0;
  __syncthreads();
  by_halves<T>(count, halving, [&](int64_t begin, int64_t length) {
    if (leaf % warps == threadIdx.x / warp_size) {
      const T sum = fold(begin, length);
      if (lane == 0) leaves[leaf] = sum;
    }
    ++leaf;
    return T(0);
  });
  __syncthreads();
  leaf = 0;
  return by_halves<T>(count, halving, [&](int64_t, int64_t) { return leaves[leaf++]; });
}

/// The block's largest term. It passes over a NaN.
template <class T, class Term>
__device__ __forceinline__ T row_max(int64_t count, const Term& term) {
  T top = -math::infinity<T>;
#pragma unroll 4
  for (int64_t j = threadIdx.x; j < count; j += blockDim.x) top = std::fmax(top, term(j));
  top = lane_max(top);
  if (blockDim.x == warp_size) return top;
  auto& of_warps = shared_memory<T[most_leaves]>();
  __syncthreads();
  if (threadIdx.x % warp_size == 0) of_warps[threadIdx.x / warp_size] = top;
  __syncthreads();
  return lane_max(of_warps[threadIdx.x % (block_size / warp_size)]);
}

/// A batch of wide matrices. Each serves `group` products in a row, as a key head serves its
/// queries.
struct Matrices {
  Matrix first;
  int64_t stride = 0, group = 1;
};

/// out = scale * a b for each of `count` products, or with `adds`, out += scale * a b. A sum is a
/// chain of FMAs within each `chunk` terms, and the chunks' sums are added in order.
struct ChunkedProducts {
  Matrices a, b, out;
  int64_t count = 1;
  double scale = 1;
  bool adds = false;
  int64_t chunk = k_chunk;
};

void multiply_chunks(Stream&, const ChunkedProducts&);
/// Each of `count` matrices of `out` becomes the sum, in order, of scale * each of its `each`
/// matrices of `terms`; or with `adds`, grows by them.
void add_in_order(Stream&, const Matrices& terms, int64_t each, const Matrices& out, int64_t count,
                  double scale = 1, bool adds = false);

}  // namespace guardbit::detail::cuda
