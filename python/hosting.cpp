#include "python/hosting.h"

#include "cli/console.h"

namespace guardbit::python {

cli::Options parse_words(const Words& words) {
  std::vector<const char*> pointers;
  pointers.reserve(words.size());
  for (const nb::bytes& word : words) pointers.push_back(word.c_str());
  std::optional<cli::Options> options =
      cli::parse_flags(cli::find_command(pointers.at(0)), int(pointers.size()), pointers.data());
  if (!options) refuse("help is no keyword.");
  if (!options->has("batch")) options->settings.batch = 1;
  return *options;
}

std::tuple<std::string, nb::bytes> host_command(const Words& words, cli::Options& options,
                                                const Log& log, std::function<bool()> should_stop,
                                                const detail::ExternalModel* external) {
  const cli::Command& command = cli::find_command(words.at(0).c_str());
  if (cli::host() != nullptr) refuse("{} cannot be called from a model's loss.", command.name);
  const auto say = [&](const std::string& text) {
    const nb::gil_scoped_acquire lock;
    log(nb::bytes(text.data(), text.size()));
  };
  cli::Host host{say, std::move(should_stop), external};
  const auto leave = [threads = thread_count()](cli::Host*) {
    cli::host() = nullptr;
    set_thread_count(threads);
  };
  {
    const std::unique_ptr<cli::Host, decltype(leave)> hosting(cli::host() = &host, leave);
    const Released released;
    // Each rank of a script diagnoses alone, and the first writes.
    std::optional<cli::DefaultFolder> folder;
    if (command.run == cli::diagnose_command && rank_in_job() == 0)
      folder.emplace(options.out, Worker{});
    if (command.run == cli::diagnose_command && !folder) options.out.clear();
    if (rank_in_job() > 0) cli::keep_quiet();
    cli::run(command, options);
  }
  return {host.result, nb::bytes(options.out.c_str())};
}

}  // namespace guardbit::python
