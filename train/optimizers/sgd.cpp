// SGD, as torch.optim.SGD has it. Its decay is a term of the gradient, and so enters the momentum.

#include "ops/ops.h"
#include "train/optimizers/rule.h"

namespace guardbit {

OptimizerRule sgd(double momentum) {
  const auto step = [momentum](const OptimizerRule::Piece& p, const OptimizerRule::Step& now) {
    const double decay = p.decays ? now.options.weight_decay : 0;
    Tensor direction = decay == 0 ? p.gradient : p.gradient + p.weights * decay;
    if (momentum != 0) {
      direction = p.state[0] * momentum + direction;
      p.state[0].assign(direction);
    }
    p.weights.assign(p.weights - direction * now.lr);
  };
  OptimizerRule rule{.name = "sgd", .title = "SGD", .step = step, .flags = {"weight-decay"}};
  if (momentum != 0) rule.state = {{"momentum"}};
  return rule;
}

}  // namespace guardbit
