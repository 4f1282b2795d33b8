#pragma once

// Takes the place of ops/cuda/kernels/hardware.h, which documents each function. The layouts of the
// warp instructions follow the PTX manual.

#include <array>
#include <cstring>
#include <tuple>

#include "engine/formats/rounding.h"
#include "ops/cuda/stream.h"
#include "ops/kernels/sum_math.h"
#include "tests/cuda/simulator.h"

#undef __forceinline__
#undef __grid_constant__
#undef __launch_bounds__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)

namespace guardbit::detail::cuda {

inline constexpr const simulator::Index& threadIdx = simulator::thread_index;
inline constexpr const simulator::Index& blockIdx = simulator::block_index;
inline constexpr const simulator::Index& blockDim = simulator::block_extent;

inline void __syncthreads() { simulator::block_barrier(); }

template <auto Kernel>
const char* name_of_kernel() {
  return __PRETTY_FUNCTION__;
}

// This is made before main, for each kernel that any line could launch.
template <auto Kernel>
inline simulator::Tally& tally_of_kernel = simulator::tally_for(name_of_kernel<Kernel>());

template <class... Parameters, class... Arguments>
auto as_parameters(void (*)(Parameters...), const Arguments&... arguments) {
  return std::tuple<Parameters...>(Parameters(arguments)...);
}

template <class Parameter>
void count_bytes(simulator::Tally& tally, Parameter parameter) {
#if __has_builtin(__builtin_clear_padding)
  // What the stack left between the fields could pass for a pointer.
  __builtin_clear_padding(&parameter);
#endif
  simulator::count_arrays(tally, static_cast<const void*>(&parameter), sizeof(Parameter));
}

template <auto Kernel, class... Arguments>
void launch(Stream&, int64_t blocks, int threads, size_t shared_bytes,
            const Arguments&... arguments) {
  // 99 KiB is the least that any GPU from compute capability 8.0 on gives a block.
  const size_t most_shared = (simulator::capability() < 80 ? 64 : 99) << 10;
  if (blocks < 1 || blocks > INT32_MAX || threads < 1 || threads > 1024 || threads % 32 != 0 ||
      shared_bytes > most_shared) {
    simulator::violation("a launch is outside the GPU's limits");
  }
  const auto values = as_parameters(Kernel, arguments...);
  ++tally_of_kernel<Kernel>.launches;
  std::apply([](const auto&... each) { (count_bytes(tally_of_kernel<Kernel>, each), ...); },
             values);
  const std::function<void()> thread = [values] { std::apply(Kernel, values); };
  simulator::enqueue([=] { simulator::run_grid(blocks, threads, shared_bytes, thread); });
}

template <class Layout>
Layout& shared_memory() {
  return *static_cast<Layout*>(simulator::shared_memory(sizeof(Layout)));
}

template <class T>
class WarpValues {
 public:
  static_assert(sizeof(T) <= sizeof(simulator::Deposit));
  explicit WarpValues(const T& mine) : all_(simulator::meet_warp(&mine, sizeof(T))) {}
  const T& operator[](unsigned lane) const { return *reinterpret_cast<const T*>(all_ + lane); }

 private:
  const simulator::Deposit* all_;
};

template <class T>
T exchange(T value, int mask) {
  return WarpValues(value)[threadIdx.x % 32 ^ mask];
}

inline void add_atomically(double& sum, double x) { sum += x; }

template <Storage S>
uint32_t encode_pair(float low, float high) {
  const auto encode = [](float x) { return S == Storage::f16 ? encode_fp16(x) : encode_bf16(x); };
  return encode(low) | uint32_t{encode(high)} << 16;
}

template <Storage S>
float2 decode_pair(uint32_t pair) {
  const auto decode = [](uint16_t c) {
    return S == Storage::f16 ? decode_fp16(c) : decode_bf16(c);
  };
  return {decode(uint16_t(pair)), decode(uint16_t(pair >> 16))};
}

inline float fast_exp2(float x) { return x < -126 ? 0 : std::exp2(x); }

inline constexpr bool has_tensor_instructions = true;

template <int Bytes>
void start_copy(void* shared, const void* global, bool valid) {
  simulator::start_copy(shared, valid ? global : nullptr, Bytes);
}

using simulator::finish_copies;

template <bool Transposed>
void load_matrices(uint32_t (&words)[4], const uint16_t* row) {
  if (reinterpret_cast<uintptr_t>(row) % 16 != 0) simulator::violation("ldmatrix is not aligned");
  std::array<uint16_t, 8> mine;
  std::memcpy(mine.data(), row, sizeof mine);
  const WarpValues rows(mine);
  const unsigned r = threadIdx.x % 32 / 4, c = threadIdx.x % 4 * 2;
  for (int m = 0; m < 4; ++m) {
    const auto at = [&](unsigned j) {
      return Transposed ? rows[8 * m + j][r] : rows[8 * m + r][j];
    };
    words[m] = at(c) | uint32_t{at(c + 1)} << 16;
  }
}

template <Storage S>
[[gnu::noinline]] void multiply_add(float (&c)[4], const uint32_t (&a)[4], uint32_t b0,
                                    uint32_t b1) {
  struct Fragments {
    float2 a[4], b[2];
  };
  const WarpValues all(Fragments{
      {decode_pair<S>(a[0]), decode_pair<S>(a[1]), decode_pair<S>(a[2]), decode_pair<S>(a[3])},
      {decode_pair<S>(b0), decode_pair<S>(b1)}});
  // The arithmetic is an H100's.
  constexpr Format format = S == Storage::f16 ? fp16 : bf16;
  static const element::BlockSum unit(*core_model(Core::h100, format, format));
  constexpr int least = min_exponent(format);
  for (unsigned e = 0; e < 4; ++e) {
    const unsigned row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2 + e % 2;
    float x[16], y[16];
    int32_t top = unit.first_top(c[e]);
    for (unsigned p = 0; p < 16; ++p) {
      const float2 of_a = all[4 * row + p / 2 % 4].a[e / 2 + p / 8 * 2];
      const float2 of_b = all[4 * column + p / 2 % 4].b[p / 8];
      x[p] = p % 2 == 0 ? of_a.x : of_a.y;
      y[p] = p % 2 == 0 ? of_b.x : of_b.y;
      top = unit.raised(
          top, element::aligning_exponent(x[p], least) + element::aligning_exponent(y[p], least));
    }
    const double scale = unit.scale(top);
    double steps = unit.steps(c[e], scale);
    for (unsigned p = 0; p < 16; ++p) steps += unit.steps(double{x[p]} * y[p], scale);
    c[e] = unit.result(steps, top);
  }
}

}  // namespace guardbit::detail::cuda
