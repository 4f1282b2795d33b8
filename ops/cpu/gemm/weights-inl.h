// How decoding reads W: a row for each lane, 16 bytes at a time. Each output's sum runs along a
// row, so the bytes are transposed in registers, and only then widened. Highway includes this once
// for each instruction set.

#if defined(GUARDBIT_OPS_CPU_GEMM_WEIGHTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GUARDBIT_OPS_CPU_GEMM_WEIGHTS_INL_H
#undef GUARDBIT_OPS_CPU_GEMM_WEIGHTS_INL_H
#else
#define GUARDBIT_OPS_CPU_GEMM_WEIGHTS_INL_H
#endif

#include <atomic>
#include <optional>
#include <vector>

#include "engine/formats/packed_row.h"
#include "engine/idle.h"
#include "ops/cpu/gemm/words-inl.h"

#if HWY_TARGET != HWY_SCALAR

HWY_BEFORE_NAMESPACE();
namespace guardbit::detail::HWY_NAMESPACE {

/// Element `place` of each word of fp32, bf16 or fp16.
template <Storage Stored>
HWY_INLINE FloatVector element_of(WordVector word, int place) {
  if constexpr (Stored == Storage::f32) {
    return hn::BitCast(Floats(), word);
  } else if constexpr (Stored == Storage::bf16) {
    return hn::BitCast(
        Floats(), place == 0 ? hn::ShiftLeft<16>(word) : hn::And(word, hn::Set(Words(), -0x10000)));
  } else {
    const hn::Repartition<uint16_t, Words> d;
    const auto both = hn::BitCast(d, word);
    const auto own = place == 0 ? hn::ConcatEven(d, both, both) : hn::ConcatOdd(d, both, both);
    return hn::PromoteTo(Floats(),
                         hn::BitCast(hn::Rebind<hwy::float16_t, Floats>(), hn::LowerHalf(own)));
  }
}

/// Into the first cache, which reads memory a tenth faster than `fetch` does.
HWY_INLINE void fetch_near(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address));  // NOLINT(*-no-int-to-ptr)
}

/// Fetches the rows that come next in the order of their bytes, at the pace at which these are
/// read. Memory then sees one stream, and not a short one for each lane.
struct Ahead {
  uintptr_t next, end;

  template <int Lines>
  HWY_INLINE void fetch_lines() {
    if (next >= end) return;
#pragma GCC unroll 8
    for (int line = 0; line < Lines; ++line) fetch_near(next + uintptr_t{64} * line);
    next += uintptr_t{64} * Lines;
  }

  /// For bytes that take no time to read, such as scales.
  HWY_INLINE void fetch_bytes(int64_t count) {
    for (const uintptr_t last = std::min(end, next + count); next < last; next += 64)
      fetch_near(next);
  }
};

/// The right operand of a product with one row, where each of its columns is a row in memory.
class Weights {
 public:
  explicit Weights(const Matrix& b) : b_(b) {
    if (b.array.format.storage == Storage::packed) layout.emplace(b.array.format, b.rows);
    pitch = layout ? layout->bytes : b.column_stride * element_bytes(b.array.format);
    scale_count = layout ? std::max<int64_t>(layout->blocks, 1) : 1;
  }

  const char* row(int64_t j) const { return static_cast<const char*>(b_.array.data) + j * pitch; }
  const char* codes(int64_t j) const { return row(j) + (layout ? layout->codes_at : 0); }

  /// The floats that `load_scales` may write.
  int64_t scales_room() const { return (scale_count + 8) * lanes<float>; }

  /// Those of the rows from j on, a vector for each block.
  void load_scales(int64_t j, float* to) const {
    if (!layout) {
      for (int r = 0; b_.scales != nullptr && r < lanes<float>; ++r)
        to[r] = plain_nan(b_.scales[j + r]);
      return;
    }
    const Grid grid = scale_format(b_.array.format).grid;
    if (layout->blocks > 0 && grid == fp32.grid) return transpose_scales<Storage::f32>(j, to);
    if (layout->blocks > 0 && grid == fp16.grid) return transpose_scales<Storage::f16>(j, to);
    for (int r = 0; r < lanes<float>; ++r) {
      for (int64_t t = 0; t < scale_count; ++t)
        to[t * lanes<float> + r] = layout->scale(reinterpret_cast<const uint8_t*>(row(j + r)), t);
    }
  }

  std::optional<element::PackedRow> layout;
  int64_t pitch, scale_count;

 private:
  // It may read on into the row's codes.
  template <Storage Stored>
  void transpose_scales(int64_t j, float* to) const {
    constexpr int per_word = Stored == Storage::f32 ? 1 : 2;
    WordVector words[4];
    transpose_words(row(j), pitch, words);
    const FloatVector outer = hn::BitCast(Floats(), words[0]);
    for (int64_t at = sizeof(float); at < layout->zero_points_at; at += 16) {
      transpose_words(row(j) + at, pitch, words);
#pragma GCC unroll 8
      for (int i = 0; i < 4 * per_word; ++i, to += lanes<float>)
        hn::StoreU(hn::Mul(element_of<Stored>(words[i / per_word], i % per_word), outer), Floats(),
                   to);
    }
  }

  const Matrix& b_;
};

/// Calls work(first, end, ahead) on pieces of W's rows, whole groups of `height` but for the last.
/// Two threads take a stretch of pieces from its two ends. So each reads one long stream, and both
/// finish together, however unevenly memory serves them.
template <class Work>
void for_pieces(const Weights& w, int64_t rows, int64_t height, const Work& work) {
  constexpr int64_t least_bytes = 16 << 10;
  const int64_t length = round_up(ceil_div(least_bytes, std::max<int64_t>(w.pitch, 1)), height);
  const int64_t pieces = ceil_div(rows, length);
  const int64_t tasks = std::min<int64_t>(pieces, thread_count()), stretches = ceil_div(tasks, 2);
  struct alignas(64) Claimed {
    std::atomic<int64_t> count = 0;
  };
  std::vector<Claimed> claimed(stretches);
  const auto bytes_of = [&](int64_t piece) {
    const auto at = [&](int64_t row) {
      return uintptr_t(w.row(std::clamp<int64_t>(row, 0, rows)));
    };
    return Ahead{at(piece * length), at((piece + 1) * length)};
  };
  parallel_for(tasks, 1, [&](int64_t task, int64_t) HWY_ATTR {
    const int64_t begin = pieces * (task / 2 * 2) / tasks;
    const int64_t end = pieces * std::min(tasks, task / 2 * 2 + 2) / tasks;
    const int64_t step = task % 2 == 0 ? -1 : 1, start = step > 0 ? begin : end - 1;
    std::atomic<int64_t>& count = claimed[task / 2].count;
    for (int64_t piece = start; count++ < end - begin; piece += step) {
      if (piece == start) bytes_of(piece).fetch_bytes(length * w.pitch);
      Ahead ahead = bytes_of(piece + step);
      work(piece * length, std::min(rows, (piece + 1) * length), ahead);
    }
    // Layers lie in the order of their use, and this thread is likely to start on the next one.
    if (step > 0 && end == pieces) fetch_when_idle(w.row(rows));
  });
}

}  // namespace guardbit::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
#endif
