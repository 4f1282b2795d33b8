#pragma once

// Progress goes to standard error, so that standard output holds only results.

#include <string>
#include <string_view>

#include "io/json.h"

namespace guardbit::cli {

/// For every rank but the first: nothing is shown from now on.
void keep_quiet();

/// A line that stays.
void say(std::string_view line);

/// A result, on standard output. Bytes that are not UTF-8 are written as U+FFFD.
void print_json(const Json& json);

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
