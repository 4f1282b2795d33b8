#pragma once

// The one list of cases. The selftest, the gradient check and the same-bits tests all walk it.

#include <functional>
#include <string>
#include <vector>

#include "engine/apply.h"
#include "ops/reference/formulas.h"

namespace guardbit::reference {

/// Decides an operand's format, and whether it has a gradient.
enum class Kind { absent, activation, residual, logits, trained, frozen };

/// How an operand that is no parameter lies in memory. What surrounds it is NaN.
enum class Layout {
  plain,
  shifted,     ///< Contiguous, one element past an aligned address.
  sliced,      ///< Misaligned too, with an odd gap between rows.
  transposed,  ///< As `sliced`, with the last two axes swapped.
};

enum class Spread {
  even,
  near_zero,  ///< Over many binades, down to fp16's subnormals.
  whole,      ///< Integers, so that there are ties.
};

struct Operand {
  Shape shape;
  double low = -1, high = 1;
  Kind kind = Kind::activation;
  Layout layout = Layout::plain;
  Spread spread = Spread::even;
};

/// The gradient that backward starts from.
enum class Start { random, one, no_backward };

struct Case {
  std::string name;
  std::vector<Operand> operands;
  /// Of the first result. Any others are wide, and have no gradient.
  Shape shape;
  std::function<Tensors(const Tensors&)> run;
  std::function<Expected(const Given&)> expect;
  Role output = Role::compute;
  std::vector<std::string> recipes = {"fp64", "fp32", "bf16-mixed", "fp16-mixed", "bf16-true"};
  Start start = Start::random;
  /// False where the inputs sit on a kink, and finite differences mean nothing.
  bool smooth = true;
};

const std::vector<Case>& cases();

/// Those of its operands and its result.
inline int64_t elements_of(const Case& c) {
  int64_t elements = element_count(c.shape);
  for (const Operand& operand : c.operands) elements += element_count(operand.shape);
  return elements;
}

/// fp64 tensors, seeded by the case's name.
struct Draw {
  Tensors inputs;
  Tensor dy;
};

Draw draw(const Case& c);

struct Outcome {
  /// As they were stored.
  Tensors inputs;
  Tensor dy;
  /// What the op was given for its random numbers.
  Seed seed;
  /// A gradient for each input, absent where there is none.
  Tensors results, gradients;
};

Outcome evaluate(const Case& c, const Draw& drawn, const Recipe& recipe, Device& device);

/// A tensor, and what it should be before its rounding to `format`.
struct Comparison {
  std::string what;
  Tensor got;
  Bounded expected;
  Format format;
};

std::vector<Comparison> comparisons(const Case& c, const Outcome& outcome, const Recipe& recipe);

/// The first element outside its bound, in words; empty if there is none. A NaN is outside, unless
/// exactly that is expected.
std::string first_mismatch(const Comparison& comparison);

/// The stored values of a tensor on any device.
Bounded stored(const Tensor& x, const Format& wide);

/// A copy of `x` on the device.
Tensor laid_out(const Tensor& x, Layout layout, Device& device);

struct Check {
  std::string name;
  int64_t elements = 0;
  std::function<std::vector<Comparison>(Device&)> run;
};

/// For the kernels that no op calls.
const std::vector<Check>& kernel_checks();
/// For the accumulators, and products of codes.
std::vector<Check> sum_checks();
/// For a device other than the CPU, whose rounding to every kind of format it must repeat.
std::vector<Check> agreement_checks();
/// For a GPU's own ways to multiply. Some are far too large for a simulated one.
std::vector<Check> gpu_product_checks();
/// For an exact device other than the CPU, whose every case must have the CPU's bits.
std::vector<Check> exact_checks();

}  // namespace guardbit::reference
