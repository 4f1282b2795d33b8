// Starting a job's ranks on this host, and seeing that none outlives it.

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <csignal>
#include <cstring>
#include <fstream>
#include <map>
#include <thread>
#include <utility>

#include "dist/job.h"
#include "dist/signals.h"
#include "engine/error.h"
#include "engine/system.h"
#include "engine/text.h"
#include "io/files.h"
#include "ops/kernels/plugins.h"

namespace guardbit {
namespace {

using Variables = std::map<std::string, std::string>;

// Time is counted in polls, so that it stands still while this process is suspended too.
constexpr std::chrono::milliseconds poll_interval{10};
constexpr int polls_per_second = 100;
constexpr int seconds_stopped = 5, seconds_to_end = 3;
constexpr int not_found = 127;

// Open MPI's settings for one host, with perhaps more ranks than cores and several threads a rank.
// Each yields to one that the user has set, and other MPIs ignore them.
const Variables one_host{
    {"OMPI_ALLOW_RUN_AS_ROOT", "1"},
    {"OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"},
    {"OMPI_MCA_rmaps_base_oversubscribe", "1"},
    {"OMPI_MCA_hwloc_base_binding_policy", "none"},
    {"OMPI_MCA_pml", "ob1"},
    {"OMPI_MCA_btl", "self,vader"},
    {"OMPI_MCA_osc", "sm"},
    {"OMPI_MCA_plm", "isolated"},
    {"OMPI_MCA_ras", "^slurm"},
    {"OMPI_MCA_mpi_yield_when_idle", "1"},
    {"OMPI_MCA_orte_execute_quiet", "1"},
    // On a busy host, a rank that ended well can be gone before its farewell is read.
    {"OMPI_MCA_orte_allowed_exit_without_sync", "1"},
    {"OMPI_MCA_odls_base_sigkill_timeout", "0"},
    // When ranks abort, mpirun's libevent sometimes warns of a closed socket, if it uses epoll.
    {"EVENT_NOEPOLL", "1"},
    // Open MPI 5's names for the settings above.
    {"PRTE_MCA_prte_allowed_exit_without_sync", "1"},
    {"PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe"},
    {"PRTE_MCA_hwloc_default_binding_policy", "none"},
    // Or hwloc would spend its time probing for OpenCL and other devices.
    {"HWLOC_PLUGINS_PATH", "/dev/null"}};

// The processes of one job. When it goes, so do they and their folder.
class Processes {
 public:
  explicit Processes(int end_signal) : end_signal_(end_signal) {
    if (pipe2(log_.data(), O_CLOEXEC) != 0) fail("cannot make a pipe: {}.", std::strerror(errno));
    fcntl(log_[0], F_SETFL, O_NONBLOCK);
    std::string pattern = fs::temp_directory_path() / "guardbit-job-XXXXXX";
    if (mkdtemp(pattern.data()) == nullptr) {
      fail("cannot make {}: {}. Set TMPDIR to a folder that can be written.", pattern,
           std::strerror(errno));
    }
    folder_ = pattern;
  }

  ~Processes() {
    for (const int signal : {end_signal_, SIGKILL}) {
      for (const auto& [pid, rank] : running_) {
        kill(pid, signal);
        kill(pid, SIGCONT);
      }
      for (int i = 0; i < seconds_to_end * polls_per_second && !running_.empty(); ++i) {
        std::this_thread::sleep_for(poll_interval);
        std::erase_if(running_, [](const auto& p) { return waitpid(p.first, nullptr, WNOHANG); });
      }
    }
    relay_log();
    std::error_code ignored;
    fs::remove_all(folder_, ignored);
    for (const int end : log_) close(end);
  }

  Processes(const Processes&) = delete;
  Processes& operator=(const Processes&) = delete;

  // `name` is for messages.
  void start(std::vector<std::string> command, const Variables& defaults, std::string name) {
    std::vector<char*> words;
    words.reserve(command.size() + 1);
    for (std::string& word : command) words.push_back(word.data());
    words.push_back(nullptr);
    std::fflush(nullptr);
    const pid_t pid = fork();
    if (pid < 0) fail("cannot start {}: {}.", name, std::strerror(errno));
    if (pid == 0) {
      detail::signal_when_orphaned(end_signal_);
      setpgid(0, 0);  // At Ctrl-C, mpirun would kill the ranks before they had saved.
      if (end_signal_ != SIGKILL) shield_mpirun();
      // mpirun would swallow the input of a script that runs this command in a loop.
      dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
      setenv(detail::job_variable, folder_.c_str(), 1);
      // Jobs would share Open MPI's folder, and one that ends removes it under one that starts.
      for (const char* key : {"OMPI_MCA_orte_tmpdir_base", "PRTE_MCA_prte_tmpdir_base"})
        setenv(key, folder_.c_str(), 0);
      for (const auto& [key, value] : defaults) setenv(key.c_str(), value.c_str(), 0);
      execvp(words[0], words.data());
      std::_Exit(not_found);
    }
    running_[pid] = std::move(name);
  }

  // Returns once all have ended well, and throws as soon as one has not.
  void wait(int ranks) {
    std::vector<int> stopped(ranks);
    bool asked = false;
    for (int64_t polls = 1; !running_.empty(); ++polls) {
      std::this_thread::sleep_for(poll_interval);
      relay_log();
      if (requests_.count() > 1) fail("the job was ended by a second signal.");
      if (requests_.count() == 1 && !std::exchange(asked, true)) ask_to_stop(ranks);
      for (auto process = running_.begin(); process != running_.end(); ++process) {
        int status = 0;
        if (waitpid(process->first, &status, WNOHANG) == 0) continue;
        check(running_.extract(process).mapped(), status);
        break;
      }
      for (int rank = 0; polls % polls_per_second == 0 && rank < ranks; ++rank) {
        stopped[rank] = detail::is_process_stopped(pid_of(rank)) ? stopped[rank] + 1 : 0;
        if (stopped[rank] < seconds_stopped) continue;
        fail("rank {} has been stopped for {} s, so the job was ended. Carry on with --resume.",
             rank, seconds_stopped);
      }
    }
  }

 private:
  // mpirun kills its ranks when it gets a signal, as from a scheduler that sends one to every
  // process, or when its log cannot be written. So it hears only `end_signal_`, and its log passes
  // through this process.
  void shield_mpirun() const {
    sigset_t blocked;
    sigemptyset(&blocked);
    for (const int signal : ending_signals) {
      if (signal != end_signal_) sigaddset(&blocked, signal);
    }
    sigprocmask(SIG_BLOCK, &blocked, nullptr);
    dup2(log_[1], STDERR_FILENO);
  }

  // After a rank has reported a failure, Open MPI 5 explains the abort in boxes of dashes, and no
  // setting stops it. That would bury the rank's own message, so the log ends there.
  void relay_log() {
    std::array<char, 1 << 12> bytes{};
    for (ssize_t got = 0; (got = read(log_[0], bytes.data(), bytes.size())) > 0;) {
      if (has_log_ended_) continue;
      const std::string_view text(bytes.data(), got);
      const size_t box = text.find("----------------");
      has_log_ended_ =
          box != text.npos && access((folder_ / detail::failure_file).c_str(), F_OK) == 0;
      std::fwrite(text.data(), 1, has_log_ended_ ? box : text.size(), stderr);
    }
  }

  // 0 until the rank has started.
  pid_t pid_of(int rank) const {
    pid_t pid = 0;
    std::ifstream(folder_ / fmt::format("pid-{}", rank)) >> pid;
    return pid;
  }

  void ask_to_stop(int ranks) const {
    for (int rank = 0; rank < ranks; ++rank) {
      const pid_t pid = pid_of(rank);
      if (pid <= 0) fail("the job was ended by a signal as it started.");
      kill(pid, SIGTERM);
    }
  }

  void check(const std::string& name, int status) const {
    if (status == 0) return;
    if (const fs::path path = folder_ / detail::failure_file; fs::exists(path)) {
      const std::string report = read_file(path), message = report.substr(1);
      if (report[0] == '2') throw InputError(message);
      if (report[0] == '3') throw Diverged(message);
      throw std::runtime_error(message);
    }
    const int code = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
    if (code == not_found) fail("cannot start {}.", name);
    if (code < 128) fail("{} ended with status {}, so the job was ended.", name, code);
    fail("{} died of signal {} ({}), so the job was ended.{} Carry on with --resume.", name,
         code - 128, strsignal(code - 128),
         code - 128 == SIGKILL ? " If nobody killed it, the host ran out of memory." : "");
  }

  int end_signal_;
  fs::path folder_;
  std::map<pid_t, std::string> running_;
  StopRequests requests_{StopRequests::Repeat::is_counted};
  std::array<int, 2> log_{};
  bool has_log_ended_ = false;
};

}  // namespace

void require_room_for_ranks(int ranks) {
  const int most = std::max(64, int(std::thread::hardware_concurrency()));
  if (ranks > most) {
    refuse(
        "{} ranks are more than the {} that are started on one host. Use mpirun or srun, or a "
        "smaller --fsdp, which gives the same results.",
        ranks, most);
  }
}

bool has_mpi() {
  const char* const path = std::getenv("PATH");
  const auto has_launcher = [](std::string_view folder) {
    return access((fs::path(folder) / "mpirun").c_str(), X_OK) == 0;
  };
  return std::ranges::any_of(split(path != nullptr ? path : "", ':'), has_launcher) &&
         detail::can_load_plugin("mpi");
}

void launch(const std::vector<std::string>& arguments, int ranks, std::string_view device) {
  const bool on_cpu = device == "cpu";
  detail::find_plugin(on_cpu ? "mpi" : "nccl");
  std::vector<std::string> command{detail::program_path()};
  command.insert(command.end(), arguments.begin(), arguments.end());

  // mpirun ends its ranks at SIGINT, and cleans up after them. Nor do they survive its death.
  Processes processes(on_cpu ? SIGINT : SIGKILL);
  const std::string count = std::to_string(ranks);
  if (on_cpu) {
    command.insert(command.begin(), {"mpirun", "-n", count});
    processes.start(command, one_host, "a rank");
  }
  for (int rank = 0; !on_cpu && rank < ranks; ++rank) {
    processes.start(command, {{"GUARDBIT_RANK", std::to_string(rank)}, {"GUARDBIT_RANKS", count}},
                    fmt::format("rank {}", rank));
  }
  processes.wait(ranks);
}

}  // namespace guardbit
