#pragma once

#include "train/language/assemble.h"

namespace guardbit::detail {

/// The first half of `assemble`: finds the weights and the tokenizer that `model`, `adapter` and
/// `tokenizer` name, and pins them in the settings.
Assembly open_model(Settings& settings, Fetch what, std::optional<int64_t> base_seed);

}  // namespace guardbit::detail
