#pragma once

// How threads share a matrix product. No bit depends on it, so it may follow the machine.

#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <vector>

namespace guardbit::detail {

/// A rectangle of the result.
struct Place {
  int64_t row, rows, column, columns;
};

/// Cuts [m, n] into at least one place for each thread, as tall as may be, since each packs its own
/// B. Their sizes are multiples of `rows` and `columns`, and at most about `widest` across.
std::vector<Place> places_of(int64_t m, int64_t n, int64_t threads, int64_t rows, int64_t columns,
                             int64_t widest);

/// A place's work: each slab of k in turn, for one group of rows after another. Its host does it
/// all, unless a thread with nothing else to do joins as a guest.
class alignas(64) Tile : public Place {
 public:
  struct Step {
    int64_t slab, row;  // The row counts from the tile's first.
  };

  Tile(const Place& place, int64_t slabs, int64_t group_rows);

  /// Calls `work` with steps until none is left. A step comes after the same rows' earlier slabs.
  /// `next` is this thread's following step; if there is none, its slab is past the last.
  using Work = std::function<void(Step step, Step next)>;
  void work_as_host(void* sums, const Work& work);
  void work_as_guest(const Work& work);

  /// The host's memory for unfinished sums. Only `work` may use it.
  void* sums() const { return sums_; }

  /// The tile that most needs a guest, or null if none would repay packing its B again.
  static Tile* neediest(std::deque<Tile>& tiles);

 private:
  void take_steps(const Work& work);

  int64_t group_rows_, groups_, steps_;
  std::vector<std::atomic<int64_t>> slabs_done_;  // For each group.
  std::atomic<int64_t> claimed_ = 0, guests_ = 0;
  std::atomic<bool> failed_ = false;
  void* sums_ = nullptr;
};

}  // namespace guardbit::detail
