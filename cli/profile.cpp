// --profile

#include "engine/profile.h"

#include <nlohmann/json.hpp>

#include "cli/console.h"
#include "cli/options.h"
#include "engine/error.h"
#include "engine/parallel.h"
#include "ops/cpu/isa.h"

namespace guardbit::cli {
namespace {

using Row = detail::Profile::Row;

double median_peak() {
  std::array<double, 15> peaks{};
  for (double& peak : peaks) {
    const auto start = std::chrono::steady_clock::now();
    peak = run_fmas();
    peak /= std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
  std::sort(peaks.begin(), peaks.end());
  return peaks[peaks.size() / 2];
}

std::string line(const Row& row, double all_seconds, double peak) {
  const double rate = row.flops / row.seconds;
  return fmt::format(
      "{:40} {:9.3f} {:5.1f}% {:17} {:>12}", row.name.empty() ? "between ops" : row.name,
      row.seconds, 100 * row.seconds / all_seconds,
      row.flops > 0 ? fmt::format("{:8.1f} {:7.0f}%", rate / 1e9, 100 * rate / peak) : "",
      row.loops > 0 ? std::to_string(row.tasks / row.loops) : "");
}

Json json_of(const std::vector<Row>& rows, const Row& all, double peak, const Device& device) {
  Json ops = Json::array();
  for (const Row& row : rows) {
    ops.push_back({{"op", row.name.empty() ? "between ops" : row.name},
                   {"seconds", row.seconds},
                   {"flops", row.flops},
                   {"tasks_per_loop", row.loops > 0 ? Json(row.tasks / row.loops) : Json()}});
  }
  return {{"seconds", all.seconds},
          {"flops", all.flops},
          {"cpu_peak_flops", peak},
          {"peak_memory_bytes", device.peak_memory()},
          {"ops", ops}};
}

}  // namespace

int run_profiled(const Command& command, Options& options) {
  // With --json the profile joins the command's result, which is printed whatever else happens.
  const auto release = [](std::optional<std::string>* text) {
    if (*text) print_result(*std::exchange(*text, {}));
  };
  const std::unique_ptr<std::optional<std::string>, decltype(release)> result(&held(), release);
  if (options.json) result->emplace();

  const detail::Profile profile;
  const int status = command.run(options);
  const std::vector<Row> rows = profile.rows();
  if (rows.empty()) return status;  // No op ran here, as in the launcher of several ranks.

  Row all{"all", profile.seconds()};
  for (const Row& row : rows) all.flops += row.flops;
  const double peak = median_peak();
  say(fmt::format("\n{}, with an FMA peak of {:.0f} GFLOP/s. The first op began after {:.2f} s.",
                  cpu().description(), peak / 1e9, profile.seconds_before_first()));
  say(fmt::format("{:40} {:>9} {:>6} {:>8} {:>8} {:>12}", "op", "seconds", "share", "GFLOP/s",
                  "of peak", "tasks a loop"));
  for (const Row& row : rows) {
    if (row.seconds >= all.seconds / 2000) say(line(row, all.seconds, peak));
  }
  say(line(all, all.seconds, peak));
  if (std::string text = result->value_or(""); !text.empty()) {
    Json json = Json::parse(text);
    json["profile"] = json_of(rows, all, peak, profile.device());
    *result = json.dump() + "\n";
  }
  return status;
}

}  // namespace guardbit::cli
