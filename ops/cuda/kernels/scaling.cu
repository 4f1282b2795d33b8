// The kernels of scaled and stochastic rounding. engine/device.h says what they compute.

#include "engine/formats/scale_math.h"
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

// A warp takes a block, or with one lane, a thread: either way, neighbours read neighbours.
template <class T>
__global__ void find_maxima(BlockGrid in, int lanes, T ignored, T* maxima) {
  const int64_t block = thread_number() / lanes;
  if (block >= in.count) return;
  const int64_t row = block / in.across * in.height, column = block % in.across * in.width;
  const int lane = threadIdx.x % lanes;
  T top = 0;
  for (int64_t i = row; i < row + in.height; ++i) {
    for (int64_t j = column + lane; j < column + in.width; j += lanes) {
      const T size = std::fabs(in.at<T>(i, j));
      top = math::maximum(top, size >= ignored ? T(0) : size);
    }
  }
  for (int mask = lanes / 2; mask > 0; mask /= 2) top = math::maximum(top, exchange(top, mask));
  if (lane == 0) maxima[block] = top;
}

template <class T>
__global__ void find_scales(BlockGrid in, Format format, Rounder<T> round, const T* maxima,
                            const T* overall, float* scales) {
  const int64_t block = thread_number();
  if (block >= in.count) return;
  const element::BlockScale<T> scale_of(format, overall != nullptr ? float(*overall) : 0);
  const float first = scale_of(maxima[block]);
  scales[block] = first;
  if (!format.scaling.four_over_six) return;

  const float second = scale_of(T(element::six_over_four) * maxima[block]);
  const int64_t row = block / in.across * in.height, column = block % in.across * in.width;
  T total = 0;
  for (int64_t j = column; j < column + in.width; ++j) {
    T saved = 0;
    for (int64_t i = row; i < row + in.height; ++i) {
      saved += element::error_saved<T>(round, in.at<T>(i, j), first, second);
    }
    total += saved;
  }
  if (total > 0) scales[block] = second;
}

struct Quantisation {
  const float* scales;
  const int32_t* dropped_columns;
  Seed seed;
  int64_t first;
  bool stochastic, codes;
  Split split;
};

template <class T, class Round>
__global__ void quantise_elements(BlockGrid in, Round round, Quantisation q, Slot out) {
  const int64_t index = thread_number(), i = index / in.columns, j = index % in.columns;
  if (i >= in.rows) return;
  const T x = in.at<T>(i, j);
  const T scale = q.scales != nullptr ? q.scales[i / in.height * in.across + j / in.width] : 1;
  T y = q.stochastic
            ? element::quantise(round, x, scale, q.seed.noise(q.split.whole(q.first + index)))
            : element::quantise(round, x, scale);
  if (!q.codes) y *= scale;
  if (q.dropped_columns != nullptr && q.dropped_columns[j] != 0) y = 0;
  if (out.storage == Storage::i8) {
    *out.at<int8_t>(index) = int8_t(int32_t(y));
  } else {
    store(out, index, Pack<T, 1>{y});
  }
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

struct Decoded {
  float of_code[256];
};

template <class T>
__global__ void unpack_elements(const uint8_t* packed, Format format, element::PackedRow layout,
                                Decoded levels, int64_t rows, int64_t columns, Slot out) {
  const int64_t index = thread_number(), i = index / columns, j = index % columns;
  if (i >= rows) return;
  const uint8_t* row = packed + i * layout.bytes;
  const T scale = layout.scale(format, row, j / layout.block);
  store(out, index, Pack<T, 1>{T(levels.of_code[layout.code(row, j)]) * scale});
}

}  // namespace

void block_maxima(Stream& stream, const Blocks& in, double ignored, Array maxima) {
  const BlockGrid grid(in);
  const int lanes = in.width == 1 ? 1 : warp_size;
  with_wide({maxima}, [&]<class T>(T) {
    launch_threads(stream, find_maxima<T>, grid.count * lanes, grid, lanes, ignored,
                   static_cast<T*>(maxima.data));
  });
}

void block_scales(Stream& stream, const Blocks& in, const Format& format, Array maxima,
                  Array overall, float* scales) {
  with_wide({maxima}, [&]<class T>(T) {
    launch_threads(stream, find_scales<T>, in.down() * in.across(), in, format, Rounder<T>(format),
                   static_cast<const T*>(maxima.data), static_cast<const T*>(overall.data), scales);
  });
}

void round_blocks(Stream& stream, const RoundBlocks& r) {
  const Quantisation q{
      r.scales, r.dropped_columns, r.seed, r.first, is_stochastic(r.format), r.codes, r.split};
  with_wide({r.in.array, r.out}, [&]<class T>(T) {
    const auto run = [&]<class Round>(const Round& round) {
      launch_threads(stream, quantise_elements<T, Round>, r.in.rows * r.in.columns, r.in, round, q,
                     r.out);
    };
    r.format.grid.levels != nullptr ? run(element::LevelRounder<T>(r.format))
                                    : run(Rounder<T>(r.format));
  });
}

void hadamard(Stream& stream, const Blocks& in, Array out) {
  const BlockGrid grid(in);
  with_wide({out}, [&]<class T>(T) {
    launch(stream, rotate<T>, divide_up(grid.count * in.height * in.width, block_size), block_size,
           sizeof(T[block_size]), grid, static_cast<T*>(out.data));
  });
}

void unpack(Stream& stream, Array packed, int64_t rows, int64_t columns, Array out) {
  const element::PackedRow layout(packed.format, columns);
  Decoded levels{};
  for (uint32_t code = 0; code < 1U << layout.code_bits; ++code) {
    levels.of_code[code] = layout.value(packed.format, code);
  }
  with_wide({out}, [&]<class T>(T) {
    launch_threads(stream, unpack_elements<T>, rows * columns,
                   static_cast<const uint8_t*>(packed.data), packed.format, layout, levels, rows,
                   columns, out);
  });
}

}  // namespace guardbit::detail::cuda
