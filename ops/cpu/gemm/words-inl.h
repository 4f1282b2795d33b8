// For kernels that move narrow elements around as 32-bit words. Highway includes it once for each
// instruction set.

#if defined(GUARDBIT_OPS_CPU_GEMM_WORDS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GUARDBIT_OPS_CPU_GEMM_WORDS_INL_H
#undef GUARDBIT_OPS_CPU_GEMM_WORDS_INL_H
#else
#define GUARDBIT_OPS_CPU_GEMM_WORDS_INL_H
#endif

#include "ops/cpu/kernels-inl.h"

HWY_BEFORE_NAMESPACE();
namespace guardbit::detail::HWY_NAMESPACE {

using Floats = hn::ScalableTag<float>;
using Words = hn::ScalableTag<int32_t>;
using FloatVector = hn::Vec<Floats>;
using WordVector = hn::Vec<Words>;

#if HWY_TARGET != HWY_SCALAR
/// 16 bytes from each of several places that lie `apart`, side by side.
template <class D>
HWY_INLINE hn::Vec<D> load_pieces(D d, const char* first, int64_t apart) {
  if constexpr (hn::MaxLanes(D()) == 4) {
    return hn::LoadU(d, reinterpret_cast<const int32_t*>(first));
  } else {
    const hn::Half<D> half;
    const char* const middle = first + hn::MaxLanes(D()) / 8 * apart;
    return hn::Combine(d, load_pieces(half, middle, apart), load_pieces(half, first, apart));
  }
}
#endif

/// Transposes 16 bytes of a row for each lane: lane r of words[w] gets word w of row r.
HWY_INLINE void transpose_words(const void* rows, [[maybe_unused]] int64_t pitch,
                                WordVector* words) {
#if HWY_TARGET == HWY_SCALAR
  memcpy(static_cast<void*>(words), rows, 16);
#else
  const Words d;
  const auto* row = static_cast<const char*>(rows);
  WordVector x[4];
#pragma GCC unroll 4
  for (WordVector& each : x) each = load_pieces(d, row, 4 * pitch), pin(row += pitch);
  const WordVector even_low = hn::InterleaveLower(d, x[0], x[2]);
  const WordVector even_high = hn::InterleaveUpper(d, x[0], x[2]);
  const WordVector odd_low = hn::InterleaveLower(d, x[1], x[3]);
  const WordVector odd_high = hn::InterleaveUpper(d, x[1], x[3]);
  words[0] = hn::InterleaveLower(d, even_low, odd_low);
  words[1] = hn::InterleaveUpper(d, even_low, odd_low);
  words[2] = hn::InterleaveLower(d, even_high, odd_high);
  words[3] = hn::InterleaveUpper(d, even_high, odd_high);
#endif
}

// Two ways to multiply the codes in a word by those in another, and add the products to a lane.
// In `add`, the codes of `a` are at most 255 and not negative, or else `Code` has a sign.

#if HWY_TARGET != HWY_SCALAR
/// Two 16-bit codes a word. AVX2's instruction for bytes saturates, and avoiding that costs as
/// much.
struct Pairs {
  using Code = int16_t;

  static HWY_INLINE void add(WordVector a, WordVector b, WordVector& sum) {
    const hn::Repartition<Code, Words> codes;
    WordVector odd = hn::Zero(Words());
    const WordVector even = hn::ReorderWidenMulAccumulate(
        Words(), hn::BitCast(codes, a), hn::BitCast(codes, b), hn::Zero(Words()), odd);
    const WordVector products = hn::RearrangeToOddPlusEven(even, odd);
#if HWY_ARCH_X86
    // Left to itself, GCC puts off the additions until after all the products, and spills.
    asm("vpaddd %1, %0, %0" : "+v"(sum.raw) : "v"(products.raw));
#else
    sum = hn::Add(sum, products);
#endif
  }
};
#endif

#if HWY_TARGET != HWY_NEON
/// Four bytes a word, as VNNI takes them. Plain scalars use this layout too, and so every machine
/// tests it.
struct Quads {
  using Code = uint8_t;

  static HWY_INLINE void add(WordVector a, WordVector b, WordVector& sum) {
#if HWY_TARGET == HWY_AVX3
    asm("vpdpbusd %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
#elif HWY_TARGET == HWY_AVX2
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum.raw) : "x"(a.raw), "x"(b.raw));
#else
    for (int at = 0; at < 32; at += 8) sum.raw += uint8_t(a.raw >> at) * int8_t(b.raw >> at);
#endif
  }
};
#endif

/// Calls `work` with the faster of those that this CPU has. GUARDBIT_ISA=avx2 leaves out VNNI on a
/// CPU with AVX-512, so that it shows the speed of one without.
template <class Work>
HWY_INLINE void with_packing(const Work& work) {
#if HWY_TARGET == HWY_AVX3
  if (__builtin_cpu_supports("avx512vnni")) return work(Quads());
#elif HWY_TARGET == HWY_AVX2
  if (__builtin_cpu_supports("avxvnni") && !__builtin_cpu_supports("avx512f")) return work(Quads());
#endif
#if HWY_TARGET == HWY_SCALAR
  work(Quads());
#else
  work(Pairs());
#endif
}

}  // namespace guardbit::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
