#pragma once

// report.html: one page that needs no network and no other file.

#include <string_view>

#include "io/files.h"

namespace guardbit {

/// Writes `run/report.html` from the files of a run folder, and returns its path. `failure` is the
/// message of a run that diverged.
fs::path write_train_report(const fs::path& run, std::string_view failure = {});

/// The same from `folder/compare.json` and the runs beside it. `compare` calls it.
fs::path write_compare_report(const fs::path& folder);

/// Writes the page for the text that `diagnose --json` prints.
void write_diagnose_report(const fs::path& file, std::string_view diagnosis_json);

/// The same for `bench --json`.
void write_bench_report(const fs::path& file, std::string_view benchmark_json);

/// The same for `lesson --json`.
void write_lesson_report(const fs::path& file, std::string_view lesson_json);

}  // namespace guardbit
