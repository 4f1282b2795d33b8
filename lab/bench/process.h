#pragma once

#include <sys/types.h>

#include <functional>
#include <string>
#include <vector>

#include "io/files.h"

namespace guardbit::detail {

/// A program that has ended, or that took too long over an answer.
struct NoAnswer : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// A program that answers each line with a line, both on its standard input, which is a socket.
/// Between answers it is stopped, so that its idle threads cannot spin on another's time. It ends
/// with this object, or with this process.
class Process {
 public:
  /// All that it prints goes to `log`. `on_wait` is called often while it works, and may throw.
  Process(std::vector<std::string> command, fs::path log, std::function<void()> on_wait);
  ~Process();
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;

  std::string ask(const std::string& line, double seconds);

  /// How long its threads have waited for a core so far, all added up.
  double seconds_waited() const;

 private:
  [[noreturn]] void ended();

  fs::path log_;
  std::function<void()> on_wait_;
  pid_t pid_ = 0;
  int socket_ = -1;
};

/// The other side: calls `answer` on each line that comes.
void answer_lines(const std::function<std::string(const std::string&)>& answer);

}  // namespace guardbit::detail
