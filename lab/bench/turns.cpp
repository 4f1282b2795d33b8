#include "lab/bench/turns.h"

#include <algorithm>
#include <cmath>

namespace guardbit {
namespace {

constexpr double longest_turn = 0.2, most_waited = 0.1, most_spread = 0.25, most_tries = 4;
constexpr int64_t least_turns = 3;

class Entry {
 public:
  Entry(const Runner& runner, double turn_length, double seconds, double spread)
      : runner_(runner), turn_length_(turn_length), wanted_(seconds), most_spread_(spread) {}

  void take_turn() {
    const std::optional<TimedTurn> turn = has_failed_ ? std::nullopt : runner_(steps_);
    has_failed_ = !turn;
    if (has_failed_) return;
    const double each = std::max(turn->seconds, 1e-9) / double(steps_);
    steps_ = std::max<int64_t>(1, std::llround(turn_length_ / each));
    // A turn that was too short served only to find out how many steps fill one.
    if (turn->seconds < turn_length_ / 4 && ++short_turns_ <= least_turns) return;
    ++tries_, spent_ += turn->seconds;
    if (turn->waited > most_waited) return;
    times_.insert(std::ranges::upper_bound(times_, each), each);
    timed_ += turn->seconds;
  }

  std::optional<Timing> timing() const {
    if (has_failed_ || std::ssize(times_) < least_turns) return {};
    const double median = quantile(0.5), spread = (quantile(0.75) - quantile(0.25)) / median;
    if (spread > most_spread_) return {};
    return Timing{median, spread, std::ssize(times_)};
  }

  bool is_done() const {
    const bool gives_up =
        double(tries_) >= most_tries * least_turns && spent_ >= most_tries * wanted_;
    return has_failed_ || gives_up || (timed_ >= wanted_ && timing());
  }

 private:
  double quantile(double share) const {
    const double place = share * double(times_.size() - 1);
    return std::lerp(times_[size_t(place)], times_[size_t(std::ceil(place))],
                     place - std::floor(place));
  }

  const Runner& runner_;
  double turn_length_, wanted_, most_spread_, timed_ = 0, spent_ = 0;
  int64_t steps_ = 1, tries_ = 0, short_turns_ = 0;
  bool has_failed_ = false;
  std::vector<double> times_;  // Of a step in each turn that counts, in rising order.
};

}  // namespace

std::vector<std::optional<Timing>> take_turns(std::span<const Runner> runners, double seconds,
                                              size_t yardsticks) {
  const double turn = std::min(longest_turn, seconds / least_turns);
  const size_t others = runners.size() - yardsticks;
  std::vector<Entry> entries;
  entries.reserve(runners.size());
  for (const Runner& runner : runners.first(others))
    entries.emplace_back(runner, turn, seconds, most_spread);
  // Shorter turns scatter more, but there is one in every round, so their median still holds.
  for (const Runner& runner : runners.last(yardsticks))
    entries.emplace_back(runner, turn / 4, 0, INFINITY);
  while (!std::ranges::all_of(entries, &Entry::is_done)) {
    for (size_t i = 0; i < entries.size(); ++i) {
      if (i >= others || !entries[i].is_done()) entries[i].take_turn();
    }
  }
  std::vector<std::optional<Timing>> timings(entries.size());
  std::ranges::transform(entries, timings.begin(), &Entry::timing);
  return timings;
}

}  // namespace guardbit
