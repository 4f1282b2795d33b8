// Rounds matrices to fp8 with one scale each, into the bytes that cuBLASLt multiplies. It takes two
// launches for all the operands of a layer's pass: one finds their maxima, and one writes them out.

#include "engine/formats/scale_math.h"
#include "ops/cuda/kernels/elements.h"

namespace guardbit::detail::cuda {
namespace {

// A block takes a tile, and a thread a square of it, which it can transpose in its registers.
constexpr int fp8_tile = 128;
static_assert(fp8_tile * fp8_tile == block_size * pack_size * pack_size);
// So many blocks share an operand's maximum. Each block that writes a tile reads all their results.
constexpr int64_t most_searchers = 2 * block_size;

// Rounds to nearest and saturates, as Rounder does, in a third of its instructions.
struct Fp8Encoder {
  float largest, least_normal, to_fp32_bias;
  int dropped_bits;

  explicit Fp8Encoder(const Format& f)
      : largest(float(largest_finite(f))),
        least_normal(float(smallest_normal(f))),
        to_fp32_bias(math::power_of_two<float>(exponent_bias(f) - math::bias<float>)),
        dropped_bits(math::fraction_bits<float> - f.grid.fraction_bits) {}

  __device__ __forceinline__ uint32_t operator()(float x) const {
    const float size = std::fmin(std::fabs(x), largest);
    // The shifter's last place is the format's step at this size, so the addition does the
    // rounding.
    const uint32_t binade = math::to_bits(std::fmax(size, least_normal)) & 0x7f800000U;
    const auto shifter = math::from_bits<float>(binade + (uint32_t(dropped_bits) << 23));
    const float nearest = (size + shifter) - shifter;
    return math::to_bits(nearest * to_fp32_bias) >> dropped_bits | (math::to_bits(x) >> 24 & 0x80);
  }
};

struct Fp8Job {
  Slot in;
  int64_t rows = 0, columns = 0, row_stride = 0;
  element::BlockScale<float> scale_of{e4m3};
  Fp8Encoder encode{e4m3};
  float remembered = 0;
  float *searched = nullptr, *scale = nullptr, *maximum = nullptr, *same_maximum = nullptr;
  Slot straight, transposed;
  int64_t straight_stride = 0, transposed_stride = 0;
  // Its blocks in each of the two launches. A job that is not in use comes after all blocks.
  uint32_t first_searcher = UINT32_MAX, searchers = 0, first_tile = UINT32_MAX, tiles = 0,
           tiles_across = 0;
};

struct Fp8Jobs {
  Fp8Job of[most_fp8_operands];

  __device__ __forceinline__ const Fp8Job& owner(uint32_t Fp8Job::* first) const {
    int job = 0;
#pragma unroll
    for (int i = 1; i < most_fp8_operands; ++i) job += blockIdx.x >= of[i].*first ? 1 : 0;
    return of[job];
  }
};

// A warp's squares lie 4 across and 8 down, so that it reads and writes whole sectors either way.
struct Square {
  int64_t row, column;
  Fetched<pack_size> raw[pack_size];

  __device__ __forceinline__ Square(const Fp8Job& job, uint32_t tile) {
    const unsigned warp = threadIdx.x / warp_size, lane = threadIdx.x % warp_size;
    row = int64_t{tile / job.tiles_across} * fp8_tile + (warp / 4 * 8 + lane / 4) * pack_size;
    column = int64_t{tile % job.tiles_across} * fp8_tile + (warp % 4 * 4 + lane % 4) * pack_size;
#pragma unroll
    for (int i = 0; i < pack_size; ++i) {
      raw[i] = row + i < job.rows && column < job.columns
                   ? fetch<pack_size>(job.in, (row + i) * job.row_stride + column)
                   : Fetched<pack_size>{};
    }
  }
};

// The bits of a magnitude order as it does, and a NaN's are the largest of all.
using WarpTops = uint32_t[block_size / warp_size];

__device__ __forceinline__ float largest_in_block(uint32_t top) {
#pragma unroll
  for (int mask = warp_size / 2; mask > 0; mask /= 2) top = std::max(top, exchange(top, mask));
  auto& warps = shared_memory<WarpTops>();
  if (threadIdx.x % warp_size == 0) warps[threadIdx.x / warp_size] = top;
  __syncthreads();
#pragma unroll
  for (const uint32_t other : warps) top = std::max(top, other);
  return math::from_bits<float>(top);
}

__global__ void find_fp8_maxima(const __grid_constant__ Fp8Jobs jobs) {
  const Fp8Job& job = jobs.owner(&Fp8Job::first_searcher);
  const uint32_t searcher = blockIdx.x - job.first_searcher;
  uint32_t top = 0;
#pragma unroll 1
  for (uint32_t tile = searcher; tile < job.tiles; tile += job.searchers) {
    const Square square(job, tile);
#pragma unroll
    for (int i = 0; i < pack_size; ++i) {
      const Pack<float, pack_size> x = decode<float>(job.in, square.raw[i]);
#pragma unroll
      for (int j = 0; j < pack_size; ++j) top = std::max(top, math::to_bits(x[j]) & 0x7fffffffU);
    }
  }
  const float maximum = largest_in_block(top);
  if (threadIdx.x == 0) job.searched[searcher] = maximum;
}

__global__ void write_fp8(const __grid_constant__ Fp8Jobs jobs) {
  const Fp8Job& job = jobs.owner(&Fp8Job::first_tile);
  // From the last tile back, since those are the ones that the cache still holds.
  const uint32_t tile = job.tiles - 1 - (blockIdx.x - job.first_tile);
  const Square square(job, tile);

  uint32_t top = 0;
  for (uint32_t i = threadIdx.x; i < job.searchers; i += block_size)
    top = std::max(top, math::to_bits(job.searched[i]));
  const float maximum = largest_in_block(top);
  const float scale =
      job.scale_of(job.remembered > 0 && math::is_finite(maximum) ? job.remembered : maximum,
                   job.scale_of.outer(0));
  if (tile == 0 && threadIdx.x == 0) {
    *job.scale = scale;
    *job.maximum = maximum;
    if (job.same_maximum != nullptr) *job.same_maximum = maximum;
  }
  if (square.column >= job.columns) return;

  uint64_t columns[pack_size] = {};
#pragma unroll
  for (int i = 0; i < pack_size; ++i) {
    const Pack<float, pack_size> x = decode<float>(job.in, square.raw[i]);
    uint64_t row = 0;
#pragma unroll
    for (int j = 0; j < pack_size; ++j) {
      const uint64_t code = job.encode(scale > 0 ? x[j] / scale : 0);
      row |= code << 8 * j;
      columns[j] |= code << 8 * i;
    }
    if (job.straight && square.row + i < job.rows)
      *job.straight.at<uint64_t, uint8_t>((square.row + i) * job.straight_stride + square.column) =
          row;
  }
  // Past the last row, these are the zeros that fill k up.
  if (!job.transposed || square.row >= divide_up(job.rows, 16) * 16) return;
#pragma unroll
  for (int j = 0; j < pack_size; ++j) {
    *job.transposed.at<uint64_t, uint8_t>((square.column + j) * job.transposed_stride +
                                          square.row) = columns[j];
  }
}

}  // namespace

void round_to_fp8(Stream& stream, std::span<const Fp8Operand> operands) {
  const Scratch searched(stream, operands.size() * most_searchers * sizeof(float));
  Fp8Jobs jobs;
  uint32_t searchers = 0, tiles = 0;
  for (size_t i = 0; i < operands.size(); ++i) {
    const Fp8Operand& x = operands[i];
    const auto across = uint32_t(divide_up(x.in.columns, fp8_tile));
    const auto own = uint32_t(divide_up(x.in.rows, fp8_tile) * across);
    jobs.of[i] = {.in = x.in.array,
                  .rows = x.in.rows,
                  .columns = x.in.columns,
                  .row_stride = x.in.row_stride,
                  .scale_of = element::BlockScale<float>(x.format),
                  .encode = Fp8Encoder(x.format),
                  .remembered = float(x.remembered),
                  .searched = searched.data<float>() + i * most_searchers,
                  .scale = x.scale,
                  .maximum = x.maxima[0],
                  .same_maximum = x.maxima[1],
                  .straight = x.straight.array,
                  .transposed = x.transposed.array,
                  .straight_stride = x.straight.row_stride,
                  .transposed_stride = x.transposed.row_stride,
                  .first_searcher = searchers,
                  .searchers = std::min(own, uint32_t{most_searchers}),
                  .first_tile = tiles,
                  .tiles = own,
                  .tiles_across = across};
    searchers += jobs.of[i].searchers;
    tiles += own;
  }
  launch<find_fp8_maxima>(stream, searchers, block_size, sizeof(WarpTops), jobs);
  launch<write_fp8>(stream, tiles, block_size, sizeof(WarpTops), jobs);
}

}  // namespace guardbit::detail::cuda
