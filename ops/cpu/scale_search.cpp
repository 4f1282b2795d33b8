// The kernel that gives each block its scale, and searches for a better one.

#include "ops/cpu/targets.h"

#include <numeric>

#include "engine/formats/scale_math.h"
#include "ops/cpu/kernels-inl.h"

HWY_BEFORE_NAMESPACE();
namespace guardbit::detail::HWY_NAMESPACE {
namespace {

// Some neighbouring blocks, laid out so that a vector lane adds up one line. A line is a column of
// a block, or all of a block that is one row high. Zeros fill up the lines that are short.
template <class T>
class Lines {
 public:
  Lines(const Blocks& b, int64_t first, int64_t blocks)
      : each_(b.height == 1 ? 1 : b.width),
        length_(b.height == 1 ? b.width : b.height),
        blocks_(blocks),
        count_(blocks * each_),
        x_(length_ * count_),
        lengths_(count_),
        spread_(3 * (count_ + lanes<T>)) {
    if (b.rows % b.height != 0 || b.columns % b.width != 0)
      std::fill_n(+x_, length_ * count_, T(0));
    std::fill_n(+lengths_, count_, 0);
    const Scratch<T> buffer(b.columns);
    // Each pass takes the blocks that lie side by side.
    for (int64_t done = 0, together = 0; done < blocks; done += together) {
      const int64_t top = (first + done) / b.across() * b.height,
                    left = (first + done) % b.across();
      together = std::min(blocks - done, b.across() - left);
      const int64_t rows = std::min(b.height, b.rows - top);
      const int64_t columns = std::min(together * b.width, b.columns - left * b.width);
      const Array corner = b.array + (top * b.row_stride + left * b.width);
      if (b.height > 1) {
        for (int64_t i = 0; i < rows; ++i)
          decode<T>(corner + i * b.row_stride, columns, x_ + i * count_ + done * each_);
        std::fill_n(lengths_ + done * each_, columns, int32_t(rows));
        continue;
      }
      const T* const row = read<T>(corner, columns, buffer);
      for (int64_t k = 0; k < together; ++k) {
        const int64_t length = lengths_[done + k] = std::min(b.width, columns - k * b.width);
        const T* const from = row + k * b.width;
        T* const to = x_ + done + k;
#pragma GCC unroll 8
        for (int64_t j = 0, pitch = count_; j < length; ++j) to[j * pitch] = from[j];
      }
    }
  }

  // Each block's sum of element::squared_error.
  template <class Round>
  void errors(const Round round, const float* scales, const float* zero_points, T* totals) const {
    const int64_t count = count_, pitch = count + lanes<T>;
    T *const inverse = spread_, *const zero = inverse + pitch,
             *const sums = each_ == 1 ? totals : zero + pitch;
    spread_scales(scales, each_, 0, count, inverse);
    zero_points != nullptr ? spread_scales(zero_points, each_, 0, count, zero)
                           : void(std::fill_n(zero, count, T(0)));
#pragma omp simd
    for (int64_t j = 0; j < count; ++j) inverse[j] = 1 / inverse[j], sums[j] = 0;
    const int32_t* const lengths = lengths_;
    const int32_t shortest = *std::min_element(lengths, lengths + count);
    int32_t i = 0;
    // Four terms at a time, so that the sum and the scale stay in registers between them.
    for (; i + 4 <= shortest; i += 4) {
      const T* const x = x_ + i * count;
#pragma omp simd
      for (int64_t j = 0; j < count; ++j) {
        const auto error = [&](int row) HWY_ATTR __attribute__((always_inline)) {
          return element::squared_error(round, x[row * count + j], inverse[j], zero[j]);
        };
        sums[j] = sums[j] + error(0) + error(1) + error(2) + error(3);
      }
    }
    for (; i < length_; ++i) {
      const T* const x = x_ + i * count;
#pragma omp simd
      for (int64_t j = 0; j < count; ++j) {
        const T error = element::squared_error(round, x[j], inverse[j], zero[j]);
        sums[j] += i < lengths[j] ? error : T(0);
      }
    }
    for (int64_t k = 0; each_ > 1 && k < blocks_; ++k)
      totals[k] = std::accumulate(sums + k * each_, sums + (k + 1) * each_, T(0));
  }

 private:
  int64_t each_, length_, blocks_, count_;
  Scratch<T> x_;
  Scratch<int32_t> lengths_;
  Scratch<T> spread_;
};

// The most blocks that are scaled in one go. A power of two would put a line in one cache set.
constexpr int64_t block_group = 112;

// choice ? a : b. Written so, it would become a masked store, which is slow on AMD's cores.
template <class T>
HWY_INLINE T blend(bool choice, T a, T b) {
  const auto mask = math::Bits<T>{0} - math::Bits<T>{choice};
  return math::from_bits<T>((math::to_bits(a) & mask) | (math::to_bits(b) & ~mask));
}

// For the blocks from `first` on, which come with their maxima and outer scales.
template <class T>
void search_scales(const ScaleBlocks& s, const element::BlockScale<T> scale_of, int64_t first,
                   int64_t count, T* maxima, const float* outers) {
  const Lines<T> lines(s.in, first, count);
  float* const scales = s.scales + first;
  T least[block_group], errors[block_group];
  float tried[block_group];
  const auto measure = [&](const float* with, T* to) HWY_ATTR {
    element::with_rounder<T>(s.format, [&](const auto& round) HWY_ATTR {
      lines.errors(round, with, s.zero_points != nullptr ? s.zero_points + first : nullptr, to);
    });
  };
  measure(scales, least);
  const auto trials = element::Trials::of(s.format.scaling.search);
  T failed = 0;
  for (const T factor : std::span(trials.factors, trials.count)) {
    // A trial that has just failed for every block would only fail again.
    if (factor == failed) continue;
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) tried[i] = scale_of(maxima[i] * factor, outers[i]);
    measure(tried, errors);
    int32_t winners = 0;
#pragma omp simd reduction(+ : winners)
    for (int64_t i = 0; i < count; ++i) {
      const bool wins = element::errs_less<T>(errors[i], tried[i], least[i], scales[i]);
      maxima[i] = blend(wins, maxima[i] * factor, maxima[i]);
      least[i] = blend(wins, errors[i], least[i]);
      scales[i] = blend(wins, tried[i], scales[i]);
      winners += wins ? 1 : 0;
    }
    failed = winners == 0 ? factor : 0;
  }
}

template <class T>
void block_scales_as(const ScaleBlocks& s) {
  const element::BlockScale<T> shared(s.format);
  const Blocks& b = s.in;
  const auto *const largest = static_cast<const T*>(s.maxima.data),
                    *const depths = static_cast<const T*>(s.depths.data),
                    *const overall = static_cast<const T*>(s.overall.data);
  for (int64_t i = 0; i < (s.by_rows ? b.down() : 1); ++i)
    s.outers[i] = shared.outer(overall != nullptr ? float(overall[i]) : 0);

  // A search takes few enough blocks at a time for their elements to stay in cache.
  const bool searches = s.format.scaling.search != Search::none;
  const int64_t fewest = b.height > 1 && b.width > 1 ? 1 : 2 * lanes<float>;
  const int64_t group = searches
                            ? std::clamp(4096 / (b.height * b.width) / 16 * 16, fewest, block_group)
                            : block_group;
  parallel_for(b.down() * b.across(), searches ? 4 * group : task_size,
               [&](int64_t begin, int64_t end) HWY_ATTR {
                 const element::BlockScale<T> scale_of = shared;
                 const T remembered = T(s.remembered);
                 T maxima[block_group];
                 float outers[block_group];
                 std::fill_n(outers, block_group, s.outers[0]);
                 for (int64_t first = begin; first < end; first += group) {
                   const int64_t count = std::min(group, end - first);
                   float* const scales = s.scales + first;
                   std::copy_n(largest + first, count, maxima);
                   for (int64_t i = 0; depths != nullptr && i < count; ++i)
                     maxima[i] += depths[first + i];
                   for (int64_t i = 0; s.by_rows && i < count; ++i)
                     outers[i] = s.outers[(first + i) / b.across()];
#pragma omp simd
                   for (int64_t i = 0; i < count; ++i) {
                     const bool is_delayed = (remembered > 0) & math::is_finite(maxima[i]);
                     scales[i] = scale_of(is_delayed ? remembered : maxima[i], outers[i]);
                   }
                   for (int64_t i = 0; depths != nullptr && i < count; ++i)
                     s.zero_points[first + i] = scale_of.zero_point(depths[first + i], scales[i]);
                   if (searches) search_scales(s, scale_of, first, count, maxima, outers);
                 }
               });
}

}  // namespace

void block_scales(const ScaleBlocks& s) {
  any_fp64({s.maxima}) ? block_scales_as<double>(s) : block_scales_as<float>(s);
}

}  // namespace guardbit::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
