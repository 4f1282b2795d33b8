#include "engine/parallel.h"

#include <omp.h>

#include <algorithm>
#include <exception>

#include "engine/error.h"

namespace guardbit {

int thread_count() { return omp_get_max_threads(); }

void set_thread_count(int threads) {
  if (threads < 1) refuse("the thread count is {}, and must be at least 1.", threads);
  omp_set_num_threads(threads);
}

void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body) {
  const int64_t pieces = ceil_div(count, grain);
  if (pieces == 1) return body(0, count);
  std::exception_ptr failure;
  // Guided: long runs of pieces first, for the prefetchers, then short ones, for balance.
#pragma omp parallel for schedule(guided)
  for (int64_t piece = 0; piece < pieces; ++piece) {
    try {
      body(piece * grain, std::min(count, (piece + 1) * grain));
    } catch (...) {
#pragma omp critical
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace guardbit
