#pragma once

#include <array>
#include <csignal>
#include <vector>

#include "io/files.h"

namespace guardbit {

/// The signals that ask a job to end: from a terminal, `kill`, a scheduler, or a limit on CPU time.
inline constexpr std::array ending_signals{SIGINT,  SIGTERM, SIGQUIT, SIGHUP,
                                           SIGUSR1, SIGUSR2, SIGXCPU};

/// While one lives, those signals are only counted, so that a job can save its work first.
class StopRequests {
 public:
  /// What a second Ctrl-C or SIGTERM does.
  enum class Repeat { ends_the_process, is_counted };

  explicit StopRequests(Repeat repeat);
  ~StopRequests();
  StopRequests(const StopRequests&) = delete;
  StopRequests& operator=(const StopRequests&) = delete;

  int count() const;

 private:
  std::array<struct sigaction, ending_signals.size()> before_{};
};

/// For work that has nothing to save. While one lives, those signals remove these files and empty
/// folders, in this order, before they end the process.
class RemovedAtSignal {
 public:
  explicit RemovedAtSignal(std::vector<fs::path> paths);
  ~RemovedAtSignal();
  RemovedAtSignal(const RemovedAtSignal&) = delete;
  RemovedAtSignal& operator=(const RemovedAtSignal&) = delete;

 private:
  std::vector<fs::path> paths_;
  std::array<struct sigaction, ending_signals.size()> before_{};
};

}  // namespace guardbit
