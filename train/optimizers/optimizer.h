#pragma once

#include <map>
#include <vector>

#include "dist/shards.h"
#include "train/optimizers/loss_scaler.h"
#include "train/optimizers/moment.h"
#include "train/optimizers/rule.h"

namespace guardbit {

struct Update {
  /// The sum of what was passed to `step`.
  double loss_sum = 0;
  /// Unscaled, and before clipping.
  double gradient_norm = 0;
  /// As they were for this step.
  double lr = 0, loss_scale = 1;
  /// The loss or a gradient was not finite, and nothing but the scale has changed.
  bool skipped = false;
  /// Skipped, with no lower scale left to try.
  bool incurable = false;

  struct Hashes {
    /// Of the weights before the update, and of the gradient. They do not depend on the mesh.
    uint32_t weights = 0, gradient = 0;
  };
  /// After a step on shards: for each trainable parameter, in the model's order.
  std::vector<Hashes> hashes;
};

/// An update rule, AdamW by default, with its schedule, clipping and loss scaler, which must agree
/// on what a skipped step is.
class Optimizer {
 public:
  struct State {
    Parameter* parameter;
    /// That of the options, or AdamW if that does not cover the parameter.
    const OptimizerRule* rule;
    /// One for each of the rule's `state`.
    std::vector<Moment> moments;
  };

  /// Takes the trainable parameters of a filled or sharded model.
  Optimizer(Module& model, OptimizerOptions options, LossScaler scaler = LossScaler());

  /// Unscales, clips and applies the gradients, then clears them. `losses` is fp64 on the model's
  /// device, and is added up in order. The one read from the device in a step is here.
  /// As in PyTorch, a parameter that got no gradient stays as it is, and so does its state.
  Update step(const Tensor& losses);
  /// The same after `shards.backward`. The norm is the whole mesh's, so all ranks skip together.
  Update step(Shards& shards);

  /// Those on this rank.
  bool weights_are_finite() const;

  Schedule& schedule() { return options_.schedule; }

  std::vector<State> states;
  LossScaler scaler;
  /// Steps that were not skipped: the schedule's clock.
  int64_t updates = 0;
  /// For each of `states`: the updates in which it had no gradient.
  std::vector<int64_t> missed;
  /// Under delayed scaling: each matrix's, frozen or not, by its name. A step advances them.
  std::map<std::string, std::shared_ptr<LayerHistories>> histories;

 private:
  Update apply(const Tensor& totals, const Shards* shards);
  void advance_histories(bool skipped, const Group& world);
  void step_unfused(double lr, double gradient_factor, const Shards* shards);

  OptimizerOptions options_;
  // `states` point to it, so it must stay in place when this moves.
  std::shared_ptr<const OptimizerRule> rule_;
};

/// Steps one parameter by its gradient as it is, for a caller that keeps the clock and the memory
/// of the state. The rule does not take whole tensors.
void step_alone(Optimizer::State state, const OptimizerRule::Step& step);

/// The memory that the optimizer keeps for each element of a parameter, beside its master.
double state_bytes(const Formats& formats, const OptimizerRule& rule);

}  // namespace guardbit
