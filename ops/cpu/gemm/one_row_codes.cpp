// Decoding in integers: one row of codes times a packed W, with the block sums of integer_gemm.cpp.

#include "ops/cpu/targets.h"

#include "ops/cpu/gemm/weights-inl.h"
#include "ops/kernels/sums.h"

HWY_BEFORE_NAMESPACE();
namespace guardbit::detail::HWY_NAMESPACE {
namespace {

#if HWY_TARGET != HWY_SCALAR

// W's codes have `Bits` bits and count up from the least, so they have no sign. A word of them may
// hold more than one instruction multiplies. It is then taken in `parts`, each by a shift and a
// mask, and x's codes are laid out to match.
template <class Packing, int Bits>
class OneRowCodes {
 public:
  OneRowCodes(const Gemm& g, const Weights& w)
      : g_(g),
        w_(w),
        blocks_(g.main.a.columns / integer_block),
        x_(g.main.a.columns),
        starts_(blocks_),
        x_scales_(blocks_) {
    const auto* __restrict from = static_cast<const int8_t*>(g.main.a.array.data);
    Code* __restrict to = x_;
    const int32_t least = element::least_code(g.main.b.array.format);
    for (int64_t t = 0; t < blocks_; ++t, from += integer_block, to += integer_block) {
      int32_t sum = 0;
#pragma omp simd reduction(+ : sum)
      for (int p = 0; p < integer_block; ++p) sum += from[p];
      starts_[t] = least * sum;
      x_scales_[t] = *scales_for_term(g.main.a_scales, t * integer_block).data;
#pragma GCC unroll 32
      for (int p = 0; p < integer_block; ++p) to[p] = Code(from[term_at(p)]);
    }
  }

  void run() const {
    const int64_t n = g_.out.columns;
    const Scratch<float> extra(g_.extra.a ? n : 0);
    Product unscaled = g_.extra;
    unscaled.scale = 1;
    if (unscaled.a) gemm({.main = unscaled, .out = {{extra, fp32}, 1, n, n}});
    for_pieces(w_, n, height, [&](int64_t first, int64_t end, Ahead& ahead) HWY_ATTR {
      const int64_t count = end - first;
      const Scratch<float> room(count + height), scales(w_.scales_room());
      float* const totals = room + height;
      for (int64_t j = 0; j < count; j += height) {
        // A short last group starts early, and so does some outputs twice.
        const int64_t start = std::min(j, count - height);
        ahead.fetch_bytes(height * w_.layout->codes_at);
        w_.load_scales(first + start, scales);
        hn::StoreU(sum_blocks(w_.codes(first + start), scales, ahead), Floats(), totals + start);
      }
      for (int64_t j = 0; unscaled.a && j < count; ++j)
        totals[j] += float(g_.extra.scale) * extra[first + j];
      finish<float>(g_, {0, 1, first, count}, totals, count);
    });
  }

 private:
  using Code = typename Packing::Code;
  static constexpr int64_t height = lanes<float>;
  static constexpr int per_word = 4 / sizeof(Code), parts = 32 / per_word / Bits;

  // The term whose code meets the p-th of `x_`. Of two in a byte, the first is the high half.
  static constexpr int term_at(int p) {
    const int word = p / (per_word * parts), part = p / per_word % parts, place = p % per_word;
    return (word * per_word * parts + place * parts + part) ^ (Bits == 4 ? 1 : 0);
  }

  HWY_INLINE FloatVector sum_blocks(const char* row, const float* scales, Ahead& ahead) const {
    const Words d;
    const Floats f;
    const WordVector mask =
        hn::Set(d, ((1 << Bits) - 1) * (per_word == 4 ? 0x01010101U : 0x10001U));
    const int64_t pitch = w_.pitch, per_scale = ceil_div(w_.layout->block, integer_block);
    const Code* x = x_;
    FloatVector total = hn::Zero(f);
    for (int64_t t = 0, left = per_scale; t < blocks_; ++t) {
      WordVector sum = hn::Set(d, starts_[t]);
#pragma GCC unroll 2
      for (int piece = 0; piece < integer_block * Bits / 128; ++piece, row += 16) {
        ahead.fetch_lines<height / 4>();
        WordVector words[4];
        transpose_words(row, pitch, words);
#pragma GCC unroll 16
        for (int i = 0; i < 4 * parts; ++i, x += per_word) {
          const WordVector shifted = hn::ShiftRightSame(words[i / parts], i % parts * Bits);
          int32_t factor = 0;
          memcpy(&factor, x, sizeof factor);
          Packing::add(parts > 1 ? hn::And(shifted, mask) : shifted, hn::Set(d, factor), sum);
        }
      }
      const FloatVector term = hn::Mul(hn::ConvertTo(f, sum), hn::Set(f, x_scales_[t]));
      total = fused(f, term, hn::LoadU(f, scales), total);
      if (--left == 0) left = per_scale, scales += height;
    }
    return total;
  }

  const Gemm& g_;
  const Weights& w_;
  int64_t blocks_;
  Scratch<Code> x_;
  Scratch<int32_t> starts_;  // What each block's sum starts from, to give W's codes their sign.
  Scratch<float> x_scales_;
};

#endif

}  // namespace

bool multiply_one_row_of_codes([[maybe_unused]] const Gemm& g) {
#if HWY_TARGET != HWY_SCALAR
  const Product& p = g.main;
  if (p.a.column_stride != 1 || p.a.columns % integer_block != 0 || g.out.columns < lanes<float> ||
      p.scale != 1) {
    return false;
  }
  const Weights w(p.b);
  with_packing([&]<class Packing>(Packing) HWY_ATTR {
    code_bits(p.b.array.format) <= 4 ? OneRowCodes<Packing, 4>(g, w).run()
                                     : OneRowCodes<Packing, 8>(g, w).run();
  });
  return true;
#else
  return false;
#endif
}

}  // namespace guardbit::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
