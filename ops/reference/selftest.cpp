#include "ops/reference/selftest.h"

#include <fmt/format.h>

#include <algorithm>
#include <exception>

#include "ops/reference/cases.h"

namespace guardbit {
namespace {

using reference::Check;

std::vector<Check> case_checks() {
  std::vector<Check> checks;
  for (const reference::Case& c : reference::cases()) {
    for (const std::string& text : c.recipes) {
      const auto run = [&c, &text](Device& device) {
        const Recipe recipe(text);
        return comparisons(c, evaluate(c, draw(c), recipe, device), recipe);
      };
      checks.push_back({fmt::format("{} [{}]", c.name, text), elements_of(c), run});
    }
  }
  return checks;
}

// Each op's case under each of its recipes, then the kernels that have no op.
std::vector<Check> all_checks(Device& device) {
  const bool repeats_cpu = &device != &cpu() && &device.exact() == &device;
  std::vector<Check> checks = repeats_cpu ? reference::exact_checks() : case_checks();
  checks.insert(checks.end(), reference::kernel_checks().begin(), reference::kernel_checks().end());
  for (Check& check : reference::sum_checks()) checks.push_back(std::move(check));
  if (device.name() == "cuda") {
    for (Check& check : reference::agreement_checks()) checks.push_back(std::move(check));
  }
  if (device.name() == "cuda" && !repeats_cpu)
    std::ranges::move(reference::gpu_product_checks(), std::back_inserter(checks));
  return checks;
}

std::string faults(const Check& check, Device& device) {
  std::string found;
  try {
    for (const reference::Comparison& comparison : check.run(device)) {
      const std::string mismatch = first_mismatch(comparison);
      if (!mismatch.empty()) found += (found.empty() ? "" : "; ") + mismatch;
    }
  } catch (const std::exception& error) {
    found += fmt::format("{}stopped: {}", found.empty() ? "" : "; ", error.what());
  }
  return found;
}

}  // namespace

SelftestResult selftest(Device& device, const SelftestOptions& options) {
  std::vector<Check> checks = all_checks(device);
  std::erase_if(checks, [&](const Check& check) {
    return check.elements > options.max_elements ||
           check.name.find(options.filter) == std::string::npos;
  });
  SelftestResult result;
  for (size_t i = 0; i < checks.size(); ++i) {
    if (options.progress) options.progress(int(i), int(checks.size()), checks[i].name);
    const std::string found = faults(checks[i], device);
    if (found.empty()) {
      ++result.passed;
    } else {
      result.failures.push_back(fmt::format("{}: {}", checks[i].name, found));
    }
  }
  return result;
}

}  // namespace guardbit
