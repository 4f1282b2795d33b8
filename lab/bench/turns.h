#pragma once

// A shared machine's speed drifts by a fifth within seconds, so runs that follow one another cannot
// be compared. Here they take short turns instead.

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <vector>

namespace guardbit {

struct TimedTurn {
  double seconds = 0;
  /// The share of that time for which its threads were kept waiting by other programs.
  double waited = 0;
};

/// Takes this many steps. It gives nothing once it has failed.
using Runner = std::function<std::optional<TimedTurn>(int64_t steps)>;

struct Timing {
  /// Of one step: the median over the turns, and the distance between their quartiles, over that.
  double seconds = 0, spread = 0;
  int64_t turns = 0;
};

/// Gives each runner turns until it has been timed for `seconds`, in at least three. A turn that
/// was kept waiting does not count, and turns that disagree call for more. A runner has no timing
/// if it failed, or if four times the turns did not do.
///
/// The last `yardsticks` have a short turn in every round, for as long as any other goes on.
std::vector<std::optional<Timing>> take_turns(std::span<const Runner> runners, double seconds,
                                              size_t yardsticks = 0);

}  // namespace guardbit
