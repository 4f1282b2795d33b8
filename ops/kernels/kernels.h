#pragma once

// What a back end implements. Ops check shapes before they get here, and never pass empty work.
// Pointers are to the device's memory, and spans to the host's. Unless a field says otherwise,
// every array may have any floating format, and no output overlaps an input.

#include <span>

#include "engine/device.h"
#include "engine/random.h"
#include "ops/kernels/adamw_math.h"

namespace guardbit::detail {

/// Element (i, j) lies at i * row_stride + j * column_stride. One of the strides is 1.
struct Matrix {
  Array array;
  int64_t rows = 0, columns = 0, row_stride = 0, column_stride = 1;
  /// int8 only: one for each run of consecutive elements, so for each row until it is transposed.
  /// A value is code * scale, computed wide.
  const float* scales = nullptr;
  bool scales_by_column = false;

  constexpr explicit operator bool() const { return bool(array); }
  constexpr Array at(int64_t i, int64_t j) const {
    return array + (i * row_stride + j * column_stride);
  }
  constexpr Matrix transposed() const {
    return {array, columns, rows, column_stride, row_stride, scales, !scales_by_column};
  }
};

/// The scale of row or column i is data[i * stride], so a stride of 0 gives one for all.
struct CodeScales {
  const float* data = nullptr;
  int64_t stride = 0;
  /// For integers in blocks along k: each `length` terms on, the scales lie `step` further.
  int64_t length = 0, step = 0;
};

/// scale * a b, with each operand first rounded to its `format`. `b` may be int8.
struct Product {
  Matrix a, b;  // [m, k] and [k, n]
  Format a_format, b_format;
  double scale = 1;
  /// Optional, for a's rows and b's columns, in the main product only. That operand then holds
  /// codes, as i8 for an integer format and otherwise as fp32, and the finished sum is scaled. If
  /// either has blocks, see `has_block_sums` in sums.h.
  CodeScales a_scales, b_scales;
};

/// Where a Gemm lies in a larger one. Only stochastic sums depend on it.
struct Origin {
  int64_t row = 0, column = 0, term = 0;
  /// Those of the larger result, or 0 if there is none.
  int64_t columns = 0;
};

/// out = round(main + extra + addend): summed wide, rounded once.
struct Gemm {
  Product main;
  /// Optional, with a k of its own: LoRA's term.
  Product extra;
  /// Optional, [m, n]. A row stride of 0 makes it a bias. It may be `out` itself.
  Matrix addend;
  /// Row-major, perhaps with a gap between rows.
  Matrix out;
  /// fp64 sums in double even when no array is fp64.
  Format accumulate = fp32;
  /// For an accumulator that rounds stochastically.
  Seed seed;
  Origin origin;
  /// Optional, row-major: the running total of earlier terms, from which the sum goes on. It may be
  /// `out` itself. See `stretch_of` in sums.h.
  Matrix start;
};

/// A Gemm whose main operands are still to be rounded to formats with one scale for the tensor.
struct ScalingGemm {
  Gemm gemm;
  /// For a and b: as in ScaleBlocks.
  std::array<double, 2> remembered{};
  /// It gets the largest magnitudes of a and b.
  float* maxima = nullptr;
};

/// out = f(a[, b]); or with `dy`, out and out_b are the gradients of a and b, each optional.
struct Map {
  int function = 0;  // A place in element::Functions.
  Array a, b, dy, out, out_b;
  int64_t count = 0;
  /// `b` is one element, used for all. Never with `dy`.
  bool b_is_scalar = false;
};

/// [outer, length, inner] to [outer, inner]: the sum divided by `divisor`, or the maximum, which
/// is NaN if any term is.
struct Reduce {
  Array in, out;
  int64_t outer = 1, length = 1, inner = 1;
  bool maximum = false;
  double divisor = 1;
};

/// element::dropout on [rows, columns]. Element (i, j) has the index i * width + first + j, which
/// is its place in the unsharded tensor. `out` may be `in`.
struct Dropout {
  Array in, out;
  int64_t rows = 0, columns = 0, width = 0, first = 0;
  double probability = 0;
  Seed seed;
};

/// Row i of out is row indices[i] of the table, which is row-major and may be int8.
struct GatherRows {
  Matrix table;
  const int32_t* indices = nullptr;
  int64_t count = 0;
  Array out;
};

/// Row targets[g] of out is the sum, in order, of in's rows order[starts[g] .. starts[g + 1]).
/// Other rows of out are left alone.
struct ScatterRows {
  Array in, out;
  const int32_t *targets = nullptr, *starts = nullptr, *order = nullptr;
  int64_t groups = 0, width = 0;
};

/// For each row: y = (x - mean) / sqrt(variance + eps) * gain + bias. Without `centred` the mean
/// is taken as 0, which is RMSNorm. The bias is optional.
struct RowNorm {
  Array x, gain, bias;
  int64_t rows = 0, width = 0;
  double eps = 0;
  bool centred = false;
};

/// Each of dx, dgain and dbias is optional. The statistics are computed again from x.
struct NormGradient {
  Array dy, dx, dgain, dbias;
  /// A token has this many rows, and each has its own sums: dgain and dbias are [heads, width].
  int64_t heads = 1;
};

/// In each head, turns the pair (x[i], x[i + head_size / 2]) by its token's i-th angle.
struct Rope {
  Array in, out;  // [tokens, heads * head_size]
  /// fp32 or fp64, [positions, head_size]: a position's cosines, then its sines.
  Array table;
  const int32_t* positions = nullptr;
  int64_t tokens = 0, heads = 0, head_size = 0;
  /// Turn the other way, which is the gradient.
  bool inverse = false;
};

/// Causal attention within each row of a micro-batch, with grouped key-value heads:
/// out = round(softmax(round(q.k, scores) / sqrt(head_size)), compute) v.
/// A back end may round the probabilities before it divides them by their sum.
struct Attention {
  /// Row-major in `compute`, perhaps with gaps: [tokens, heads * head_size] and, for k and v,
  /// [past + tokens, kv_heads * head_size].
  Matrix q, k, v;
  int64_t heads = 0, kv_heads = 0, head_size = 0;
  /// Row r is tokens [offsets[r], offsets[r + 1]), and is not empty. One list in both memories.
  std::span<const int32_t> offsets;
  const int32_t* device_offsets = nullptr;
  /// Cached keys that come before the first query. Nonzero only for one row, and forward.
  int64_t past = 0;
  Format scores, compute;
  /// Written by forward and read by backward. out: like q, without gaps. log_sums: wide,
  /// [heads, tokens], the log of each softmax's denominator.
  Array out, log_sums;
  /// Stochastic scores: that of a head, a token and its row's j-th key draws
  /// seed.with((first_head + head) * tokens + token).noise(j), the same in both passes.
  Seed seed;
  int64_t first_head = 0;
};

/// In `compute`, or wide where that rounds stochastically, without gaps. The scores' gradient is
/// rounded to `compute` before its products, as the probabilities are.
struct AttentionGradient {
  Array dout, dq, dk, dv;
};

/// Along each row of [rows, width].
struct Softmax {
  Array in, out;
  int64_t rows = 0, width = 0;
  bool log = false;
};

/// losses[i] = -log softmax(logits[i])[targets[i]], and 0 where the target is negative.
struct CrossEntropy {
  Matrix logits;  // Row-major, perhaps with gaps.
  const int32_t* targets = nullptr;
  Array losses;
  /// Optional: weight * (softmax - one-hot), and 0 where the target is negative. It may be
  /// `logits` itself.
  Matrix gradient;
  double weight = 1;
};

/// Tensors are sharded in units of this many elements.
inline constexpr int64_t unit_size = 1024;

/// Elements of a tensor, and the sums that they are added to. Both sums are optional, and are
/// integers that doubles hold exactly. So their order is free, and ranks can add theirs up.
struct Run {
  Array array;
  int64_t count = 0;
  /// The digits of an element::ExactSum, for the elements' squares.
  double* squares = nullptr;
  /// For `times` x element::hashed of each element, modulo 2^32. The i-th has the index
  /// split.whole(first + i).
  double* hash = nullptr;
  int64_t first = 0;
  Split split;
  uint32_t times = 1;
};

struct AdamTensor {
  Array weights, gradient, first, second;
  /// Optional: gets the stored weights, rounded again to its own format.
  Array value_shard;
  int64_t count = 0;
  bool decays = false;
};

class Kernels : public Device {
 public:
  virtual void gemm(const Gemm&) = 0;
  /// For decoding: `gemm` with one row of a, where b is the transpose of a whole packed matrix. If
  /// a has scales, b stands for its integer codes and scales, and otherwise for its values. False
  /// means that nothing was done, and b must be unpacked.
  virtual bool packed_gemm(const Gemm&) { return false; }
  /// Whether `gemm` should get these scaled operands as codes and scales.
  virtual bool multiplies_codes(const Format& /*a*/, const Format& /*b*/) const { return false; }
  /// One or two that do not read each other's results. An operand that both have is read once.
  /// False means that nothing was done, and the caller must round the operands.
  virtual bool scaling_gemms(std::span<const ScalingGemm> /*all*/) { return false; }
  virtual void map(const Map&) = 0;
  virtual void reduce(const Reduce&) = 0;
  virtual void dropout(const Dropout&) = 0;
  virtual void gather_rows(const GatherRows&) = 0;
  virtual void scatter_rows(const ScatterRows&) = 0;
  virtual void norm(const RowNorm&, Array y) = 0;
  virtual void norm_gradient(const RowNorm&, const NormGradient&) = 0;
  virtual void rope(const Rope&) = 0;
  virtual void attention(const Attention&) = 0;
  virtual void attention_gradient(const Attention&, const AttentionGradient&) = 0;
  virtual void softmax(const Softmax&) = 0;
  virtual void cross_entropy(const CrossEntropy&) = 0;

  virtual void digest(std::span<const Run> runs) = 0;
  /// The value of an element::ExactSum.
  virtual void round_sum(const double* digits, double* value) = 0;
  /// element::AdamUpdate on each tensor, in place. Unless the totals are finite, nothing changes.
  virtual void adamw(std::span<const AdamTensor> tensors, const element::AdamSettings& settings,
                     const element::StepTotals* totals) = 0;

  /// How many tokens' logits the head holds at once. A constant, since it orders a sum.
  virtual int64_t head_chunk() const = 0;
};

/// Every Device is made by a back end.
inline Kernels& kernels(Device& device) { return static_cast<Kernels&>(device); }

}  // namespace guardbit::detail
