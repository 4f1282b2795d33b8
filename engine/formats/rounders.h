#pragma once

// Rounding to the grids that Rounder does not cover, and the choice between them all.

#include <algorithm>
#include <utility>

#include "engine/formats/rounding.h"

namespace guardbit::element {

/// Rounds to a table of at most `Most` levels. A tie goes to the lower one. The host builds it, and
/// it carries a copy of the table to the device.
template <class T, int Most>
class LevelRounder {
 public:
  explicit LevelRounder(const Format& f)
      : last_(f.grid.levels->count - 1), to_zero_(f.rounding.mode == Rounding::zero ? 1 : 0) {
    // A short table repeats its last level, so that the search has a fixed length.
    for (int i = 0; i < Most; ++i) levels_[i] = f.grid.levels->values[std::min(i, last_)];
  }

  GUARDBIT_HOST_DEVICE T operator()(T x) const {
    const auto [below, above] = neighbours(x);
    const T inner = x < 0 ? below : above, middle = (below + above) / 2;
    const T level = x > (to_zero_ != 0 ? inner : middle) ? above : below;
    return std::isnan(x) ? x : level;
  }

  GUARDBIT_HOST_DEVICE T operator()(T x, uint32_t noise) const {
    const auto [below, above] = neighbours(x);
    const T level = (x - below) / (above - below) > threshold<T>(noise) ? above : below;
    return std::isnan(x) ? x : level;
  }

  GUARDBIT_HOST_DEVICE T distance(T x) const {
    const auto [below, above] = neighbours(x);
    const T down = std::fabs(x - below), up = std::fabs(above - x);
    return up < down ? up : down;
  }

  /// The place of a level in the table.
  GUARDBIT_HOST_DEVICE uint32_t code(T level) const {
    int place = 0;
    if constexpr (Most > 16) place = bisect(level);
    if constexpr (Most <= 16) place = count_reached(level, std::make_index_sequence<Most>()) - 1;
    return place < last_ ? place : last_;
  }

 private:
  struct Pair {
    T below, above;
  };

  // The place of the last level that x has reached, or else of the first.
  template <int Step = Most / 2>
  GUARDBIT_HOST_DEVICE int bisect(T x, int place = 0) const {
    place += int(x >= levels_[place + Step]) * Step;
    if constexpr (Step > 1) place = bisect<Step / 2>(x, place);
    return place;
  }

  template <size_t... Place>
  GUARDBIT_HOST_DEVICE int count_reached(T x, std::index_sequence<Place...> /*all*/) const {
    return (int(x >= levels_[Place]) + ...);
  }

  // The last level that x has reached, and the next. A short table is read from end to end, which
  // vectorises.
  template <int Place = Most - 1>
  GUARDBIT_HOST_DEVICE Pair neighbours(T x) const {
    if constexpr (Most > 16) {
      const int place = bisect(x);
      return {levels_[place], levels_[place < Most - 1 ? place + 1 : place]};
    } else if constexpr (Place == 0) {
      return {levels_[0], levels_[1]};
    } else {
      const T below = levels_[Place], above = levels_[Place < Most - 1 ? Place + 1 : Place];
      const Pair lower = neighbours<Place - 1>(x);
      return {x >= below ? below : lower.below, x >= below ? above : lower.above};
    }
  }

  T levels_[Most];
  int last_;
  T to_zero_;  // 1 or 0, which a vector of floats can choose by.
};

/// The least code of an integer. Only a zero point makes use of a signed one's.
constexpr int32_t least_code(const Format& f) {
  return f.grid.specials == Specials::positive ? 0 : -(1 << f.grid.fraction_bits);
}

/// Rounds to an integer whose codes do not mirror around zero: an unsigned one, or one with a zero
/// point.
template <class T>
class RangeRounder {
 public:
  explicit RangeRounder(const Format& f)
      : whole_(Format{.grid = {0, 17, Specials::none}, .rounding = {f.rounding.mode}}),
        least_(T(least_code(f))),
        most_(T(largest_finite(f))) {}

  template <class... Noise>
  GUARDBIT_HOST_DEVICE T operator()(T x, Noise... noise) const {
    const T code = whole_(x, noise...);
    return code <= least_ ? least_ : (code > most_ ? most_ : code);
  }

  GUARDBIT_HOST_DEVICE T distance(T x) const {
    const T within = x < least_ ? least_ : (x > most_ ? most_ : x);
    return std::fabs(x - within) + whole_.distance(within);
  }

 private:
  Rounder<T> whole_;
  T least_, most_;
};

/// Calls `work` with the rounder for a format's elements.
template <class T, class Work>
void with_rounder(const Format& f, const Work& work) {
  if (is_table(f)) {
    const int count = f.grid.levels->count;
    if (count <= 4) return work(LevelRounder<T, 4>(f));
    return count <= 16 ? work(LevelRounder<T, 16>(f)) : work(LevelRounder<T, Levels::most>(f));
  }
  const bool is_lopsided = is_integer(f) && (f.scaling.zero_point || least_code(f) == 0);
  is_lopsided ? work(RangeRounder<T>(f)) : work(Rounder<T>(f));
}

}  // namespace guardbit::element
