#pragma once

// Everything that only nvcc understands. The tests put a host version of this one file first on the
// include path, and so run the kernels without a GPU.

#include "engine/formats/rounding.h"
#include "ops/cuda/stream.h"

namespace guardbit::detail::cuda {

/// The kernel is a template argument so that the tests can list every one that is compiled.
template <auto Kernel, class... Arguments>
void launch(Stream& stream, int64_t blocks, int threads, size_t shared_bytes,
            const Arguments&... arguments) {
  if (blocks > INT32_MAX) check(cudaErrorInvalidConfiguration, "launch so large a kernel");
  if (shared_bytes > 48 << 10) {
    check(cudaFuncSetAttribute(Kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
          "reserve shared memory");
  }
  Kernel<<<unsigned(blocks), threads, shared_bytes, stream.handle()>>>(arguments...);
  check(cudaGetLastError(), "launch a kernel");
}

/// The block's `shared_bytes`.
template <class Layout>
__device__ __forceinline__ Layout& shared_memory() {
  extern __shared__ uint4 shared_words[];
  return *reinterpret_cast<Layout*>(shared_words);
}

/// The value of the lane whose number differs from this one's by the bits of `mask`.
template <class T>
__device__ __forceinline__ T exchange(T value, int mask) {
  return __shfl_xor_sync(0xffffffffU, value, mask);
}

/// For memory that other threads add to as well.
__device__ __forceinline__ void add_atomically(double& sum, double x) { atomicAdd(&sum, x); }

/// Two values in one word of fp16 or bf16 codes, the first in the low half.
template <Storage S>
__device__ __forceinline__ uint32_t encode_pair(float low, float high) {
  uint32_t pair;
  if constexpr (S == Storage::f16) {
    asm("{.reg .f16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b};}"
        : "=r"(pair)
        : "f"(low), "f"(high));
  } else {
    pair = encode_bf16(low) | uint32_t{encode_bf16(high)} << 16;
  }
  return pair;
}

#if __CUDA_ARCH__ >= 800
template <>
__device__ __forceinline__ uint32_t encode_pair<Storage::f16>(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}

template <>
__device__ __forceinline__ uint32_t encode_pair<Storage::bf16>(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}
#endif

template <Storage S>
__device__ __forceinline__ float2 decode_pair(uint32_t pair) {
  float2 values;
  if constexpr (S == Storage::f16) {
    asm("{.reg .f16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b;}"
        : "=f"(values.x), "=f"(values.y)
        : "r"(pair));
  } else {
    values = {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000U)};
  }
  return values;
}

/// 2^x to 2 units in the last place, with subnormal results flushed. For 16-bit results only.
__device__ __forceinline__ float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

/// The rest needs compute capability 8.0.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
inline constexpr bool has_tensor_instructions = false;
#else
inline constexpr bool has_tensor_instructions = true;
#endif

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return uint32_t(__cvta_generic_to_shared(pointer));
}

/// Starts to copy 8 or 16 bytes to shared memory. Unless `valid`, it reads nothing and writes
/// zeros.
template <int Bytes>
__device__ __forceinline__ void start_copy(void* shared, const void* global, bool valid) {
  const uint32_t to = shared_address(shared), bytes = valid ? Bytes : 0;
  if constexpr (Bytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(global), "r"(bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(to), "l"(global), "r"(bytes)
                 : "memory");
  }
}

/// Waits for this thread's copies. Other threads see them after a barrier.
__device__ __forceinline__ void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

/// Four 8 x 8 matrices of 16-bit codes. Lane 8m + r names row r of matrix m. Lane 4r + c gets
/// elements 2c and 2c + 1 of row r of each, or of its column r if `Transposed`.
template <bool Transposed>
__device__ __forceinline__ void load_matrices(uint32_t (&words)[4], const uint16_t* row) {
  if constexpr (Transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(shared_address(row))
                 : "memory");
  }
}

/// c[16, 8] += a[16, 16] b[16, 8], across a warp. Lane 4r + t holds columns 2t and 2t + 1 of: c's
/// rows r and r + 8; a's rows r and r + 8, then the same 8 columns on; and row r of b's transpose,
/// then the same 8 columns on.
template <Storage S>
__device__ __forceinline__ void multiply_add(float (&c)[4], const uint32_t (&a)[4], uint32_t b0,
                                             uint32_t b1) {
  if constexpr (S == Storage::f16) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  } else {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  }
}

}  // namespace guardbit::detail::cuda
