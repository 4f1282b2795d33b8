// --profile

#include "engine/profile.h"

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

}  // namespace

int run_profiled(const Command& command, Options& options) {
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
  return status;
}

}  // namespace guardbit::cli
