#include <fcntl.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include <csignal>

#include "cli/console.h"
#include "cli/options.h"
#include "engine/error.h"
#include "engine/system.h"
#include "engine/text.h"

namespace guardbit::cli {
namespace {

constexpr std::array commands{
    Command{"train", "Train a model, or a LoRA adapter for it",
            "--model HuggingFaceTB/SmolLM2-135M-Instruct --data alpaca.json --lora-rank 8",
            train_command},
    Command{"eval", "Measure loss and perplexity",
            "--model openai-community/gpt2 --data text.txt --precision int8 --reference fp32",
            eval_command},
    Command{"generate", "Answer or continue a prompt, or answer each row of a file",
            "--adapter runs/1 --prompt \"Name a colour.\"", generate_command},
    Command{"merge", "Fold an adapter into its model, or export a checkpoint",
            "--adapter runs/1 --out merged", merge_command},
    Command{"tokenize", "Print the token ids of a text file",
            "--model openai-community/gpt2 --data text.txt", tokenize_command},
    Command{"rows", "Write a file's rows as token ids, or as messages for the model's own template",
            "--model HuggingFaceTB/SmolLM2-135M-Instruct --data sharegpt.json --out messages.jsonl",
            rows_command},
    Command{"formats", "Describe number formats, round numbers, or measure a model's weights",
            "e4m3 mxfp4 --round 0.1 500", formats_command},
    Command{"plan", "Show a run's formats, warnings and memory, from config.json alone",
            "--model config.json --lora-rank 8 --precision fp16-mixed,frozen=int8", plan_command},
    Command{"diagnose", "Find where a recipe loses accuracy, and the smallest cure",
            "--model openai-community/gpt2 --data text.txt --precision fp16-mixed --batch 1",
            diagnose_command},
    Command{"compare", "Train under several recipes and seeds, and tell differences from noise",
            "--model tiny --data a.txt --eval-data b.txt --precision fp32 --precision bf16-true",
            compare_command},
    Command{"lesson", "List the lessons, or run one: a failure of low precision, and its cure",
            "loss-scaling", lesson_command},
    Command{"selftest", "Check every op on a device against fp64", "--device cuda",
            selftest_command},
};

void print_usage(std::FILE* to) {
  fmt::print(to, "Guardbit trains transformers in the precision that you choose.\n\n");
  fmt::print(to, "Usage: guardbit COMMAND [FLAGS]\n\n");
  for (const Command& command : commands)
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
  std::vector<std::string> names;
  for (const Command& command : commands) {
    names.emplace_back(command.name);
    if (command.name != word) continue;
    std::optional<Options> options = parse_flags(command, argc - 1, argv + 1);
    const int status = !options           ? 0
                       : options->profile ? run_profiled(command, *options)
                                          : command.run(*options);
    flush_results();
    leave();
    return status;
  }
  refuse("\"{}\" is not a command. {}", word, choices(word, names));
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

bool is_command(std::string_view name) {
  return std::any_of(commands.begin(), commands.end(),
                     [&](const Command& c) { return c.name == name; });
}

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
