// Kernels in which each result depends on a few elements.

#include "ops/cuda/kernels/elements.h"
#include "ops/kernels/element_math.h"

namespace guardbit::detail::cuda {
namespace {

struct Terms {
  Slot slots[Device::max_terms];
};

template <class T, int N>
__global__ void add_terms(Terms terms, Slot out, int64_t first, int64_t last) {
  const int64_t index = first + thread_number() * N;
  if (index >= last) return;
  Fetched<N> raw[Device::max_terms] = {};
#pragma unroll
  for (size_t t = 0; t < Device::max_terms; ++t) {
    if (terms.slots[t]) raw[t] = fetch<N>(terms.slots[t], index);
  }
  Pack<T, N> sum = decode<T>(terms.slots[0], raw[0]);
#pragma unroll
  for (size_t t = 1; t < Device::max_terms; ++t) {
    if (!terms.slots[t]) break;
    const Pack<T, N> x = decode<T>(terms.slots[t], raw[t]);
#pragma unroll
    for (int i = 0; i < N; ++i) sum[i] += x[i];
  }
  store(out, index, sum);
}

// The function is a switch inside one kernel, so that all of them share the code for the formats.
template <size_t I = 0, class Visit>
__device__ __forceinline__ void visit_function(int function, const Visit& visit) {
  if constexpr (I < std::tuple_size_v<element::Functions>) {
    if (function == I) return visit(std::tuple_element_t<I, element::Functions>{});
    visit_function<I + 1>(function, visit);
  }
}

template <class T, int N>
__global__ void map_values(int function, Slot a, Slot b, bool b_is_scalar, Slot out, int64_t first,
                           int64_t last) {
  const int64_t index = first + thread_number() * N;
  if (index >= last) return;
  const Fetched<N> raw_a = fetch<N>(a, index);
  Pack<T, N> y{};
  if (b_is_scalar) {
    const T scalar = load<T>(b, 0)[0];
#pragma unroll
    for (int i = 0; i < N; ++i) y[i] = scalar;
  } else if (b) {
    y = load<T, N>(b, index);
  }
  Pack<T, N> x = decode<T>(a, raw_a);
  visit_function(function, [&]<class F>(F) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if constexpr (element::is_binary<F>) {
        x[i] = F::value(x[i], y[i]);
      } else {
        x[i] = F::value(x[i]);
      }
    }
  });
  store(out, index, x);
}

template <class T, int N>
__global__ void map_gradients(int function, Slot a, Slot b, Slot dy, Slot da, Slot db,
                              int64_t first, int64_t last) {
  const int64_t index = first + thread_number() * N;
  if (index >= last) return;
  const auto fetch_any = [&](const Slot& s) { return s ? fetch<N>(s, index) : Fetched<N>{}; };
  const Fetched<N> raw_a = fetch_any(a), raw_b = fetch_any(b);
  const Pack<T, N> g = load<T, N>(dy, index);
  Pack<T, N> x = decode<T>(a, raw_a), y = decode<T>(b, raw_b);
  visit_function(function, [&]<class F>(F) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if constexpr (element::is_binary<F>) {
        const element::Pair<T> both = F::gradient(x[i], y[i], g[i]);
        x[i] = both.a;
        y[i] = both.b;
      } else {
        x[i] = F::gradient(x[i], g[i]);
      }
    }
  });
  if (da) store(da, index, x);
  if (db) store(db, index, y);
}

template <class T, int N>
__global__ void drop(Slot in, Slot out, int64_t rows, int64_t columns, int64_t width, int64_t first,
                     double probability, Seed seed) {
  const int64_t index = thread_number() * N, row = index / columns;
  if (row >= rows) return;
  const int64_t unsharded = row * width + first + index % columns;
  Pack<T, N> x = load<T, N>(in, index);
#pragma unroll
  for (int i = 0; i < N; ++i) x[i] = element::dropout(x[i], probability, seed, unsharded + i);
  store(out, index, x);
}

template <class T, int N>
__global__ void turn_pairs(Slot in, Slot out, Slot table, const int32_t* positions, int64_t tokens,
                           int64_t heads, int64_t half, bool inverse) {
  const int64_t pair = thread_number() * N, head = pair / half, token = head / heads;
  if (token >= tokens) return;
  const int64_t index = pair + head * half, angle = positions[token] * 2 * half + pair % half;
  const Fetched<N> raw_x = fetch<N>(in, index), raw_y = fetch<N>(in, index + half);
  const Fetched<N> raw_cos = fetch<N>(table, angle);
  const Pack<T, N> sines = load<T, N>(table, angle + half), cosines = decode<T>(table, raw_cos);
  Pack<T, N> x = decode<T>(in, raw_x), y = decode<T>(in, raw_y);
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const T sine = inverse ? -sines[i] : sines[i];
    const T turned = x[i] * cosines[i] - y[i] * sine;
    y[i] = y[i] * cosines[i] + x[i] * sine;
    x[i] = turned;
  }
  store(out, index, x);
  store(out, index + half, y);
}

}  // namespace

void add(Stream& stream, std::span<const Array> terms, Array out, int64_t count) {
  Terms slots;
  bool doubles = any_fp64({out}), packed = packs({out});
  for (size_t t = 0; t < terms.size(); ++t) {
    slots.slots[t] = terms[t];
    doubles |= any_fp64({terms[t]});
    packed &= packs({terms[t]});
  }
  with_builds(
      doubles, packed, count, [&]<class T, int N>(Build<T, N>, int64_t first, int64_t last) {
        launch_threads<add_terms<T, N>>(stream, (last - first) / N, slots, out, first, last);
      });
}

void map(Stream& stream, const Map& m) {
  with_builds(any_fp64({m.a, m.b, m.dy, m.out, m.out_b}),
              packs({m.a, m.b_is_scalar ? Array{} : m.b, m.dy, m.out, m.out_b}), m.count,
              [&]<class T, int N>(Build<T, N>, int64_t first, int64_t last) {
                if (m.dy) {
                  launch_threads<map_gradients<T, N>>(stream, (last - first) / N, m.function, m.a,
                                                      m.b, m.dy, m.out, m.out_b, first, last);
                } else {
                  launch_threads<map_values<T, N>>(stream, (last - first) / N, m.function, m.a, m.b,
                                                   m.b_is_scalar, m.out, first, last);
                }
              });
}

void dropout(Stream& stream, const Dropout& d) {
  with_build({d.in, d.out}, {d.columns}, [&]<class T, int N>(Build<T, N>) {
    launch_threads<drop<T, N>>(stream, d.rows * d.columns / N, d.in, d.out, d.rows, d.columns,
                               d.width, d.first, d.probability, d.seed);
  });
}

void rope(Stream& stream, const Rope& r) {
  const int64_t half = r.head_size / 2;
  with_build({r.in, r.out, r.table}, {half}, [&]<class T, int N>(Build<T, N>) {
    launch_threads<turn_pairs<T, N>>(stream, r.tokens * r.heads * half / N, r.in, r.out, r.table,
                                     r.positions, r.tokens, r.heads, half, r.inverse);
  });
}

}  // namespace guardbit::detail::cuda
