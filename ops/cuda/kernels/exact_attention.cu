// Attention with the CPU's bits. The CPU takes each softmax whole, so the scores are kept in
// memory: those of all heads, for as many of a row's queries as fit a bound.

#include <vector>

#include "ops/cuda/kernels/exact.h"
#include "ops/kernels/sums.h"

namespace guardbit::detail::cuda {
namespace {

constexpr int64_t most_scores = 1 << 26;

// Consecutive queries of one row, and the keys that the last of them sees.
struct Stretch {
  int64_t row_start, first, count, keys;
};

// The scores are [heads, count, keys], and a block takes one query of one head.
template <class T>
struct ScoreRows {
  T* scores;
  Stretch s;
  int64_t tokens, first_head;
  T scale;
  Rounder<T> round_score, round_compute;
  bool stochastic;
  Seed seed;

  __device__ __forceinline__ int64_t start() const { return blockIdx.x * s.keys; }
  __device__ __forceinline__ int64_t visible() const {
    return s.keys - s.count + blockIdx.x % s.count + 1;
  }
  // The CPU sums a row in whole groups of lanes, and a long one is halved by that length.
  template <class Term>
  __device__ __forceinline__ T sum(const Term& term) const {
    const int64_t seen = visible();
    return row_sum<T>(divide_up(seen, sum_lanes) * sum_lanes,
                      [&](int64_t j) { return j < seen ? term(j) : T(0); });
  }
};

// From q.k to probabilities, in place. Forward rounds them, and passes `log_sums`.
template <class T>
__global__ void to_probabilities(ScoreRows<T> rows, Slot log_sums) {
  T* const p = rows.scores + rows.start();
  const Stretch& s = rows.s;
  const int64_t query =
      blockIdx.x / s.count * rows.tokens + s.row_start + s.first + blockIdx.x % s.count;
  const Seed draws = rows.seed.with(rows.first_head * rows.tokens + query);
  const T top = row_max<T>(rows.visible(), [&](int64_t j) {
    return p[j] = rows.stochastic ? rows.round_score(p[j], draws.noise(j)) : rows.round_score(p[j]);
  });
  const T total =
      rows.sum([&](int64_t j) { return p[j] = math::exp_nonpositive((p[j] - top) * rows.scale); });
  const T inverse = 1 / total;
  for (int64_t j = threadIdx.x; j < s.keys; j += blockDim.x) {
    const T share = j < rows.visible() ? p[j] * inverse : T(0);
    p[j] = log_sums ? rows.round_compute(share) : share;
  }
  if (log_sums && threadIdx.x == 0) {
    store(log_sums, query, Pack<T, 1>{top * rows.scale + math::log(total)});
  }
}

// From the probabilities' gradients to the scores', in place. It then rounds both.
template <class T>
__global__ void to_score_gradients(ScoreRows<T> rows, T* gradients) {
  T *const p = rows.scores + rows.start(), *const d = gradients + rows.start();
  const T mean = rows.sum([&](int64_t j) { return p[j] * d[j]; });
  for (int64_t j = threadIdx.x; j < rows.s.keys; j += blockDim.x) {
    d[j] = j < rows.visible() ? rows.round_compute(p[j] * (d[j] - mean) * rows.scale) : T(0);
    p[j] = rows.round_compute(p[j]);
  }
}

template <class T>
class ExactAttention {
 public:
  ExactAttention(Stream& stream, const Attention& a)
      : stream_(stream), a_(a), q_(widened(a.q)), k_(widened(a.k)), v_(widened(a.v)) {
    for (size_t row = 0; row + 1 < a.offsets.size(); ++row) {
      const int64_t queries = a.offsets[row + 1] - a.offsets[row];
      const int64_t blocks = most_scores / (a.heads * (a.past + queries) * query_block);
      const int64_t step = std::max<int64_t>(1, blocks) * query_block;
      for (int64_t first = 0; first < queries; first += step) {
        const int64_t count = std::min(step, queries - first), keys = a.past + first + count;
        stretches_.push_back({a.offsets[row], first, count, keys});
        room_for_scores_ = std::max(room_for_scores_, count * keys);
      }
    }
  }

  void forward() {
    const Matrix scores = temporary(a_.heads, room_for_scores_),
                 out = temporary(a_.q.rows, a_.q.columns);
    for (const Stretch& s : stretches_) {
      find_probabilities(s, scores, a_.log_sums);
      multiply({of_scores(scores, s), of_keys(v_, s), of_queries(out, s)});
    }
    write(out, a_.out);
  }

  void backward(const AttentionGradient& g) {
    const int64_t tokens = a_.q.rows, width = a_.q.columns;
    const Matrix dout = widened({g.dout, tokens, width, width}), dq = temporary(tokens, width);
    const Matrix p = temporary(a_.heads, room_for_scores_),
                 ds = temporary(a_.heads, room_for_scores_);
    // Heads that share keys each have their own terms, which are added in order at the end.
    const Matrix dk = zeros(tokens, width), dv = zeros(tokens, width);
    for (const Stretch& s : stretches_) {
      find_probabilities(s, p, {});
      multiply({of_queries(dout, s), transposed(of_keys(v_, s)), of_scores(ds, s)});
      launch_rows<T, to_score_gradients<T>>(stream_, a_.heads * s.count, s.keys, rows(s, p),
                                            static_cast<T*>(ds.array.data));
      multiply({of_scores(ds, s), of_keys(k_, s), of_queries(dq, s)});
      const auto add_terms = [&](const Matrix& weights, const Matrix& x, const Matrix& sums) {
        multiply({.a = transposed(of_scores(weights, s)),
                  .b = of_queries(x, s),
                  .out = heads_of(sums, s.row_start, s.keys),
                  .adds = true,
                  .chunk = query_block});
      };
      add_terms(ds, q_, dk);
      add_terms(p, dout, dv);
    }
    write(dq, g.dq);
    const Matrix joined = temporary(tokens, a_.k.columns);
    for (const auto& [terms, out] : {std::pair{dk, g.dk}, std::pair{dv, g.dv}}) {
      add_in_order(stream_, heads_of(terms, 0, tokens), a_.heads / a_.kv_heads,
                   heads_of(joined, 0, tokens), a_.kv_heads);
      write(joined, out);
    }
  }

 private:
  Matrix temporary(int64_t rows, int64_t columns) {
    held_.emplace_back(stream_, rows * columns * sizeof(T));
    return {{held_.back().data(), sizeof(T) == 8 ? fp64 : fp32}, rows, columns, columns};
  }
  Matrix zeros(int64_t rows, int64_t columns) {
    const Matrix m = temporary(rows, columns);
    check(cudaMemsetAsync(m.array.data, 0, rows * columns * sizeof(T), stream_.handle()),
          "clear memory");
    return m;
  }
  Matrix widened(const Matrix& m) {
    const Matrix copy = temporary(m.rows, m.columns);
    convert(stream_, m, copy);
    return copy;
  }
  void write(const Matrix& wide, Array out) {
    convert(stream_, wide, {out, wide.rows, wide.columns, wide.columns});
  }

  Matrices heads_of(const Matrix& m, int64_t first, int64_t count) const {
    return {columns_of(rows_of(m, first, count), 0, a_.head_size), a_.head_size};
  }
  Matrices of_queries(const Matrix& m, const Stretch& s) const {
    return heads_of(m, s.row_start + s.first, s.count);
  }
  Matrices of_keys(const Matrix& m, const Stretch& s) const {
    return {heads_of(m, s.row_start, s.keys).first, a_.head_size, a_.heads / a_.kv_heads};
  }
  static Matrices of_scores(const Matrix& room, const Stretch& s) {
    return {{room.array, s.count, s.keys, s.keys}, s.count * s.keys};
  }
  static Matrices transposed(const Matrices& m) {
    return {m.first.transposed(), m.stride, m.group};
  }

  void multiply(ChunkedProducts products) {
    products.count = a_.heads;
    multiply_chunks(stream_, products);
  }

  ScoreRows<T> rows(const Stretch& s, const Matrix& scores) const {
    return {static_cast<T*>(scores.array.data),
            s,
            a_.q.rows,
            a_.first_head,
            T(1 / std::sqrt(double(a_.head_size))),
            Rounder<T>(a_.scores),
            Rounder<T>(a_.compute),
            is_stochastic(a_.scores),
            a_.seed};
  }

  void find_probabilities(const Stretch& s, const Matrix& scores, Array log_sums) {
    multiply({of_queries(q_, s), transposed(of_keys(k_, s)), of_scores(scores, s)});
    launch_rows<T, to_probabilities<T>>(stream_, a_.heads * s.count, s.keys, rows(s, scores),
                                        log_sums);
  }

  Stream& stream_;
  const Attention& a_;
  std::vector<Scratch> held_;
  Matrix q_, k_, v_;
  std::vector<Stretch> stretches_;
  int64_t room_for_scores_ = 0;  // For each head.
};

}  // namespace

void exact_attention(Stream& stream, const Attention& a) {
  with_wide({a.out}, [&]<class T>(T) { ExactAttention<T>(stream, a).forward(); });
}

void exact_attention_gradient(Stream& stream, const Attention& a, const AttentionGradient& g) {
  with_wide({a.out}, [&]<class T>(T) { ExactAttention<T>(stream, a).backward(g); });
}

}  // namespace guardbit::detail::cuda
