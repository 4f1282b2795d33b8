// runs.csv, for spreadsheets and data frames.

#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

#include "lab/compare/compare.h"

namespace guardbit {
namespace {

constexpr std::array columns{"recipe",
                             "lr",
                             "seed",
                             "status",
                             "loss",
                             "eval_loss",
                             "bits",
                             "steps",
                             "skipped_steps",
                             "seconds",
                             "tokens_per_second",
                             "peak_memory_bytes",
                             "fingerprint",
                             "folder",
                             "failure"};

// As RFC 4180 has it. A spreadsheet runs a cell that begins like a formula, even in quotes, and an
// apostrophe before it prevents that. Only text gets one, so a negative number stays a number.
std::string cell(const Json& value) {
  if (!value.is_string()) return value.is_null() ? "" : value.dump();
  const std::string text = value;
  std::string quoted = text.find_first_of("=+-@\t\r") == 0 ? "\"'" : "\"";
  for (const char letter : text) quoted.append(letter == '"' ? 2 : 1, letter);
  return quoted + '"';
}

}  // namespace

std::string Comparison::csv() const {
  std::string table = fmt::format("{}\r\n", fmt::join(columns, ","));
  for (const ComparedRun& run : runs) {
    // Read back from its text, a row has null for each NaN, and nothing but UTF-8.
    Json row = Json::parse(run.json(folder).dump(-1, ' ', false, Json::error_handler_t::replace));
    row["status"] = run.failure.empty() ? "finished" : "diverged";
    if (run.tokens_per_second == 0) row["tokens_per_second"] = nullptr;
    if (!run.failure.empty()) {
      const std::string failure = row["failure"];
      row["failure"] = failure.substr(0, failure.find('\n'));
    }
    std::array<std::string, columns.size()> cells;
    std::ranges::transform(columns, cells.begin(), [&](auto key) { return cell(row.at(key)); });
    table += fmt::format("{}\r\n", fmt::join(cells, ","));
  }
  return table;
}

}  // namespace guardbit
