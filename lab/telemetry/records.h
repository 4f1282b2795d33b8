#pragma once

// What `train_observed` adds to a run's folder.

#include "lab/telemetry/telemetry.h"

namespace guardbit::detail {

inline constexpr std::string_view telemetry_file = "telemetry.jsonl";
inline constexpr std::string_view nonfinite_file = "first_nonfinite.json";
/// A checkpoint of the state just before the step that diverged.
inline constexpr std::string_view diverged_folder = "diverged";

/// These read a number that was stored as null for not being finite, or not there.
std::optional<double> optional_number(const Json& json);
double number_at(const Json& object, const char* key);

void append_telemetry(const fs::path& run, const Observation& observation);
void write_first_nonfinite(const fs::path& run, const NonFinite& value);
/// For a run that carries on after `step`: removes what was recorded later.
void rewind_records(const fs::path& run, int64_t step);

/// Every rank calls these. The first rank gets the others' rows, and they get nothing.
std::vector<TensorStats> from_other_ranks(const Group& group, const std::vector<TensorStats>& own);
std::optional<NonFinite> from_rank(const Group& group, int rank,
                                   const std::optional<NonFinite>& own);

}  // namespace guardbit::detail
