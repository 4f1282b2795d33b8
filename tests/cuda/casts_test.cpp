// NVIDIA's headers convert on the host as its GPUs do, so they are the oracle for our casts.

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <catch2/catch.hpp>

#include "engine/formats/rounding.h"
#include "engine/random.h"

using namespace guardbit;

namespace {

bool same(float a, float b) {
  return std::isnan(a) ? std::isnan(b) : math::to_bits(a) == math::to_bits(b);
}

template <class Nvidia, class Raw>
void compare_casts(const Format& format, uint16_t (*encode)(float), float (*decode)(uint16_t)) {
  const auto theirs = [](uint32_t code) { return float(Nvidia(Raw{uint16_t(code)})); };
  const Rounder<float> round_float(format);
  const Rounder<double> round_double(format);
  int wrong = 0;
  const auto check_float = [&](float x) {
    const auto expected = float(Nvidia(x));
    wrong += !same(theirs(encode(x)), expected) + !same(round_float(x), expected);
  };

  for (uint32_t code = 0; code < 0x10000; ++code) {
    const float value = theirs(code);
    wrong += !same(decode(uint16_t(code)), value);
    check_float(value);
    check_float(math::from_bits<float>(uint32_t(Seed{3}.bits(code))));
    // The tie above this code, and its neighbours. Past the largest code it is where overflow
    // starts.
    const double step = std::isinf(theirs(code + 1)) ? double{value} - theirs(code - 1)
                                                     : double{theirs(code + 1)} - value;
    const double tie = value + step / 2;
    for (const float toward : {0.0F, float(tie), 2 * float(tie)}) {
      check_float(std::nextafter(float(tie), toward));
      // A double this near the tie would become the tie if it went through a float.
      const double near = std::nextafter(tie, double{toward});
      wrong += !same(float(round_double(near)), float(Nvidia(near)));
    }
  }
  CHECK(wrong == 0);
}

}  // namespace

TEST_CASE("fp16 casts match NVIDIA's at every code, tie and neighbour of a tie") {
  compare_casts<__half, __half_raw>(
      fp16, [](float x) { return encode_fp16(x); }, [](uint16_t c) { return decode_fp16(c); });
}

TEST_CASE("bf16 casts match NVIDIA's at every code, tie and neighbour of a tie") {
  compare_casts<__nv_bfloat16, __nv_bfloat16_raw>(
      bf16, [](float x) { return encode_bf16(x); }, [](uint16_t c) { return decode_bf16(c); });
}
