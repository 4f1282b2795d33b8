// The part of cuBLASLt that the back end calls: its documented rules, and Eigen for the arithmetic.

#include <cublasLt.h>
#include <cuda_fp8.h>

#include <Eigen/Core>
#include <cstring>

#include "engine/formats/rounding.h"
#include "tests/cuda/simulator.h"

namespace {

using namespace guardbit;
using simulator::violation;

void require(bool holds, const char* rule) {
  if (!holds) violation(std::string("cuBLASLt needs ") + rule);
}

// Column-major.
struct Layout {
  cudaDataType type;
  int64_t rows, columns, ld;

  bool is_fp8() const { return type == CUDA_R_8F_E4M3 || type == CUDA_R_8F_E5M2; }
  int64_t element() const {
    if (is_fp8() || type == CUDA_R_8I) return 1;
    return type == CUDA_R_64F ? 8 : (type == CUDA_R_32F || type == CUDA_R_32I ? 4 : 2);
  }
  int64_t bytes() const { return ((columns - 1) * ld + rows) * element(); }
};

struct Operation {
  cublasComputeType_t compute;
  cudaDataType scale;
  int32_t transpose_a = CUBLAS_OP_N, transpose_b = CUBLAS_OP_N;
  const float *a_scale = nullptr, *b_scale = nullptr;
};

struct Preference {
  uint64_t workspace = 0;
  uint32_t reductions = CUBLASLT_REDUCTION_SCHEME_MASK;
  uint32_t alignments[4] = {256, 256, 256, 256};
};

struct Algorithm {
  int32_t id, splits;
  Preference assumed;
};
static_assert(sizeof(Algorithm) <= sizeof(cublasLtMatmulAlgo_t));

template <class T>
T& as(const void* handle) {
  return *static_cast<T*>(const_cast<void*>(handle));
}

template <class T, class Handle>
cublasStatus_t create(Handle* handle, const T& value) {
  *handle = reinterpret_cast<Handle>(new T(value));
  return CUBLAS_STATUS_SUCCESS;
}

template <class T>
cublasStatus_t destroy(void* handle) {
  delete static_cast<T*>(handle);
  return CUBLAS_STATUS_SUCCESS;
}

template <class T>
cublasStatus_t set(T& field, const void* value, size_t bytes) {
  if (bytes != sizeof(T)) return CUBLAS_STATUS_INVALID_VALUE;
  field = *static_cast<const T*>(value);
  return CUBLAS_STATUS_SUCCESS;
}

double read(cudaDataType type, const void* data, int64_t i) {
  if (type == CUDA_R_64F) return static_cast<const double*>(data)[i];
  if (type == CUDA_R_32F) return static_cast<const float*>(data)[i];
  if (type == CUDA_R_32I) return static_cast<const int32_t*>(data)[i];
  if (type == CUDA_R_8I) return static_cast<const int8_t*>(data)[i];
  if (type == CUDA_R_8F_E4M3) return float(static_cast<const __nv_fp8_e4m3*>(data)[i]);
  if (type == CUDA_R_8F_E5M2) return float(static_cast<const __nv_fp8_e5m2*>(data)[i]);
  const uint16_t code = static_cast<const uint16_t*>(data)[i];
  return type == CUDA_R_16F ? decode_fp16(code) : decode_bf16(code);
}

void write(cudaDataType type, void* data, int64_t i, double x) {
  if (type == CUDA_R_64F) {
    static_cast<double*>(data)[i] = x;
  } else if (type == CUDA_R_32F) {
    static_cast<float*>(data)[i] = float(x);
  } else if (type == CUDA_R_32I) {
    static_cast<int32_t*>(data)[i] = int32_t(int64_t(x));  // It wraps.
  } else {
    static_cast<uint16_t*>(data)[i] =
        (type == CUDA_R_16F) ? encode_fp16(float(x)) : encode_bf16(float(x));
  }
}

// The manual does not say how fp32 becomes tf32, so this takes the worse way, and cuts.
Eigen::MatrixXd operand(const Layout& layout, const void* data, bool transposed, bool cut) {
  Eigen::MatrixXd m(transposed ? layout.columns : layout.rows,
                    transposed ? layout.rows : layout.columns);
  const bool wrong = transposed && simulator::planted("transpose");
  for (int64_t j = 0; j < layout.columns; ++j) {
    for (int64_t i = 0; i < layout.rows; ++i) {
      double x = read(layout.type, data, i + j * layout.ld);
      if (cut) x = math::from_bits<float>(math::to_bits(float(x)) & ~0x1fffU);
      (wrong ? m(i + j * layout.rows) : transposed ? m(j, i) : m(i, j)) = x;
    }
  }
  return m;
}

bool supported(const Operation& op, const Layout& a, const Layout& b, const Layout& c,
               const Layout& d) {
  if (c.type != d.type) return false;
  const bool along_k = op.transpose_a == CUBLAS_OP_T && op.transpose_b == CUBLAS_OP_N;
  if (a.is_fp8() && b.is_fp8()) {
    return simulator::capability() >= 89 && along_k && op.compute == CUBLAS_COMPUTE_32F &&
           op.scale == CUDA_R_32F && (a.type == CUDA_R_8F_E4M3 || b.type == CUDA_R_8F_E4M3) &&
           (d.type == CUDA_R_32F || d.element() == 2) && a.rows % 16 == 0 &&
           d.rows * d.element() % 16 == 0;
  }
  if (a.type != b.type || op.a_scale != nullptr || op.b_scale != nullptr) return false;
  if (a.type == CUDA_R_8I) {
    require(cublasLtGetVersion() >= 130002, "CUDA 13.0 Update 1 to sum integers rightly");
    if (cublasLtGetVersion() < 130200 && d.columns > 65536) return false;
    return along_k && op.compute == CUBLAS_COMPUTE_32I && op.scale == CUDA_R_32I &&
           d.type == CUDA_R_32I && a.rows % 4 == 0 && d.rows % 4 == 0;
  }
  if (a.type == CUDA_R_64F) {
    return op.compute == CUBLAS_COMPUTE_64F && op.scale == CUDA_R_64F && d.type == CUDA_R_64F;
  }
  const bool tf32 = op.compute == CUBLAS_COMPUTE_32F_FAST_TF32 && a.type == CUDA_R_32F;
  return (op.compute == CUBLAS_COMPUTE_32F || tf32) && op.scale == CUDA_R_32F &&
         (d.type == a.type || d.type == CUDA_R_32F) &&
         (a.type != CUDA_R_16BF || simulator::capability() >= 80);
}

std::string name_of(const Operation& op, const Layout& a) {
  if (op.compute == CUBLAS_COMPUTE_32F_FAST_TF32) return "tf32";
  if (a.element() == 1) return a.is_fp8() ? "fp8" : "int8";
  return a.type == CUDA_R_16BF ? "bf16" : "fp" + std::to_string(8 * a.element());
}

// Returns k.
int64_t check_shapes(const Operation& op, const Layout& a, const Layout& b, const Layout& c,
                     const Layout& d) {
  const bool ta = op.transpose_a == CUBLAS_OP_T, tb = op.transpose_b == CUBLAS_OP_T;
  const int64_t k = ta ? a.rows : a.columns;
  require((ta ? a.columns : a.rows) == d.rows && (tb ? b.rows : b.columns) == d.columns &&
              (tb ? b.columns : b.rows) == k && c.rows == d.rows && c.columns == d.columns,
          "shapes that fit");
  for (const Layout* m : {&a, &b, &c, &d}) require(m->ld >= m->rows, "ld to be at least the rows");
  return k;
}

}  // namespace

const char* cublasLtGetStatusString(cublasStatus_t) { return "the simulated library refused"; }

size_t cublasLtGetVersion() { return simulator::options().cublas_version; }

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) { return create(handle, 0); }
cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) { return destroy<int>(handle); }

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type,
                                          uint64_t rows, uint64_t columns, int64_t ld) {
  return create(layout, Layout{type, int64_t(rows), int64_t(columns), ld});
}
cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
  return destroy<Layout>(layout);
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* operation,
                                        cublasComputeType_t compute, cudaDataType_t scale) {
  return create(operation, Operation{compute, scale});
}
cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t operation) {
  return destroy<Operation>(operation);
}
cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t operation,
                                              cublasLtMatmulDescAttributes_t attribute,
                                              const void* value, size_t bytes) {
  auto& op = as<Operation>(operation);
  switch (attribute) {
    case CUBLASLT_MATMUL_DESC_TRANSA: return set(op.transpose_a, value, bytes);
    case CUBLASLT_MATMUL_DESC_TRANSB: return set(op.transpose_b, value, bytes);
    case CUBLASLT_MATMUL_DESC_A_SCALE_POINTER: return set(op.a_scale, value, bytes);
    case CUBLASLT_MATMUL_DESC_B_SCALE_POINTER: return set(op.b_scale, value, bytes);
    default: return CUBLAS_STATUS_NOT_SUPPORTED;
  }
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* preference) {
  return create(preference, Preference{});
}
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) {
  return destroy<Preference>(preference);
}
cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preference,
                                                    cublasLtMatmulPreferenceAttributes_t attribute,
                                                    const void* value, size_t bytes) {
  auto& p = as<Preference>(preference);
  switch (attribute) {
    case CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES: return set(p.workspace, value, bytes);
    case CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK: return set(p.reductions, value, bytes);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES: return set(p.alignments[0], value, bytes);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES: return set(p.alignments[1], value, bytes);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES: return set(p.alignments[2], value, bytes);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES: return set(p.alignments[3], value, bytes);
    default: return CUBLAS_STATUS_NOT_SUPPORTED;
  }
}

// It offers the worst that the library may: first a result that failed, then algorithm 66 with a
// split, which drops terms.
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t operation,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int wanted,
                                              cublasLtMatmulHeuristicResult_t results[],
                                              int* count) {
  const auto& op = as<Operation>(operation);
  const auto& p = as<Preference>(preference);
  check_shapes(op, as<Layout>(a), as<Layout>(b), as<Layout>(c), as<Layout>(d));
  require((p.reductions & ~CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE) == 0,
          "to be told not to add split sums in the output's type");
  if (!supported(op, as<Layout>(a), as<Layout>(b), as<Layout>(c), as<Layout>(d))) {
    return CUBLAS_STATUS_NOT_SUPPORTED;
  }
  const Algorithm offers[] = {{-1, 1, p}, {66, p.reductions != 0 ? 2 : 1, p}, {21, 1, p}};
  *count = std::min(wanted, 3);
  for (int i = 0; i < *count; ++i) {
    results[i].state = offers[i].id < 0 ? CUBLAS_STATUS_NOT_SUPPORTED : CUBLAS_STATUS_SUCCESS;
    std::memcpy(results[i].algo.data, &offers[i], sizeof(Algorithm));
  }
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulAlgoConfigGetAttribute(const cublasLtMatmulAlgo_t* algorithm,
                                                    cublasLtMatmulAlgoConfigAttributes_t attribute,
                                                    void* value, size_t bytes, size_t*) {
  const auto& chosen = as<Algorithm>(algorithm);
  return set(as<int32_t>(value), attribute == CUBLASLT_ALGO_CONFIG_ID ? &chosen.id : &chosen.splits,
             bytes);
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t operation,
                              const void* alpha_data, const void* a_data,
                              cublasLtMatrixLayout_t a_layout, const void* b_data,
                              cublasLtMatrixLayout_t b_layout, const void* beta_data,
                              const void* c_data, cublasLtMatrixLayout_t c_layout, void* d_data,
                              cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* algorithm, void* workspace,
                              size_t workspace_bytes, cudaStream_t) {
  const auto op = as<Operation>(operation);
  const auto a = as<Layout>(a_layout), b = as<Layout>(b_layout), c = as<Layout>(c_layout),
             d = as<Layout>(d_layout);
  require(algorithm != nullptr && as<Algorithm>(algorithm).id >= 0, "an algorithm that succeeded");
  const auto chosen = as<Algorithm>(algorithm);
  const int64_t k = check_shapes(op, a, b, c, d);
  require(supported(op, a, b, c, d), "a combination of types from its table");
  require(workspace_bytes >= chosen.assumed.workspace &&
              reinterpret_cast<uintptr_t>(workspace) % 256 == 0 &&
              simulator::on_device(workspace, int64_t(workspace_bytes)),
          "the workspace that it was promised, aligned to 256 bytes");
  const uint32_t* alignment = chosen.assumed.alignments;
  for (const auto& [layout, data] : {std::pair{a, a_data}, {b, b_data}, {c, c_data}, {d, d_data}}) {
    require(simulator::on_device(data, layout.bytes()), "each matrix to be on the GPU");
    require((reinterpret_cast<uintptr_t>(data) | layout.ld * layout.element()) % *alignment++ == 0,
            "the alignment that its heuristic assumed");
  }
  require(c_data != d_data || c_layout == d_layout, "one layout for C and D in place");
  for (const float* scale : {op.a_scale, op.b_scale}) {
    require(scale == nullptr || (simulator::on_device(scale, 4) && uintptr_t(scale) % 16 == 0),
            "each scale to be on the GPU, aligned to 16 bytes");
  }
  for (const Layout& m : {a, b, c, d}) {
    require(chosen.id != 66 || m.ld * m.element() <= INT32_MAX,
            "another algorithm than 66 for lines that lie 2^31 bytes apart");
  }

  const double alpha = read(op.scale, alpha_data, 0), beta = read(op.scale, beta_data, 0);
  simulator::Tally& tally = simulator::tallies()["cuBLASLt in " + name_of(op, a)];
  ++tally.launches;
  for (const Layout* m : {&a, &b, beta != 0 ? &c : nullptr, &d})
    tally.bytes += m != nullptr ? m->rows * m->columns * m->element() : 0;
  simulator::enqueue([=] {
    const bool cut = op.compute == CUBLAS_COMPUTE_32F_FAST_TF32;
    const Eigen::MatrixXd x = operand(a, a_data, op.transpose_a == CUBLAS_OP_T, cut);
    const Eigen::MatrixXd y = operand(b, b_data, op.transpose_b == CUBLAS_OP_T, cut);
    const int64_t kept = chosen.id == 66 && chosen.splits > 1 ? k - k % 64 : k;
    const bool tensor_cores = cut || a.element() == 2;
    const int64_t block = cut ? 4 : (a.element() == 1 ? 32 : 8);
    for (int64_t j = 0; j < d.columns; ++j) {
      for (int64_t i = 0; i < d.rows; ++i) {
        double sum = 0;
        for (int64_t first = 0; first < kept; first += block) {
          const int64_t terms = std::min(block, kept - first);
          sum += x.row(i).segment(first, terms).dot(y.col(j).segment(first, terms));
          // An H100 keeps 13 bits of an fp8 sum's fraction.
          if (a.is_fp8()) sum = math::from_bits<double>(math::to_bits(sum) >> 39 << 39);
          if (op.scale == CUDA_R_32F) sum = tensor_cores ? simulator::toward_zero(sum) : float(sum);
        }
        for (const float* scale : {op.a_scale, op.b_scale}) sum *= scale != nullptr ? *scale : 1;
        sum *= alpha;
        if (beta != 0) sum += beta * read(c.type, c_data, i + j * c.ld);
        write(d.type, d_data, i + j * d.ld, sum);
      }
    }
  });
  return CUBLAS_STATUS_SUCCESS;
}
