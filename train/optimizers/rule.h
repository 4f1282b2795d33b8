#pragma once

// What one optimizer is to the rest of Guardbit. Schedules, clipping, skipped steps, rounding,
// sharding and checkpoints are the same for all of them. docs/reference/optimizers.md is the guide.

#include <optional>
#include <unordered_map>

#include "engine/module.h"
#include "train/optimizers/schedule.h"

namespace guardbit {

struct OptimizerOptions;

struct OptimizerRule {
  /// A tensor that is kept for each parameter, and starts at zero.
  struct State {
    /// Such as "first moment".
    std::string name;
    /// The part of the role `moments` that it is stored in.
    Format Formats::* format = &Formats::first_moment;
    /// Whether a step divides by its root, so that one flushed to zero makes the step huge.
    bool is_divisor = false;
  };
  /// Some consecutive elements of one parameter, with the same elements of its state. Under
  /// `takes_whole` it is all of them, in the parameter's shape.
  struct Piece {
    Tensor weights, gradient;
    Tensors state;
    /// Whether `weight_decay` applies, as it does to matrices.
    bool decays = false;
    /// For `fused_step`: where to put the new weights in `compute`, if anywhere.
    Tensor value_shard;
    const Parameter* parameter = nullptr;
    /// Distinct for each parameter and step. Where pieces begin depends on the mesh, so only a rule
    /// that takes whole tensors may draw from it.
    Seed seed;
  };
  struct Step {
    const OptimizerOptions& options;
    double lr = 0;
    /// Counts the updates of these parameters, from 1.
    int64_t t = 1;
  };
  /// Values that a step rounds to a role of their own, and does not keep.
  struct Inner {
    std::string role;
    std::function<Format(const Formats&)> format;
  };

  /// As a run records it, and as a sentence names it: "adamw" and "Adam".
  std::string name, title;
  std::vector<State> state;
  /// Updates the weights and the state in place. All are fp32 or fp64, and the gradient has been
  /// unscaled and clipped. The optimizer then rounds each to its role.
  std::function<void(const Piece&, const Step&)> step;
  /// Those of the flags "betas", "eps" and "weight-decay" that `step` obeys. A run refuses one
  /// that none of its rules does.
  std::vector<std::string> flags;

  // The rest is optional.

  /// Whether it takes this parameter of that module. AdamW takes the others.
  std::function<bool(const Module&, const Parameter&)> covers;
  /// Needed unless each element's step depends on that element alone.
  bool takes_whole = false;
  std::optional<Inner> inner;
  /// Faster than `step`: the same on tensors as they are stored, where they round to nearest. It
  /// unscales and clips by `totals`, an element::StepTotals, and does nothing if that is not
  /// finite.
  std::function<void(std::span<const Piece>, const Step&, const Tensor& totals, double loss_scale)>
      fused_step;
};

inline constexpr double default_muon_momentum = 0.95;

/// These have the formulas of torch.optim, at its defaults.
const OptimizerRule& adamw();
OptimizerRule muon(double momentum = default_muon_momentum);
OptimizerRule sgd(double momentum = 0);

/// What Muon covers: the weights of linear layers other than the head, and their LoRA factors.
bool is_hidden_matrix(const Module& module, const Parameter& parameter);

struct OptimizerOptions {
  Schedule schedule;
  double beta1 = 0.9, beta2 = 0.999, eps = 1e-8;
  /// For matrices only.
  double weight_decay = 0;
  /// The largest gradient norm, or 0 for no clipping.
  double clip = 0;
  /// For stochastic updates and moments.
  Seed seed;
  OptimizerRule rule = adamw();
};

namespace detail {

/// The flags that a rule may obey or not.
inline constexpr std::array<std::string_view, 3> rule_flags{"betas", "eps", "weight-decay"};

using RuleOfEach = std::unordered_map<const Parameter*, const OptimizerRule*>;

/// For each trained parameter: `chosen`, which must outlive the result, or AdamW. Refuses a rule
/// that is incomplete, or covers none of them.
RuleOfEach assign_rules(Module& model, const OptimizerRule& chosen);

/// What follows a parameter's name in a checkpoint's name for its state, such as ".first_moment".
std::string suffix_of(const OptimizerRule::State& state);

}  // namespace detail
}  // namespace guardbit
