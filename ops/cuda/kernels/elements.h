#pragma once

// How kernels read and write any format. The format is a run-time switch at each load and store, on
// which all threads agree, so a kernel is built three times in all: for 8 floats at a time, where
// alignment allows 16-byte accesses, for one float and for one double.

#include <algorithm>
#include <initializer_list>

#include "ops/cuda/kernels/hardware.h"
#include "ops/cuda/launches.h"

namespace guardbit::detail::cuda {

inline constexpr int warp_size = 32;
inline constexpr int block_size = 256;
inline constexpr int pack_size = 8;

/// The part of a Format that a kernel needs to round to it, to nearest or toward zero.
struct Precision {
  int8_t exponent_bits, fraction_bits;
  int16_t extra_bias;
  Specials specials;
  Rounding rounding;
  bool holds_float, holds_double;

  Precision(const Format& f = fp64)
      : exponent_bits(f.grid.exponent_bits),
        fraction_bits(f.grid.fraction_bits),
        extra_bias(f.grid.extra_bias),
        specials(f.grid.specials),
        rounding(f.rounding),
        holds_float(holds(f, fp32)),
        holds_double(holds(f, fp64)) {}

  template <class T>
  __device__ __forceinline__ Rounder<T> rounder() const {
    return Rounder<T>(
        Format{.grid = {exponent_bits, fraction_bits, specials, extra_bias}, .rounding = rounding});
  }
};

/// The part of an Array that a kernel needs.
struct Slot {
  char* data = nullptr;
  Storage storage = Storage::f32;
  Precision precision;
  bool simulated = false;

  Slot() = default;
  Slot(const Array& array)
      : data(static_cast<char*>(array.data)),
        storage(array.format.storage),
        precision(array.format),
        simulated(is_simulated(array.format)) {}

  __device__ __forceinline__ explicit operator bool() const { return data != nullptr; }

  template <class Word, class Element = Word>
  __device__ __forceinline__ Word* at(int64_t index) const {
    return reinterpret_cast<Word*>(data + index * int64_t{sizeof(Element)});
  }
};

template <class T, int N>
struct Pack {
  T values[N];
  __device__ __forceinline__ T& operator[](int i) { return values[i]; }
  __device__ __forceinline__ T operator[](int i) const { return values[i]; }
};

/// Elements as they were stored. Decoding waits for memory, so fetch every operand first.
template <int N>
struct Fetched {
  uint4 low, high;
};

template <int N>
__device__ __forceinline__ Fetched<N> fetch(const Slot& slot, int64_t index) {
  Fetched<N> raw{};
  if constexpr (N == pack_size) {
    const bool words = slot.storage == Storage::f32;
    const uint4* from = slot.at<uint4, uint16_t>(words ? 2 * index : index);
    raw.low = from[0];
    if (words) raw.high = from[1];
  } else if (slot.storage == Storage::f64) {
    const uint2 halves = *slot.at<uint2>(index);
    raw.low.x = halves.x;
    raw.low.y = halves.y;
  } else {
    raw.low.x =
        slot.storage == Storage::f32 ? *slot.at<uint32_t>(index) : *slot.at<uint16_t>(index);
  }
  return raw;
}

template <Storage S, class T, int N>
__device__ __forceinline__ void decode_pairs(const uint32_t (&words)[8], Pack<T, N>& x) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const float2 pair = decode_pair<S>(words[i / 2]);
    x[i] = i % 2 == 0 ? pair.x : pair.y;
  }
}

template <class T, int N>
__device__ __forceinline__ Pack<T, N> decode(const Slot& slot, const Fetched<N>& raw) {
  const uint32_t words[8] = {raw.low.x,  raw.low.y,  raw.low.z,  raw.low.w,
                             raw.high.x, raw.high.y, raw.high.z, raw.high.w};
  Pack<T, N> x;
  if (slot.storage == Storage::bf16) {
    decode_pairs<Storage::bf16>(words, x);
  } else if (slot.storage == Storage::f16) {
    decode_pairs<Storage::f16>(words, x);
  } else if (sizeof(T) == 8 && slot.storage == Storage::f64) {
    x[0] = T(math::from_bits<double>(words[0] | uint64_t{words[1]} << 32));
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) x[i] = math::from_bits<float>(words[i]);
  }
  return x;
}

template <class T, int N = 1>
__device__ __forceinline__ Pack<T, N> load(const Slot& slot, int64_t index) {
  return decode<T>(slot, fetch<N>(slot, index));
}

/// Also reads int8 codes, which share `scale` if there are scales.
template <class T, int N>
__device__ __forceinline__ Pack<T, N> load_scaled(const Slot& slot, int64_t index,
                                                  const float* scales, int64_t scale) {
  if (slot.storage != Storage::i8) return load<T, N>(slot, index);
  const uint64_t codes =
      N == pack_size ? *slot.at<uint64_t, uint8_t>(index) : *slot.at<uint8_t>(index);
  const T step = scales != nullptr ? scales[scale] : 1;
  Pack<T, N> x;
#pragma unroll
  for (int i = 0; i < N; ++i) x[i] = T(int8_t(codes >> (8 * i))) * step;
  return x;
}

template <class T, int N>
__device__ __forceinline__ void round_to(Precision precision, Pack<T, N>& x) {
  if (sizeof(T) == 8 ? precision.holds_double : precision.holds_float) return;
  const Rounder<T> round = precision.rounder<T>();
#pragma unroll
  for (int i = 0; i < N; ++i) x[i] = round(x[i]);
}

template <Storage S, class T, int N>
__device__ __forceinline__ void store_pairs(const Slot& slot, int64_t index, const Pack<T, N>& x) {
  if constexpr (N == pack_size) {
    *slot.at<uint4, uint16_t>(index) = {encode_pair<S>(x[0], x[1]), encode_pair<S>(x[2], x[3]),
                                        encode_pair<S>(x[4], x[5]), encode_pair<S>(x[6], x[7])};
  } else {
    *slot.at<uint16_t>(index) = uint16_t(encode_pair<S>(float(x[0]), 0));
  }
}

template <class T, int N>
__device__ __forceinline__ void store(const Slot& slot, int64_t index, Pack<T, N> x) {
  // A double that went to 16 bits through a float would round twice.
  if (sizeof(T) == 8 || slot.simulated) round_to(slot.precision, x);
  if (slot.storage == Storage::bf16) {
    store_pairs<Storage::bf16>(slot, index, x);
  } else if (slot.storage == Storage::f16) {
    store_pairs<Storage::f16>(slot, index, x);
  } else if constexpr (N == pack_size) {
    float4* to = slot.at<float4, float>(index);
    to[0] = {x[0], x[1], x[2], x[3]};
    to[1] = {x[4], x[5], x[6], x[7]};
  } else if (sizeof(T) == 8 && slot.storage == Storage::f64) {
    *slot.at<double>(index) = x[0];
  } else {
    *slot.at<float>(index) = float(x[0]);
  }
}

__device__ __forceinline__ int64_t thread_number() {
  return int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
}

/// Over each run of `Lanes` lanes. Every lane gets the same result.
template <int Lanes = warp_size, class T>
__device__ __forceinline__ T lane_sum(T x) {
#pragma unroll
  for (int mask = Lanes / 2; mask > 0; mask /= 2) x += exchange(x, mask);
  return x;
}

/// Passes over a NaN, as fmax does.
template <int Lanes = warp_size, class T>
__device__ __forceinline__ T lane_max(T x) {
#pragma unroll
  for (int mask = Lanes / 2; mask > 0; mask /= 2) x = std::fmax(x, exchange(x, mask));
  return x;
}

/// Where a running maximum starts. From minus infinity, the first difference could be NaN.
template <class T>
inline constexpr T lowest = std::numeric_limits<T>::lowest();

/// Names one of a kernel's three builds.
template <class T, int N>
struct Build {};

inline bool any_fp64(std::initializer_list<Array> arrays) {
  return std::any_of(arrays.begin(), arrays.end(),
                     [](const Array& a) { return a && a.format.storage == Storage::f64; });
}

/// Calls `visit` with a double if any array is fp64, and otherwise with a float.
template <class Visit>
void with_wide(std::initializer_list<Array> arrays, const Visit& visit) {
  any_fp64(arrays) ? visit(0.0) : visit(0.0F);
}

/// Whether every array starts on 16 bytes, and every size is a whole number of packs.
inline bool packs(std::initializer_list<Array> arrays, std::initializer_list<int64_t> sizes = {}) {
  return std::all_of(arrays.begin(), arrays.end(), [](const Array& a) { return is_aligned(a); }) &&
         std::all_of(sizes.begin(), sizes.end(), [](int64_t n) { return n % pack_size == 0; });
}

template <class Visit>
void with_build(bool doubles, bool packed, const Visit& visit) {
  if (doubles) return visit(Build<double, 1>{});
  if (packed) return visit(Build<float, pack_size>{});
  visit(Build<float, 1>{});
}

template <class Visit>
void with_build(std::initializer_list<Array> arrays, std::initializer_list<int64_t> sizes,
                const Visit& visit) {
  with_build(any_fp64(arrays), packs(arrays, sizes), visit);
}

/// Calls visit(build, first, last) for the whole packs of [0, count), and again for the rest.
template <class Visit>
void with_builds(bool doubles, bool packed, int64_t count, const Visit& visit) {
  const int64_t bulk = packed && !doubles ? count - count % pack_size : 0;
  if (bulk > 0) visit(Build<float, pack_size>{}, int64_t{0}, bulk);
  if (bulk < count) with_build(doubles, false, [&](auto build) { visit(build, bulk, count); });
}

/// For a kernel with no shared memory, in which thread_number() picks one of `threads` jobs.
template <auto Kernel, class... Arguments>
void launch_threads(Stream& stream, int64_t threads, const Arguments&... arguments) {
  launch<Kernel>(stream, divide_up(threads, block_size), block_size, 0, arguments...);
}

}  // namespace guardbit::detail::cuda
