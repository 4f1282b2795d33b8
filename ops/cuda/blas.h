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
};

class Blas {
 public:
  explicit Blas(Stream& stream);
  void multiply(const Multiplication& m);

 private:
  template <class Handle>
  using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cublasStatus_t (*)(Handle)>;
  using Layout = Owned<cublasLtMatrixLayout_t>;

  struct Plan {
    Owned<cublasLtMatmulDesc_t> operation;
    Layout a, b, addend, out;
    cublasLtMatmulAlgo_t algorithm;
  };
  Plan make_plan(const Multiplication& m) const;
  cublasLtMatmulAlgo_t choose_algorithm(const Plan& plan, const Multiplication& m) const;

  Stream& stream_;
  Owned<cublasLtHandle_t> handle_;
  uint64_t workspace_bytes_;
  Scratch workspace_;
  std::map<std::array<int64_t, 11>, Plan> plans_;
};

/// Whether cuBLASLt multiplies codes of these formats as bytes, on this GPU.
bool multiplies_codes(const Stream& stream, const Format& a, const Format& b);

/// Any Gemm, as copies and Multiplications.
void gemm(Stream& stream, Blas& blas, const Gemm& g, bool exact);

}  // namespace guardbit::detail::cuda
