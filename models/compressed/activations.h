#pragma once

// Brings a quantised checkpoint's rounding of activations into a recipe.

#include "models/compressed/schemes.h"

namespace guardbit::detail {

// The recipe, with an entry for each rounding that it leaves open and can express exactly.
std::string with_activations(const std::string& recipe, const Compression& checkpoint,
                             Module& model);

// Refuses a recipe that leaves one open, and suggests the nearest that does not.
void require_activations(const std::string& recipe, const Compression& checkpoint, Module& model);

}  // namespace guardbit::detail
