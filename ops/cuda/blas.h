#pragma once

#include <cublasLt.h>

#include <array>
#include <map>
#include <memory>

#include "ops/cuda/stream.h"
#include "ops/kernels/kernels.h"

namespace guardbit::detail::cuda {

/// One product that cuBLASLt can do as it stands: out = scale a b + addend, with wide sums.
/// Every row or column that lies together starts on 16 bytes.
struct Multiplication {
  /// Both hold values of `type`, in its storage. Bytes lie along k in both, and have a multiple of
  /// 16 for k and n.
  Matrix a, b;
  /// fp16, bf16, tf32, fp32 or fp64; int8; or for fp8 bytes, whose arrays name their formats, e4m3.
  Format type;
  double scale = 1;
  /// Optional: row-major, in out's format. It may be `out` itself.
  Matrix addend;
  /// Row-major, in the operands' storage or in fp32. For int8 it is int32, with no scale or addend.
  Matrix out;
  /// For fp8 only, both or neither: a factor of each operand, on 16 bytes in the GPU's memory.
  const float *a_scale = nullptr, *b_scale = nullptr;
};

class Blas {
 public:
  explicit Blas(Stream& stream);
  void multiply(const Multiplication& m);
  /// The cuBLAS of CUDA 13.0 can give wrong integer sums. Update 1 mended that.
  static bool sums_integers_rightly() { return cublasLtGetVersion() >= 130002; }

 private:
  template <class Handle>
  using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cublasStatus_t (*)(Handle)>;
  using Layout = Owned<cublasLtMatrixLayout_t>;

  struct Plan {
    Owned<cublasLtMatmulDesc_t> operation;
    Layout a, b, addend, out;
    cublasLtMatmulAlgo_t algorithm;
  };
  void multiply_whole(const Multiplication& m);
  Plan make_plan(const Multiplication& m) const;
  cublasLtMatmulAlgo_t choose_algorithm(const Plan& plan, const Multiplication& m) const;

  Stream& stream_;
  Owned<cublasLtHandle_t> handle_;
  uint64_t workspace_bytes_;
  Scratch workspace_;
  std::map<std::array<int64_t, 12>, Plan> plans_;
};

inline bool has_tensor_cores_for(const Stream& stream, const Format& type) {
  return type == fp16 || ((type == bf16 || type == tf32) && stream.capability() >= 80);
}

/// Whether cuBLASLt multiplies codes of these formats as bytes, on this GPU.
bool multiplies_codes(const Stream& stream, const Format& a, const Format& b);

/// Any Gemm, as copies and Multiplications.
void gemm(Stream& stream, Blas& blas, const Gemm& g, bool exact);

/// As Kernels::scaling_gemms.
bool fp8_gemms(Stream& stream, Blas& blas, std::span<const ScalingGemm> all);

}  // namespace guardbit::detail::cuda
