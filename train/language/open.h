#pragma once

// What the general part of training calls in the language-model part.

#include "train/workload.h"

namespace guardbit {

/// A transformer, perhaps with an adapter, and the files of text that the settings name.
Workload open_language_model(const Opening& opening);

/// Refuses a template, an encoding or columns that cannot be used.
void check_reading(const Settings& settings);

}  // namespace guardbit
