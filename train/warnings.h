#pragma once

#include "train/assemble.h"

namespace guardbit {

/// What a resolved recipe risks on this model, each with its cure. A risky recipe still runs.
std::vector<std::string> recipe_warnings(const Assembly& assembly, const Recipe& recipe,
                                         const Settings& settings, bool training);

}  // namespace guardbit
