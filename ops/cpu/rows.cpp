// Reductions along a row, and the kernels that are little more than that.

#include "ops/cpu/targets.h"

#include "ops/cpu/kernels-inl.h"

HWY_BEFORE_NAMESPACE();
namespace guardbit::detail::HWY_NAMESPACE {
namespace {

constexpr auto plus = [](auto a, auto b) HWY_ATTR { return hn::Add(a, b); };

// Element i goes to lane i % 32, and the lanes are folded in halves. `step(lane, x, y)` takes in
// one vector; a short last group is filled up with `neutral`.
template <class T, class Step, class Join>
HWY_INLINE T fold(const T* x, const T* y, int64_t count, T neutral, const Step& step,
                  const Join& join) {
  const hn::ScalableTag<T> d;
  constexpr int vectors = sum_lanes / lanes<T>;
  hn::Vec<decltype(d)> totals[vectors];
#pragma GCC unroll 8
  for (auto& total : totals) total = hn::Set(d, neutral);
  const auto take = [&](const T* xs, const T* ys) HWY_ATTR {
#pragma GCC unroll 8
    for (int v = 0; v < vectors; ++v) {
      totals[v] = step(totals[v], hn::LoadU(d, xs + v * lanes<T>), hn::LoadU(d, ys + v * lanes<T>));
    }
  };
  int64_t i = 0;
  for (; i + sum_lanes <= count; i += sum_lanes) take(x + i, y + i);
  T xs[sum_lanes], ys[sum_lanes];
  if (i < count) {
#pragma omp simd
    for (int64_t j = 0; j < sum_lanes; ++j) {
      xs[j] = i + j < count ? x[i + j] : neutral;
      ys[j] = i + j < count ? y[i + j] : neutral;
    }
    take(xs, ys);
  }
#pragma GCC unroll 8
  for (int half = vectors / 2; half > 0; half /= 2) {
#pragma GCC unroll 8
    for (int v = 0; v < half; ++v) totals[v] = join(totals[v], totals[v + half]);
  }
  hn::StoreU(totals[0], d, xs);
  const hn::CappedTag<T, 1> one;
#pragma GCC unroll 8
  for (int half = lanes<T> / 2; half > 0; half /= 2) {
#pragma GCC unroll 16
    for (int j = 0; j < half; ++j)
      xs[j] = hn::GetLane(join(hn::Set(one, xs[j]), hn::Set(one, xs[j + half])));
  }
  return xs[0];
}

}  // namespace

template <class T>
T sum_of(const T* x, int64_t count) {
  if (const int64_t half = row_halving(count)) {
    return sum_of(x, half) + sum_of(x + half, count - half);
  }
  const auto step = [](auto total, auto a, auto) HWY_ATTR { return hn::Add(total, a); };
  return fold(x, x, count, T(0), step, plus);
}

template <class T>
T dot(const T* x, const T* y, int64_t count) {
  if (const int64_t half = row_halving(count)) {
    return dot(x, y, half) + dot(x + half, y + half, count - half);
  }
  const auto step = [](auto total, auto a, auto b)
                        HWY_ATTR { return hn::Add(total, hn::Mul(a, b)); };
  return fold(x, y, count, T(0), step, plus);
}

template <class T>
T largest(const T* x, int64_t count) {
  const auto step = [](auto top, auto a, auto) HWY_ATTR { return hn::Max(top, a); };
  return fold(x, x, count, -math::infinity<T>, step,
              [](auto a, auto b) HWY_ATTR { return hn::Max(a, b); });
}

template float sum_of(const float*, int64_t);
template double sum_of(const double*, int64_t);
template float dot(const float*, const float*, int64_t);
template double dot(const double*, const double*, int64_t);
template float largest(const float*, int64_t);
template double largest(const double*, int64_t);

// math::exp_nonpositive, each step for a whole group before the next. One vector's steps wait for
// each other so long that the core cannot see the next vector's.
template <class T>
void exponentials(const T* x, int64_t count, T top, T scale, T* to) {
  if constexpr (HWY_TARGET == HWY_SCALAR || sizeof(T) == 8) {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) to[i] = math::exp_nonpositive((x[i] - top) * scale);
  } else {
    namespace m = math::detail;
    const hn::ScalableTag<T> d;
    using V = hn::Vec<decltype(d)>;
    constexpr int vectors = std::min(4, sum_lanes / lanes<T>);
    const auto all = [&](double value) HWY_ATTR { return hn::Set(d, T(value)); };
    const V shifter = all(math::integer_shifter<T> + m::lifted_bias<T>);
    const V lowest = all(-m::exp_limit<T>);
    for (int64_t i = 0; i < count; i += int64_t{vectors} * lanes<T>) {
      V r[vectors], shifted[vectors], y[vectors];
      const auto each = [&](V* out, const auto& step) HWY_ATTR __attribute__((always_inline)) {
#pragma GCC unroll 4
        for (int v = 0; v < vectors; ++v) out[v] = step(v), pin_vector(out[v]);
      };
      each(r, [&](int v) HWY_ATTR {
        const V z = hn::Mul(hn::Sub(hn::LoadU(d, x + i + v * lanes<T>), all(top)), all(scale));
        return hn::IfThenElse(hn::Lt(z, lowest), lowest, z);
      });
      each(shifted, [&](int v) HWY_ATTR { return hn::MulAdd(r[v], all(m::log2_e), shifter); });
      each(y, [&](int v) HWY_ATTR { return hn::Sub(shifted[v], shifter); });
      for (const double ln2 : {m::ln2_high, m::ln2_low}) {
        each(r, [&](int v) HWY_ATTR { return hn::MulAdd(y[v], all(-ln2), r[v]); });
      }
      each(y, [&](int) HWY_ATTR { return all(1 / m::factorial<7>); });
#pragma GCC unroll 6
      for (const double factorial : {720, 120, 24, 6, 2, 1}) {
        each(y, [&](int v) HWY_ATTR { return hn::MulAdd(y[v], r[v], all(1 / factorial)); });
      }
      each(y, [&](int v) HWY_ATTR { return hn::Add(all(1), hn::Mul(r[v], y[v])); });
#pragma GCC unroll 4
      for (int v = 0; v < vectors; ++v) {
        const auto bits = hn::BitCast(hn::RebindToUnsigned<decltype(d)>(), shifted[v]);
        const V power = hn::BitCast(d, hn::ShiftLeft<math::fraction_bits<T>>(bits));
        hn::StoreU(hn::Mul(hn::Mul(y[v], power), all(m::unlift)), d, to + i + v * lanes<T>);
      }
    }
  }
}

template void exponentials(const float*, int64_t, float, float, float*);
template void exponentials(const double*, int64_t, double, double, double*);

namespace {

// to = exp(x - top), and returns their sum.
template <class T>
T summed_exponentials(const T* x, int64_t count, T top, T* to) {
  const int64_t whole = count / sum_lanes * sum_lanes;
  exponentials(x, whole, top, T(1), to);
  if (whole < count) {
    T tail[sum_lanes];
    std::fill(std::copy(x + whole, x + count, tail), tail + sum_lanes, top);
    exponentials(tail, sum_lanes, top, T(1), tail);
    std::copy_n(tail, count - whole, to + whole);
  }
  return sum_of(to, count);
}

constexpr int64_t columns_per_task = 128;

// Reduces `rows` rows of `count` neighbouring columns, by halves, as `reduce_run` does a row.
template <class T>
void reduce_columns(const Reduce& r, Array in, int64_t rows, int64_t count, T* total) {
  alignas(64) T buffer[columns_per_task];
  const auto take = [&, maximum = r.maximum](const T* row) HWY_ATTR {
#pragma omp simd
    for (int64_t j = 0; j < count; ++j) {
      total[j] = maximum ? math::maximum(total[j], row[j]) : total[j] + row[j];
    }
  };
  if (const int64_t half = column_halving(rows)) {
    reduce_columns(r, in, half, count, total);
    reduce_columns(r, in + half * r.inner, rows - half, count, buffer);
    return take(buffer);
  }
  decode(in, count, total);
  for (int64_t i = 1; i < rows; ++i) take(read(in + i * r.inner, count, buffer));
}

template <class T>
T reduce_run(Array in, int64_t count, bool maximum) {
  if (const int64_t half = run_halving(count)) {
    const T a = reduce_run<T>(in, half, maximum);
    const T b = reduce_run<T>(in + half, count - half, maximum);
    return maximum ? math::maximum(a, b) : a + b;
  }
  alignas(64) T buffer[run_halving.longest];
  const T* values = read(in, count, buffer);
  if (!maximum) return sum_of(values, count);
  T top = values[0];
  for (int64_t i = 1; i < count; ++i) top = math::maximum(top, values[i]);
  return top;
}

template <class T>
void reduce_as(const Reduce& r) {
  constexpr int64_t width = columns_per_task;
  const int64_t across = ceil_div(r.inner, width);
  const int64_t grain = rows_per_task(r.length * std::min(width, r.inner));
  parallel_for(r.outer * across, grain, [&](int64_t begin, int64_t end) HWY_ATTR {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t column = task % across * width;
      const Array in = r.in + (task / across * r.length * r.inner + column);
      const Array out = r.out + (task / across * r.inner + column);
      if (r.inner > 1) {
        alignas(64) T total[width];
        const int64_t count = std::min(width, r.inner - column);
        reduce_columns(r, in, r.length, count, total);
        for (int64_t j = 0; j < count; ++j) total[j] /= T(r.divisor);
        encode(total, count, out);
      } else {
        const T total = reduce_run<T>(in, r.length, r.maximum) / T(r.divisor);
        encode(&total, 1, out);
      }
    }
  });
}

template <class T>
void softmax_as(const Softmax& s) {
  const int64_t n = s.width;
  parallel_for(s.rows, rows_per_task(n), [&](int64_t begin, int64_t end) HWY_ATTR {
    const Scratch<T> input(n), output(n);
    T* const y = output;
    for (int64_t i = begin; i < end; ++i) {
      const T* x = read<T>(s.in + i * n, n, input);
      const T top = largest(x, n);
      const T total = summed_exponentials(x, n, top, y);
      const T log_total = math::log(total);
      const bool log = s.log;
#pragma omp simd
      for (int64_t j = 0; j < n; ++j) y[j] = log ? (x[j] - top) - log_total : y[j] / total;
      encode(y, n, s.out + i * n);
    }
  });
}

template <class T>
void cross_entropy_as(const CrossEntropy& c) {
  const int64_t n = c.logits.columns;
  parallel_for(c.logits.rows, rows_per_task(n), [&](int64_t begin, int64_t end) HWY_ATTR {
    const Scratch<T> input(n), output(n);
    for (int64_t i = begin; i < end; ++i) {
      T* const e = c.gradient ? staging<T>(c.gradient.at(i, 0), output) : output;
      const int32_t target = c.targets[i];
      T loss = 0;
      if (target < 0) {
        std::fill_n(e, n, T(0));
      } else {
        const T* x = read<T>(c.logits.at(i, 0), n, input);
        const T top = largest(x, n);
        loss = top - x[target];  // Now, since `e` may be `x`.
        const T total = summed_exponentials(x, n, top, e);
        loss += math::log(total);
        const T at_target = (e[target] / total - 1) * T(c.weight);
        const T factor = T(c.weight) / total;
#pragma omp simd
        for (int64_t j = 0; j < n; ++j) e[j] *= factor;
        e[target] = at_target;
      }
      encode(&loss, 1, c.losses + i);
      if (c.gradient) write(e, n, c.gradient.at(i, 0));
    }
  });
}

}  // namespace

void reduce(const Reduce& r) {
  any_fp64({r.in, r.out}) ? reduce_as<double>(r) : reduce_as<float>(r);
}

void softmax(const Softmax& s) {
  any_fp64({s.in, s.out}) ? softmax_as<double>(s) : softmax_as<float>(s);
}

void cross_entropy(const CrossEntropy& c) {
  any_fp64({c.logits.array, c.losses, c.gradient.array}) ? cross_entropy_as<double>(c)
                                                         : cross_entropy_as<float>(c);
}

}  // namespace guardbit::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
