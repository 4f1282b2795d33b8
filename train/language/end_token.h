#pragma once

#include "train/language/assemble.h"

namespace guardbit {

/// Refuses a run whose frozen head cannot tell the token that ends its answers from others. Base
/// models often have such a token, unused in their training, and would never learn to stop.
void require_learnable_end(const Assembly& assembly, int32_t end_token);

}  // namespace guardbit
