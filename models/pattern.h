#pragma once

#include <functional>
#include <string>

#include "io/json_object.h"

namespace guardbit::detail {

using Selector = std::function<bool(const std::string& path)>;

// Whether a module's whole path matches a regular expression that comes from the setting `key`.
Selector matching(const std::string& pattern, const JsonObject& file, const std::string& key);

}  // namespace guardbit::detail
