#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "dist/signals.h"
#include "train/language/assemble.h"
#include "train/train.h"

namespace guardbit::cli {

/// Everything that the command line can say. A command reads the part that it has flags for.
struct Options : TrainRequest {
  bool json = false;
  bool profile = false;
  std::string reference, reference_model, logprobs;
  std::string quantise;
  std::string prompt, system;
  double temperature = 0;
  /// Those that are not given come from the model's generation_config.json.
  std::optional<int64_t> max_tokens, top_k;
  std::optional<double> top_p, repetition_penalty;
  int64_t show = 0;
  std::string filter;
  std::vector<std::string> formats, numbers;
  /// `compare` and `bench` take several recipes, and `compare` several learning rates.
  std::vector<std::string> recipes;
  std::vector<double> rates;
  std::optional<int64_t> seeds, batches;
  std::optional<double> margin, tolerance;
  /// For `bench`.
  std::vector<std::string> products, works, peers;
  int64_t past = 0;
  double seconds = 1, patience = 20;
  bool keep_values = false, serve = false;
  std::string lesson;
  std::map<std::string, double, std::less<>> lesson_flags;
  std::optional<int64_t> step;
  /// In GB.
  std::optional<double> card_memory;
  /// The command line after the program's name.
  std::vector<std::string> arguments;

  bool has(std::string_view setting) const {
    return std::find(given.begin(), given.end(), setting) != given.end();
  }
};

struct Command {
  std::string_view name, summary, example;
  /// Returns the exit status.
  int (*run)(Options&);
};

/// Nothing, if all that was asked for was help. A mistake is an InputError.
std::optional<Options> parse_flags(const Command& command, int argc, const char* const* argv);

/// The recipes in the values of --precision, each of which may list several with commas between.
std::vector<std::string> split_recipes(const std::vector<std::string>& values);

std::span<const Command> commands();
bool is_command(std::string_view name);
const Command& find_command(std::string_view name);

/// Returns the exit status.
int run(const Command& command, Options& options);

/// This process's place on the mesh that the settings ask for. If that takes ranks and this is not
/// one, it runs the whole command as those ranks, and returns nothing.
std::optional<Worker> join_or_launch(const Options& options, const Settings& settings);

/// Whether this rank ends the command with its result: the first does, and any that has a `Host`.
bool gives_result(const Worker& worker);
/// What to do so that a stopped run or comparison goes on.
std::string how_to_resume(const Options& options, std::string_view command);

/// Refuses a command that lacks the flag. `what` says what to give.
void require(const Options& options, std::string_view flag, std::string_view what);

/// Checks the settings, sets the thread count, and opens the device.
Device& set_up(const Settings& settings);

/// Loads a model that is only run.
std::unique_ptr<Shards> load_for_inference(const Assembly& assembly, const Recipe& recipe,
                                           const Settings& settings, int64_t longest_row,
                                           const Worker& worker);

/// With `--show`: prints the first rows of the data as the model will see them.
void show_rows(const Options& options, Settings settings, Purpose purpose);
/// One of them. It goes to standard error if standard output is for JSON.
void show_row(const Options& options, int64_t index, std::string_view text);

/// Gives a command with no `--out` a new folder in runs/, and removes it again if it stays empty.
class DefaultFolder {
 public:
  DefaultFolder(fs::path& out, const Worker& worker);
  ~DefaultFolder();
  DefaultFolder(const DefaultFolder&) = delete;
  DefaultFolder& operator=(const DefaultFolder&) = delete;

 private:
  fs::path made_;
  std::optional<RemovedAtSignal> litter_;
};

/// From `listen` on, a signal that asks the job to end only makes `is_asked` true. A `Host` deals
/// with signals itself, and is asked instead.
class Stopping {
 public:
  void listen();
  bool is_asked() const;

 private:
  std::optional<StopRequests> requests_;
};

/// A result that is one file, under the rule of train/run/outputs.h. A signal leaves no draft.
class ResultFile {
 public:
  ResultFile(const fs::path& path, const Options& options, const Assembly& assembly,
             const std::function<bool(std::string_view)>& is_own)
      : file_(open_output(path, {assembly.inputs, options.overwrite}, is_own)),
        litter_({OutputFile::draft_of(path)}) {}

  void write(std::string_view bytes) { file_->write(bytes); }
  void commit() { file_->commit(); }

 private:
  std::unique_ptr<OutputFile> file_;
  RemovedAtSignal litter_;
};

int train_command(Options& options);
int plan_command(Options& options);
int diagnose_command(Options& options);
int compare_command(Options& options);
int bench_command(Options& options);
int replay_command(Options& options);
int lesson_command(Options& options);
int samples_command(Options& options);
int eval_command(Options& options);
int generate_command(Options& options);
int merge_command(Options& options);
int formats_command(Options& options);
int tokenize_command(Options& options);
int rows_command(Options& options);
int selftest_command(Options& options);

/// Runs the command, and then says where its time went.
int run_profiled(const Command& command, Options& options);

}  // namespace guardbit::cli
