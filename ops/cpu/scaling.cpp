// The kernels of scaled and stochastic rounding.

#include "ops/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/scaling.cpp"
#include <hwy/foreach_target.h>

#include <numeric>

#include "engine/formats/scale_math.h"
#include "ops/cpu/kernels-inl.h"

HWY_BEFORE_NAMESPACE();
namespace guardbit::detail::HWY_NAMESPACE {
namespace {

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
void block_maxima_as(const Blocks& b, T ignored, T* maxima) {
  for_stretches(b, [&](int64_t block_row, int64_t column, int64_t count) HWY_ATTR {
    const Scratch<T> buffer(count);
    const Scratch<Magnitude<T>> scratch(count);
    Magnitude<T>* const sizes = scratch;
    std::fill_n(sizes, count, 0);
    const T limit = ignored;
    for (int64_t i = block_row * b.height; i < std::min(b.rows, (block_row + 1) * b.height); ++i) {
      const T* x = read<T>(b.array + (i * b.row_stride + column), count, buffer);
#pragma omp simd
      for (int64_t j = 0; j < count; ++j) {
        const T size = std::fabs(x[j]);
        const auto bits = Magnitude<T>(math::to_bits(size >= limit ? T(0) : size));
        sizes[j] = sizes[j] > bits ? sizes[j] : bits;
      }
    }
    T* const out = maxima + block_row * b.across() + column / b.width;
    b.width == 1 ? void(memcpy(out, sizes, count * sizeof(T)))
                 : largest_of_runs<T>(sizes, count, b.width, out);
  });
}

// The scale of each of `count` elements from `column` on. `to` has room for a vector more.
template <class T>
void spread_scales(const float* scales, int64_t width, int64_t column, int64_t count, T* to) {
  if (width == 1) return decode<T>({const_cast<float*>(scales + column), fp32}, count, to);
  const hn::ScalableTag<T> d;
  for (int64_t j = 0, block = column / width; j < count; ++block) {
    const auto scale = hn::Set(d, T(scales[block]));
    const int64_t end = std::min(count, (block + 1) * width - column);
    for (; j < end; j += lanes<T>) hn::StoreU(scale, d, to + j);
    j = end;
  }
}

// Gives each block its second scale where that has the smaller error.
template <class T>
void choose_scales(const Blocks& b, const Format& format, const float* seconds, float* scales) {
  for_stretches(b, [&](int64_t block_row, int64_t column, int64_t count) HWY_ATTR {
    const Rounder<T> round(format);
    const int64_t pitch = count + lanes<T>, at = block_row * b.across();
    const Scratch<T> room(4 * pitch);
    T *const first = room, *const second = first + pitch, *const saved = second + pitch;
    spread_scales(scales + at, b.width, column, count, first);
    spread_scales(seconds + at, b.width, column, count, second);
    std::fill_n(saved, count, T(0));
    for (int64_t i = block_row * b.height; i < std::min(b.rows, (block_row + 1) * b.height); ++i) {
      const T* x = read<T>(b.array + (i * b.row_stride + column), count, saved + pitch);
#pragma omp simd
      for (int64_t j = 0; j < count; ++j)
        saved[j] += element::error_saved(round, x[j], first[j], second[j]);
    }
    for (int64_t j = 0, block = at + column / b.width; j < count; j += b.width, ++block) {
      const T total = std::accumulate(saved + j, saved + std::min(count, j + b.width), T(0));
      scales[block] = total > 0 ? seconds[block] : scales[block];
    }
  });
}

template <class T>
void block_scales_as(const Blocks& b, const Format& format, const T* maxima, const T* overall,
                     float* scales) {
  const int64_t count = b.down() * b.across();
  const auto find = [&](T factor, float* to) HWY_ATTR {
    parallel_for(count, task_size, [=](int64_t begin, int64_t end) HWY_ATTR {
      const element::BlockScale<T> scale_of(format, overall != nullptr ? float(*overall) : 0);
#pragma omp simd
      for (int64_t i = begin; i < end; ++i) to[i] = scale_of(factor * maxima[i]);
    });
  };
  find(1, scales);
  if (!format.scaling.four_over_six) return;
  const Scratch<float> seconds(count);
  find(element::six_over_four, seconds);
  choose_scales<T>(b, format, seconds, scales);
}

template <class T, class Round>
void quantise_strip(const RoundBlocks& r, const Round round, const T* x, const T* scales,
                    int64_t count, uint32_t first, T* out) {
  const Seed seed = r.seed;
  // NOLINTNEXTLINE(bugprone-branch-clone): it does not look inside an OpenMP loop.
  if (is_stochastic(r.format)) {
#pragma omp simd
    for (int32_t j = 0; j < int32_t(count); ++j) {
      out[j] = element::quantise(round, x[j], scales[j], seed.noise(first + j));
    }
  } else {
#pragma omp simd
    for (int64_t j = 0; j < count; ++j) out[j] = element::quantise(round, x[j], scales[j]);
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

template <class T>
void round_blocks_as(const RoundBlocks& r) {
  const Blocks& b = r.in;
  const int64_t strips = ceil_div(b.columns, strip), across = b.across();
  const int64_t grain = rows_per_task(std::min(strip, b.columns));
  parallel_for(b.rows * strips, grain, [&](int64_t begin, int64_t end) HWY_ATTR {
    const Rounder<T> round(r.format);
    T buffer[strip], scales[strip + lanes<T>], results[strip];
    const auto round_strip = [&](int64_t i, int64_t column, int64_t count) HWY_ATTR {
      const int64_t at = i * b.columns + column;
      const auto first = uint32_t(r.split.whole(r.first + at));
      const T* x = read<T>(b.array + (i * b.row_stride + column), count, buffer);
      T* const out = staging<T>(r.out + at, results);
      if (r.scales == nullptr) {
        round_values(x, count, r.format, out, r.seed, first);
      } else {
        spread_scales(r.scales + i / b.height * across, b.width, column, count, scales);
        r.format.grid.levels != nullptr
            ? quantise_strip(r, element::LevelRounder<T>(r.format), x, scales, count, first, out)
            : quantise_strip(r, round, x, scales, count, first, out);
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

template <class T>
void unpack_as(Array packed, int64_t rows, int64_t columns, Array out) {
  const Format& format = packed.format;
  const element::PackedRow layout(format, columns);
  // What each byte holds: one value or two.
  const int64_t each = 8 / layout.code_bits;
  std::array<std::array<T, 2>, 256> table{};
  for (uint32_t byte = 0; byte < 256; ++byte) {
    table[byte] = {layout.value(format, each == 1 ? byte : byte >> 4),
                   layout.value(format, byte & 15)};
  }
  parallel_for(rows, rows_per_task(columns), [&](int64_t begin, int64_t end) HWY_ATTR {
    const Scratch<T> values(columns + 1), spread(columns + lanes<T>);
    const Scratch<float> scales(layout.blocks + 1);
    for (int64_t i = begin; i < end; ++i) {
      const uint8_t* row = static_cast<const uint8_t*>(packed.data) + i * layout.bytes;
      const uint8_t* codes = row + layout.codes_at;
      T* const x = values;
      for (int64_t j = 0; j < columns; j += each) memcpy(x + j, &table[*codes++], 2 * sizeof(T));
      for (int64_t k = 0; k * layout.block < columns; ++k) scales[k] = layout.scale(format, row, k);
      spread_scales<T>(scales, layout.block, 0, columns, spread);
      const T* const s = spread;
#pragma omp simd
      for (int64_t j = 0; j < columns; ++j) x[j] *= s[j];
      encode(x, columns, out + i * columns);
    }
  });
}

}  // namespace

template <class T>
void round_values(const T* from, int64_t count, const Format& format, T* to, Seed seed,
                  int64_t first) {
  if (!is_stochastic(format)) return round_values(from, count, format, to);
  const Rounder<T> round(format);
  const auto start = uint32_t(first);
#pragma omp simd
  for (int32_t j = 0; j < int32_t(count); ++j) to[j] = round(from[j], seed.noise(start + j));
}
template void round_values(const float*, int64_t, const Format&, float*, Seed, int64_t);
template void round_values(const double*, int64_t, const Format&, double*, Seed, int64_t);

void block_maxima(const Blocks& in, double ignored, Array maxima) {
  any_fp64({maxima}) ? block_maxima_as(in, ignored, static_cast<double*>(maxima.data))
                     : block_maxima_as(in, float(ignored), static_cast<float*>(maxima.data));
}

void block_scales(const Blocks& in, const Format& format, Array maxima, Array overall,
                  float* scales) {
  any_fp64({maxima}) ? block_scales_as(in, format, static_cast<const double*>(maxima.data),
                                       static_cast<const double*>(overall.data), scales)
                     : block_scales_as(in, format, static_cast<const float*>(maxima.data),
                                       static_cast<const float*>(overall.data), scales);
}

void round_blocks(const RoundBlocks& r) {
  any_fp64({r.in.array, r.out}) ? round_blocks_as<double>(r) : round_blocks_as<float>(r);
}

void hadamard(const Blocks& in, Array out) {
  any_fp64({out}) ? hadamard_as(in, static_cast<double*>(out.data))
                  : hadamard_as(in, static_cast<float*>(out.data));
}

void unpack(Array packed, int64_t rows, int64_t columns, Array out) {
  any_fp64({out}) ? unpack_as<double>(packed, rows, columns, out)
                  : unpack_as<float>(packed, rows, columns, out);
}

}  // namespace guardbit::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
