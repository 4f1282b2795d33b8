// Kernels that move elements: between layouts and formats, and to and from the rows of a table.

#include "ops/cuda/kernels/elements.h"

namespace guardbit::detail::cuda {
namespace {

// Two views of one shape, with the innermost axis first.
struct Walk {
  int rank = 1;
  int64_t shape[max_rank] = {1}, from[max_rank] = {1}, to[max_rank] = {1};

  struct Place {
    int64_t from = 0, to = 0, outermost = 0;
  };

  Walk(const View& source, const View& target) : rank(std::max(source.rank, 1)) {
    for (int axis = 0; axis < source.rank; ++axis) {
      shape[rank - 1 - axis] = source.shape[axis];
      from[rank - 1 - axis] = source.strides[axis];
      to[rank - 1 - axis] = target.strides[axis];
    }
  }

  int64_t count() const {
    int64_t product = 1;
    for (int axis = 0; axis < rank; ++axis) product *= shape[axis];
    return product;
  }

  // Whether each whole run of `n` elements lies together, at a multiple of `n`, on both sides.
  bool in_runs_of(int64_t n) const {
    bool whole = from[0] == 1 && to[0] == 1 && (rank == 1 || shape[0] % n == 0);
    for (int axis = 1; axis < rank; ++axis) whole &= from[axis] % n == 0 && to[axis] % n == 0;
    return whole;
  }

  __device__ __forceinline__ Place place(int64_t index) const {
    Place at;
#pragma unroll
    for (int axis = 0; axis < max_rank; ++axis) {
      if (axis == rank) break;
      const int64_t rest = axis + 1 < rank ? index / shape[axis] : 0;
      at.outermost = index - rest * shape[axis];
      at.from += at.outermost * from[axis];
      at.to += at.outermost * to[axis];
      index = rest;
    }
    return at;
  }
};

// Each thread moves `bytes`, as one or more elements of `element` bytes.
__global__ void copy_bits(const char* from, char* to, Walk walk, int64_t count, int element,
                          int bytes) {
  const int64_t index = thread_number() * (bytes / element);
  if (index >= count) return;
  const Walk::Place at = walk.place(index);
  const auto move = [&]<class Word>(Word) {
    *reinterpret_cast<Word*>(to + at.to * element) =
        *reinterpret_cast<const Word*>(from + at.from * element);
  };
  switch (bytes) {
    case 1: return move(uint8_t{});
    case 2: return move(uint16_t{});
    case 4: return move(uint32_t{});
    case 8: return move(uint64_t{});
    default: return move(uint4{});
  }
}

struct Conversion {
  Slot from, to;
  Precision through;
  double factor = 1;
  // Of an int8 source: one for each index of the outermost axis.
  const float* scales = nullptr;
};

template <class T, int N>
__global__ void convert_elements(Conversion c, Walk walk, int64_t first, int64_t last) {
  const int64_t index = first + thread_number() * N;
  if (index >= last) return;
  const Walk::Place at = walk.place(index);
  Pack<T, N> x = load_scaled<T, N>(c.from, at.from, c.scales, at.outermost);
  round_to(c.through, x);
#pragma unroll
  for (int i = 0; i < N; ++i) x[i] *= T(c.factor);
  store(c.to, at.to, x);
}

void copy_views(Stream& stream, const View& from, const View& to) {
  const Walk walk(from, to);
  const int64_t element = element_bytes(from.array.format), run = 16 / element;
  if (walk.rank == 1 && walk.in_runs_of(1)) {
    return check(cudaMemcpyAsync(to.array.data, from.array.data, walk.count() * element,
                                 cudaMemcpyDeviceToDevice, stream.handle()),
                 "copy on the GPU");
  }
  const int64_t n = packs({from.array, to.array}) && walk.in_runs_of(run) ? run : 1;
  launch_threads<copy_bits>(stream, walk.count() / n, static_cast<const char*>(from.array.data),
                            static_cast<char*>(to.array.data), walk, walk.count(), element,
                            n * element);
}

void convert_views(Stream& stream, const View& from, const View& to, const Conversion& conversion) {
  const Walk walk(from, to);
  with_builds(any_fp64({from.array, to.array}),
              packs({from.array, to.array}) && walk.in_runs_of(pack_size), walk.count(),
              [&]<class T, int N>(Build<T, N>, int64_t first, int64_t last) {
                launch_threads<convert_elements<T, N>>(stream, (last - first) / N, conversion, walk,
                                                       first, last);
              });
}

template <class T, int N>
__global__ void gather(Slot table, const float* scales, int64_t stride, const int32_t* indices,
                       Slot out, int64_t rows, int64_t width) {
  const int64_t index = thread_number() * N, row = index / width;
  if (row >= rows) return;
  const int64_t source = indices[row];
  store(out, index, load_scaled<T, N>(table, source * stride + index % width, scales, source));
}

}  // namespace

void convert(Stream& stream, const View& from, const View& to) {
  if (from.array.format == to.array.format) return copy_views(stream, from, to);
  convert_views(stream, from, to, {.from = from.array, .to = to.array});
}

void convert(Stream& stream, const Matrix& from, const Matrix& to, const Format& through,
             double factor) {
  const bool by_columns = from.scales != nullptr ? from.scales_by_column : from.column_stride != 1;
  const auto view = [&](const Matrix& matrix) {
    const Matrix m = by_columns ? matrix.transposed() : matrix;
    return View{m.array, 2, {m.rows, m.columns}, {m.row_stride, m.column_stride}};
  };
  // The store rounds anyway, and in hardware.
  const bool rounds =
      !holds(through, from.array.format) && (through != to.array.format || factor != 1);
  convert_views(stream, view(from), view(to),
                {from.array, to.array, rounds ? through : fp64, factor, from.scales});
}

void gather_rows(Stream& stream, const GatherRows& g) {
  const Matrix& table = g.table;
  with_build(
      {table.array, g.out}, {table.columns, table.row_stride}, [&]<class T, int N>(Build<T, N>) {
        launch_threads<gather<T, N>>(stream, g.count * table.columns / N, table.array, table.scales,
                                     table.row_stride, g.indices, g.out, g.count, table.columns);
      });
}

}  // namespace guardbit::detail::cuda
