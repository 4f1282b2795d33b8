// The kernels of scaled and stochastic rounding. engine/device.h says what they compute.

#include "engine/formats/packed_row.h"
#include "ops/cuda/kernels/elements.h"

namespace guardbit::detail::cuda {
namespace {

// What a kernel needs of `Blocks`.
struct BlockGrid {
  Slot slot;
  int64_t rows, columns, row_stride, height, width, across, count;

  BlockGrid(const Blocks& b)
      : slot(b.array),
        rows(b.rows),
        columns(b.columns),
        row_stride(b.row_stride),
        height(b.height),
        width(b.width),
        across(b.across()),
        count(b.down() * across) {}

  // Zero beyond the matrix.
  template <class T>
  __device__ __forceinline__ T at(int64_t i, int64_t j) const {
    return i < rows && j < columns ? load<T>(slot, i * row_stride + j)[0] : T(0);
  }
};

// A block has as many lanes as can read side by side, so that neighbours read neighbours.
template <class T, int N>
__global__ void find_maxima(BlockGrid in, int lanes, T limit, T sign, T* maxima) {
  const int64_t block = thread_number() / lanes;
  const int64_t row = block / in.across * in.height, column = block % in.across * in.width;
  const int lane = threadIdx.x % lanes;
  const int64_t bottom = std::min(row + in.height, in.rows);
  const int64_t end = std::min(column + in.width, in.columns);
  T top = 0;
  for (int64_t i = row; i < bottom; ++i) {
    for (int64_t j = column + lane * N; j < end; j += lanes * N) {
      const Pack<T, N> x = load<T, N>(in.slot, i * in.row_stride + j);
#pragma unroll
      for (int e = 0; e < N; ++e) {
        const T size = std::fabs(x[e]);
        top = math::maximum(top, size >= limit || x[e] * sign < 0 ? T(0) : size);
      }
    }
  }
  for (int mask = lanes / 2; mask > 0; mask /= 2) top = math::maximum(top, exchange(top, mask));
  if (lane == 0 && block < in.count) maxima[block] = top;
}

// What a kernel needs of `ScaleBlocks`.
template <class T>
struct ScaleSearch {
  const T *maxima, *depths, *overall;
  bool by_rows;
  T remembered;
  float *scales, *zero_points, *outers;
  element::BlockScale<T> scale_of;
  element::Trials trials;
};

template <class T, class Round>
__device__ __forceinline__ T block_error(const BlockGrid& in, int64_t block, const Round& round,
                                         T scale, T zero_point) {
  const int64_t row = block / in.across * in.height, column = block % in.across * in.width;
  T total = 0;
#pragma unroll 1
  for (int64_t j = column; j < column + in.width && j < in.columns; ++j) {
    T sum = 0;
#pragma unroll 1
    for (int64_t i = row; i < row + in.height && i < in.rows; ++i)
      sum += element::squared_error(round, in.at<T>(i, j), 1 / scale, zero_point);
    total += sum;
  }
  return total;
}

// A thread takes a block.
template <class T, class Round>
__global__ void find_scales(BlockGrid in, Round round, ScaleSearch<T> s) {
  const int64_t block = thread_number();
  if (block >= in.count) return;
  const int64_t row = s.by_rows ? block / in.across : 0;
  const float outer = s.scale_of.outer(s.overall != nullptr ? float(s.overall[row]) : 0);
  if (block == row * in.across) s.outers[row] = outer;

  T maximum = s.maxima[block] + (s.depths != nullptr ? s.depths[block] : 0);
  float scale =
      s.scale_of(s.remembered > 0 && math::is_finite(maximum) ? s.remembered : maximum, outer);
  float zero_point = 0;
  if (s.depths != nullptr)
    s.zero_points[block] = zero_point = s.scale_of.zero_point(s.depths[block], scale);
  T least = s.trials.count > 0 ? block_error<T>(in, block, round, scale, zero_point) : 0;
#pragma unroll 1
  for (int trial = 0; trial < s.trials.count; ++trial) {
    const T aim = maximum * T(s.trials.factors[trial]);
    const float tried = s.scale_of(aim, outer);
    const T error = block_error<T>(in, block, round, tried, zero_point);
    if (element::errs_less<T>(error, tried, least, scale))
      maximum = aim, least = error, scale = tried;
  }
  s.scales[block] = scale;
}

struct Quantisation {
  const float *scales, *zero_points;
  const int32_t* dropped_columns;
  Seed seed;
  int64_t first;
  bool stochastic, codes;
  Split split;
  const float* outer;
};

// A pack lies in one block, or has a block for each element.
template <class T, int N, class Round>
__global__ void quantise_elements(BlockGrid in, Round round, Quantisation q, Slot out) {
  const int64_t index = thread_number() * N, i = index / in.columns, j = index % in.columns;
  if (i >= in.rows) return;
  Pack<T, N> x = load<T, N>(in.slot, i * in.row_stride + j);
  const int64_t first_block = i / in.height * in.across + j / in.width;
  const T outer = q.outer != nullptr && *q.outer > 0 ? *q.outer : 1;
  uint64_t bytes = 0;
#pragma unroll
  for (int e = 0; e < N; ++e) {
    const int64_t block = first_block + (in.width == 1 ? e : 0);
    const T scale = q.scales != nullptr ? q.scales[block] : 1;
    const T zero = q.zero_points != nullptr ? q.zero_points[block] : 0;
    x[e] = q.stochastic ? element::quantise(round, x[e], scale, zero,
                                            q.seed.noise(q.split.whole(q.first + index + e)))
                        : element::quantise(round, x[e], scale, zero);
    // The quotient may be off in its last place, which the narrow result rounds away.
    if (!q.codes) x[e] *= outer == 1 ? scale : scale / outer;
    if (q.dropped_columns != nullptr && q.dropped_columns[j + e] != 0) x[e] = 0;
    if (out.storage == Storage::i8) bytes |= uint64_t{uint8_t(int32_t(x[e]))} << 8 * e;
  }
  using Bytes = std::conditional_t<N == 1, uint8_t, uint64_t>;
  if (out.storage != Storage::i8) return store(out, index, x);
  *out.at<Bytes, uint8_t>(index) = Bytes(bytes);
}

// A thread holds one element, and a block of threads some whole rotations. Down the columns they
// are interleaved, so that neighbours read neighbours.
template <class T>
__global__ void rotate(BlockGrid in, T* out) {
  const bool down = in.height > 1;
  const int length = int(down ? in.height : in.width), together = block_size / length;
  const int thread = threadIdx.x, step = down ? together : 1, place = thread / step % length;
  const int64_t block = int64_t{blockIdx.x} * together + (down ? thread % step : thread / length);
  const int64_t i = block / in.across * in.height + (down ? place : 0);
  const int64_t j = block % in.across * in.width + (down ? 0 : place);

  auto& shared = shared_memory<T[block_size]>();
  T x = in.at<T>(i, j) * element::hadamard_factor<T>(length, place);
  for (int distance = 1; distance < length; distance *= 2) {
    __syncthreads();
    shared[thread] = x;
    __syncthreads();
    const T other = shared[thread ^ (distance * step)];
    x = (place & distance) == 0 ? x + other : other - x;
  }
  if (block < in.count) out[i * in.across * in.width + j] = x;
}

// What a kernel needs of `PackRows`.
struct Packing {
  const float *scales, *zero_points, *outers;
  bool by_rows;
  uint8_t* out;
};

// A thread takes a row.
template <class Encoder>
__global__ void pack_each_row(BlockGrid in, element::PackedRow layout, Encoder encoder, Packing p) {
  const int64_t i = thread_number();
  if (i >= in.rows) return;
  const int64_t first = i / in.height * in.across;
  const float* const zero_points = p.zero_points != nullptr ? p.zero_points + first : nullptr;
  uint8_t* const row = p.out + i * layout.bytes;
  bool finite = true;
#pragma unroll 1
  for (int64_t j = 0; j < in.columns; ++j) {
    float x = in.at<float>(i, j);
    if (zero_points != nullptr) x += zero_points[j / in.width];
    finite &= math::is_finite(x);
    const int shift = layout.code_bits == 4 && j % 2 == 0 ? 4 : 0;
    row[layout.codes_at + j * layout.code_bits / 8] |= encoder.code(math::is_finite(x) ? x : 0)
                                                       << shift;
  }
  layout.put_scales(p.scales != nullptr ? p.scales + first : nullptr, zero_points,
                    p.outers != nullptr ? p.outers[p.by_rows ? i : 0] : 1, finite, row);
}

template <class T>
__global__ void unpack_elements(const uint8_t* packed, element::PackedRow layout,
                                element::PackedLevels levels, int64_t rows, Slot out,
                                const int32_t* indices, float* scales) {
  const int64_t index = thread_number(), i = index / layout.columns, j = index % layout.columns;
  if (i >= rows) return;
  const uint8_t* row = packed + (indices != nullptr ? indices[i] : i) * layout.bytes;
  const T code = levels.of_code[layout.code(row, j)] - layout.zero_point(row, j / layout.block);
  const float scale = layout.scale(row, j / layout.block);
  if (scales == nullptr) return store(out, index, Pack<T, 1>{code * T(scale)});
  *out.at<int8_t>(index) = int8_t(code);
  if (j % layout.block == 0) scales[i * layout.blocks + j / layout.block] = scale;
}

}  // namespace

void block_maxima(Stream& stream, const Blocks& in, Counted counted, Array maxima) {
  const BlockGrid grid(in);
  with_build(any_fp64({maxima}), packs({in.array}, {in.columns, in.row_stride, in.width}),
             [&]<class T, int N>(Build<T, N>) {
               int lanes = 1;
               while (lanes < warp_size && lanes * N < in.width) lanes *= 2;
               launch_threads<find_maxima<T, N>>(stream, grid.count * lanes, grid, lanes,
                                                 counted.below, counted.sign,
                                                 static_cast<T*>(maxima.data));
             });
}

void block_scales(Stream& stream, const ScaleBlocks& s) {
  with_wide({s.maxima}, [&]<class T>(T) {
    const auto of = [](const Array& array) { return static_cast<const T*>(array.data); };
    const ScaleSearch<T> search{of(s.maxima),
                                of(s.depths),
                                of(s.overall),
                                s.by_rows,
                                T(s.remembered),
                                s.scales,
                                s.zero_points,
                                s.outers,
                                element::BlockScale<T>(s.format),
                                element::Trials::of(s.format.scaling.search)};
    element::with_rounder<T>(s.format, [&]<class Round>(const Round& round) {
      launch_threads<find_scales<T, Round>>(stream, s.in.down() * s.in.across(), s.in, round,
                                            search);
    });
  });
}

void round_blocks(Stream& stream, const RoundBlocks& r) {
  const Quantisation q{r.scales, r.zero_points, r.dropped_columns,
                       r.seed,   r.first,       is_stochastic(r.format),
                       r.codes,  r.split,       r.outer};
  const Blocks& in = r.in;
  const bool packed =
      packs({in.array, r.out}, {in.columns, in.row_stride, in.width == 1 ? 0 : in.width});
  with_wide({in.array, r.out}, [&]<class T>(T) {
    element::with_rounder<T>(r.format, [&]<class Round>(const Round& round) {
      // Only the usual rounder is built for packs, since each build adds seconds of compiling.
      constexpr int most = std::is_same_v<Round, Rounder<float>> ? pack_size : 1;
      const int64_t count = in.rows * in.columns;
      packed ? launch_threads<quantise_elements<T, most, Round>>(stream, count / most, in, round, q,
                                                                 r.out)
             : launch_threads<quantise_elements<T, 1, Round>>(stream, count, in, round, q, r.out);
    });
  });
}

void hadamard(Stream& stream, const Blocks& in, Array out) {
  const BlockGrid grid(in);
  with_wide({out}, [&]<class T>(T) {
    launch<rotate<T>>(stream, divide_up(grid.count * in.height * in.width, block_size), block_size,
                      sizeof(T[block_size]), grid, static_cast<T*>(out.data));
  });
}

void pack_rows(Stream& stream, const PackRows& p) {
  const element::PackedRow layout(p.out.format, p.codes.columns);
  const Packing packing{p.scales, p.zero_points, p.outers, p.by_rows,
                        static_cast<uint8_t*>(p.out.data)};
  element::with_encoder(p.out.format, layout, [&]<class Encoder>(const Encoder& encoder) {
    launch_threads<pack_each_row<Encoder>>(stream, p.codes.rows, p.codes, layout, encoder, packing);
  });
}

void unpack(Stream& stream, const Unpack& u) {
  const element::PackedRow layout(u.packed.format, u.columns);
  with_wide({u.out}, [&]<class T>(T) {
    launch_threads<unpack_elements<T>>(
        stream, u.rows * u.columns, static_cast<const uint8_t*>(u.packed.data), layout,
        element::PackedLevels(u.packed.format, layout), u.rows, u.out, u.indices, u.scales);
  });
}

}  // namespace guardbit::detail::cuda
