// bf16 operands for AVX-512's dot instruction. It adds a word's two products to a lane as two FMAs
// would, high half first, but takes subnormals for zero. So it is used only where none can arise.

#include "ops/cpu/targets.h"

#include "ops/cpu/kernels-inl.h"

HWY_BEFORE_NAMESPACE();
namespace guardbit::detail::HWY_NAMESPACE {
namespace {

// Any other order of the two additions, or one rounding for both, gives 1 + 2^-22.
[[maybe_unused]] bool adds_high_half_first() {
  const hn::ScalableTag<float> d;
  const float terms[] = {0x1p-24F, 0x1p-23F}, ones[] = {1, 1};
  float a = 0, b = 0;
  pair_up<1>(terms, 2, &a);
  pair_up<1>(ones, 2, &b);
  auto sum = hn::Set(d, 1);
  add_pair(d, sum, hn::Set(d, a), hn::Set(d, b));
  return hn::GetLane(sum) == 1 + 0x1p-23F;
}

}  // namespace

bool multiplies_pairs() {
#if HWY_TARGET == HWY_AVX3
  // Intel's cores take longer over the instruction than over its two FMAs.
  static const bool usable =
      __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512bf16") && adds_high_half_first();
  return usable;
#else
  return has_pairs;
#endif
}

template <int Width>
float pair_up(const float* from, int64_t rows, float* to) {
  // Less one, so that a zero wraps around and is passed over.
  uint32_t least = math::to_bits(math::infinity<float>) - 1;
#pragma omp simd reduction(min : least)
  for (int64_t i = 0; i < rows * Width; ++i) {
    least = std::min(least, (math::to_bits(from[i]) & 0x7fffffffU) - 1);
  }
  const auto word = [](float high, float low) {
    return math::from_bits<float>((math::to_bits(high) & 0xffff0000U) | math::to_bits(low) >> 16);
  };
  if constexpr (Width == 1) {
#pragma omp simd
    for (int64_t p = 0; p < rows / 2; ++p) to[p] = word(from[2 * p], from[2 * p + 1]);
  } else {
    for (; rows > 0; rows -= 2, from += 2 * int64_t{Width}, to += Width) {
#pragma omp simd
      for (int j = 0; j < Width; ++j) to[j] = word(from[j], from[Width + j]);
    }
  }
  return math::from_bits<float>(least + 1);
}

template float pair_up<1>(const float*, int64_t, float*);
template float pair_up<tile_rows>(const float*, int64_t, float*);
template float pair_up<panel<float>>(const float*, int64_t, float*);

// The exponents then add up to -112 or more. With 7 fraction bits in each factor, every product and
// every sum is a multiple of 2^-126, and so is normal or zero.
bool stays_normal(float least_a, float least_b) {
  return std::min(least_a, least_b) >= 0x1p-126F && double(least_a) * least_b >= 0x1p-111;
}

}  // namespace guardbit::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
