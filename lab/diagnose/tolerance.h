#pragma once

#include "engine/recipe.h"

namespace guardbit::detail {

/// The largest gradient error that is usual for operands in this format.
double tolerance_for(const Format& format);
/// The same for the coarsest of a module's scaled formats, or 0 if it has none.
double scaled_tolerance(const Formats& formats);

}  // namespace guardbit::detail
