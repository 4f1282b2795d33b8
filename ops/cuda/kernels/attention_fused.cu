// Attention on tensor cores, for fp16 and bf16 with fp32 scores. A warp keeps some rows of one side
// in registers, and the block streams the other side through shared memory.

#include "ops/cuda/kernels/attention.h"

namespace guardbit::detail::cuda {
namespace {

constexpr float log2_e = 1.4426950408889634F;
// Rows of the streamed side in one buffer.
constexpr int streamed = 64;

// How one kernel is cut. A warp owns 16 * Tiles rows, and takes `Chunk` streamed rows at a time.
// Registers limit both; more rows mean fewer reads of shared memory for each product.
template <Storage S, int HeadSize, int Tiles, int Chunk, int Warps, int Resident>
struct Cut {
  static constexpr Storage storage = S;
  static constexpr int head_size = HeadSize, tiles = Tiles, chunk = Chunk;
  static constexpr int warp_rows = 16 * Tiles, rows = warp_rows * Warps;
  static constexpr int threads = warp_size * Warps, resident = Resident;

  // Fragments, as multiply_add lays them out.
  using Owned = uint32_t[Tiles][HeadSize / 16][4];
  using Scores = float[Tiles][Chunk / 8][4];
  using Sums = float[Tiles][HeadSize / 8][4];

  // The padding puts the 8 rows of a matrix in different banks.
  using Row = uint16_t[HeadSize + 8];
  struct Buffer {
    Row first[streamed], second[streamed];
    float2 statistics[streamed];
  };
  using Buffers = Buffer[2];
};

template <Storage S, int D>
using ForwardCut = std::conditional_t<D == 64, Cut<S, D, 2, 64, 4, 2>, Cut<S, D, 1, 64, 4, 2>>;
template <Storage S, int D>
using QueryCut = std::conditional_t<D == 64, Cut<S, D, 2, 32, 4, 2>, Cut<S, D, 1, 32, 4, 2>>;
template <Storage S, int D>
using KeyCut = std::conditional_t<D == 64, Cut<S, D, 1, 32, 4, 2>, Cut<S, D, 1, 16, 4, 2>>;

struct Codes {
  uint16_t *q, *k, *v, *out, *dout, *dq, *dk, *dv;
  float* log_sums;
  // [heads, tokens]: log2 of the softmax's denominator, and dout . out.
  float2* statistics;
};

// Where element e of tile t of this lane's fragments lies among the warp's rows, and in 8 columns.
__device__ __forceinline__ int row_of(int t, int e) {
  return 16 * t + 8 * (e / 2) + threadIdx.x % warp_size / 4;
}
__device__ __forceinline__ int column_of(int e) { return threadIdx.x % 4 * 2 + e % 2; }

// Calls visit(t, n, e) for each of this lane's elements of [16 * Tiles, Columns].
template <int Tiles, int Columns, class Visit>
__device__ __forceinline__ void each_element(const Visit& visit) {
#pragma unroll
  for (int t = 0; t < Tiles; ++t) {
#pragma unroll
    for (int n = 0; n < Columns / 8; ++n) {
#pragma unroll
      for (int e = 0; e < 4; ++e) visit(t, n, e);
    }
  }
}

// Calls visit(t, half) for each row that this lane has elements of: those with e / 2 == half.
template <class C, class Visit>
__device__ __forceinline__ void each_row(const Visit& visit) {
#pragma unroll
  for (int i = 0; i < 2 * C::tiles; ++i) visit(i / 2, i % 2);
}

// Rows from `valid` on are zeros, here and in start_rows.
template <class C>
__device__ __forceinline__ void load_owned(typename C::Owned& owned, const uint16_t* from,
                                           int64_t stride, int valid) {
  each_row<C>([&](int t, int half) {
    const int row = row_of(t, 2 * half);
    const auto* pairs = reinterpret_cast<const uint32_t*>(from + row * stride + column_of(0));
#pragma unroll
    for (int n = 0; n < C::head_size / 8; ++n) {
      owned[t][n / 2][half + n % 2 * 2] = row < valid ? pairs[4 * n] : 0;
    }
  });
}

template <class C>
__device__ __forceinline__ void store_sums(uint16_t* to, int64_t stride, int valid,
                                           const typename C::Sums& sums) {
  each_row<C>([&](int t, int half) {
    const int row = row_of(t, 2 * half);
    if (row >= valid) return;
    auto* pairs = reinterpret_cast<uint32_t*>(to + row * stride + column_of(0));
#pragma unroll
    for (int n = 0; n < C::head_size / 8; ++n) {
      pairs[4 * n] = encode_pair<C::storage>(sums[t][n][2 * half], sums[t][n][2 * half + 1]);
    }
  });
}

template <class C>
__device__ __forceinline__ void start_rows(typename C::Row* to, const uint16_t* from,
                                           int64_t stride, int valid) {
  constexpr int across = C::head_size / 8, down = C::threads / across;
  const int row = threadIdx.x / across, column = threadIdx.x % across * 8;
  from += row * stride + column;
#pragma unroll
  for (int r = 0; r < streamed; r += down) {
    start_copy<16>(&to[row + r][column], from + r * stride, row + r < valid);
  }
}

// scores = owned rows'
template <class C>
__device__ __forceinline__ void dot_rows(typename C::Scores& scores, const typename C::Owned& owned,
                                         const typename C::Row* rows) {
  const int lane = threadIdx.x % warp_size;
  each_element<C::tiles, C::chunk>([&](int t, int n, int e) { scores[t][n][e] = 0; });
#pragma unroll
  for (int k = 0; k < C::head_size / 16; ++k) {
#pragma unroll
    for (int n = 0; n < C::chunk / 8; n += 2) {
      uint32_t b[4];
      load_matrices<false>(b, &rows[8 * n + lane % 8 + lane / 16 * 8][16 * k + lane / 8 % 2 * 8]);
#pragma unroll
      for (int t = 0; t < C::tiles; ++t) {
        multiply_add<C::storage>(scores[t][n], owned[t][k], b[0], b[1]);
        multiply_add<C::storage>(scores[t][n + 1], owned[t][k], b[2], b[3]);
      }
    }
  }
}

// sums += round(weights) rows
template <class C>
__device__ __forceinline__ void mix_rows(typename C::Sums& sums, const typename C::Scores& weights,
                                         const typename C::Row* rows) {
  const int lane = threadIdx.x % warp_size;
#pragma unroll
  for (int k = 0; k < C::chunk / 16; ++k) {
    uint32_t a[C::tiles][4];
    each_element<C::tiles, 8>([&](int t, int, int e) {
      const float* pair = &weights[t][2 * k + e / 2][e % 2 * 2];
      a[t][e] = encode_pair<C::storage>(pair[0], pair[1]);
    });
#pragma unroll
    for (int n = 0; n < C::head_size / 8; n += 2) {
      uint32_t b[4];
      load_matrices<true>(b, &rows[16 * k + lane % 16][8 * n + lane / 16 * 8]);
#pragma unroll
      for (int t = 0; t < C::tiles; ++t) {
        multiply_add<C::storage>(sums[t][n], a[t], b[0], b[1]);
        multiply_add<C::storage>(sums[t][n + 1], a[t], b[2], b[3]);
      }
    }
  }
}

// Streams the keys that a block's queries see, while the next ones are on their way. For each chunk
// that this warp's queries see, calls visit(scores, keys, values), with hidden scores at -infinity.
template <class C, class Visit>
__device__ __forceinline__ void each_key_chunk(const AttentionLayout& a, const Codes& codes,
                                               const Share& s, int first_query,
                                               const typename C::Owned& q, const Visit& visit) {
  auto& buffers = shared_memory<typename C::Buffers>();
  const int keys = a.past + std::min(s.length, s.first + C::rows), position = a.past + first_query;
  const int column = s.head / a.group() * C::head_size;
  const uint16_t* k = codes.k + s.start * a.k_stride + column;
  const uint16_t* v = codes.v + s.start * a.v_stride + column;
  const auto start = [&](int first) {
    auto& buffer = buffers[first / streamed % 2];
    start_rows<C>(buffer.first, k + first * a.k_stride, a.k_stride, keys - first);
    start_rows<C>(buffer.second, v + first * a.v_stride, a.v_stride, keys - first);
  };
  const int seen = first_query < s.length ? std::min(keys, position + C::warp_rows) : 0;

  start(0);
  for (int first = 0; first < keys; first += streamed) {
    finish_copies();
    // This buffer is now whole, and no warp still reads the other.
    __syncthreads();
    if (first + streamed < keys) start(first + streamed);
    const auto& buffer = buffers[first / streamed % 2];
#pragma unroll 1
    for (int c = 0; c < streamed && first + c < seen; c += C::chunk) {
      typename C::Scores scores;
      dot_rows<C>(scores, q, buffer.first + c);
      if (const int lead = position - (first + c); lead < C::chunk - 1) {
        each_element<C::tiles, C::chunk>([&](int t, int n, int e) {
          if (8 * n + column_of(e) > lead + row_of(t, e)) scores[t][n][e] = -math::infinity<float>;
        });
      }
      visit(scores, buffer.first + c, buffer.second + c);
    }
  }
}

template <class C>
__global__ void __launch_bounds__(C::threads, C::resident) attend(AttentionLayout a, Codes codes) {
  if constexpr (has_tensor_instructions) {
    const Share s = a.query_share(blockIdx.x, C::rows);
    if (s.first >= s.length) return;
    const int first = s.first + threadIdx.x / warp_size * C::warp_rows, valid = s.length - first;
    const int64_t token = s.start + first, column = s.head * C::head_size;
    const float scale = float(a.scale) * log2_e;

    typename C::Owned q;
    load_owned<C>(q, codes.q + token * a.q_stride + column, a.q_stride, valid);
    typename C::Sums out = {};
    // Each row's largest scaled score so far, and this lane's part of its sum of 2^(score - max).
    float max[C::tiles][2], sum[C::tiles][2] = {};
    each_row<C>([&](int t, int half) { max[t][half] = lowest<float>; });

    each_key_chunk<C>(a, codes, s, first, q, [&](auto& p, const auto*, const auto* values) {
      float top[C::tiles][2] = {}, fade[C::tiles][2];
      each_element<C::tiles, C::chunk>([&](int t, int n, int e) {
        top[t][e / 2] = n == 0 && e % 2 == 0 ? p[t][n][e] : std::fmax(top[t][e / 2], p[t][n][e]);
      });
      each_row<C>([&](int t, int half) {
        const float raised = std::fmax(max[t][half], lane_max<4>(top[t][half]) * scale);
        fade[t][half] = fast_exp2(max[t][half] - raised);
        max[t][half] = raised;
        sum[t][half] *= fade[t][half];
      });
      each_element<C::tiles, C::head_size>(
          [&](int t, int n, int e) { out[t][n][e] *= fade[t][e / 2]; });
      each_element<C::tiles, C::chunk>([&](int t, int n, int e) {
        p[t][n][e] = fast_exp2(std::fma(p[t][n][e], scale, -max[t][e / 2]));
        sum[t][e / 2] += p[t][n][e];
      });
      mix_rows<C>(out, p, values);
    });

    each_row<C>([&](int t, int half) {
      const float total = lane_sum<4>(sum[t][half]);
      if (const int row = row_of(t, 2 * half); row < valid && column_of(0) == 0) {
        codes.log_sums[s.head * a.tokens + token + row] =
            (max[t][half] + std::log2(total)) / log2_e;
      }
      sum[t][half] = 1 / total;
    });
    each_element<C::tiles, C::head_size>(
        [&](int t, int n, int e) { out[t][n][e] *= sum[t][e / 2]; });
    store_sums<C>(codes.out + token * a.width() + column, a.width(), valid, out);
  }
}

// dq = ds k, with ds = p (dout . v - dout . out) scale. It also leaves the statistics.
template <class C>
__global__ void __launch_bounds__(C::threads, C::resident)
    attend_query_gradient(AttentionLayout a, Codes codes) {
  if constexpr (has_tensor_instructions) {
    const Share s = a.query_share(blockIdx.x, C::rows);
    if (s.first >= s.length) return;
    const int first = s.first + threadIdx.x / warp_size * C::warp_rows, valid = s.length - first;
    const int64_t token = s.start + first, column = s.head * C::head_size;
    const int64_t dense = token * a.width() + column;
    const float scale = float(a.scale), exponent_scale = scale * log2_e;

    typename C::Owned q, dout, out;
    load_owned<C>(q, codes.q + token * a.q_stride + column, a.q_stride, valid);
    load_owned<C>(dout, codes.dout + dense, a.width(), valid);
    load_owned<C>(out, codes.out + dense, a.width(), valid);
    float2 statistics[C::tiles][2];
    each_row<C>([&](int t, int half) {
      float dot = 0;
#pragma unroll
      for (int n = 0; n < C::head_size / 8; ++n) {
        const float2 x = decode_pair<C::storage>(dout[t][n / 2][half + n % 2 * 2]);
        const float2 y = decode_pair<C::storage>(out[t][n / 2][half + n % 2 * 2]);
        dot = std::fma(x.x, y.x, std::fma(x.y, y.y, dot));
      }
      const int row = row_of(t, 2 * half);
      const int64_t index = s.head * a.tokens + token + row;
      statistics[t][half] = {row < valid ? codes.log_sums[index] * log2_e : 0,
                             lane_sum<4>(dot) * scale};
      if (row < valid && column_of(0) == 0) codes.statistics[index] = statistics[t][half];
    });

    typename C::Sums dq = {};
    each_key_chunk<C>(a, codes, s, first, q, [&](auto& ds, const auto* keys, const auto* values) {
      typename C::Scores dp;
      dot_rows<C>(dp, dout, values);
      each_element<C::tiles, C::chunk>([&](int t, int n, int e) {
        const float2 row = statistics[t][e / 2];
        ds[t][n][e] = fast_exp2(std::fma(ds[t][n][e], exponent_scale, -row.x)) *
                      std::fma(dp[t][n][e], scale, -row.y);
      });
      mix_rows<C>(dq, ds, keys);
    });
    store_sums<C>(codes.dq + dense, a.width(), valid, dq);
  }
}

// dv = p' dout and dk = ds' q, over every head that shares these keys.
template <class C>
__global__ void __launch_bounds__(C::threads, C::resident)
    attend_key_gradient(AttentionLayout a, Codes codes) {
  if constexpr (has_tensor_instructions) {
    const Share s = a.key_share(blockIdx.x, C::rows);
    if (s.first >= s.length) return;
    const int first_key = s.first + threadIdx.x / warp_size * C::warp_rows;
    const int valid = s.length - first_key, last_head = (s.head + 1) * a.group() - 1;
    const int64_t token = s.start + first_key, column = s.head * C::head_size;
    const float scale = float(a.scale), exponent_scale = scale * log2_e;

    auto& buffers = shared_memory<typename C::Buffers>();
    const auto start = [&](typename C::Buffer& buffer, int head, int first) {
      const int64_t query = s.start + first;
      const int left = s.length - first, i = threadIdx.x;
      start_rows<C>(buffer.first, codes.q + query * a.q_stride + head * C::head_size, a.q_stride,
                    left);
      start_rows<C>(buffer.second, codes.dout + query * a.width() + head * C::head_size, a.width(),
                    left);
      if (i < streamed) {
        start_copy<8>(&buffer.statistics[i], codes.statistics + head * a.tokens + query + i,
                      i < left);
      }
    };
    int head = s.head * a.group(), first = s.first;
    start(buffers[0], head, first);

    typename C::Owned k, v;
    load_owned<C>(k, codes.k + token * a.k_stride + column, a.k_stride, valid);
    load_owned<C>(v, codes.v + token * a.v_stride + column, a.v_stride, valid);
    typename C::Sums dk = {}, dv = {};

    for (int side = 0; head <= last_head; side ^= 1) {
      const int queries = s.length - first, ahead = first - first_key;
      first += streamed;
      if (first >= s.length) {
        first = s.first;
        ++head;
      }
      finish_copies();
      // This buffer is now whole, and no warp still reads the other.
      __syncthreads();
      if (head <= last_head) start(buffers[side ^ 1], head, first);
      const auto& buffer = buffers[side];
#pragma unroll 1
      for (int c = 0; c < streamed && c < queries; c += C::chunk) {
        const int lead = ahead + c;  // Of the chunk's first query over the warp's first key.
        if (lead + C::chunk <= 0) continue;
        typename C::Scores p, ds;
        dot_rows<C>(p, k, buffer.first + c);
        if (lead < C::warp_rows - 1) {
          each_element<C::tiles, C::chunk>([&](int t, int n, int e) {
            if (row_of(t, e) > lead + 8 * n + column_of(e)) p[t][n][e] = -math::infinity<float>;
          });
        }
        dot_rows<C>(ds, v, buffer.second + c);
        each_element<C::tiles, C::chunk>([&](int t, int n, int e) {
          const auto two =
              *reinterpret_cast<const float4*>(&buffer.statistics[c + 8 * n + column_of(0)]);
          p[t][n][e] = fast_exp2(std::fma(p[t][n][e], exponent_scale, e % 2 ? -two.z : -two.x));
          ds[t][n][e] = p[t][n][e] * std::fma(ds[t][n][e], scale, e % 2 ? -two.w : -two.y);
        });
        mix_rows<C>(dv, p, buffer.second + c);
        mix_rows<C>(dk, ds, buffer.first + c);
      }
    }
    store_sums<C>(codes.dk + token * a.kv_width() + column, a.kv_width(), valid, dk);
    store_sums<C>(codes.dv + token * a.kv_width() + column, a.kv_width(), valid, dv);
  }
}

template <Storage S, int D>
struct Heads {};

template <class Visit>
void with_heads(const Attention& a, const Visit& visit) {
  if (a.compute == fp16) {
    return a.head_size == 64 ? visit(Heads<Storage::f16, 64>{}) : visit(Heads<Storage::f16, 128>{});
  }
  a.head_size == 64 ? visit(Heads<Storage::bf16, 64>{}) : visit(Heads<Storage::bf16, 128>{});
}

Codes codes_of(const Attention& a, const AttentionGradient& g, float2* statistics) {
  const auto at = [](const Array& array) { return static_cast<uint16_t*>(array.data); };
  return {at(a.q.array), at(a.k.array), at(a.v.array),
          at(a.out),     at(g.dout),    at(g.dq),
          at(g.dk),      at(g.dv),      static_cast<float*>(a.log_sums.data),
          statistics};
}

}  // namespace

bool can_fuse(const Stream& stream, const Attention& a, const AttentionGradient& g) {
  const auto arrays = {a.q.array, a.k.array, a.v.array, a.out, g.dout, g.dq, g.dk, g.dv};
  return stream.capability() >= 80 && (a.compute == fp16 || a.compute == bf16) &&
         (a.head_size == 64 || a.head_size == 128) && holds(a.scores, fp32) &&
         a.log_sums.format == fp32 &&
         std::all_of(arrays.begin(), arrays.end(),
                     [&](const Array& x) { return !x || x.format == a.compute; }) &&
         packs(arrays, {a.q.row_stride, a.k.row_stride, a.v.row_stride});
}

void fused_attention(Stream& stream, const Attention& a) {
  const AttentionLayout layout(a);
  with_heads(a, [&]<Storage S, int D>(Heads<S, D>) {
    using C = ForwardCut<S, D>;
    launch<attend<C>>(stream, layout.query_blocks(C::rows), C::threads, sizeof(typename C::Buffers),
                      layout, codes_of(a, {}, nullptr));
  });
}

void fused_attention_gradient(Stream& stream, const Attention& a, const AttentionGradient& g) {
  const AttentionLayout layout(a);
  const Scratch statistics(stream, a.heads * layout.tokens * sizeof(float2));
  const Codes codes = codes_of(a, g, statistics.data<float2>());
  with_heads(a, [&]<Storage S, int D>(Heads<S, D>) {
    using Q = QueryCut<S, D>;
    using K = KeyCut<S, D>;
    launch<attend_query_gradient<Q>>(stream, layout.query_blocks(Q::rows), Q::threads,
                                     sizeof(typename Q::Buffers), layout, codes);
    launch<attend_key_gradient<K>>(stream, layout.key_blocks(K::rows), K::threads,
                                   sizeof(typename K::Buffers), layout, codes);
  });
}

}  // namespace guardbit::detail::cuda
