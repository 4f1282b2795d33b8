// runs.csv, for spreadsheets and data frames.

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

}  // namespace

std::string Comparison::csv() const {
  Json rows = Json::array();
  for (const ComparedRun& run : runs) {
    // Read back from its text, a row has null for each NaN, and nothing but UTF-8.
    Json row = Json::parse(run.json(folder).dump(-1, ' ', false, Json::error_handler_t::replace));
    row["status"] = run.failure.empty() ? "finished" : "diverged";
    if (run.tokens_per_second == 0) row["tokens_per_second"] = nullptr;
    if (!run.failure.empty()) {
      const std::string failure = row["failure"];
      row["failure"] = failure.substr(0, failure.find('\n'));
    }
    Json& cells = rows.emplace_back();
    for (const char* key : columns) cells[key] = row.at(key);
  }
  return as_csv(rows);
}

}  // namespace guardbit
