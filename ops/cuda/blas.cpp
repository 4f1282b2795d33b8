#include "ops/cuda/blas.h"

#include "engine/error.h"
#include "ops/kernels/sums.h"

// cuBLASLt is column-major, so it sees the transpose of each of our matrices, and computes
// out' = b' a'. Its A is our b, and its B is our a.

namespace guardbit::detail::cuda {
namespace {

// Token counts vary from step to step, and each brings new shapes.
constexpr size_t most_plans = 4096;

void check(cublasStatus_t status, const char* doing) {
  if (status != CUBLAS_STATUS_SUCCESS) {
    fail("cuBLASLt failed to {}: {}.", doing, cublasLtGetStatusString(status));
  }
}

cudaDataType data_type(const Format& format) {
  switch (format.storage) {
    case Storage::f64: return CUDA_R_64F;
    case Storage::f16: return CUDA_R_16F;
    case Storage::bf16: return CUDA_R_16BF;
    case Storage::i32: return CUDA_R_32I;
    case Storage::i8:
      if (is_integer(format)) return CUDA_R_8I;
      return format.grid.exponent_bits == 4 ? CUDA_R_8F_E4M3 : CUDA_R_8F_E5M2;
    default: return CUDA_R_32F;
  }
}

cublasComputeType_t compute_type(const Format& type) {
  if (type == fp64) return CUBLAS_COMPUTE_64F;
  if (type == int8) return CUBLAS_COMPUTE_32I;
  return type == tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
}

bool is_row_major(const Matrix& m) { return m.column_stride == 1; }
const Matrix& c_matrix(const Multiplication& m) { return m.addend ? m.addend : m.out; }

template <class T>
void set(cublasLtMatmulDesc_t operation, cublasLtMatmulDescAttributes_t attribute, T value) {
  const auto* const bytes = static_cast<const void*>(&value);
  check(cublasLtMatmulDescSetAttribute(operation, attribute, bytes, sizeof(T)),
        "describe a product");
}

template <class T>
void set(cublasLtMatmulPreference_t wishes, cublasLtMatmulPreferenceAttributes_t attribute,
         T value) {
  check(cublasLtMatmulPreferenceSetAttribute(wishes, attribute, &value, sizeof(T)),
        "set a preference");
}

int32_t setting(const cublasLtMatmulAlgo_t& algorithm, cublasLtMatmulAlgoConfigAttributes_t which) {
  int32_t value = 0;
  check(cublasLtMatmulAlgoConfigGetAttribute(&algorithm, which, &value, sizeof value, nullptr),
        "describe an algorithm");
  return value;
}

// Algorithm 66 is reported to leave out the last k % 64 terms of some split sums. Before CUDA 13.2
// it also goes wrong where a matrix's lines lie 2^31 bytes apart or more.
bool may_be_wrong(const cublasLtMatmulAlgo_t& algorithm, const Multiplication& m) {
  if (setting(algorithm, CUBLASLT_ALGO_CONFIG_ID) != 66) return false;
  for (const Matrix* x : {&m.a, &m.b, &c_matrix(m), &m.out}) {
    const int64_t stride = std::max(x->row_stride, x->column_stride);
    if (stride * element_bytes(x->array.format) > INT32_MAX) return true;
  }
  return m.a.columns % 64 != 0 && setting(algorithm, CUBLASLT_ALGO_CONFIG_SPLITK_NUM) > 1;
}

void set_scales(cublasLtMatmulDesc_t operation, const Multiplication& m) {
  if (m.a_scale == nullptr) return;
  set(operation, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, m.b_scale);
  set(operation, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, m.a_scale);
}

cublasLtHandle_t start_library() {
  cublasLtHandle_t handle = nullptr;
  check(cublasLtCreate(&handle), "start");
  return handle;
}

}  // namespace

Blas::Blas(Stream& stream)
    : stream_(stream),
      handle_(start_library(), cublasLtDestroy),
      workspace_bytes_(32 << 20),
      workspace_(stream, int64_t(workspace_bytes_)) {}

Blas::Plan Blas::make_plan(const Multiplication& m) const {
  const auto layout = [](const Matrix& matrix) {
    const Matrix lines = is_row_major(matrix) ? matrix : matrix.transposed();
    cublasLtMatrixLayout_t made = nullptr;
    check(cublasLtMatrixLayoutCreate(&made, data_type(lines.array.format), lines.columns,
                                     lines.rows, lines.row_stride),
          "describe a matrix");
    return Layout(made, cublasLtMatrixLayoutDestroy);
  };
  cublasLtMatmulDesc_t operation = nullptr;
  const Format scale_type = m.type == int8 ? int32 : wide_for(m.type);
  check(cublasLtMatmulDescCreate(&operation, compute_type(m.type), data_type(scale_type)),
        "describe a product");
  Plan plan{{operation, cublasLtMatmulDescDestroy},
            layout(m.a),
            layout(m.b),
            layout(c_matrix(m)),
            layout(m.out)};
  set<int32_t>(operation, CUBLASLT_MATMUL_DESC_TRANSA,
               is_row_major(m.b) ? CUBLAS_OP_N : CUBLAS_OP_T);
  set<int32_t>(operation, CUBLASLT_MATMUL_DESC_TRANSB,
               is_row_major(m.a) ? CUBLAS_OP_N : CUBLAS_OP_T);
  set_scales(operation, m);
  plan.algorithm = choose_algorithm(plan, m);
  return plan;
}

// The heuristic's first safe choice. Timing the candidates would let a rerun pick another one.
cublasLtMatmulAlgo_t Blas::choose_algorithm(const Plan& plan, const Multiplication& m) const {
  cublasLtMatmulPreference_t wishes = nullptr;
  check(cublasLtMatmulPreferenceCreate(&wishes), "set a preference");
  const Owned<cublasLtMatmulPreference_t> owner(wishes, cublasLtMatmulPreferenceDestroy);
  set<uint64_t>(wishes, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace_bytes_);
  // The heuristic would assume 256. With one value for all, no result depends on an address.
  for (const auto alignment :
       {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
    set<uint32_t>(wishes, alignment, 16);
  }

  // The other schemes add the parts of a split sum in the output's format.
  for (const auto scheme :
       {CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE, CUBLASLT_REDUCTION_SCHEME_NONE}) {
    set<uint32_t>(wishes, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, scheme);
    std::array<cublasLtMatmulHeuristicResult_t, 8> found{};
    int count = 0;
    const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
        handle_.get(), plan.operation.get(), plan.b.get(), plan.a.get(), plan.addend.get(),
        plan.out.get(), wishes, found.size(), found.data(), &count);
    if (status == CUBLAS_STATUS_NOT_SUPPORTED) continue;
    check(status, "choose an algorithm");
    for (const auto& result : std::span(found).first(count)) {
      if (result.state == CUBLAS_STATUS_SUCCESS && !may_be_wrong(result.algo, m)) {
        return result.algo;
      }
    }
  }
  fail(
      "cuBLASLt has no algorithm for [{}, {}] x [{}, {}] in {} with a result in {} on the {}. "
      "Use another --precision, or --device cpu.",
      m.a.rows, m.a.columns, m.b.rows, m.b.columns, m.type.name, m.out.array.format.name,
      stream_.gpu_name());
}

void Blas::multiply(const Multiplication& m) {
  // The cuBLAS of CUDA 13.0 Update 1 and 2 may refuse integers with a side above this. Each sum is
  // exact, so doing the result in parts changes nothing.
  constexpr int64_t longest = 65536;
  if (m.type != int8) return multiply_whole(m);
  for (int64_t i = 0; i < m.out.rows; i += longest) {
    for (int64_t j = 0; j < m.out.columns; j += longest) {
      const int64_t rows = std::min(longest, m.out.rows - i);
      const int64_t columns = std::min(longest, m.out.columns - j);
      multiply_whole({.a = rows_of(m.a, i, rows),
                      .b = columns_of(m.b, j, columns),
                      .type = int8,
                      .out = columns_of(rows_of(m.out, i, rows), j, columns)});
    }
  }
}

void Blas::multiply_whole(const Multiplication& m) {
  const Matrix& c = c_matrix(m);
  const auto stride = [](const Matrix& x) {
    return is_row_major(x) ? x.row_stride : -x.column_stride;
  };
  const std::array<int64_t, 12> key{m.a.rows,
                                    m.a.columns,
                                    m.b.columns,
                                    stride(m.a),
                                    stride(m.b),
                                    stride(c),
                                    stride(m.out),
                                    data_type(m.a.array.format),
                                    data_type(m.b.array.format),
                                    compute_type(m.type),
                                    data_type(m.out.array.format),
                                    m.a_scale != nullptr};
  auto found = plans_.find(key);
  if (found == plans_.end()) {
    if (plans_.size() == most_plans) plans_.clear();
    found = plans_.emplace(key, make_plan(m)).first;
  }
  const Plan& plan = found->second;
  set_scales(plan.operation.get(), m);
  // In place, cuBLASLt asks for the same layout twice.
  const Layout& c_layout = c.array.data == m.out.array.data ? plan.out : plan.addend;

  const auto run = [&](auto alpha) {
    const decltype(alpha) beta = m.addend ? 1 : 0;
    check(cublasLtMatmul(handle_.get(), plan.operation.get(), &alpha, m.b.array.data, plan.b.get(),
                         m.a.array.data, plan.a.get(), &beta, c.array.data, c_layout.get(),
                         m.out.array.data, plan.out.get(), &plan.algorithm, workspace_.data(),
                         workspace_bytes_, stream_.handle()),
          "multiply");
  };
  if (m.type == int8) return run(int32_t{1});
  m.type == fp64 ? run(m.scale) : run(float(m.scale));
}

}  // namespace guardbit::detail::cuda
