#pragma once

// Runs a command in this process, for a model whose code is here.

#include "cli/options.h"
#include "python/binding.h"

namespace guardbit::detail {
struct ExternalModel;
}

namespace guardbit::python {

/// A command's name, and its flags.
using Words = std::vector<nb::bytes>;
using Log = std::function<void(nb::bytes)>;

cli::Options parse_words(const Words& words);

/// Returns what `--json` prints, and the folder that was written.
std::tuple<std::string, nb::bytes> host_command(const Words& words, cli::Options& options,
                                                const Log& log, std::function<bool()> should_stop,
                                                const detail::ExternalModel* external = nullptr);

}  // namespace guardbit::python
