#pragma once

// From a recipe whose gradient is wrong to the fewest, deepest overrides that put it right.

#include "lab/diagnose/judge.h"
#include "lab/diagnose/remedies.h"

namespace guardbit::detail {

/// A remedy, with what led to it.
struct Suspect : Remedy {
  /// The overflow that it cures, if that is why it is here.
  std::optional<NonFinite> overflow;
  /// Else the op that did the most harm at its site, if it has one.
  std::optional<OpError> worst;
};

struct Fix {
  /// The worst first.
  std::vector<Suspect> suspects;
  bool minimal = true;
  /// A site at fault that needs no entry of its own, since the whole model is widened.
  std::optional<Suspect> covered;
  /// Whether the user stopped the search, so that this is only the last fix that passed.
  bool is_stopped = false;

  Remedies remedies() const { return {suspects.begin(), suspects.end()}; }
};

/// `seen` is the examination of `recipe`, or of one with the same passes. The judge has confirmed
/// the result, unless that is stopped. Nothing, if no widening passes.
std::optional<Fix> find_fix(Trials& trials, Judge& judge, const std::string& recipe,
                            const Examination& seen);

}  // namespace guardbit::detail
