#pragma once

// Lion (Chen et al., 2023), as an optimizer's rule of one's own. It names no format or rank.

#include <guardbit.h>

inline guardbit::OptimizerRule lion(double beta1 = 0.9, double beta2 = 0.99) {
  using namespace guardbit;
  const auto step = [=](const OptimizerRule::Piece& p, const OptimizerRule::Step& now) {
    const Tensor &w = p.weights, &g = p.gradient, &m = p.state[0];
    const double decay = p.decays ? now.options.weight_decay : 0;
    w.assign(w * (1 - now.lr * decay) - sign(m * beta1 + g * (1 - beta1)) * now.lr);
    m.assign(m * beta2 + g * (1 - beta2));
  };
  return {.name = "lion",
          .title = "Lion",
          .state = {{"momentum"}},
          .step = step,
          .flags = {"weight-decay"}};
}
