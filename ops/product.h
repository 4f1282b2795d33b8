#pragma once

// A sum of matrix products under a recipe: from tensors and formats to the GEMM kernel.

#include "engine/formats/history.h"
#include "ops/linear.h"
#include "ops/operands.h"

namespace guardbit::detail {

struct Factor {
  /// From `as_rows`, or a packed weight.
  Tensor x;
  Format format;
  bool transposed = false;
  /// The axis of x of which other ranks hold more, if any.
  int split_axis = -1;
  /// For a format with a history: see `history_of`.
  ScaleHistory* history = nullptr;
};

/// scale * a b
struct Term {
  Factor a, b;
  double scale = 1;
};

/// main + extra + addend, of which the last two are optional.
struct Sum {
  Term main, extra;
  Matrix addend;
  Format accumulate;
  /// Distinct for each sum of an op.
  Seed seed;
  /// Needed where a factor has a split axis. If that is the main product's k, the other two terms
  /// are whole on every rank, and so is the result.
  const LinearSplit* split = nullptr;
};

/// A factor as the kernel takes it, with the tensors that its description points into.
struct KernelOperand {
  Tensor x;
  Format format;
  bool transposed = false;
  /// Only if x holds codes: their scales, and how those lie.
  Tensor scales;
  CodeScales by;

  Matrix elements() const {
    Matrix m = matrix(x);
    if (scales) m.scales = nullptr;
    return transposed ? m.transposed() : m;
  }
};

/// Rounds the factors to their formats, and the sum once, to `out`'s.
void multiply(const Sum& sum, const Tensor& out);

struct SumInto {
  Sum sum;
  Tensor out;
};

/// Two such sums, or fewer. A GPU rounds a factor that both have in one pass.
void multiply(std::span<const SumInto> sums);

/// The main product's left or right factor as `multiply` rounds it, for backward to reuse.
Tensor rounded_factor(const Sum& sum, const Factor Term::* which);

/// An operand's history, in an op whose second input is the weight. It is null unless the op trains
/// a weight whose histories an optimizer keeps.
ScaleHistory* history_of(const Call& call, LayerHistories::Operand operand);

/// Runs a Gemm whose k is split over ranks, in the order of a single rank. `a` and `b` are this
/// rank's parts of the main product's operands. Every rank gets the result, which `out` holds.
void relay(const Gemm& gemm, const KernelOperand& a, const KernelOperand& b, const Split& k,
           const Tensor& out);

}  // namespace guardbit::detail
