// Matrix products with the CPU's bits. Tensor cores add in an order of their own, so these run on
// the ordinary arithmetic units: a block takes a tile of the result, and a thread a few of its rows
// and columns.

#include "ops/cuda/kernels/exact.h"

namespace guardbit::detail::cuda {
namespace {

constexpr int threads_across = 16, terms_at_once = 8;
static_assert(threads_across * threads_across == block_size);
static_assert(k_chunk % terms_at_once == 0 && query_block % terms_at_once == 0);

// What a kernel needs of `Matrices`.
template <class T>
struct Batch {
  T* data;
  int64_t rows, row_stride, column_stride, stride;
  unsigned group;

  Batch(const Matrices& m)
      : data(static_cast<T*>(m.first.array.data)),
        rows(m.first.rows),
        row_stride(m.first.row_stride),
        column_stride(m.first.column_stride),
        stride(m.stride),
        group(unsigned(m.group)) {}

  __device__ __forceinline__ T& at(unsigned matrix, int64_t i, int64_t j) const {
    return data[matrix / group * stride + i * row_stride + j * column_stride];
  }
};

// One thread's part in bringing a tile's rows of an operand, [rows, k], to shared memory. It loads
// the next terms while the block multiplies these.
template <class T, int Each>
class Feed {
 public:
  static constexpr int side = threads_across * Each, loads = side * terms_at_once / block_size;
  // The padding keeps rows on 16 bytes, and spreads a column over the banks.
  using Staged = T[terms_at_once][side + 4];

  // Neighbouring threads read neighbouring elements, whichever way the operand lies.
  __device__ __forceinline__ Feed(const Batch<T>& x, unsigned matrix, int64_t first_row) {
    const bool along_k = x.column_stride == 1;
    row_ = along_k ? threadIdx.x / terms_at_once : threadIdx.x % side;
    term_ = along_k ? threadIdx.x % terms_at_once : threadIdx.x / side;
    row_step_ = along_k ? block_size / terms_at_once : 0;
    term_step_ = along_k ? 0 : block_size / side;
    rows_ = int(std::min<int64_t>(x.rows - first_row, +side));
    first_ = &x.at(matrix, first_row, 0);
  }

  // What lies beyond the operand is zero, which changes no sum.
  __device__ __forceinline__ void fetch(const Batch<T>& x, int64_t p, int64_t k) {
#pragma unroll
    for (int i = 0; i < loads; ++i) {
      const int64_t row = row_ + i * row_step_, term = p + term_ + i * term_step_;
      next_[i] =
          row < rows_ && term < k ? first_[row * x.row_stride + term * x.column_stride] : T(0);
    }
  }

  __device__ __forceinline__ void stage(Staged& to) const {
#pragma unroll
    for (int i = 0; i < loads; ++i) to[term_ + i * term_step_][row_ + i * row_step_] = next_[i];
  }

 private:
  const T* first_;
  int row_, term_, row_step_, term_step_, rows_;
  T next_[loads];
};

// A thread's rows, and its columns, lie in fours, which it reads from shared memory at once.
__device__ __forceinline__ int place_in_tile(unsigned thread, int i) {
  return (i / 4 * threads_across + thread) * 4 + i % 4;
}

struct SumPlan {
  int64_t k, chunk;
  // If not 0, matrix i of the batch has only the terms of k from i * step on, and at most `step`.
  int64_t step;
  double scale;
  bool adds;
};

// b is transposed: [n, k].
template <class T, int Each>
__global__ void __launch_bounds__(block_size, 1)
    chunked_product(Batch<T> a, Batch<T> b, Batch<T> out, SumPlan plan) {
  using Operand = Feed<T, Each>;
  const unsigned across = divide_up(b.rows, Operand::side), down = divide_up(a.rows, Operand::side);
  const unsigned matrix = blockIdx.x / across / down;
  const int64_t top = int64_t{blockIdx.x / across % down} * Operand::side;
  const int64_t left = int64_t{blockIdx.x % across} * Operand::side;
  const int64_t k = plan.step > 0 ? std::min(plan.step, plan.k - matrix * plan.step) : plan.k;
  const auto row = [](int i) { return place_in_tile(threadIdx.x / threads_across, i); };
  const auto column = [](int j) { return place_in_tile(threadIdx.x % threads_across, j); };
  const auto each_sum = [](const auto& visit) {
#pragma unroll
    for (int i = 0; i < Each * Each; ++i) visit(i / Each, i % Each);
  };
  T* const results = &out.at(matrix, top, left);
  const int rows = int(std::min<int64_t>(a.rows - top, +Operand::side));
  const int columns = int(std::min<int64_t>(b.rows - left, +Operand::side));
  const auto each_result = [&](const auto& visit) {
    each_sum([&](int i, int j) {
      if (row(i) < rows && column(j) < columns)
        visit(i, j, results[row(i) * out.row_stride + column(j)]);
    });
  };

  T totals[Each][Each] = {};
  if (plan.adds) each_result([&](int i, int j, const T& x) { totals[i][j] = x; });
  auto& staged = shared_memory<typename Operand::Staged[2]>();
  Operand of_a(a, matrix, top), of_b(b, matrix, left);
  of_a.fetch(a, 0, k), of_b.fetch(b, 0, k);
  for (int64_t p = 0; p < k;) {
    T sums[Each][Each] = {};
    for (const int64_t end = std::min(k, p + plan.chunk); p < end; p += terms_at_once) {
      __syncthreads();
      of_a.stage(staged[0]), of_b.stage(staged[1]);
      __syncthreads();
      of_a.fetch(a, p + terms_at_once, k), of_b.fetch(b, p + terms_at_once, k);
#pragma unroll
      for (int term = 0; term < terms_at_once; ++term) {
        each_sum([&](int i, int j) {
          sums[i][j] = std::fma(staged[0][term][row(i)], staged[1][term][column(j)], sums[i][j]);
        });
      }
    }
    each_sum(
        [&](int i, int j) { totals[i][j] = std::fma(T(plan.scale), sums[i][j], totals[i][j]); });
  }
  each_result([&](int i, int j, T& x) { x = totals[i][j]; });
}

template <class T>
__global__ void add_matrices(Batch<T> terms, unsigned each, Batch<T> out, int64_t columns,
                             int64_t count, T scale, bool adds) {
  const int64_t j = thread_number() % columns, i = thread_number() / columns % out.rows;
  const int64_t matrix = thread_number() / columns / out.rows;
  if (matrix >= count) return;
  T total = adds ? out.at(matrix, i, j) : T(0);
#pragma unroll 4
  for (unsigned t = 0; t < each; ++t)
    total = std::fma(scale, terms.at(matrix * each + t, i, j), total);
  out.at(matrix, i, j) = total;
}

template <class T, int Each>
void launch_products(Stream& stream, ChunkedProducts p) {
  using Operand = Feed<T, Each>;
  const int64_t m = p.out.first.rows, n = p.out.first.columns, k = p.a.first.columns;
  const int64_t tiles = divide_up(m, Operand::side) * divide_up(n, Operand::side);
  p.b.first = p.b.first.transposed();
  const auto run = [&](const Matrices& out, int64_t count, const SumPlan& plan) {
    launch<chunked_product<T, Each>>(stream, count * tiles, block_size,
                                     sizeof(typename Operand::Staged[2]), p.a, p.b, out, plan);
  };
  // A long sum with too few tiles to fill a large GPU gets a block for each chunk of each tile.
  const int64_t chunks = divide_up(k, p.chunk);
  if (p.count > 1 || tiles >= 128 || chunks < 4 || chunks * m * n > 1 << 28) {
    return run(p.out, p.count, {k, p.chunk, 0, p.scale, p.adds});
  }
  const Scratch memory(stream, chunks * m * n * sizeof(T));
  const Matrices sums{{{memory.data(), p.out.first.array.format}, m, n, n}, m * n};
  for (Matrices* x : {&p.a, &p.b}) x->stride = p.chunk * x->first.column_stride, x->group = 1;
  run(sums, chunks, {k, p.chunk, p.chunk, 1, false});
  add_in_order(stream, sums, chunks, p.out, 1, p.scale, p.adds);
}

}  // namespace

void multiply_chunks(Stream& stream, const ChunkedProducts& p) {
  const Matrix& out = p.out.first;
  if (any_fp64({out.array})) return launch_products<double, 4>(stream, p);
  std::min(out.rows, out.columns) > Feed<float, 4>::side ? launch_products<float, 8>(stream, p)
                                                         : launch_products<float, 4>(stream, p);
}

void add_in_order(Stream& stream, const Matrices& terms, int64_t each, const Matrices& out,
                  int64_t count, double scale, bool adds) {
  const Matrix& first = out.first;
  with_wide({first.array}, [&]<class T>(T) {
    launch_threads<add_matrices<T>>(stream, count * first.rows * first.columns, terms, each, out,
                                    first.columns, count, scale, adds);
  });
}

void exact_product(Stream& stream, const Matrix& a, const Matrix& b, double scale, bool adds,
                   const Matrix& out) {
  multiply_chunks(stream, {{a}, {b}, {out}, 1, scale, adds});
}

}  // namespace guardbit::detail::cuda
