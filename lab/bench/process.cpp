#include "lab/bench/process.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstring>
#include <fstream>
#include <iostream>

#include "engine/error.h"
#include "engine/system.h"

namespace guardbit::detail {
namespace {

void send_line(int socket, const std::string& text) {
  const std::string line = text + '\n';
  send(socket, line.data(), line.size(), MSG_NOSIGNAL);
}

}  // namespace

Process::Process(std::vector<std::string> command, fs::path log, std::function<void()> on_wait)
    : log_(std::move(log)), on_wait_(std::move(on_wait)) {
  std::vector<char*> words(command.size() + 1);
  for (size_t i = 0; i < command.size(); ++i) words[i] = command[i].data();
  const std::string complaint = fmt::format("cannot run {}\n", command[0]);
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) == 0)
    pid_ = fork();
  else
    pid_ = -1;
  if (pid_ < 0) fail("cannot start {}: {}.", command[0], std::strerror(errno));
  if (pid_ == 0) {
    signal_when_orphaned(SIGKILL);
    setpgid(0, 0);
    dup2(ends[1], STDIN_FILENO);
    dup2(open(log_.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600), STDOUT_FILENO);
    dup2(STDOUT_FILENO, STDERR_FILENO);
    execvp(words[0], words.data());
    std::_Exit(write(STDERR_FILENO, complaint.data(), complaint.size()) < 0 ? 126 : 127);
  }
  setpgid(pid_, pid_);  // Whichever of the two runs first, the group is there for `ask`.
  close(ends[1]);
  socket_ = ends[0];
}

Process::~Process() {
  close(socket_);
  kill(-pid_, SIGKILL);
  waitpid(pid_, nullptr, 0);
}

std::string Process::ask(const std::string& line, double seconds) {
  using Clock = std::chrono::steady_clock;
  const Clock::time_point start = Clock::now();
  kill(-pid_, SIGCONT);
  send_line(socket_, line);
  std::string answer;
  while (!answer.ends_with('\n')) {
    on_wait_();
    if (std::chrono::duration<double>(Clock::now() - start).count() > seconds) {
      kill(-pid_, SIGKILL);
      throw NoAnswer(fmt::format("a step took over {:g} s; --patience allows more", seconds));
    }
    if (pollfd watched{socket_, POLLIN}; poll(&watched, 1, 200) <= 0) continue;
    char bytes[4096];
    const ssize_t count = read(socket_, bytes, sizeof bytes);
    if (count <= 0) ended();
    answer.append(bytes, count);
  }
  kill(-pid_, SIGSTOP);
  return answer;
}

void Process::ended() {
  siginfo_t end{};
  waitid(P_PID, pid_, &end, WEXITED | WNOWAIT);
  if (end.si_code != CLD_EXITED)
    throw NoAnswer(fmt::format("it ended: {}", strsignal(end.si_status)));
  std::ifstream log(log_);
  std::string last = "it ended early";
  for (std::string line; std::getline(log, line);) {
    if (!line.empty()) last = line;
  }
  throw NoAnswer(last);
}

double Process::seconds_waited() const { return seconds_waited_for_cores(pid_); }

void answer_lines(const std::function<std::string(const std::string&)>& answer) {
  for (std::string line; std::getline(std::cin, line);) send_line(STDIN_FILENO, answer(line));
}

}  // namespace guardbit::detail
