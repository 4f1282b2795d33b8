#pragma once

#include <functional>
#include <optional>
#include <string_view>
#include <vector>

#include "engine/recipe.h"
#include "engine/tensor.h"

namespace guardbit {

/// The format that an op wants an input or its result in.
enum class Role {
  compute,
  residual,
  logits,
  wide,    ///< fp32, or fp64 where `compute` is.
  stored,  ///< An input as it is; a result in the first input's format.
};

/// All that an op or its gradient depends on. To run either again in fp64, widen a copy of this.
struct Call {
  /// The inputs, after their casts. In backward, an input that the op did not keep is absent.
  Tensors inputs;
  Formats formats;
  /// The format of the result.
  Format output;
  /// Distinct for each step, micro-batch, module and op.
  Seed seed;
  /// For each input, the format of its gradient, if backward wants one.
  std::vector<std::optional<Format>> wanted;

  /// Whether a tape is open, as it is in training and not in evaluation.
  bool is_training = false;
  /// For each input, the parameter whose value it is, or null. Backward has these too.
  std::vector<const Parameter*> owners;
  /// Backward only: what forward returned, and the gradient of its result.
  Tensors outputs;
  Tensor dy;

  /// Under tensor parallelism: this rank's part of the result's features, and of each input's. The
  /// list is empty if no input is split.
  Split split;
  std::vector<Split> input_splits;

  Split split_of(size_t input) const {
    return input_splits.empty() ? Split{} : input_splits[input];
  }
};

/// What those who observe an op need to know of it.
enum class OpKind {
  other,
  view,       ///< It only moves values, and so rounds nothing.
  cast,       ///< It only rounds. A recipe decides whether it runs at all.
  product,    ///< It multiplies its first input by its second, under `matmul` and `accumulate`.
  attention,  ///< Its inputs are queries, keys and values, under `attention`.
};

/// Values that an op rounds to a role of their own and never returns, such as attention's scores.
struct InnerValues {
  std::string_view role;
  Format Formats::* format;
  /// Their greatest magnitude, before that rounding.
  std::function<double(const Call&)> peak;
};

/// `forward` and `gradient` are pure, and capture no tensor that needs a gradient. Other ops that
/// they call work in their inputs' formats, and neither the tape nor an observer sees them.
struct Op {
  std::string_view name;
  Role output = Role::compute;
  /// Returns the result, and then any other tensors that `gradient` needs. Only the result gets a
  /// gradient.
  std::function<Tensors(const Call&)> forward;
  /// Returns a gradient for each input that `wanted` names. `apply` rounds it to the wanted format.
  std::function<Tensors(const Call&)> gradient;
  /// Whether `gradient` reads the result.
  bool keeps_result = false;
  /// Whether running `forward` again is better than holding the result until backward. On a GPU it
  /// never is, since a pass over memory costs too much beside the fast products.
  bool cheap = false;
  /// The result's format, where the op's caller chose it and no role does.
  std::optional<Format> format;

  OpKind kind = OpKind::other;
  std::optional<InnerValues> inner;
  /// A loss returns its weighted total, then its terms, and then its inputs' gradients, which it
  /// works out as it goes.
  bool is_loss = false;
  /// Under tensor parallelism a result is split as its inputs are, and the tape sums over the ranks
  /// the gradient of an input that is whole. An op that sees to both itself gives its split here.
  std::optional<Split> split;
};

struct Input {
  /// May be absent. A floating parameter is not cast: the recipe already gave it its format.
  Tensor tensor;
  Role role = Role::compute;
  /// Whether `gradient` reads it.
  bool keep = true;
};

/// Casts the inputs by the recipe, runs the op, records it on the tape and tells the observers.
/// Returns what `forward` returned. Outside a `Context`, `compute` is the inputs' widest format.
Tensors apply(Op op, std::vector<Input> inputs);

/// The differentiable `Tensor::to`.
Tensor cast(const Tensor& x, const Format& format);

/// Whether an open tape would carry a gradient back to `x`.
bool needs_gradient(const Tensor& x);

}  // namespace guardbit
