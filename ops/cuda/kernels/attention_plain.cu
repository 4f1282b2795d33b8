// Attention for any format, head size and GPU, on the ordinary arithmetic units. A block is a
// square of threads, each with a few rows and columns of a tile. A head that is wider than a tile
// is cut into slices, and each slice's block computes the scores for itself.

#include "ops/cuda/kernels/attention.h"

namespace guardbit::detail::cuda {
namespace {

constexpr int square = 16;
static_assert(square * square == block_size);

template <class T>
inline constexpr int each = 16 / sizeof(T);
template <class T>
inline constexpr int tile_side = square * each<T>;

template <class T>
using Part = T[each<T>][each<T>];

template <class T>
struct Tiles {
  // The odd length spreads a column over the banks.
  T left[tile_side<T>][tile_side<T> + 1], right[tile_side<T>][tile_side<T> + 1];
};

// One head of some consecutive tokens. Rows from `valid` on read as zeros, and are not written.
struct HeadRows {
  Slot slot;
  int64_t start, stride;
  int valid, head_size;
};

// The host makes the rounders, so that they take no registers.
template <class T>
struct Operands {
  Slot q, k, v, out, log_sums, dout, dq, dk, dv;
  Rounder<T> scores, compute;
  unsigned slices;
  bool stochastic_scores;
  Seed seed;
  int64_t first_query;  // Those of the heads that other ranks hold come before it.
};

__device__ __forceinline__ HeadRows head_rows(const AttentionLayout& a, const Slot& slot,
                                              int64_t stride, const Share& s, int head, int first) {
  return {slot, (s.start + first) * stride + int64_t{head} * a.head_size, stride, s.length - first,
          a.head_size};
}

// Where this thread's element (i, j) lies in a tile. A row lies in 16 consecutive lanes.
__device__ __forceinline__ int tile_row(int i) { return threadIdx.x / square + square * i; }
__device__ __forceinline__ int tile_column(int j) { return threadIdx.x % square + square * j; }

template <class T, class Visit>
__device__ __forceinline__ void each_part(const Visit& visit) {
#pragma unroll
  for (int i = 0; i < each<T> * each<T>; ++i) visit(i / each<T>, i % each<T>);
}

template <class T, int Length>
__device__ __forceinline__ void stage(T (*tile)[Length], const HeadRows& rows, int first_column) {
  const int column = threadIdx.x % tile_side<T>;
  const bool inside = first_column + column < rows.head_size;
#pragma unroll 2
  for (int row = threadIdx.x / tile_side<T>; row < tile_side<T>; row += block_size / tile_side<T>) {
    const int64_t index = rows.start + row * rows.stride + first_column + column;
    tile[row][column] = inside && row < rows.valid ? load<T>(rows.slot, index)[0] : T(0);
  }
}

template <class T>
__device__ __forceinline__ void store_part(const HeadRows& rows, int first_column,
                                           const Part<T>& part) {
  // Through shared memory, so that the code for the formats is not repeated for each element.
  auto& tile = shared_memory<Tiles<T>>().left;
  __syncthreads();
  each_part<T>([&](int i, int j) { tile[tile_row(i)][tile_column(j)] = part[i][j]; });
  __syncthreads();
  const int column = threadIdx.x % tile_side<T>, end = std::min(rows.valid, +tile_side<T>);
  if (first_column + column >= rows.head_size) return;
#pragma unroll 1
  for (int row = threadIdx.x / tile_side<T>; row < end; row += block_size / tile_side<T>) {
    store(rows.slot, rows.start + row * rows.stride + first_column + column,
          Pack<T, 1>{tile[row][column]});
  }
}

// sums += left right, or left right' if `Transposed`, over `depth` terms.
template <bool Transposed, class T>
__device__ __forceinline__ void multiply_tiles(Part<T>& sums, const Tiles<T>& tiles, int depth) {
#pragma unroll 4
  for (int k = 0; k < depth; ++k) {
    T left[each<T>], right[each<T>];
#pragma unroll
    for (int i = 0; i < each<T>; ++i) {
      left[i] = tiles.left[tile_row(i)][k];
      right[i] = Transposed ? tiles.right[tile_column(i)][k] : tiles.right[k][tile_column(i)];
    }
    each_part<T>([&](int i, int j) { sums[i][j] = std::fma(left[i], right[j], sums[i][j]); });
  }
}

// dots += a b'
template <class T>
__device__ __forceinline__ void dot_heads(Part<T>& dots, const HeadRows& a, const HeadRows& b) {
  auto& tiles = shared_memory<Tiles<T>>();
  for (int first = 0; first < a.head_size; first += tile_side<T>) {
    __syncthreads();
    stage(tiles.left, a, first);
    stage(tiles.right, b, first);
    __syncthreads();
    multiply_tiles<true>(dots, tiles, std::min(a.head_size - first, +tile_side<T>));
  }
}

// sums += round(weights) rows, for one slice of the head.
template <class T>
__device__ __forceinline__ void mix_heads(Part<T>& sums, const Part<T>& weights,
                                          const Rounder<T>& round, const HeadRows& rows,
                                          int slice) {
  auto& tiles = shared_memory<Tiles<T>>();
  __syncthreads();
  each_part<T>(
      [&](int i, int j) { tiles.left[tile_row(i)][tile_column(j)] = round(weights[i][j]); });
  stage(tiles.right, rows, slice);
  __syncthreads();
  multiply_tiles<false>(sums, tiles, std::min(rows.valid, +tile_side<T>));
}

// Where a tile of scores starts: its first query among all heads' tokens, its first key in its row,
// and how many places the query is after the key.
struct Corner {
  int64_t query;
  int key, lead;
};

// round(q.k) scale, or -infinity where the key is after the query.
template <bool KeysAreRows, class T>
__device__ __forceinline__ void scaled_scores(Part<T>& scores, const HeadRows& q, const HeadRows& k,
                                              Corner corner, const Operands<T>& o, T scale) {
  const auto query = [](int i, int j) { return KeysAreRows ? tile_column(j) : tile_row(i); };
  const auto key = [](int i, int j) { return KeysAreRows ? tile_row(i) : tile_column(j); };
  each_part<T>([&](int i, int j) { scores[i][j] = 0; });
  dot_heads<T>(scores, KeysAreRows ? k : q, KeysAreRows ? q : k);
  if (o.stochastic_scores) {
    // Through shared memory, so that the draws need no registers beside the tile's.
    auto& tile = shared_memory<Tiles<T>>().left;
    __syncthreads();
    each_part<T>([&](int i, int j) { tile[tile_row(i)][tile_column(j)] = scores[i][j]; });
#pragma unroll 1
    for (int at = 0; at < each<T> * each<T>; ++at) {
      const int i = at / each<T>, j = at % each<T>;
      T& score = tile[tile_row(i)][tile_column(j)];
      score = o.scores(
          score,
          o.seed.with(o.first_query + corner.query + query(i, j)).noise(corner.key + key(i, j)));
    }
    each_part<T>([&](int i, int j) { scores[i][j] = tile[tile_row(i)][tile_column(j)]; });
  } else if (o.scores.rounds()) {
    each_part<T>([&](int i, int j) { scores[i][j] = o.scores(scores[i][j]); });
  }
  each_part<T>([&](int i, int j) {
    const bool hidden = key(i, j) - query(i, j) > corner.lead;
    scores[i][j] = hidden ? -math::infinity<T> : scores[i][j] * scale;
  });
}

template <class T>
__global__ void __launch_bounds__(block_size, sizeof(T) == 8 ? 1 : 2)
    attend_plainly(AttentionLayout a, Operands<T> o) {
  const Share s = a.query_share(blockIdx.x / o.slices, tile_side<T>);
  if (s.first >= s.length) return;
  const int slice = blockIdx.x % o.slices * tile_side<T>, kv_head = s.head / a.group();
  const Share keys{s.start, a.past + std::min(s.length, s.first + tile_side<T>)};
  const HeadRows q = head_rows(a, o.q, a.q_stride, s, s.head, s.first);

  Part<T> out = {};
  T max[each<T>], sum[each<T>] = {};
#pragma unroll
  for (int i = 0; i < each<T>; ++i) max[i] = lowest<T>;
  for (int first = 0; first < keys.length; first += tile_side<T>) {
    Part<T> p;
    scaled_scores<false>(p, q, head_rows(a, o.k, a.k_stride, keys, kv_head, first),
                         {s.head * a.tokens + s.start + s.first, first, a.past + s.first - first},
                         o, T(a.scale));
#pragma unroll
    for (int i = 0; i < each<T>; ++i) {
      T raised = max[i];
#pragma unroll
      for (int j = 0; j < each<T>; ++j) raised = std::fmax(raised, p[i][j]);
      raised = lane_max<square>(raised);
      const T fade = std::exp(max[i] - raised);
      max[i] = raised;
      sum[i] *= fade;
#pragma unroll
      for (int j = 0; j < each<T>; ++j) {
        out[i][j] *= fade;
        p[i][j] = std::exp(p[i][j] - raised);
        sum[i] += p[i][j];
      }
    }
    mix_heads<T>(out, p, o.compute, head_rows(a, o.v, a.v_stride, keys, kv_head, first), slice);
  }

#pragma unroll
  for (int i = 0; i < each<T>; ++i) {
    sum[i] = lane_sum<square>(sum[i]);
    if (slice == 0 && tile_column(0) == 0 && tile_row(i) < q.valid) {
      store(o.log_sums, s.head * a.tokens + s.start + s.first + tile_row(i),
            Pack<T, 1>{max[i] + math::log(sum[i])});
    }
  }
  each_part<T>([&](int i, int j) { out[i][j] /= sum[i]; });
  store_part<T>(head_rows(a, o.out, a.width(), s, s.head, s.first), slice, out);
}

template <class T>
struct QueryStatistics {
  T log_sum, dot;  // dot = dout . out
};

// A warp takes one head of one token.
template <class T>
__global__ void query_statistics(AttentionLayout a, Operands<T> o, QueryStatistics<T>* statistics) {
  const int64_t job = thread_number() / warp_size;
  if (job >= a.tokens * a.heads) return;
  const int lane = threadIdx.x % warp_size;
  T dot = 0;
  for (int64_t i = job * a.head_size + lane; i < (job + 1) * a.head_size; i += warp_size) {
    dot = std::fma(load<T>(o.dout, i)[0], load<T>(o.out, i)[0], dot);
  }
  dot = lane_sum(dot);
  const int64_t index = job % a.heads * a.tokens + job / a.heads;
  if (lane == 0) statistics[index] = {load<T>(o.log_sums, index)[0], dot};
}

// The probabilities, and ds = p (dout . v - dout . out) scale, for one tile of queries and keys.
template <bool KeysAreRows, class T>
__device__ __forceinline__ void score_gradients(Part<T>& p, Part<T>& ds, const AttentionLayout& a,
                                                const Operands<T>& o,
                                                const QueryStatistics<T>* statistics,
                                                const Share& s, int head, int query, int key) {
  const HeadRows dout = head_rows(a, o.dout, a.width(), s, head, query);
  const HeadRows v = head_rows(a, o.v, a.v_stride, s, head / a.group(), key);
  scaled_scores<KeysAreRows>(p, head_rows(a, o.q, a.q_stride, s, head, query),
                             head_rows(a, o.k, a.k_stride, s, head / a.group(), key),
                             {head * a.tokens + s.start + query, key, query - key}, o, T(a.scale));
  each_part<T>([&](int i, int j) { ds[i][j] = 0; });
  dot_heads<T>(ds, KeysAreRows ? v : dout, KeysAreRows ? dout : v);
  statistics += head * a.tokens + s.start + query;
  each_part<T>([&](int i, int j) {
    const int place = KeysAreRows ? tile_column(j) : tile_row(i);
    const QueryStatistics<T> of = place < dout.valid ? statistics[place] : QueryStatistics<T>{};
    p[i][j] = std::exp(p[i][j] - of.log_sum);
    ds[i][j] = p[i][j] * (ds[i][j] - of.dot) * T(a.scale);
  });
}

template <class T>
__global__ void __launch_bounds__(block_size, sizeof(T) == 8 ? 1 : 2)
    plain_query_gradient(AttentionLayout a, Operands<T> o, const QueryStatistics<T>* statistics) {
  const Share s = a.query_share(blockIdx.x / o.slices, tile_side<T>);
  if (s.first >= s.length) return;
  const int slice = blockIdx.x % o.slices * tile_side<T>;
  Part<T> dq = {};
  for (int key = 0; key <= s.first; key += tile_side<T>) {
    Part<T> p, ds;
    score_gradients<false, T>(p, ds, a, o, statistics, s, s.head, s.first, key);
    mix_heads<T>(dq, ds, o.compute, head_rows(a, o.k, a.k_stride, s, s.head / a.group(), key),
                 slice);
  }
  store_part<T>(head_rows(a, o.dq, a.width(), s, s.head, s.first), slice, dq);
}

template <class T>
__global__ void __launch_bounds__(block_size, sizeof(T) == 8 ? 1 : 2)
    plain_key_gradient(AttentionLayout a, Operands<T> o, const QueryStatistics<T>* statistics) {
  const Share s = a.key_share(blockIdx.x / o.slices, tile_side<T>);
  if (s.first >= s.length) return;
  const int slice = blockIdx.x % o.slices * tile_side<T>;
  Part<T> dk = {}, dv = {};
  for (int head = s.head * a.group(); head < (s.head + 1) * a.group(); ++head) {
    for (int query = s.first; query < s.length; query += tile_side<T>) {
      Part<T> p, ds;
      score_gradients<true, T>(p, ds, a, o, statistics, s, head, query, s.first);
      mix_heads<T>(dv, p, o.compute, head_rows(a, o.dout, a.width(), s, head, query), slice);
      mix_heads<T>(dk, ds, o.compute, head_rows(a, o.q, a.q_stride, s, head, query), slice);
    }
  }
  store_part<T>(head_rows(a, o.dk, a.kv_width(), s, s.head, s.first), slice, dk);
  store_part<T>(head_rows(a, o.dv, a.kv_width(), s, s.head, s.first), slice, dv);
}

template <class Visit>
void with_operands(const Attention& a, const AttentionGradient& g, const Visit& visit) {
  with_wide({a.q.array, a.k.array, a.v.array, a.out, a.log_sums}, [&]<class T>(T wide) {
    visit(wide, Operands<T>{a.q.array, a.k.array, a.v.array, a.out, a.log_sums, g.dout, g.dq, g.dk,
                            g.dv, Rounder<T>(a.scores), Rounder<T>(a.compute),
                            unsigned(divide_up(a.head_size, tile_side<T>)), is_stochastic(a.scores),
                            a.seed, a.first_head * a.q.rows});
  });
}

}  // namespace

void plain_attention(Stream& stream, const Attention& a) {
  const AttentionLayout layout(a);
  with_operands(a, {}, [&]<class T>(T, const Operands<T>& o) {
    launch<attend_plainly<T>>(stream, layout.query_blocks(tile_side<T>) * o.slices, block_size,
                              sizeof(Tiles<T>), layout, o);
  });
}

void plain_attention_gradient(Stream& stream, const Attention& a, const AttentionGradient& g) {
  const AttentionLayout layout(a);
  with_operands(a, g, [&]<class T>(T, const Operands<T>& o) {
    const Scratch scratch(stream, a.heads * layout.tokens * sizeof(QueryStatistics<T>));
    auto* statistics = scratch.data<QueryStatistics<T>>();
    launch_threads<query_statistics<T>>(stream, a.heads * layout.tokens * warp_size, layout, o,
                                        statistics);
    launch<plain_query_gradient<T>>(stream, layout.query_blocks(tile_side<T>) * o.slices,
                                    block_size, sizeof(Tiles<T>), layout, o, statistics);
    launch<plain_key_gradient<T>>(stream, layout.key_blocks(tile_side<T>) * o.slices, block_size,
                                  sizeof(Tiles<T>), layout, o, statistics);
  });
}

}  // namespace guardbit::detail::cuda
