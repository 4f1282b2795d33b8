#include "ops/cuda/profile.h"

#include <fmt/format.h>

#include <algorithm>

namespace guardbit::detail::cuda {

cudaEvent_t Profile::mark() {
  if (spare_.empty()) check(cudaEventCreate(&spare_.emplace_back()), "create an event");
  cudaEvent_t event = spare_.back();
  spare_.pop_back();
  check(cudaEventRecord(event, stream_.handle()), "record an event");
  return event;
}

void Profile::begin(std::string label) { pending_.push_back({std::move(label), mark(), nullptr}); }

void Profile::end() { pending_.back().end = mark(); }

void Profile::collect() {
  stream_.synchronize();
  for (const Call& call : pending_) {
    if (call.end == nullptr) continue;  // It threw.
    float elapsed = 0;
    check(cudaEventElapsedTime(&elapsed, call.begin, call.end), "read a timer");
    milliseconds_[call.label].push_back(elapsed);
    spare_.insert(spare_.end(), {call.begin, call.end});
  }
  pending_.clear();
}

std::string Profile::table() {
  collect();
  // Medians, because a kernel's first call also loads it.
  std::multimap<double, std::string, std::greater<>> lines;
  for (auto& [label, times] : milliseconds_) {
    std::sort(times.begin(), times.end());
    const double median = times[times.size() / 2], total = median * double(times.size());
    lines.emplace(total, fmt::format("{:10.2f} {:7} {:10.1f}  {}\n", total, times.size(),
                                     1000 * median, label));
  }
  std::string text = "  total ms   calls  median us  kernel\n";
  for (const auto& [total, line] : lines) text += line;
  return text;
}

}  // namespace guardbit::detail::cuda
