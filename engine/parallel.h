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

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

}  // namespace guardbit
