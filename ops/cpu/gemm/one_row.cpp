// Decoding, x W' for one x. Each output's chain runs along a row of W, so eight rows are turned
// over in registers, 32-bit word by word, and only then widened.

#include "ops/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/gemm/one_row.cpp"
#include <hwy/foreach_target.h>

#include "ops/cpu/kernels-inl.h"

HWY_BEFORE_NAMESPACE();
namespace guardbit::detail::HWY_NAMESPACE {
namespace {

#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3

// It works on `Groups` times eight rows of W at once.
template <int Groups>
class OneRow {
 public:
  static bool run(const Gemm& g) {
    const Kernel main = kernel_for(g.main), extra = g.extra.a ? kernel_for(g.extra) : nullptr;
    if (main == nullptr || (g.extra.a && extra == nullptr)) return false;
    const int64_t k = g.main.a.columns, n = g.out.columns;
    const int64_t extra_k = extra != nullptr ? g.extra.a.columns : 0;
    const Scratch<float> buffer(k + extra_k);
    const auto row_of = [](const Product& p, float* room) HWY_ATTR {
      return read_run<float>(p.a, 0, 0, p.a.columns, p.a_format, room);
    };
    const float* const x = row_of(g.main, buffer);
    const float* const low = extra != nullptr ? row_of(g.extra, buffer + k) : nullptr;

    // Long tasks, since nothing fetches the first lines of one ahead of time.
    const int64_t share = std::min<int64_t>(ceil_div(n, thread_count()), 1024);
    const int64_t grain = round_up(std::max(share, rows_per_task(k)), height);
    parallel_for(n, grain, [&](int64_t begin, int64_t end) HWY_ATTR {
      const Scratch<float> sums(grain);
      const auto outputs = [&](int64_t first, int64_t apart) HWY_ATTR {
        float totals[height];
        if (extra != nullptr) extra(g.extra, low, first, apart, true, totals);
        main(g.main, x, first, apart, extra == nullptr, totals);
        for (int64_t r = 0; r < height; ++r) {
          if (const int64_t j = first + r * apart; j >= begin) sums[j - begin] = totals[r];
        }
      };
      // Each lane goes through a stretch of its own, so that memory sees long streams. An odd
      // length keeps them out of each other's cache sets.
      const int64_t whole = (end - begin) / height, stretch = whole > 0 ? (whole - 1) | 1 : 0;
      for (int64_t j = 0; j < stretch; ++j) outputs(begin + j, stretch);
      // A short last group starts early, and so does some outputs twice.
      for (int64_t j = begin + stretch * height; j < end; j += height) {
        outputs(std::min(j, end - height), 1);
      }
      finish<float>(g, {0, 1, begin, end - begin}, sums, grain);
    });
    return true;
  }

 private:
  static constexpr int64_t height = 8 * int64_t{Groups};
  using Floats = hn::FixedTag<float, 8>;
  using Words = hn::FixedTag<int32_t, 8>;
  using V = hn::Vec<Floats>;
  using W = hn::Vec<Words>;
  using Kernel = void (*)(const Product&, const float* x, int64_t column, int64_t apart, bool first,
                          float* totals);

  // Whether nothing in `widen` can overflow or become subnormal.
  static bool are_moderate(const float* scales, int64_t count) {
    int all = 1;
#pragma omp simd reduction(& : all)
    for (int64_t i = 0; i < count; ++i) {
      all &= int(scales[i] == 0) | (int(scales[i] > 0x1p-100F) & int(scales[i] < 0x1p100F));
    }
    return all != 0;
  }

  static Kernel kernel_for(const Product& p) {
    const Format& stored = p.b.array.format;
    if (!has_consecutive_rows(p.a) || has_consecutive_rows(p.b) || p.b.columns < height ||
        p.b.rows * element_bytes(stored) % 16 != 0) {
      return nullptr;
    }
    if (stored == int8 && p.b.scales != nullptr) {
      if (!are_moderate(p.b.scales, p.b.columns)) return nullptr;
      if (p.b_format == bf16) return multiply_rows<Storage::i8, Storage::bf16>;
      if (p.b_format == fp16) return multiply_rows<Storage::i8, Storage::f16>;
      return p.b_format == fp32 ? multiply_rows<Storage::i8> : nullptr;
    }
    if (!holds(p.b_format, stored)) return nullptr;
    if (stored == bf16) return multiply_rows<Storage::bf16>;
    if (stored == fp16) return multiply_rows<Storage::f16>;
    return stored == fp32 ? multiply_rows<Storage::f32> : nullptr;
  }

  // words[w] gets word w of the 16 bytes at each of eight rows.
  static HWY_INLINE void turn(const char* rows, int64_t pitch, W* words) {
    const Words d;
    const hn::Half<Words> half;
    const auto pair = [&](int r) HWY_ATTR {
      return hn::Combine(d,
                         hn::LoadU(half, reinterpret_cast<const int32_t*>(rows + (r + 4) * pitch)),
                         hn::LoadU(half, reinterpret_cast<const int32_t*>(rows + r * pitch)));
    };
    const W x0 = pair(0), x1 = pair(1), x2 = pair(2), x3 = pair(3);
    const W even_low = hn::InterleaveLower(d, x0, x2), even_high = hn::InterleaveUpper(d, x0, x2);
    const W odd_low = hn::InterleaveLower(d, x1, x3), odd_high = hn::InterleaveUpper(d, x1, x3);
    words[0] = hn::InterleaveLower(d, even_low, odd_low);
    words[1] = hn::InterleaveUpper(d, even_low, odd_low);
    words[2] = hn::InterleaveLower(d, even_high, odd_high);
    words[3] = hn::InterleaveUpper(d, even_high, odd_high);
  }

  // Element `place` of each word, as read_run would give it.
  template <Storage Stored, Storage Rounded>
  static HWY_INLINE V widen(W word, int place, const float* scales) {
    const Floats f;
    const Words d;
    if constexpr (Stored == Storage::f32) return hn::BitCast(f, word);
    if constexpr (Stored == Storage::bf16) {
      return hn::BitCast(f,
                         place == 0 ? hn::ShiftLeft<16>(word) : hn::And(word, hn::Set(d, -65536)));
    }
    if constexpr (Stored == Storage::f16) {
      // The even halves to the lower 128 bits, and the odd ones to the upper.
      const __m256i order = _mm256_broadcastsi128_si256(
          _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
      const __m256i both = _mm256_permute4x64_epi64(_mm256_shuffle_epi8(word.raw, order), 0xd8);
      return V{_mm256_cvtph_ps(place == 0 ? _mm256_castsi256_si128(both)
                                          : _mm256_extracti128_si256(both, 1))};
    }
    // Each word's byte to its top, with zeros below it. The scales make up for the 2^24.
    const W bytes = hn::Add(hn::ShiftLeft<26>(hn::And(hn::Iota(d, 0), hn::Set(d, 3))),
                            hn::Set(d, place << 24 | 0x808080));
    const W code{_mm256_shuffle_epi8(word.raw, bytes.raw)};
    const V value = hn::Mul(hn::ConvertTo(f, code), hn::LoadU(f, scales));
    if constexpr (Rounded == Storage::f16) {
      return V{_mm256_cvtph_ps(_mm256_cvtps_ph(value.raw, _MM_FROUND_TO_NEAREST_INT))};
    }
    if constexpr (Rounded == Storage::bf16) {
      // Veltkamp's splitting keeps the top 8 bits, to nearest even.
      const V spread = hn::Mul(value, hn::Set(f, 65537));
      return hn::Add(hn::Sub(value, spread), spread);
    }
    return value;
  }

  template <Storage Stored, Storage Rounded = Storage::f32>
  static void multiply_rows(const Product& product, const float* x, int64_t column, int64_t apart,
                            bool first, float* totals) {
    constexpr int bytes = Stored == Storage::f32 ? 4 : Stored == Storage::i8 ? 1 : 2;
    const Floats f;
    const Matrix& b = product.b;
    const int64_t pitch = apart * b.column_stride * bytes;
    const char* row = static_cast<const char*>(b.at(0, column).data);
    float scales[height];
    for (int r = 0; Stored == Storage::i8 && r < height; ++r)
      scales[r] = b.scales[column + r * apart] * 0x1p-24F;
    for (int64_t p = 0; p < b.rows; p += k_chunk) {
      V sums[Groups];
#pragma GCC unroll 2
      for (V& sum : sums) sum = hn::Zero(f);
      for (const float* const end = x + std::min(k_chunk, b.rows - p); x != end; x += 16 / bytes) {
        const char* rows = row;
        // Four steps use up a line of each row, so each step asks for a quarter of the rows' next.
        const char* ahead = row + 256 + uintptr_t(row) / 16 % 4 * pitch;
        W words[Groups][4];
#pragma GCC unroll 2
        for (W* group : words) {
          __builtin_prefetch(ahead), __builtin_prefetch(ahead + 4 * pitch);
          turn(rows, pitch, group);
          pin(rows += 8 * pitch), pin(ahead += 8 * pitch);
        }
#pragma GCC unroll 16
        for (int i = 0; i < 16 / bytes; ++i) {
          const V factor = hn::Set(f, x[i]);
#pragma GCC unroll 2
          for (int group = 0; group < Groups; ++group) {
            const W word = words[group][i * bytes / 4];
            add_product(f, sums[group], factor,
                        widen<Stored, Rounded>(word, i % (4 / bytes), scales + 8 * group));
          }
        }
        row += 16;
      }
#pragma GCC unroll 2
      for (int group = 0; group < Groups; ++group) {
        add_chunk(f, sums[group], float(product.scale), first && p == 0, totals + 8 * group);
      }
    }
  }
};

#endif

}  // namespace

bool multiply_one_row([[maybe_unused]] const Gemm& g) {
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
  if (g.out.rows != 1 || g.start) return false;
  // Narrow weights arrive faster than one chain of FMAs can take them.
  return element_bytes(g.main.b.array.format) < 4 ? OneRow<2>::run(g) : OneRow<1>::run(g);
#else
  return false;
#endif
}

}  // namespace guardbit::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
