#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <string>
#include <string_view>
#include <vector>

#include "engine/device.h"

namespace guardbit {

struct SelftestOptions {
  /// Only the checks whose name holds this text. A name is like "gelu [bf16-mixed]".
  std::string filter;
  /// Only those whose inputs and result have at most this many elements, for a slow device.
  int64_t max_elements = std::numeric_limits<int64_t>::max();
  /// Called before each check.
  std::function<void(int done, int total, std::string_view name)> progress;
};

struct SelftestResult {
  int passed = 0;
  /// A line for each failed check: the case, recipe, element, value, expected value and bound.
  std::vector<std::string> failures;
};

/// Checks every op, its gradient and the optimizer's kernels against fp64, under each recipe that
/// changes their arithmetic. A GPU's exact ops must have the CPU's bits instead. It goes on past a
/// failure or an exception.
SelftestResult selftest(Device& device, const SelftestOptions& options = {});

}  // namespace guardbit
