#pragma once

#include "train/workload.h"

namespace guardbit::detail {

/// Calls a user's `open`, and adds what a run needs beside the model and its examples: defaults,
/// hashes, a held-out loss and an export. Refuses the settings that only a language model has.
Workload open_own_model(const std::function<Workload(const Opening&)>& open,
                        const Opening& opening);

}  // namespace guardbit::detail
