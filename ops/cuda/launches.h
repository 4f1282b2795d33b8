#pragma once

// The host's side of each kernel. ops/kernels/kernels.h says what they compute.

#include "ops/cuda/stream.h"
#include "ops/kernels/sums.h"

namespace guardbit::detail::cuda {

inline bool is_aligned(const Array& array) {
  return reinterpret_cast<uintptr_t>(array.data) % 16 == 0;
}

void convert(Stream&, const View& from, const View& to);
/// to = factor * round(from, through), for matrices of one shape. `from` may be int8.
void convert(Stream&, const Matrix& from, const Matrix& to, const Format& through = fp64,
             double factor = 1);
void gather_rows(Stream&, const GatherRows&);
void scatter_rows(Stream&, const ScatterRows&);

void block_maxima(Stream&, const Blocks& in, Counted, Array maxima);
void block_scales(Stream&, const ScaleBlocks&);
void round_blocks(Stream&, const RoundBlocks&);
void hadamard(Stream&, const Blocks& in, Array out);
void pack_rows(Stream&, const PackRows&);
void unpack(Stream&, const Unpack&);

/// A matrix to round to e4m3 or e5m2, with one scale.
struct Fp8Operand {
  /// Row-major and no fp64. Rows start on 16 bytes, and hold a multiple of 16 elements.
  Matrix in;
  Format format;
  /// As in ScaleBlocks.
  double remembered = 0;
  float* scale = nullptr;
  /// Each gets the largest magnitude. The second is optional.
  std::array<float*, 2> maxima{};
  /// Each is optional, and gets the codes as bytes. Zeros fill `transposed` to a multiple of 16.
  Matrix straight, transposed;
};
inline constexpr int most_fp8_operands = 4;
void round_to_fp8(Stream&, std::span<const Fp8Operand>);

/// out = start + a b in a modelled accumulator, for operands that are rounded already. No scale is
/// applied, and `start` is optional.
void chain_sums(Stream&, const Product&, const Format& accumulate, const Draws&,
                const Matrix& start, const Matrix& out);
/// The same by the GPU's own mma.sync, for bf16 operands.
void instruction_sums(Stream&, const Product&, const Matrix& start, const Matrix& out);
/// out = start + a b, for a product that `has_block_sums`.
void block_sums(Stream&, const Product&, const Matrix& start, const Matrix& out);
/// Values of int8, e4m3 or e5m2 as their bytes. What `to` has beyond `from` is zeroed.
void encode_codes(Stream&, const Matrix& from, const Format&, const Matrix& to);
/// Writes the Gemm's result, given its products before any scale. `main` may be int32.
void finish_gemm(Stream&, const Gemm&, const Matrix& main, const Matrix& extra);

void add(Stream&, std::span<const Array> terms, Array out, int64_t count);
void map(Stream&, const Map&);
void dropout(Stream&, const Dropout&);
void rope(Stream&, const Rope&);

void reduce(Stream&, const Reduce&);
void norm(Stream&, const RowNorm&, Array y);
void norm_gradient(Stream&, const RowNorm&, const NormGradient&);
void softmax(Stream&, const Softmax&);
void cross_entropy(Stream&, const CrossEntropy&);

void digest(Stream&, std::span<const Run> runs);
void round_sum(Stream&, const double* digits, double* value);
void adamw(Stream&, std::span<const AdamTensor>, const element::AdamSettings&,
           const element::StepTotals*);

/// Whether the tensor-core kernels can run this attention on this GPU.
bool can_fuse(const Stream&, const Attention&, const AttentionGradient& = {});
void fused_attention(Stream&, const Attention&);
void fused_attention_gradient(Stream&, const Attention&, const AttentionGradient&);
void plain_attention(Stream&, const Attention&);
void plain_attention_gradient(Stream&, const Attention&, const AttentionGradient&);

// With the CPU's bits. The kernels above that have no namesake here give those bits already.

/// out = scale * a b, or with `adds`, out += scale * a b. All three are stored wide.
void exact_product(Stream&, const Matrix& a, const Matrix& b, double scale, bool adds,
                   const Matrix& out);
void exact_reduce(Stream&, const Reduce&);
void exact_norm(Stream&, const RowNorm&, Array y);
void exact_norm_gradient(Stream&, const RowNorm&, const NormGradient&);
void exact_softmax(Stream&, const Softmax&);
void exact_cross_entropy(Stream&, const CrossEntropy&);
void exact_attention(Stream&, const Attention&);
void exact_attention_gradient(Stream&, const Attention&, const AttentionGradient&);

}  // namespace guardbit::detail::cuda
