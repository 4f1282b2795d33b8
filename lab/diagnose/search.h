#pragma once

// From a recipe whose gradient is wrong to the fewest, deepest overrides that put it right.

#include "lab/diagnose/judge.h"
#include "lab/diagnose/suspects.h"

namespace guardbit::detail {

struct Fix {
  /// The worst first.
  std::vector<Suspect> suspects;
  bool minimal = true;
  /// Sites at fault that need no entry of their own, since other entries cure them.
  std::vector<Suspect> covered;
  /// Whether the user stopped the search, so that this is only the last fix that passed.
  bool is_stopped = false;

  Remedies remedies() const { return {suspects.begin(), suspects.end()}; }
};

/// `seen` is the examination of `recipe`, or of one with the same passes. The judge has confirmed
/// the result, unless that is stopped. Nothing, if no widening passes.
std::optional<Fix> find_fix(Trials& trials, Judge& judge, const std::string& recipe,
                            const Examination& seen);

}  // namespace guardbit::detail
