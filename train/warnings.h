#pragma once

#include "train/workload.h"

namespace guardbit {

/// Whether values that fp32 holds can overflow it, or underflow. A scale moves the range to them.
constexpr bool has_short_range(const Format& f) {
  return !is_scaled(f) && f.grid.exponent_bits < fp32.grid.exponent_bits;
}

/// Those that a gradient passes through, with the loss scale in it.
inline std::array<Format, 6> gradient_formats(const Formats& f) {
  return {f.compute, f.residual, f.matmul.dgrad_grad, f.matmul.wgrad_grad, f.reduce, f.grads};
}

/// Refuses a resolved recipe whose scaled optimizer state would reach no trained tensor.
void require_scaled_state_in_use(const Workload& workload, const Recipe& recipe,
                                 const Settings& settings);

/// What a resolved recipe risks on this model, each with its cure. A risky recipe still runs.
std::vector<std::string> recipe_warnings(const Workload& workload, const Recipe& recipe,
                                         const Settings& settings, bool training);

/// Adds a warning if the recipe's products miss tensor cores that fp16 would get.
void warn_of_idle_tensor_cores(std::vector<std::string>& warnings, const Recipe& recipe,
                               const Device& device);

}  // namespace guardbit
