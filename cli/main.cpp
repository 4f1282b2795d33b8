#include <fcntl.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include <csignal>

#include "cli/console.h"
#include "cli/options.h"
#include "engine/error.h"
#include "engine/system.h"

namespace guardbit::cli {
namespace {

void print_usage(std::FILE* to) {
  fmt::print(to, "Guardbit trains transformers in the precision that you choose.\n\n");
  fmt::print(to, "Usage: guardbit COMMAND [FLAGS]\n\n");
  for (const Command& command : commands())
    fmt::print(to, "  {:10}{}\n", command.name, command.summary);
  fmt::print(to, "\nPresets for --precision: {}\n", fmt::join(Recipe::presets(), ", "));
  fmt::print(to, "`guardbit COMMAND --help` lists a command's flags.\n");
}

int dispatch(int argc, const char* const* argv) {
  const std::string_view word = argc > 1 ? argv[1] : "";
  if (word.empty() || word == "--help" || word == "-h" || word == "help") {
    print_usage(word.empty() ? stderr : stdout);
    return word.empty() ? 2 : 0;
  }
  if (word == "--version") {
    fmt::print("guardbit {}\n", GUARDBIT_VERSION);
    return 0;
  }
  const Command& command = find_command(word);
  std::optional<Options> options = parse_flags(command, argc - 1, argv + 1);
  const int status = options ? run(command, *options) : 0;
  flush_results();
  leave();
  return status;
}

void set_up_process() {
  // A write past a file size limit, or to a closed pipe, should fail and not end the process.
  for (const int signal : {SIGXFSZ, SIGPIPE}) std::signal(signal, SIG_IGN);
  // Or the next file to be opened would take a closed stream's number, and get its text.
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(stream, F_GETFD) < 0) open("/dev/null", O_RDWR);
  }
  // The Python package asks for this, so that a run is saved even if Python is killed.
  if (constexpr const char* variable = "GUARDBIT_STOP_WITH_PARENT";
      std::getenv(variable) != nullptr) {
    unsetenv(variable);
    detail::signal_when_orphaned(SIGUSR1);
  }
}

int report(const std::exception& error, int status) {
  abandon(status, error.what());
  say(fmt::format("guardbit: {}", error.what()));
  return status;
}

}  // namespace

}  // namespace guardbit::cli

int main(int argc, char** argv) {
  using namespace guardbit;
  cli::set_up_process();
  try {
    return cli::dispatch(argc, argv);
  } catch (const InputError& error) {
    return cli::report(error, 2);
  } catch (const Diverged& error) {
    return cli::report(error, 3);
  } catch (const std::system_error& error) {
    // A reader that has had enough, such as `head`, gets no complaint.
    const bool is_unread = error.code() == std::errc::broken_pipe && !is_rank();
    return is_unread ? 128 + SIGPIPE : cli::report(error, 1);
  } catch (const std::exception& error) {
    return cli::report(error, 1);
  }
}
