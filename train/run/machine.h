#pragma once

#include <string_view>

#include "io/json.h"

namespace guardbit {

/// Adds `version` and `machine` to a result. `device` is a Device's description.
void add_version_and_machine(Json& result, std::string_view device);

}  // namespace guardbit
