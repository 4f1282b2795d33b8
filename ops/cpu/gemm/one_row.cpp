// Decoding: x W' for one x, with the chains of FMAs that the general kernel has.

#include "ops/cpu/targets.h"

#include <bit>

#include "ops/cpu/gemm/weights-inl.h"

HWY_BEFORE_NAMESPACE();
namespace guardbit::detail::HWY_NAMESPACE {
namespace {

#if HWY_TARGET != HWY_SCALAR

// Narrow weights arrive faster than one chain of FMAs can take them, so two vectors take turns.
constexpr int vectors = 2;
constexpr int64_t height = int64_t{vectors} * lanes<float>;

// What one call sums: `height` outputs from `column` on, over the terms [first, end).
struct Part {
  const Weights& w;
  const float *x, *levels;
  int64_t column, first, end;
  // A term's block is its index shifted by this.
  int block_shift;
};

HWY_INLINE FloatVector look_up(const float* levels, WordVector low_four_bits) {
  const Floats f;
#if HWY_TARGET == HWY_AVX3
  return FloatVector{_mm512_permutexvar_ps(low_four_bits.raw, hn::LoadU(f, levels).raw)};
#elif HWY_TARGET == HWY_AVX2
  const auto among = [&](int first) HWY_ATTR {
    return _mm256_permutevar8x32_ps(hn::LoadU(f, levels + first).raw, low_four_bits.raw);
  };
  const FloatVector is_upper = hn::BitCast(f, hn::ShiftLeft<28>(low_four_bits));
  return FloatVector{_mm256_blendv_ps(among(0), among(8), is_upper.raw)};
#else
  return hn::GatherIndex(f, levels, hn::And(low_four_bits, hn::Set(Words(), 15)));
#endif
}

// Element `place` of each word, scaled and rounded as `read_run` or `unpack` would give it.
template <Storage Stored, Storage Rounded>
HWY_INLINE FloatVector weight_of(WordVector word, int place, const float* levels,
                                 const float* scales) {
  const Floats f;
  if constexpr (Stored != Storage::i8 && Stored != Storage::packed) {
    return element_of<Stored>(word, place);
  } else {
    const FloatVector code =
        Stored == Storage::packed
            ? look_up(levels, hn::ShiftRightSame(word, 4 * (place ^ 1)))
            : hn::ConvertTo(f, hn::ShiftRight<24>(hn::ShiftLeftSame(word, 24 - 8 * place)));
    const FloatVector value = hn::Mul(code, hn::LoadU(f, scales));
    if constexpr (Rounded == Storage::f16)
      return hn::PromoteTo(f, hn::DemoteTo(hn::Rebind<hwy::float16_t, Floats>(), value));
    return Rounded == Storage::bf16 ? nearest_bf16(f, value) : value;
  }
}

// Writes each chunk's sums, with `pitch` between chunks.
template <Storage Stored, Storage Rounded = Storage::f32>
void sum_chunks(const Part& part, Ahead& shared, float* to, int64_t pitch) {
  constexpr int per_word = Stored == Storage::packed ? 8 : 4 / element_bytes({.storage = Stored});
  const Floats f;
  const Weights& w = part.w;
  const int64_t room = w.scales_room(), apart = w.pitch;
  const Scratch<float> scales(vectors * room);
  for (int v = 0; per_word >= 4 && v < vectors; ++v)
    w.load_scales(part.column + v * lanes<float>, scales + v * room);
  Ahead ahead = shared;
  if (w.layout) ahead.fetch_bytes(height * w.layout->codes_at);
  const float *const x = part.x, *const levels = part.levels;
  const char* row = w.codes(part.column) + part.first / per_word * 4;
  for (int64_t p = part.first; p < part.end; to += pitch) {
    FloatVector sums[vectors] = {hn::Zero(f), hn::Zero(f)};
    for (const int64_t end = std::min(p + k_chunk, part.end); p < end;
         p += 4 * per_word, row += 16) {
      ahead.fetch_lines<height / 4>();
      WordVector words[vectors][4];
      transpose_words(row, apart, words[0]);
      transpose_words(row + lanes<float> * apart, apart, words[1]);
#pragma GCC unroll 32
      for (int i = 0; i < 4 * per_word; ++i) {
        const FloatVector factor = hn::Set(f, x[p + i]);
        const float* const own = scales + ((p + i / 16 * 16) >> part.block_shift) * lanes<float>;
#pragma GCC unroll 2
        for (int v = 0; v < vectors; ++v) {
          add_product(f, sums[v], factor,
                      weight_of<Stored, Rounded>(words[v][i / per_word], i % per_word, levels,
                                                 own + v * room));
        }
      }
    }
    hn::StoreU(sums[0], f, to);
    hn::StoreU(sums[1], f, to + lanes<float>);
  }
  shared = ahead;
}

using Kernel = void (*)(const Part&, Ahead&, float*, int64_t);

template <Storage Stored>
Kernel kernel_rounding_to(const Format& format) {
  if (format == bf16) return sum_chunks<Stored, Storage::bf16>;
  if (format == fp16) return sum_chunks<Stored, Storage::f16>;
  return format == fp32 ? sum_chunks<Stored> : nullptr;
}

Kernel kernel_for(const Product& p, const Weights& w) {
  const Format& stored = p.b.array.format;
  if (!has_consecutive_rows(p.a) || p.b.columns < height) return nullptr;
  if (const auto& layout = w.layout) {
    const bool fits = layout->code_bits == 4 && !stored.scaling.zero_point && p.b.rows % 32 == 0 &&
                      (layout->blocks == 0 ||
                       (layout->block >= 16 && std::has_single_bit(uint64_t(layout->block))));
    return fits ? kernel_rounding_to<Storage::packed>(p.b_format) : nullptr;
  }
  if (has_consecutive_rows(p.b) || p.b.rows * element_bytes(stored) % 16 != 0) return nullptr;
  if (stored == int8 && p.b.scales != nullptr) return kernel_rounding_to<Storage::i8>(p.b_format);
  if (!holds(p.b_format, stored)) return nullptr;
  if (stored == bf16) return sum_chunks<Storage::bf16>;
  if (stored == fp16) return sum_chunks<Storage::f16>;
  return stored == fp32 ? sum_chunks<Storage::f32> : nullptr;
}

void run(const Gemm& g, const Weights& w, Kernel kernel) {
  const Product& p = g.main;
  const int64_t k = p.a.columns, n = g.out.columns;
  const int64_t groups = ceil_div(n, height), chunks = ceil_div(k, k_chunk),
                pitch = groups * height;
  const Scratch<float> buffer(k), totals(pitch), sums(chunks * pitch);
  const float* const x = read_run<float>(p.a, 0, 0, k, p.a_format, buffer);
  if (g.extra.a) gemm({.main = g.extra, .out = {{totals, fp32}, 1, n, n}});
  std::optional<element::PackedLevels> levels;
  if (w.layout) levels.emplace(p.b.array.format, *w.layout);
  const int block_shift = w.scale_count > 1 ? std::countr_zero(uint64_t(w.layout->block)) : 62;

  const auto sum = [&](int64_t begin, int64_t end, int64_t first, int64_t last,
                       Ahead& ahead) HWY_ATTR {
    for (int64_t group = begin; group < end; ++group) {
      // A short last group starts early, and so does some outputs twice.
      const int64_t column = std::min(group * height, n - height), early = group * height - column;
      float* const to = sums + first / k_chunk * pitch + group * height;
      kernel({w, x, levels ? levels->of_code : nullptr, column, first, last, block_shift}, ahead,
             to, pitch);
      for (int64_t c = 0; early > 0 && c < ceil_div(last - first, k_chunk); ++c)
        std::copy(to + c * pitch + early, to + c * pitch + height, to + c * pitch);
    }
  };
  const auto add_up = [&](int64_t begin, int64_t end) HWY_ATTR {
    for (int64_t c = 0; c < chunks; ++c) {
      for (int64_t j = begin * height; j < end * height; j += lanes<float>) {
        add_chunk(Floats(), hn::LoadU(Floats(), sums + c * pitch + j), float(p.scale),
                  c == 0 && !g.extra.a, totals + j);
      }
    }
    const int64_t column = begin * height;
    finish<float>(g, {0, 1, column, std::min(n, end * height) - column}, totals + column, pitch);
  };

  if (groups >= thread_count() || chunks == 1) {
    return for_pieces(w, n, height, [&](int64_t first, int64_t end, Ahead& ahead) HWY_ATTR {
      sum(first / height, ceil_div(end, height), 0, k, ahead);
      add_up(first / height, ceil_div(end, height));
    });
  }
  // With too few outputs for the threads, each chunk of k is a task of its own.
  parallel_for(groups * chunks, 1, [&](int64_t task, int64_t) HWY_ATTR {
    const int64_t first = task % chunks * k_chunk;
    Ahead none{};
    sum(task / chunks, task / chunks + 1, first, std::min(k, first + k_chunk), none);
  });
  add_up(0, groups);
}

#endif

}  // namespace

bool multiply_one_row([[maybe_unused]] const Gemm& g) {
#if HWY_TARGET != HWY_SCALAR
  if (g.out.rows != 1 || g.start) return false;
  const Weights w(g.main.b);
  if (const Kernel kernel = kernel_for(g.main, w)) return run(g, w, kernel), true;
#endif
  return false;
}

}  // namespace guardbit::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
