#pragma once

// Progress goes to standard error, so that standard output holds only results.

#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "io/json.h"

namespace guardbit::detail {
struct ExternalModel;
}

namespace guardbit::cli {

/// A program that runs `train`, `compare` or `diagnose` in its own process, as Python does with a
/// model of the user's.
struct Host {
  std::function<void(std::string)> log;
  std::function<bool()> should_stop;
  /// For `diagnose`: a model that the host runs itself, or null.
  const detail::ExternalModel* external = nullptr;
  /// What `--json` would have printed.
  std::string result;
};
/// This thread's, or null.
Host*& host();

/// For every rank but the first: this thread shows nothing from now on.
void keep_quiet();

/// A line that stays.
void say(std::string_view line);

/// A result, on standard output. Bytes that are not UTF-8 are written as U+FFFD.
void print_json(const Json& json);
/// The same for text that is ready. A `Host` gets it instead.
void print_result(std::string_view text);

/// While this has a value, those two add to it and print nothing.
std::optional<std::string>& held();

/// Throws a system_error if standard output cannot be written.
void flush_results();

/// A line that the next one replaces on a terminal. In a log, one is kept every few seconds.
void show_status(std::string_view line);
void clear_status();

/// "3m 20s"
std::string duration(double seconds);
/// "134.5M"
std::string amount(double count);

}  // namespace guardbit::cli
