#include "cli/console.h"

#include <fmt/format.h>
#include <unistd.h>

#include <chrono>
#include <cmath>
#include <nlohmann/json.hpp>

namespace guardbit::cli {
namespace {

using Clock = std::chrono::steady_clock;

thread_local bool quiet = false;
bool status_is_showing = false;
Clock::time_point last_status;

// Unlike fmt::print, this does not throw: a log that cannot be written must not end the work.
void log(const std::string& text) {
  if (host() != nullptr) return host()->log(text);
  std::fwrite(text.data(), 1, text.size(), stderr);
}

}  // namespace

Host*& host() {
  thread_local Host* current = nullptr;
  return current;
}

std::optional<std::string>& held() {
  thread_local std::optional<std::string> text;
  return text;
}

void keep_quiet() { quiet = true; }

void clear_status() {
  if (quiet) return;
  if (status_is_showing) log("\r\033[K");
  status_is_showing = false;
}

void say(std::string_view line) {
  if (quiet) return;
  clear_status();
  log(fmt::format("{}\n", line));
}

void print_json(const Json& json) {
  const std::string line = json.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n";
  held() ? void(*held() += line) : fmt::print("{}", line);
}

void print_result(std::string_view text) {
  if (held()) return void(*held() += text);
  if (host() == nullptr) return fmt::print("{}", text);
  host()->result = text;
}

void flush_results() {
  if (std::fflush(stdout) == 0) return;
  throw std::system_error(errno, std::generic_category(), "cannot write to standard output");
}

void show_status(std::string_view line) {
  using namespace std::chrono_literals;
  const bool is_terminal = host() == nullptr && isatty(STDERR_FILENO) != 0;
  if (quiet || Clock::now() - last_status < (is_terminal ? 100ms : 5000ms)) return;
  last_status = Clock::now();
  if (!is_terminal) return say(line);
  log(fmt::format("\r{}\033[K", line));
  status_is_showing = true;
}

std::string duration(double seconds) {
  const int64_t whole = std::llround(seconds);
  if (whole >= 3600) return fmt::format("{}h {:02}m", whole / 3600, whole / 60 % 60);
  if (whole >= 60) return fmt::format("{}m {:02}s", whole / 60, whole % 60);
  return fmt::format("{}s", whole);
}

std::string amount(double count) {
  if (count >= 1e9) return fmt::format("{:.2f}B", count / 1e9);
  if (count >= 1e6) return fmt::format("{:.1f}M", count / 1e6);
  if (count >= 1e4) return fmt::format("{:.1f}k", count / 1e3);
  return fmt::format("{:.0f}", count);
}

}  // namespace guardbit::cli
