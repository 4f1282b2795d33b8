#pragma once

// What one optimizer is to the rest of Guardbit. Schedules, clipping, skipped steps, rounding,
// sharding and checkpoints are the same for all of them.

#include "engine/module.h"
#include "train/optimizers/schedule.h"

namespace guardbit {

struct OptimizerRule;
extern const OptimizerRule adamw_rule;

struct OptimizerOptions {
  Schedule schedule;
  double beta1 = 0.9, beta2 = 0.999, eps = 1e-8;
  /// For matrices only.
  double weight_decay = 0;
  /// The largest gradient norm, or 0 for no clipping.
  double clip = 0;
  /// For stochastic updates and moments.
  Seed seed;
  const OptimizerRule* rule = &adamw_rule;
};

struct OptimizerRule {
  /// A tensor that is kept for each parameter, and starts at zero.
  struct State {
    /// Such as "first moment".
    std::string_view name;
    /// The part of the role `moments` that it is stored in.
    Format Formats::* format;
    /// Whether a step divides by its root, so that one flushed to zero makes the step huge.
    bool is_divisor = false;
  };
  /// Some consecutive elements of one parameter, with the same elements of its state.
  struct Piece {
    Tensor weights, gradient;
    Tensors state;
    bool decays = false;
    /// For `fused_step`: where to put the new weights in `compute`, if anywhere.
    Tensor value_shard;
  };
  struct Step {
    const OptimizerOptions& options;
    double lr = 0;
    /// Counts the updates of these parameters, from 1.
    int64_t t = 1;
  };

  /// As an op is named, and as a sentence names it: "adamw" and "Adam".
  std::string_view name, title;
  std::vector<State> state;
  /// Updates the weights and the state in place. All are fp32 or fp64, and the gradient has been
  /// unscaled and clipped. The optimizer then rounds each to its role.
  std::function<void(const Piece&, const Step&)> step;
  /// Optional, and faster: the same on tensors as they are stored, where they round to nearest. It
  /// unscales and clips by `totals`, an element::StepTotals, and does nothing if that is not
  /// finite.
  std::function<void(std::span<const Piece>, const Step&, const Tensor& totals, double loss_scale)>
      fused_step;
};

}  // namespace guardbit
