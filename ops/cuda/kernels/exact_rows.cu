// Reductions, norms, softmax and the loss, with the CPU's bits. Each repeats the arithmetic of its
// namesake in ops/cpu/, step by step.

#include "ops/cuda/kernels/exact.h"

namespace guardbit::detail::cuda {
namespace {

template <class T>
__device__ __forceinline__ T element_at(const Slot& slot, int64_t index) {
  return load<T>(slot, index)[0];
}

template <class T>
__device__ __forceinline__ void set_element(const Slot& slot, int64_t index, T x) {
  store(slot, index, Pack<T, 1>{x});
}

template <class T>
__global__ void sum_runs(Slot in, Slot out, int64_t length, T divisor) {
  const auto term = [&](int64_t j) { return element_at<T>(in, blockIdx.x * length + j); };
  const T sum = row_sum<T>(length, term, run_halving);
  if (threadIdx.x == 0) set_element(out, blockIdx.x, sum / divisor);
}

template <class T>
__global__ void sum_columns(Slot in, Slot out, int64_t outer, int64_t length, int64_t inner,
                            T divisor) {
  const int64_t index = thread_number(), first = index / inner * length * inner + index % inner;
  if (index >= outer * inner) return;
  const auto term = [&](int64_t i) { return element_at<T>(in, first + i * inner); };
  set_element(out, index, column_sum<T>(length, term) / divisor);
}

template <class T>
__global__ void scatter(Slot in, Slot out, const int32_t* targets, const int32_t* starts,
                        const int32_t* order, int64_t groups, int64_t width) {
  const int64_t group = thread_number() / width, column = thread_number() % width;
  if (group >= groups) return;
  const auto term = [&](int64_t i) {
    return element_at<T>(in, order[starts[group] + i] * width + column);
  };
  set_element(out, targets[group] * width + column,
              column_sum<T>(starts[group + 1] - starts[group], term));
}

template <class T>
struct Normalising {
  T mean, inverse;

  __device__ __forceinline__ T operator()(T x) const { return (x - mean) * inverse; }
};

template <class T>
struct NormInputs {
  Slot x, gain, bias;
  int64_t width;
  T eps;
  bool centred;

  NormInputs(const RowNorm& n)
      : x(n.x), gain(n.gain), bias(n.bias), width(n.width), eps(T(n.eps)), centred(n.centred) {}

  __device__ __forceinline__ T at(int64_t j) const {
    return element_at<T>(x, blockIdx.x * width + j);
  }

  __device__ __forceinline__ Normalising<T> of_row() const {
    const T mean = centred ? row_sum<T>(width, [&](int64_t j) { return at(j); }) / T(width) : T(0);
    const T squares = row_sum<T>(width, [&](int64_t j) { return (at(j) - mean) * (at(j) - mean); });
    return {mean, 1 / std::sqrt(squares / T(width) + eps)};
  }
};

template <class T>
__global__ void norm_rows(NormInputs<T> n, Slot out) {
  const Normalising<T> unit = n.of_row();
  for (int64_t j = threadIdx.x; j < n.width; j += blockDim.x) {
    const T y = unit(n.at(j)) * element_at<T>(n.gain, j);
    set_element(out, blockIdx.x * n.width + j, n.bias ? y + element_at<T>(n.bias, j) : y);
  }
}

template <class T>
__global__ void norm_row_gradients(NormInputs<T> n, Slot dy, Slot dx, Normalising<T>* of_rows) {
  const Normalising<T> unit = n.of_row();
  if (threadIdx.x == 0) of_rows[blockIdx.x] = unit;
  if (!dx) return;
  const int64_t start = blockIdx.x * n.width;
  const auto g = [&](int64_t j) { return element_at<T>(dy, start + j) * element_at<T>(n.gain, j); };
  const T mean = n.centred ? row_sum<T>(n.width, g) / T(n.width) : T(0);
  const T along = row_sum<T>(n.width, [&](int64_t j) { return g(j) * unit(n.at(j)); }) / T(n.width);
  for (int64_t j = threadIdx.x; j < n.width; j += blockDim.x) {
    set_element(dx, start + j, ((g(j) - mean) - unit(n.at(j)) * along) * unit.inverse);
  }
}

// A thread takes one feature of one group of tokens. The sums are [groups, features].
template <class T>
__global__ void norm_group_sums(NormInputs<T> n, Slot dy, const Normalising<T>* of_rows,
                                int64_t tokens, int64_t features, T* dgain, T* dbias) {
  const int64_t group = norm_group(n.width), first = thread_number() / features * group;
  if (first >= tokens) return;
  T gain = 0, bias = 0;
  for (int64_t token = first; token < std::min(tokens, first + group); ++token) {
    const int64_t index = token * features + thread_number() % features;
    const T g = element_at<T>(dy, index);
    gain += g * of_rows[index / n.width](element_at<T>(n.x, index));
    bias += g;
  }
  dgain[thread_number()] = gain;
  dbias[thread_number()] = bias;
}

template <class T>
struct SoftmaxRow {
  const Slot& in;
  int64_t start;
  T top, total;

  __device__ __forceinline__ SoftmaxRow(const Slot& slot, int64_t first, int64_t width)
      : in(slot), start(first) {
    top = row_max<T>(width, [&](int64_t j) { return at(j); });
    total = row_sum<T>(width, [&](int64_t j) { return exponential(j); });
  }

  __device__ __forceinline__ T at(int64_t j) const { return element_at<T>(in, start + j); }
  __device__ __forceinline__ T exponential(int64_t j) const {
    return math::exp_nonpositive(at(j) - top);
  }
};

template <class T>
__global__ void exact_softmax_rows(Slot in, Slot out, int64_t width, bool log) {
  const SoftmaxRow<T> row(in, blockIdx.x * width, width);
  const T log_total = math::log(row.total);
  for (int64_t j = threadIdx.x; j < width; j += blockDim.x) {
    set_element(out, row.start + j,
                log ? (row.at(j) - row.top) - log_total : row.exponential(j) / row.total);
  }
}

template <class T>
__global__ void exact_row_losses(Slot logits, int64_t stride, int64_t width, const int32_t* targets,
                                 Slot losses, Slot gradient, int64_t gradient_stride, T weight) {
  const int32_t target = targets[blockIdx.x];
  const bool counts = target >= 0;
  // Read before the sums, after which another thread may overwrite it with its gradient.
  const T chosen = counts ? element_at<T>(logits, blockIdx.x * stride + target) : T(0);
  const SoftmaxRow<T> row(logits, blockIdx.x * stride, width);
  if (threadIdx.x == 0) {
    set_element(losses, blockIdx.x, counts ? (row.top - chosen) + math::log(row.total) : T(0));
  }
  for (int64_t j = threadIdx.x; gradient && j < width; j += blockDim.x) {
    const T e = row.exponential(j);
    const T slope = j == target ? (e / row.total - 1) * weight : e * (weight / row.total);
    set_element(gradient, blockIdx.x * gradient_stride + j, counts ? slope : T(0));
  }
}

}  // namespace

void exact_reduce(Stream& stream, const Reduce& r) {
  if (r.maximum) return reduce(stream, r);
  with_wide({r.in, r.out}, [&]<class T>(T) {
    if (r.inner == 1) {
      return launch_rows<T, sum_runs<T>>(stream, r.outer, r.length, r.in, r.out, r.length,
                                         r.divisor);
    }
    launch_threads<sum_columns<T>>(stream, r.outer * r.inner, r.in, r.out, r.outer, r.length,
                                   r.inner, r.divisor);
  });
}

void scatter_rows(Stream& stream, const ScatterRows& s) {
  with_wide({s.in, s.out}, [&]<class T>(T) {
    launch_threads<scatter<T>>(stream, s.groups * s.width, s.in, s.out, s.targets, s.starts,
                               s.order, s.groups, s.width);
  });
}

void exact_norm(Stream& stream, const RowNorm& n, Array y) {
  with_wide({n.x, n.gain, n.bias, y},
            [&]<class T>(T) { launch_rows<T, norm_rows<T>>(stream, n.rows, n.width, n, y); });
}

void exact_norm_gradient(Stream& stream, const RowNorm& n, const NormGradient& g) {
  with_wide({n.x, n.gain, g.dy, g.dx, g.dgain, g.dbias}, [&]<class T>(T) {
    const Scratch statistics(stream, n.rows * sizeof(Normalising<T>));
    auto* const of_rows = statistics.data<Normalising<T>>();
    launch_rows<T, norm_row_gradients<T>>(stream, n.rows, n.width, n, g.dy, g.dx, of_rows);
    if (!g.dgain && !g.dbias) return;

    const int64_t tokens = n.rows / g.heads, features = g.heads * n.width;
    const int64_t groups = divide_up(tokens, norm_group(n.width)), count = groups * features;
    const Scratch sums(stream, 2 * count * sizeof(T));
    launch_threads<norm_group_sums<T>>(stream, count, n, g.dy, of_rows, tokens, features,
                                       sums.data<T>(), sums.data<T>() + count);
    const Array gains{sums.data(), sizeof(T) == 8 ? fp64 : fp32};
    if (g.dgain) exact_reduce(stream, {gains, g.dgain, 1, groups, features});
    if (g.dbias) exact_reduce(stream, {gains + count, g.dbias, 1, groups, features});
  });
}

void exact_softmax(Stream& stream, const Softmax& s) {
  with_wide({s.in, s.out}, [&]<class T>(T) {
    launch_rows<T, exact_softmax_rows<T>>(stream, s.rows, s.width, s.in, s.out, s.width, s.log);
  });
}

void exact_cross_entropy(Stream& stream, const CrossEntropy& c) {
  const Matrix &logits = c.logits, &gradient = c.gradient;
  with_wide({logits.array, gradient.array, c.losses}, [&]<class T>(T) {
    launch_rows<T, exact_row_losses<T>>(stream, logits.rows, logits.columns, logits.array,
                                        logits.row_stride, logits.columns, c.targets, c.losses,
                                        gradient.array, gradient.row_stride, c.weight);
  });
}

}  // namespace guardbit::detail::cuda
