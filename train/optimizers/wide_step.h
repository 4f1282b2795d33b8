#pragma once

// The AdamW step for state that the fused kernel cannot round: it is widened, stepped, and rounded
// in a pass of its own.

#include "engine/module.h"
#include "ops/kernels/adamw_math.h"

namespace guardbit::detail {

bool steps_wide(const Formats& formats);

/// `totals` is an element::StepTotals, and is finite.
void step_wide(Parameter& parameter, const Tensor& first, const Tensor& second,
               const element::AdamSettings& settings, const Tensor& totals, Seed seed);

}  // namespace guardbit::detail
