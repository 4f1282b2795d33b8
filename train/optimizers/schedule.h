#pragma once

#include <algorithm>
#include <array>
#include <string>

#include "engine/math.h"

namespace guardbit {

/// The learning rate: a linear rise to `peak`, then `shape` toward `floor`.
struct Schedule {
  static constexpr std::array shapes{"constant", "linear", "cosine"};

  std::string shape = "constant";
  double peak = 0, floor = 0;
  int64_t warmup = 0, steps = 1;
  /// The updates that came before this schedule, as in a branch on new data.
  int64_t start = 0;

  /// `updates` counts the steps that changed the weights, so a skipped step does not move it.
  double rate(int64_t updates) const {
    updates -= start;
    if (updates < warmup) return peak * double(updates + 1) / double(warmup);
    if (shape == "constant") return peak;
    const double done =
        std::min(1.0, double(updates - warmup) / double(std::max<int64_t>(1, steps - warmup)));
    const double left = shape == "linear" ? 1 - done : (1 + math::rotation(done / 2).cos) / 2;
    return floor + (peak - floor) * left;
  }
};

}  // namespace guardbit
