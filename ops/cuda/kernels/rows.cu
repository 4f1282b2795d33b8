// Kernels that need a statistic of a whole row: reductions, norms, softmax and the loss.

#include "ops/cuda/kernels/reduce.h"

namespace guardbit::detail::cuda {
namespace {

// A warp takes a row. Its later passes find the row in the cache.
struct NormRows {
  Slot x, gain, bias;
  int64_t rows, width;
  double eps;
  bool centred;

  NormRows(const RowNorm& n)
      : x(n.x),
        gain(n.gain),
        bias(n.bias),
        rows(n.rows),
        width(n.width),
        eps(n.eps),
        centred(n.centred) {}

  template <int N, class Visit>
  __device__ __forceinline__ void each_pack(const Visit& visit) const {
#pragma unroll 1
    for (int64_t j = threadIdx.x % warp_size * N; j < width; j += warp_size * N) visit(j);
  }

  template <class T, int N>
  __device__ __forceinline__ T mean(int64_t start) const {
    if (!centred) return 0;
    T sum = 0;
    each_pack<N>([&](int64_t j) {
      const Pack<T, N> v = load<T, N>(x, start + j);
#pragma unroll
      for (int i = 0; i < N; ++i) sum += v[i];
    });
    return lane_sum(sum) / T(width);
  }

  template <class T>
  __device__ __forceinline__ T inverse_deviation(T lane_squares) const {
    return 1 / std::sqrt(lane_sum(lane_squares) / T(width) + T(eps));
  }
};

template <class T, int N>
__global__ void normalise(NormRows n, Slot y) {
  const int64_t row = thread_number() / warp_size, start = row * n.width;
  if (row >= n.rows) return;
  const T mean = n.mean<T, N>(start);
  T squares = 0;
  n.each_pack<N>([&](int64_t j) {
    const Pack<T, N> x = load<T, N>(n.x, start + j);
#pragma unroll
    for (int i = 0; i < N; ++i) squares = std::fma(x[i] - mean, x[i] - mean, squares);
  });
  const T inverse = n.inverse_deviation(squares);
  n.each_pack<N>([&](int64_t j) {
    const Fetched<N> raw = fetch<N>(n.x, start + j);
    const Pack<T, N> gain = load<T, N>(n.gain, j);
    Pack<T, N> x = decode<T>(n.x, raw);
#pragma unroll
    for (int i = 0; i < N; ++i) x[i] = (x[i] - mean) * inverse * gain[i];
    if (n.bias) {
      const Pack<T, N> bias = load<T, N>(n.bias, j);
#pragma unroll
      for (int i = 0; i < N; ++i) x[i] += bias[i];
    }
    store(y, start + j, x);
  });
}

template <class T>
struct RowStatistics {
  T mean, inverse;
};

constexpr int block_rows = block_size / warp_size;

template <class T>
using BlockStatistics = RowStatistics<T>[block_rows];

// With g = dy gain and z the normalised x: dx = (g - mean(g) - z mean(g z)) / deviation.
template <class T, int N>
__device__ __forceinline__ RowStatistics<T> write_row_gradient(const NormRows& n, int64_t start,
                                                               const Slot& dy, const Slot& dx) {
  const T mean = n.mean<T, N>(start);
  const auto each_pair = [&](const auto& visit) {
    n.each_pack<N>([&](int64_t j) {
      const Fetched<N> raw_x = fetch<N>(n.x, start + j), raw_dy = fetch<N>(dy, start + j);
      const Pack<T, N> gain = load<T, N>(n.gain, j);
      Pack<T, N> x = decode<T>(n.x, raw_x), g = decode<T>(dy, raw_dy);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        x[i] -= mean;
        g[i] *= gain[i];
      }
      visit(j, x, g);
    });
  };

  T squares = 0, sum = 0, dot = 0;
  each_pair([&](int64_t, const Pack<T, N>& x, const Pack<T, N>& g) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      squares = std::fma(x[i], x[i], squares);
      dot = std::fma(g[i], x[i], dot);
      sum += g[i];
    }
  });
  const T inverse = n.inverse_deviation(squares);
  const T shift = n.centred ? lane_sum(sum) / T(n.width) : T(0);
  const T slope = lane_sum(dot) * inverse / T(n.width);
  if (dx) {
    each_pair([&](int64_t j, const Pack<T, N>& x, Pack<T, N> g) {
#pragma unroll
      for (int i = 0; i < N; ++i) g[i] = (g[i] - shift - x[i] * inverse * slope) * inverse;
      store(dx, start + j, g);
    });
  }
  return {mean, inverse};
}

// A block takes one head of several tokens. While their rows are still in the cache it also adds up
// their dy z, of which the gain's gradient is the sum. gain_sums: [groups of tokens, heads, width].
template <class T, int N>
__global__ void normalise_gradient(NormRows n, int64_t heads, Slot dy, Slot dx, Slot gain_sums) {
  const int64_t first = blockIdx.x / heads * block_rows, head = blockIdx.x % heads;
  const int tokens = int(std::min(n.rows / heads - first, int64_t{block_rows}));
  const auto start = [&](int token) { return ((first + token) * heads + head) * n.width; };
  auto& statistics = shared_memory<BlockStatistics<T>>();
  if (const int warp = threadIdx.x / warp_size; warp < tokens) {
    const RowStatistics<T> own = write_row_gradient<T, N>(n, start(warp), dy, dx);
    if (threadIdx.x % warp_size == 0) statistics[warp] = own;
  }
  if (!gain_sums) return;
  __syncthreads();
#pragma unroll 1
  for (int64_t j = threadIdx.x * N; j < n.width; j += block_size * N) {
    Pack<T, N> sum{};
#pragma unroll 2
    for (int token = 0; token < tokens; ++token) {
      const Fetched<N> raw = fetch<N>(n.x, start(token) + j);
      const Pack<T, N> g = load<T, N>(dy, start(token) + j), x = decode<T>(n.x, raw);
      const RowStatistics<T> s = statistics[token];
#pragma unroll
      for (int i = 0; i < N; ++i) sum[i] += g[i] * ((x[i] - s.mean) * s.inverse);
    }
    store(gain_sums, blockIdx.x * n.width + j, sum);
  }
}

// A block takes a row of a softmax. The row's last few elements go one at a time, so that a
// vocabulary of any size is read in packs.
constexpr int widest_block = 1024;

int threads_for_row(int64_t packs) {
  return int(std::min<int64_t>(divide_up(packs, 4 * warp_size) * warp_size, widest_block));
}

template <class T>
struct Exponentials {
  T max = lowest<T>, sum = 0;  // Of exp(x - max).

  template <int N>
  __device__ __forceinline__ void take(const Pack<T, N>& x) {
    T raised = max, terms = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) raised = std::fmax(raised, x[i]);
#pragma unroll
    for (int i = 0; i < N; ++i) terms += std::exp(x[i] - raised);
    sum = sum * std::exp(max - raised) + terms;
    max = raised;
  }

  __device__ __forceinline__ Exponentials over_warp() const {
    const T raised = lane_max(max);
    return {raised, lane_sum(sum * std::exp(max - raised))};
  }
};

template <class T>
using WarpExponentials = Exponentials<T>[widest_block / warp_size];

template <class T, int N>
__device__ __forceinline__ Exponentials<T> row_exponentials(const Slot& in, int64_t start,
                                                            int64_t width) {
  const int64_t bulk = width - width % N, step = int64_t{blockDim.x} * N;
  Exponentials<T> mine;
  int64_t j = int64_t{threadIdx.x} * N;
  for (Fetched<N> next = j < bulk ? fetch<N>(in, start + j) : Fetched<N>{}; j < bulk; j += step) {
    const Fetched<N> raw = next;
    if (j + step < bulk) next = fetch<N>(in, start + j + step);
    mine.take(decode<T>(in, raw));
  }
  if (bulk + threadIdx.x < width) mine.take(load<T>(in, start + bulk + threadIdx.x));

  auto& warps = shared_memory<WarpExponentials<T>>();
  const unsigned lane = threadIdx.x % warp_size;
  mine = mine.over_warp();
  if (lane == 0) warps[threadIdx.x / warp_size] = mine;
  __syncthreads();
  return (lane < blockDim.x / warp_size ? warps[lane] : Exponentials<T>{}).over_warp();
}

// out[j] = f(j, in[j]), from the row's end: that is the part that the cache still holds.
template <class T, int N, class F>
__device__ __forceinline__ void rewrite_row(const Slot& in, int64_t from, const Slot& out,
                                            int64_t to, int64_t width, const F& f) {
  const int64_t bulk = width - width % N, step = int64_t{blockDim.x} * N;
  if (const int64_t j = bulk + threadIdx.x; j < width) {
    store(out, to + j, Pack<T, 1>{f(int(j), load<T>(in, from + j)[0])});
  }
  int64_t j = bulk - (int64_t{threadIdx.x} + 1) * N;
  for (Fetched<N> next = j >= 0 ? fetch<N>(in, from + j) : Fetched<N>{}; j >= 0; j -= step) {
    const Fetched<N> raw = next;
    if (j >= step) next = fetch<N>(in, from + j - step);
    Pack<T, N> x = decode<T>(in, raw);
#pragma unroll
    for (int i = 0; i < N; ++i) x[i] = f(int(j) + i, x[i]);
    store(out, to + j, x);
  }
}

template <class T, int N>
__global__ void __launch_bounds__(widest_block, 1)
    softmax_rows(Slot in, Slot out, int64_t width, bool log) {
  const int64_t start = blockIdx.x * width;
  const Exponentials<T> e = row_exponentials<T, N>(in, start, width);
  const T log_sum = math::log(e.sum), inverse = 1 / e.sum;
  rewrite_row<T, N>(in, start, out, start, width, [&](int, T x) {
    return log ? (x - e.max) - log_sum : std::exp(x - e.max) * inverse;
  });
}

template <class T, int N>
__global__ void __launch_bounds__(widest_block, 1)
    row_losses(Slot logits, int64_t stride, int64_t width, const int32_t* targets, Slot losses,
               Slot gradient, int64_t gradient_stride, double weight) {
  const int64_t row = blockIdx.x, start = row * stride;
  const int32_t target = targets[row];
  const bool counts = target >= 0;
  // Read before the barrier, after which the gradient may overwrite it.
  const T chosen = counts ? load<T>(logits, start + target)[0] : T(0);
  const Exponentials<T> e = row_exponentials<T, N>(logits, start, counts ? width : 0);
  if (threadIdx.x == 0) {
    store(losses, row, Pack<T, 1>{counts ? (e.max - chosen) + math::log(e.sum) : T(0)});
  }
  if (!gradient) return;
  const T inverse = 1 / e.sum, factor = T(weight);
  rewrite_row<T, N>(logits, start, gradient, row * gradient_stride, width, [&](int j, T x) {
    const T slope = factor * (std::exp(x - e.max) * inverse - T(j == target));
    return counts ? slope : T(0);
  });
}

}  // namespace

void reduce(Stream& stream, const Reduce& r) {
  with_build({r.in, r.out}, {r.inner}, [&]<class T, int N>(Build<T, N>) {
    reduce_terms<T, N>(stream, r.in, r.out,
                       {r.outer, r.length, r.inner, r.maximum, r.maximum ? 1 : r.divisor});
  });
}

void norm(Stream& stream, const RowNorm& n, Array y) {
  with_build({n.x, n.gain, n.bias, y}, {n.width}, [&]<class T, int N>(Build<T, N>) {
    launch_threads<normalise<T, N>>(stream, n.rows * warp_size, n, y);
  });
}

void norm_gradient(Stream& stream, const RowNorm& n, const NormGradient& g) {
  with_build({n.x, n.gain, g.dy, g.dx, g.dgain, g.dbias}, {n.width},
             [&]<class T, int N>(Build<T, N>) {
               const int64_t tokens = n.rows / g.heads, groups = divide_up(tokens, block_rows);
               const int64_t features = g.heads * n.width;
               const Scratch room(stream, g.dgain ? groups * features * sizeof(T) : 0);
               const Array gain_sums{g.dgain ? room.data() : nullptr, sizeof(T) == 8 ? fp64 : fp32};
               launch<normalise_gradient<T, N>>(stream, groups * g.heads, block_size,
                                                sizeof(BlockStatistics<T>), n, g.heads, g.dy, g.dx,
                                                gain_sums);
               if (g.dgain) reduce_terms<T, N>(stream, gain_sums, g.dgain, {1, groups, features});
               if (g.dbias) reduce_terms<T, N>(stream, g.dy, g.dbias, {1, tokens, features});
             });
}

void softmax(Stream& stream, const Softmax& s) {
  with_build({s.in, s.out}, {s.width}, [&]<class T, int N>(Build<T, N>) {
    launch<softmax_rows<T, N>>(stream, s.rows, threads_for_row(divide_up(s.width, N)),
                               sizeof(WarpExponentials<T>), s.in, s.out, s.width, s.log);
  });
}

void cross_entropy(Stream& stream, const CrossEntropy& c) {
  const Matrix &logits = c.logits, &gradient = c.gradient;
  with_build(any_fp64({logits.array, gradient.array, c.losses}),
             packs({logits.array, gradient.array}, {logits.row_stride, gradient.row_stride}),
             [&]<class T, int N>(Build<T, N>) {
               launch<row_losses<T, N>>(
                   stream, logits.rows, threads_for_row(divide_up(logits.columns, N)),
                   sizeof(WarpExponentials<T>), logits.array, logits.row_stride, logits.columns,
                   c.targets, c.losses, gradient.array, gradient.row_stride, c.weight);
             });
}

}  // namespace guardbit::detail::cuda
