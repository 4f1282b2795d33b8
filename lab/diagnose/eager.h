#pragma once

// Would eager PyTorch, which rounds scores and logits to `compute`, go wrong where Guardbit does
// not?

#include "lab/diagnose/error_map.h"
#include "lab/diagnose/trials.h"

namespace guardbit::detail {

/// Fills in `pytorch` and `not_modelled`.
void check_eager(Trials& trials, const Trace& trace, Diagnosis& diagnosis);

}  // namespace guardbit::detail
