#pragma once

// Sums and maxima along the middle axis of [outer, length, inner]. The order of the terms depends
// on the shape alone, not on the GPU.

#include "ops/cuda/kernels/elements.h"

namespace guardbit::detail::cuda {

struct Reduction {
  int64_t outer = 1, length = 1, inner = 1;
  bool maximum = false;
  double divisor = 1;
  /// A block takes one of `parts` stretches of the length, for `across` packs of columns.
  int64_t parts = 1;
  int across = 1;
};

/// out: [outer, parts, inner].
template <class T, int N>
__global__ void reduce_parts(Slot in, Slot out, Reduction r) {
  const int64_t strips = divide_up(r.inner, r.across * N), stretch = divide_up(r.length, r.parts);
  const int64_t result = blockIdx.x / strips, start = result % r.parts * stretch;
  const int64_t column = (blockIdx.x % strips * r.across + threadIdx.x % r.across) * N;
  const int64_t end = column >= r.inner ? 0 : std::min(r.length, start + stretch);

  Pack<T, N> total;
#pragma unroll
  for (int i = 0; i < N; ++i) total[i] = r.maximum ? -math::infinity<T> : T(0);
  const auto take = [&](const Pack<T, N>& x) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      total[i] = r.maximum ? math::maximum(total[i], x[i]) : total[i] + x[i];
    }
  };
  const int64_t first_row = result / r.parts * r.length;
  for (int64_t j = start + threadIdx.x / r.across; j < end; j += block_size / r.across) {
    take(load<T, N>(in, (first_row + j) * r.inner + column));
  }

  auto& totals = shared_memory<Pack<T, N>[block_size]>();
  for (unsigned half = block_size / 2; half >= unsigned(r.across); half /= 2) {
    if (threadIdx.x >= half && threadIdx.x < 2 * half) totals[threadIdx.x] = total;
    __syncthreads();
    if (threadIdx.x < half) take(totals[threadIdx.x + half]);
  }
  if (threadIdx.x >= unsigned(r.across) || column >= r.inner) return;
#pragma unroll
  for (int i = 0; i < N; ++i) total[i] /= T(r.divisor);
  store(out, result * r.inner + column, total);
}

template <class T, int N>
void reduce_terms(Stream& stream, Array terms, Array out, Reduction r) {
  while (r.across < (N == 1 ? warp_size : 8) && r.across * N < r.inner) r.across *= 2;
  const int64_t blocks = r.outer * divide_up(r.inner, r.across * N);
  const auto run = [&](Array from, Array to, const Reduction& pass) {
    launch<reduce_parts<T, N>>(stream, blocks * pass.parts, block_size,
                               block_size * sizeof(Pack<T, N>), from, to, pass);
  };

  // Split the length until there are blocks to fill a large GPU, or a thread has few terms left.
  Reduction split = r;
  split.parts = std::min(divide_up(1024, blocks), divide_up(r.length, 8 * block_size / r.across));
  if (split.parts <= 1) return run(terms, out, r);
  const Scratch partial(stream, r.outer * split.parts * r.inner * sizeof(T));
  const Array parts{partial.data(), sizeof(T) == 8 ? fp64 : fp32};
  split.divisor = 1;
  run(terms, parts, split);
  r.length = split.parts;
  run(parts, out, r);
}

}  // namespace guardbit::detail::cuda
