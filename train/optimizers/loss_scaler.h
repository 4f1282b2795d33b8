#pragma once

#include <algorithm>

#include "engine/recipe.h"

namespace guardbit {

/// The factor on the loss that keeps small gradients above fp16's underflow. A dynamic one follows
/// PyTorch's GradScaler, but never falls below 1: smaller scales cure nothing, and end at zero.
struct LossScaler {
  explicit LossScaler(const LossScaling& scaling = {})
      : dynamic(scaling.dynamic), scale(scaling.initial) {}

  /// Whether another try could do better after an overflow.
  bool can_back_off() const { return dynamic && scale > 1; }

  void update(bool overflowed) {
    if (!dynamic) return;
    clean_steps = overflowed ? 0 : clean_steps + 1;
    if (overflowed) scale = std::max(1.0, scale / 2);
    if (clean_steps < growth_interval) return;
    clean_steps = 0;
    if (2 * scale <= largest_finite(fp32)) scale *= 2;
  }

  bool dynamic;
  double scale;
  int64_t clean_steps = 0;
  int64_t growth_interval = 2000;
};

}  // namespace guardbit
