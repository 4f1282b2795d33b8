// The kernels of scaled and stochastic rounding.

#include "ops/cpu/targets.h"

#include "engine/formats/scale_math.h"
#include "ops/cpu/kernels-inl.h"

HWY_BEFORE_NAMESPACE();
namespace guardbit::detail::HWY_NAMESPACE {
namespace {

// Short rows that lie end to end, in whole blocks, are quicker to take as one long row.
Blocks end_to_end(Blocks b) {
  if (b.height > 1 || b.row_stride != b.columns || b.columns % b.width != 0) return b;
  b.row_stride = b.columns *= b.rows;
  b.rows = 1;
  return b;
}

// Calls `work(block row, first column, columns)` on stretches of whole blocks, in parallel.
template <class Work>
void for_stretches(const Blocks& b, const Work& work) {
  const int64_t span = std::min(b.columns, round_up(b.height > 256 ? 256 : 2048, b.width));
  const int64_t stretches = ceil_div(b.columns, span);
  parallel_for(b.down() * stretches, rows_per_task(span * b.height),
               [&](int64_t begin, int64_t end) HWY_ATTR {
                 for (int64_t task = begin; task < end; ++task) {
                   const int64_t column = task % stretches * span;
                   work(task / stretches, column, std::min(span, b.columns - column));
                 }
               });
}

// Magnitudes order as their bits do, with NaN on top, and a maximum of integers vectorises.
template <class T>
using Magnitude = std::make_signed_t<math::Bits<T>>;

template <class T>
void largest_of_runs(const Magnitude<T>* sizes, int64_t count, int64_t run, T* maxima) {
  const hn::ScalableTag<Magnitude<T>> d;
  for (int64_t begin = 0; begin < count; begin += run) {
    const int64_t end = std::min(count, begin + run);
    auto tops = hn::Zero(d);
    int64_t j = begin;
    for (; j + lanes<T> <= end; j += lanes<T>) tops = hn::Max(tops, hn::LoadU(d, sizes + j));
    Magnitude<T> top = hn::GetLane(hn::MaxOfLanes(d, tops));
    for (; j < end; ++j) top = std::max(top, sizes[j]);
    *maxima++ = math::from_bits<T>(top);
  }
}

template <class T>
void block_maxima_as(const Blocks& b, Counted counted, T* maxima) {
  for_stretches(b, [&](int64_t block_row, int64_t column, int64_t count) HWY_ATTR {
    const Scratch<T> buffer(count);
    const Scratch<Magnitude<T>> scratch(count);
    Magnitude<T>* const sizes = scratch;
    std::fill_n(sizes, count, 0);
    const T limit = T(counted.below), sign = T(counted.sign);
    for (int64_t i = block_row * b.height; i < std::min(b.rows, (block_row + 1) * b.height); ++i) {
      const T* x = read<T>(b.array + (i * b.row_stride + column), count, buffer);
#pragma omp simd
      for (int64_t j = 0; j < count; ++j) {
        const T size = std::fabs(x[j]);
        const auto bits =
            Magnitude<T>(math::to_bits((size >= limit) | (x[j] * sign < 0) ? T(0) : size));
        sizes[j] = sizes[j] > bits ? sizes[j] : bits;
      }
    }
    T* const out = maxima + block_row * b.across() + column / b.width;
    b.width == 1 ? void(memcpy(out, sizes, count * sizeof(T)))
                 : largest_of_runs<T>(sizes, count, b.width, out);
  });
}

template <class T, class Round>
void quantise_strip(const RoundBlocks& r, const Round round, const T* x, const T* scales,
                    const T* zero_points, int64_t count, uint32_t first, T* out) {
  const Seed seed = r.seed;
  // NOLINTNEXTLINE(bugprone-branch-clone): it does not look inside an OpenMP loop.
  if (is_stochastic(r.format)) {
#pragma omp simd
    for (int32_t j = 0; j < int32_t(count); ++j) {
      out[j] = element::quantise(round, x[j], scales[j], zero_points[j], seed.noise(first + j));
    }
  } else {
#pragma omp simd
    for (int64_t j = 0; j < count; ++j)
      out[j] = element::quantise(round, x[j], scales[j], zero_points[j]);
  }
  if (r.codes) return;
#pragma omp simd
  for (int64_t j = 0; j < count; ++j) out[j] *= scales[j];
}

template <class T>
void store(const T* values, int64_t count, Array to) {
  if (to.format.storage != Storage::i8) return write(values, count, to);
  auto* codes = static_cast<int8_t*>(to.data);
#pragma omp simd
  for (int64_t j = 0; j < count; ++j) codes[j] = int8_t(int32_t(values[j]));
}

template <class T, class Round>
void round_blocks_with(const RoundBlocks& r, const Round& round) {
  const Blocks b = r.dropped_columns != nullptr ? r.in : end_to_end(r.in);
  const int64_t strips = ceil_div(b.columns, strip), across = b.across();
  const int64_t grain = rows_per_task(std::min(strip, b.columns));
  parallel_for(b.rows * strips, grain, [&](int64_t begin, int64_t end) HWY_ATTR {
    T buffer[strip], scales[strip + lanes<T>], zero_points[strip + lanes<T>], results[strip];
    if constexpr (element::takes_zero_point<Round, T>) std::fill_n(zero_points, strip, T(0));
    const auto round_strip = [&](int64_t i, int64_t column, int64_t count) HWY_ATTR {
      const int64_t at = i * b.columns + column;
      const auto first = uint32_t(r.split.whole(r.first + at));
      const T* x = read<T>(b.array + (i * b.row_stride + column), count, buffer);
      T* const out = staging<T>(r.out + at, results);
      if (r.scales == nullptr) {
        round_values(x, count, r.format, out, r.seed, first);
      } else {
        spread_scales(r.scales + i / b.height * across, b.width, column, count, scales);
        if (r.zero_points != nullptr)
          spread_scales(r.zero_points + i / b.height * across, b.width, column, count, zero_points);
        quantise_strip(r, round, x, scales, zero_points, count, first, out);
      }
      for (int64_t j = 0; r.dropped_columns != nullptr && j < count; ++j) {
        out[j] = r.dropped_columns[column + j] != 0 ? 0 : out[j];
      }
      store(out, count, r.out + at);
    };
    for (int64_t piece = begin; piece < end; ++piece) {
      const int64_t i = piece / strips, last = std::min((piece % strips + 1) * strip, b.columns);
      for (int64_t column = piece % strips * strip, count = 0; column < last; column += count) {
        count = r.split.adjoining(r.first + i * b.columns + column, last - column);
        round_strip(i, column, count);
      }
    }
  });
}

template <class T>
void round_blocks_as(const RoundBlocks& r) {
  element::with_rounder<T>(r.format,
                           [&](const auto& round) HWY_ATTR { round_blocks_with<T>(r, round); });
}

// (a, b) -> (a + b, a - b) for two runs.
template <class T>
void butterfly(T* a, T* b, int64_t count) {
#pragma omp simd
  for (int64_t j = 0; j < count; ++j) {
    const T x = a[j], y = b[j];
    a[j] = x + y;
    b[j] = x - y;
  }
}

template <class T>
void hadamard_as(const Blocks& b, T* out) {
  const bool down = b.height > 1;
  const int64_t length = down ? b.height : b.width, pitch = b.across() * b.width;
  std::vector<T> factors(length);
  for (int64_t i = 0; i < length; ++i) factors[i] = element::hadamard_factor<T>(length, i);
  for_stretches(b, [&](int64_t block_row, int64_t column, int64_t count) HWY_ATTR {
    T* const corner = out + block_row * b.height * pitch + column;
    const int64_t padded = round_up(count, b.width);
    for (int64_t r = 0; r < b.height; ++r) {
      const int64_t i = block_row * b.height + r, given = i < b.rows ? count : 0;
      T* const row = corner + r * pitch;
      if (given > 0) decode(b.array + (i * b.row_stride + column), given, row);
      std::fill(row + given, row + padded, T(0));
      if (const T factor = factors[r]; down) {
#pragma omp simd
        for (int64_t j = 0; j < padded; ++j) row[j] *= factor;
      } else {
        for (int64_t j = 0; j < padded; ++j) row[j] *= factors[j & (length - 1)];
      }
    }
    for (int64_t distance = 1; distance < length; distance *= 2) {
      for (int64_t i = 0; down && i < length; ++i) {
        if ((i & distance) == 0)
          butterfly(corner + i * pitch, corner + (i + distance) * pitch, count);
      }
      for (int64_t j = 0; !down && j < padded; j += 2 * distance) {
        butterfly(corner + j, corner + j + distance, distance);
      }
    }
  });
}

}  // namespace

template <class T>
void round_values(const T* from, int64_t count, const Format& format, T* to, Seed seed,
                  int64_t first) {
  if (!is_stochastic(format)) return round_values(from, count, format, to);
  element::with_rounder<T>(format, [=, start = uint32_t(first)](const auto round) HWY_ATTR {
#pragma omp simd
    for (int32_t j = 0; j < int32_t(count); ++j) to[j] = round(from[j], seed.noise(start + j));
  });
}
template void round_values(const float*, int64_t, const Format&, float*, Seed, int64_t);
template void round_values(const double*, int64_t, const Format&, double*, Seed, int64_t);

void block_maxima(const Blocks& in, Counted counted, Array maxima) {
  any_fp64({maxima}) ? block_maxima_as(end_to_end(in), counted, static_cast<double*>(maxima.data))
                     : block_maxima_as(end_to_end(in), counted, static_cast<float*>(maxima.data));
}

void round_blocks(const RoundBlocks& r) {
  any_fp64({r.in.array, r.out}) ? round_blocks_as<double>(r) : round_blocks_as<float>(r);
}

void hadamard(const Blocks& in, Array out) {
  any_fp64({out}) ? hadamard_as(in, static_cast<double*>(out.data))
                  : hadamard_as(in, static_cast<float*>(out.data));
}

}  // namespace guardbit::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
