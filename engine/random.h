#pragma once

#include <cstdint>
#include <string_view>

#include "engine/math.h"

namespace guardbit {

/// A counter-based generator: a number is a function of the key and an index, so it does not
/// depend on which thread, rank or device draws it, nor on what was drawn before.
struct Seed {
  uint64_t key = 0;
  /// Changes `noise` and nothing else, so that stochastic rounding can be varied alone.
  uint64_t rounding_key = 0;

  GUARDBIT_HOST_DEVICE uint64_t bits(uint64_t index) const {
    return mix(key + (index + 1) * 0x9e3779b97f4a7c15U);
  }

  /// An independent generator for a step, a module or a purpose.
  GUARDBIT_HOST_DEVICE Seed with(uint64_t label) const {
    return {mix(bits(label) ^ key), rounding_key};
  }
  Seed with(std::string_view label) const {
    Seed seed = with(label.size());
    for (const char letter : label) seed = seed.with(uint64_t{uint8_t(letter)});
    return seed;
  }
  /// The same generator, with other numbers for stochastic rounding unless `label` is 0.
  Seed with_rounding(uint64_t label) const { return {key, rounding_key ^ mix(label)}; }

  /// 32 bits for stochastic rounding, from the Murmur3 finaliser, whose narrow products vectorise.
  /// They repeat after 2^32 indices.
  GUARDBIT_HOST_DEVICE uint32_t noise(uint64_t index) const {
    const uint64_t both = key ^ rounding_key;
    uint32_t z = uint32_t(index) * 0x9e3779b9U + uint32_t(both);
    z = (z ^ (z >> 16)) * 0x85ebca6bU + uint32_t(both >> 32);
    z = (z ^ (z >> 13)) * 0xc2b2ae35U;
    return z ^ (z >> 16);
  }

  /// In [0, 1).
  GUARDBIT_HOST_DEVICE double uniform(uint64_t index) const {
    return double(int64_t(bits(index) >> 11)) * 0x1p-53;
  }

  /// Mean 0 and deviation 1.
  GUARDBIT_HOST_DEVICE double normal(uint64_t index) const {
    double even = uniform(index & ~uint64_t{1});
    double odd = uniform(index | 1);
    to_normal(even, odd, 1);
    return index % 2 == 0 ? even : odd;
  }

  /// The Box-Muller transform, from two uniform numbers to two normal ones.
  GUARDBIT_HOST_DEVICE static void to_normal(double& a, double& b, double deviation) {
    const double radius = deviation * std::sqrt(-2 * math::log(1 - a));
    const math::Rotation direction = math::rotation(b);
    a = radius * direction.cos;
    b = radius * direction.sin;
  }

 private:
  // The SplitMix64 finaliser.
  GUARDBIT_HOST_DEVICE static uint64_t mix(uint64_t z) {
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9U;
    z = (z ^ (z >> 27)) * 0x94d049bb133111ebU;
    return z ^ (z >> 31);
  }
};

}  // namespace guardbit
