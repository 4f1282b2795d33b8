#pragma once

#include <cstdint>
#include <functional>

namespace guardbit {

/// The number of CPU threads that ops called from this thread use. It changes no result.
int thread_count();
void set_thread_count(int threads);

/// Calls `body(begin, end)` on every piece [i * grain, (i + 1) * grain) of [0, count), in any order
/// and on any thread. The pieces do not depend on the thread count.
void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body);

namespace detail {
/// If set, this thread calls it before each piece of a `parallel_for` that it takes. By throwing,
/// it abandons the loop: that is how Ctrl-C ends a long op in Python.
inline thread_local void (*check_interrupt)() = nullptr;
}  // namespace detail

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

}  // namespace guardbit
