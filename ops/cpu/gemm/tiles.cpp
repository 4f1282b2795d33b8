#include "ops/cpu/gemm/tiles.h"

#include <algorithm>
#include <cmath>
#include <exception>
#include <memory>
#include <thread>

#include "engine/parallel.h"

namespace guardbit::detail {

std::vector<Place> places_of(int64_t m, int64_t n, int64_t threads, int64_t rows, int64_t columns,
                             int64_t widest) {
  // Squares read the least of A and B.
  const auto square = int64_t(std::sqrt(double(m * n) / double(threads)) * 1.5);
  widest = round_up(std::clamp<int64_t>(square, 1, widest), columns);
  const int64_t width = round_up(ceil_div(n, ceil_div(n, widest)), columns);
  constexpr int64_t tallest = 1024;  // It bounds the memory for unfinished sums.
  const int64_t down = std::max(ceil_div(m, tallest), ceil_div(threads, ceil_div(n, width)));
  const int64_t groups = ceil_div(m, rows), cuts = std::clamp<int64_t>(groups / 4, 1, down);

  std::vector<Place> places;
  for (int64_t column = 0; column < n; column += width) {
    for (int64_t cut = 0; cut < cuts; ++cut) {
      const int64_t row = groups * cut / cuts * rows;
      const int64_t end = std::min(m, groups * (cut + 1) / cuts * rows);
      places.push_back({row, end - row, column, std::min(width, n - column)});
    }
  }
  return places;
}

Tile::Tile(const Place& place, int64_t slabs, int64_t group_rows)
    : Place(place),
      group_rows_(group_rows),
      groups_(ceil_div(rows, group_rows)),
      steps_(slabs * groups_),
      slabs_done_(groups_) {}

void Tile::work_as_host(void* sums, const Work& work) {
  sums_ = sums;
  std::exception_ptr failure;
  try {
    take_steps(work);
  } catch (...) {
    failure = std::current_exception();
  }
  while (guests_ > 0) std::this_thread::yield();  // They use `sums`.
  if (failure) std::rethrow_exception(failure);
}

void Tile::work_as_guest(const Work& work) {
  const auto leave = [](std::atomic<int64_t>* guests) { --*guests; };
  const std::unique_ptr<std::atomic<int64_t>, decltype(leave)> visit(&guests_, leave);
  ++guests_;
  take_steps(work);
}

void Tile::take_steps(const Work& work) {
  const auto step_at = [&](int64_t i) { return Step{i / groups_, i % groups_ * group_rows_}; };
  // A step is claimed one early, so that its operands can be fetched meanwhile.
  for (int64_t i = claimed_++, next = 0; i < steps_; i = next) {
    next = claimed_++;
    std::atomic<int64_t>& done = slabs_done_[i % groups_];
    while (done < i / groups_) {
      if (failed_) return;
      std::this_thread::yield();
    }
    try {
      work(step_at(i), step_at(next));
    } catch (...) {
      claimed_ = steps_;
      failed_ = true;
      throw;
    }
    done.store(i / groups_ + 1, std::memory_order_release);
  }
}

Tile* Tile::neediest(std::deque<Tile>& tiles) {
  Tile* best = nullptr;
  int64_t most = 23;  // Packing costs as much as a dozen rows.
  for (Tile& tile : tiles) {
    const int64_t claimed = tile.claimed_, workers = 1 + tile.guests_;
    // With few groups, each thread would only wait for the other's slab.
    if (claimed == 0 || tile.groups_ < 2 * (workers + 1)) continue;
    const int64_t rows = (tile.steps_ - claimed) * tile.group_rows_ / workers;
    if (rows > most) best = &tile, most = rows;
  }
  return best;
}

}  // namespace guardbit::detail
