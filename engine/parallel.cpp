#include "engine/parallel.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "engine/error.h"
#include "engine/idle.h"
#include "engine/profile.h"
#include "engine/system.h"

namespace guardbit {
namespace {

using Body = std::function<void(int64_t, int64_t)>;

// Users of other numerical libraries expect OMP_NUM_THREADS to be obeyed.
int default_thread_count() {
  const char* asked = std::getenv("OMP_NUM_THREADS");
  const long count = asked != nullptr ? std::strtol(asked, nullptr, 10) : 0;
  return count > 0 ? int(std::min(count, 4096L)) : detail::usable_cores();
}

thread_local int threads_in_use = default_thread_count();
thread_local bool inside_loop = false;

void run_piece(const Body& body, int64_t begin, int64_t end) {
  if (detail::check_interrupt != nullptr) detail::check_interrupt();
  body(begin, end);
}

thread_local uintptr_t idle_next = 0, idle_end = 0;

// Decoding starts a loop every few microseconds, which is about what yielding takes. So a wait
// spins for some tens of them first. Returns whether it is over.
bool spin_until(const auto& is_over) {
  for (int spins = 0; spins < 1000 && !is_over();) {
    for (int line = 0; line < 16 && idle_next < idle_end; ++line, idle_next += 64)
      __builtin_prefetch(std::bit_cast<const void*>(idle_next), 0, 2);
    spins += idle_next < idle_end ? 0 : 1;
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
  }
  return is_over();
}

// The helpers of one calling thread. An `omp parallel` region ends by spinning until every thread
// has shown up, which costs a time slice whenever another program holds a core. Here the caller
// waits only for pieces that someone has begun, and all but the shortest waits give the core away.
class Team {
 public:
  explicit Team(int size) : size_(size) {
    for (int i = 1; i < size; ++i)
      helpers_.emplace_back([this](const std::stop_token& stop) { help(stop); });
  }

  int size() const { return size_; }

  void run(int64_t count, int64_t grain, const Body& body) {
    body_ = &body;
    count_ = count;
    grain_ = grain;
    unfinished_ = ceil_div(count, grain);
    failed_ = false;
    {
      const std::lock_guard lock(mutex_);
      unclaimed_ = ceil_div(count, grain);
    }
    wake_.notify_all();
    work();
    idle_end = 0;
    spin_until([this] { return unfinished_ == 0; });
    while (unfinished_ > 0) std::this_thread::yield();
    if (failure_) std::rethrow_exception(std::exchange(failure_, {}));
  }

 private:
  // The loop's fields are read only after a claim, which keeps the caller from going on.
  void work() {
    inside_loop = true;
    for (int64_t left = unclaimed_; left > 0;) {
      // Long runs of pieces first, for the prefetchers, then short ones, for balance. A grain of 1
      // means that the caller has cut and ordered the tasks itself.
      const int64_t taken = grain_ == 1 ? 1 : ceil_div(left, 2 * size_);
      if (!unclaimed_.compare_exchange_weak(left, left - taken)) continue;
      const int64_t first = ceil_div(count_, grain_) - left;
      try {
        for (int64_t piece = first; piece < first + taken && !failed_; ++piece) {
          run_piece(*body_, piece * grain_, std::min(count_, (piece + 1) * grain_));
        }
      } catch (...) {
        const std::lock_guard lock(mutex_);
        failure_ = std::current_exception();
        failed_ = true;
      }
      unfinished_ -= taken;
      left = unclaimed_;
    }
    inside_loop = false;
  }

  void help(const std::stop_token& stop) {
    using Clock = std::chrono::steady_clock;
    while (!stop.stop_requested()) {
      if (!spin_until([this] { return unclaimed_ > 0; })) {
        // Within a step the next loop comes sooner than a sleeping thread would wake.
        const Clock::time_point bedtime = Clock::now() + std::chrono::milliseconds(2);
        while (unclaimed_ == 0 && Clock::now() < bedtime) std::this_thread::yield();
      }
      if (unclaimed_ == 0) {
        std::unique_lock lock(mutex_);
        wake_.wait(lock, stop, [this] { return unclaimed_ > 0; });
      }
      work();
    }
  }

  int size_;
  const Body* body_ = nullptr;
  int64_t count_ = 0, grain_ = 1;
  std::atomic<int64_t> unclaimed_ = 0, unfinished_ = 0;
  std::atomic<bool> failed_ = false;
  std::exception_ptr failure_;
  std::mutex mutex_;
  std::condition_variable_any wake_;
  std::vector<std::jthread> helpers_;  // Last, so that they end before the rest goes.
};

}  // namespace

void detail::fetch_when_idle(const void* address) {
  // A good part of a core's L2, and about what it can read between two products.
  constexpr uintptr_t bytes = 300 << 10;
  idle_next = uintptr_t(address), idle_end = idle_next + bytes;
}

int thread_count() { return threads_in_use; }

void set_thread_count(int threads) {
  if (threads < 1) refuse("the thread count is {}, and must be at least 1.", threads);
  threads_in_use = threads;
}

void parallel_for(int64_t count, int64_t grain, const Body& body) {
  if (!inside_loop) detail::count_tasks(ceil_div(count, grain));
  if (count <= grain || inside_loop || thread_count() == 1) {
    for (int64_t begin = 0; begin < count; begin += grain)
      run_piece(body, begin, std::min(count, begin + grain));
    return;
  }
  thread_local std::optional<Team> team;
  if (!team || team->size() != thread_count()) team.emplace(thread_count());
  team->run(count, grain, body);
}

}  // namespace guardbit
