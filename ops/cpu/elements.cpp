// Kernels in which each element stands alone.

#include "ops/cpu/targets.h"

#include "ops/cpu/kernels-inl.h"
#include "ops/kernels/element_math.h"

HWY_BEFORE_NAMESPACE();
namespace guardbit::detail::HWY_NAMESPACE {
namespace {

// Calls body(first, count) for each strip of [0, count), across the threads.
template <class Body>
void for_strips(int64_t count, const Body& body) {
  parallel_for(count, task_size, [&](int64_t begin, int64_t end) HWY_ATTR {
    for (int64_t i = begin; i < end; i += strip) body(i, std::min(strip, end - i));
  });
}

template <class T>
using StripFunction = void (*)(const T* a, const T* b, const T* dy, int64_t count, T* out,
                               T* out_b);

template <class F, class T>
void values(const T* a, const T* b, const T*, int64_t count, T* out, T*) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    if constexpr (element::is_binary<F>) {
      out[i] = F::value(a[i], b[i]);
    } else {
      out[i] = F::value(a[i]);
    }
  }
}

// In a function of its own because a struct inside an `omp simd` loop is given memory for each
// lane, which stops the loop from being vectorised.
template <class F, class T>
HWY_INLINE void both_gradients(T a, T b, T dy, T* da, T* db) {
  const element::Pair<T> d = F::gradient(a, b, dy);
  *da = d.a;
  *db = d.b;
}

template <class F, class T>
void gradients(const T* a, const T* b, const T* dy, int64_t count, T* da, T* db) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    if constexpr (element::is_binary<F>) {
      both_gradients<F>(a[i], b[i], dy[i], da + i, db + i);
    } else {
      da[i] = F::gradient(a[i], dy[i]);
    }
  }
}

template <class T>
void map_as(const Map& m) {
  StripFunction<T> function = nullptr;
  element::with_function(m.function,
                         [&]<class F>(F) { function = m.dy ? gradients<F, T> : values<F, T>; });
  T scalar[strip];
  if (m.b_is_scalar) std::fill_n(scalar, strip, T(*read(m.b, 1, scalar)));
  for_strips(m.count, [&](int64_t i, int64_t count) HWY_ATTR {
    alignas(64) T buffers[5][strip];
    const auto at = [i](const Array& array) { return array ? array + i : array; };
    const T* a = read(at(m.a), count, buffers[0]);
    const T* b = m.b && !m.b_is_scalar ? read(at(m.b), count, buffers[1]) : scalar;
    const T* dy = m.dy ? read(at(m.dy), count, buffers[2]) : nullptr;
    T* out = staging(at(m.out), buffers[3]);
    T* out_b = staging(at(m.out_b), buffers[4]);
    // The arithmetic reads widened copies, so memory would stand idle meanwhile.
    for (const Array* in : {&m.a, &m.b, &m.dy}) {
      if (*in && element_bytes(in->format) == 2) prefetch(*in + (i + count), count);
    }
    function(a, b, dy, count, out, out_b);
    write(out, count, at(m.out));
    write(out_b, count, at(m.out_b));
  });
}

template <class T>
void add_to(T* total, const Array& term, int64_t count, T* buffer) {
  const T* values = read(term, count, buffer);
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) total[i] += values[i];
}

template <class T>
void add_as(std::span<const Array> terms, Array out, int64_t count) {
  for_strips(count, [&](int64_t i, int64_t n) HWY_ATTR {
    alignas(64) T total[strip], buffer[strip];
    const T* sum = read(terms[0] + i, n, total);
    for (size_t t = 1; t < terms.size(); ++t) {
      const T* const term = read(terms[t] + i, n, buffer);
      T* const to = t + 1 == terms.size() ? staging<T>(out + i, total) : total;
#pragma omp simd
      for (int64_t j = 0; j < n; ++j) to[j] = sum[j] + term[j];
      sum = to;
    }
    write(sum, n, out + i);
  });
}

// The sum of the rows `order[begin, end)`, by halves, so that a row taken often loses no digits.
template <class T>
void sum_rows(const ScatterRows& s, int64_t begin, int64_t end, T* total) {
  const Scratch<T> scratch(s.width);
  T* const buffer = scratch;
  if (const int64_t half = column_halving(end - begin)) {
    sum_rows(s, begin, begin + half, total);
    sum_rows(s, begin + half, end, buffer);
#pragma omp simd
    for (int64_t j = 0; j < s.width; ++j) total[j] += buffer[j];
    return;
  }
  decode<T>(s.in + s.order[begin] * s.width, s.width, total);
  for (int64_t i = begin + 1; i < end; ++i) {
    add_to<T>(total, s.in + s.order[i] * s.width, s.width, buffer);
  }
}

template <class T>
void scatter_rows_as(const ScatterRows& s) {
  parallel_for(s.groups, rows_per_task(s.width), [&](int64_t begin, int64_t end) HWY_ATTR {
    const Scratch<T> total(s.width);
    for (int64_t g = begin; g < end; ++g) {
      sum_rows<T>(s, s.starts[g], s.starts[g + 1], total);
      encode<T>(total, s.width, s.out + s.targets[g] * s.width);
    }
  });
}

template <class T>
void dropout_as(const Dropout& d) {
  parallel_for(d.rows, rows_per_task(d.columns), [&](int64_t begin, int64_t end) HWY_ATTR {
    const Scratch<T> buffer(d.columns);
    T* const row = buffer;
    const Dropout local = d;  // The compiler cannot tell that `row` leaves `d` alone.
    for (int64_t i = begin; i < end; ++i) {
      decode(d.in + i * d.columns, d.columns, row);
#pragma omp simd
      for (int64_t j = 0; j < local.columns; ++j) {
        row[j] = element::dropout(row[j], local.probability, local.seed,
                                  i * local.width + local.first + j);
      }
      encode(row, d.columns, d.out + i * d.columns);
    }
  });
}

template <class T>
void adamw_strip(const AdamTensor& t, const element::AdamUpdate<T> update, int64_t at,
                 int64_t count) {
  alignas(64) T buffers[4][strip];
  // In place, if that is how they are stored.
  const auto open = [&](const Array& array, T* buffer) {
    T* const values = staging(array + at, buffer);
    if (values == buffer) decode(array + at, count, buffer);
    return values;
  };
  const T* const gradient = read(t.gradient + at, count, buffers[0]);
  T* const weights = open(t.weights, buffers[1]);
  T* const first = open(t.first, buffers[2]);
  T* const second = open(t.second, buffers[3]);
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) update(gradient[i], weights[i], first[i], second[i]);
  write(weights, count, t.weights + at);
  write(first, count, t.first + at);
  write(second, count, t.second + at);
  // From the stored weights, so that a resumed run, which has only those, gets the same copy.
  if (t.value_shard) encode(read(t.weights + at, count, buffers[1]), count, t.value_shard + at);
}

}  // namespace

void map(const Map& m) {
  any_fp64({m.a, m.b, m.dy, m.out, m.out_b}) ? map_as<double>(m) : map_as<float>(m);
}

void add(std::span<const Array> terms, Array out, int64_t count) {
  const auto is_wide = [&](const Array& term) { return any_fp64({term, out}); };
  std::any_of(terms.begin(), terms.end(), is_wide) ? add_as<double>(terms, out, count)
                                                   : add_as<float>(terms, out, count);
}

void scatter_rows(const ScatterRows& s) {
  any_fp64({s.in, s.out}) ? scatter_rows_as<double>(s) : scatter_rows_as<float>(s);
}

void dropout(const Dropout& d) {
  any_fp64({d.in, d.out}) ? dropout_as<double>(d) : dropout_as<float>(d);
}

void adamw(std::span<const AdamTensor> tensors, const element::AdamSettings& settings,
           const element::StepTotals* totals) {
  if (!totals->finite()) return;
  for_pieces(tensors, task_size, [&](const AdamTensor& t, int64_t begin, int64_t end) HWY_ATTR {
    const bool wide = any_fp64({t.weights, t.gradient, t.first, t.second, t.value_shard});
    for (int64_t i = begin; i < end; i += strip) {
      const int64_t n = std::min(strip, end - i);
      wide ? adamw_strip<double>(t, {settings, *totals, t.decays}, i, n)
           : adamw_strip<float>(t, {settings, *totals, t.decays}, i, n);
    }
  });
}

}  // namespace guardbit::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
