#include "dist/signals.h"

#include <atomic>
#include <chrono>
#include <cstdio>

namespace guardbit {
namespace {

using Actions = std::array<struct sigaction, ending_signals.size()>;
using Clock = std::chrono::steady_clock;

// `timeout` and some shells send one request twice: to the process, and then to its group.
constexpr std::chrono::milliseconds shortest_repeat{50};

std::atomic<int> requests = 0;
std::atomic<Clock::time_point> first_request;
std::atomic<bool> repeat_ends = false;
std::atomic<const std::vector<fs::path>*> litter = nullptr;

void end_by(int signal) {
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

void count_request(int signal) {
  if (requests == 0) {
    first_request = Clock::now();
    requests = 1;
    return;
  }
  // The others repeat by themselves, as SIGXCPU does each second.
  const bool is_insistent = signal == SIGINT || signal == SIGTERM || signal == SIGQUIT;
  if (!is_insistent || Clock::now() - first_request.load() < shortest_repeat) return;
  ++requests;
  if (repeat_ends) end_by(signal);
}

void remove_litter(int signal) {
  if (const std::vector<fs::path>* paths = litter) {
    for (const fs::path& path : *paths) std::remove(path.c_str());
  }
  end_by(signal);
}

Actions handle_with(void (*handler)(int)) {
  struct sigaction action{};
  action.sa_handler = handler;
  action.sa_flags = SA_RESTART;
  Actions before{};
  for (size_t i = 0; i < before.size(); ++i) {
    sigaction(ending_signals[i], nullptr, &before[i]);
    // A hang-up stays ignored under nohup. Nor may an ignored signal begin to end the process.
    const bool stays_ignored = before[i].sa_handler == SIG_IGN &&
                               (ending_signals[i] == SIGHUP || handler == remove_litter);
    if (!stays_ignored) sigaction(ending_signals[i], &action, nullptr);
  }
  return before;
}

void restore(const Actions& before) {
  for (size_t i = 0; i < before.size(); ++i) sigaction(ending_signals[i], &before[i], nullptr);
}

}  // namespace

StopRequests::StopRequests(Repeat repeat) {
  requests = 0;
  repeat_ends = repeat == Repeat::ends_the_process;
  before_ = handle_with(count_request);
}

StopRequests::~StopRequests() { restore(before_); }

int StopRequests::count() const { return requests; }

RemovedAtSignal::RemovedAtSignal(std::vector<fs::path> paths) : paths_(std::move(paths)) {
  litter = &paths_;
  before_ = handle_with(remove_litter);
}

RemovedAtSignal::~RemovedAtSignal() {
  restore(before_);
  litter = nullptr;
}

}  // namespace guardbit
