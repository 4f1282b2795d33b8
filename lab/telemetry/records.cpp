// The JSON of telemetry, and reading it back from a run's folder.

#include <algorithm>
#include <fstream>
#include <nlohmann/json.hpp>

#include "lab/telemetry/records.h"

namespace guardbit {
namespace {

using detail::optional_number;

// Calls `visit` with each whole line and its step. A killed run may have left half of the last.
void for_each_line(const fs::path& run,
                   const std::function<void(int64_t, const std::string&)>& visit) {
  constexpr std::string_view opening = "{\"step\":";
  std::ifstream file(run / detail::telemetry_file);
  for (std::string line; std::getline(file, line) && !file.eof();) {
    if (line.starts_with(opening)) visit(std::strtoll(&line[opening.size()], nullptr, 10), line);
  }
}

}  // namespace

void to_json(Json& json, const TensorStats& s) {
  json = {{"module", s.module},
          {"op", s.op},
          {"kind", s.kind},
          {"format", s.format},
          {"count", s.count},
          {"smallest", s.smallest},
          {"largest", s.largest},
          {"overflowed", s.overflowed},
          {"zero", s.zero},
          {"flushed", s.flushed},
          {"subnormal", s.subnormal},
          {"erased", s.erased.value_or(NAN)},
          {"smallest_subnormal", s.range.smallest_subnormal},
          {"smallest_normal", s.range.smallest_normal},
          {"largest_finite", s.range.largest_finite},
          {"first_exponent", s.first_exponent},
          {"histogram", s.histogram}};
}

void from_json(const Json& j, TensorStats& s) {
  s = {.module = j.at("module"),
       .op = j.at("op"),
       .kind = j.at("kind"),
       .format = j.at("format"),
       .range = {j.at("smallest_subnormal"), j.at("smallest_normal"), j.at("largest_finite")},
       .count = j.at("count"),
       .smallest = j.at("smallest"),
       .largest = j.at("largest"),
       .overflowed = j.at("overflowed"),
       .zero = j.at("zero"),
       .flushed = j.at("flushed"),
       .subnormal = j.at("subnormal"),
       .erased = optional_number(j.at("erased")),
       .first_exponent = j.at("first_exponent"),
       .histogram = j.at("histogram")};
}

void to_json(Json& json, const NonFinite& v) {
  json = {{"module", v.module},  {"op", v.op},
          {"pass", v.pass},      {"role", v.role},
          {"format", v.format},  {"magnitude", v.magnitude.value_or(NAN)},
          {"limit", v.limit},    {"rank", v.rank},
          {"step", v.step},      {"loss_scale", v.loss_scale},
          {"finding", v.finding}};
  if (!v.source.empty()) json["source"] = v.source;
}

void from_json(const Json& j, NonFinite& v) {
  v = {.module = j.at("module"),
       .op = j.at("op"),
       .pass = j.at("pass"),
       .role = j.at("role"),
       .format = j.at("format"),
       .magnitude = optional_number(j.at("magnitude")),
       .limit = j.at("limit"),
       .rank = j.at("rank"),
       .step = j.at("step"),
       .loss_scale = j.at("loss_scale"),
       .finding = j.at("finding"),
       .source = j.value("source", "")};
}

std::vector<Observation> read_telemetry(const fs::path& run, int64_t most) {
  std::vector<int64_t> steps, chosen;
  for_each_line(run, [&](int64_t step, const std::string&) {
    if (steps.empty() || steps.back() != step) steps.push_back(step);
  });
  const int64_t all = std::ssize(steps), count = std::min(all, most);
  for (int64_t i = 0; i < count; ++i) {
    chosen.push_back(steps[count == 1 ? all - 1 : i * (all - 1) / (count - 1)]);
  }
  std::vector<Observation> found;
  try {
    for_each_line(run, [&](int64_t step, const std::string& line) {
      if (!std::binary_search(chosen.begin(), chosen.end(), step)) return;
      const Json json = Json::parse(line);
      if (found.empty() || found.back().step != step)
        found.push_back({step, json.at("loss_scale")});
      found.back().tensors.push_back(json);
    });
  } catch (const Json::exception& error) {
    refuse("{} is damaged: {}. Remove it.", (run / detail::telemetry_file).string(), error.what());
  }
  return found;
}

std::optional<NonFinite> read_first_nonfinite(const fs::path& run) {
  const fs::path file = run / detail::nonfinite_file;
  if (!fs::exists(file)) return std::nullopt;
  try {
    return read_json(file).get<NonFinite>();
  } catch (const Json::exception& error) {
    refuse("{} is damaged: {}. Remove it.", file.string(), error.what());
  }
}

namespace detail {

std::optional<double> optional_number(const Json& json) {
  return json.is_null() ? std::nullopt : std::optional(json.get<double>());
}

double number_at(const Json& object, const char* key) {
  const auto found = object.find(key);
  return found != object.end() && found->is_number() ? found->get<double>() : NAN;
}

void append_telemetry(const fs::path& run, const Observation& observation) {
  std::string lines;
  for (const TensorStats& stats : observation.tensors) {
    Json line{{"step", observation.step}, {"loss_scale", observation.loss_scale}};
    line.update(Json(stats));
    lines += line.dump() + '\n';
  }
  const fs::path file = run / telemetry_file;
  if (!(std::ofstream(file, std::ios::app) << lines << std::flush)) {
    throw WriteError(file, {errno, std::generic_category()});
  }
}

void rewind_records(const fs::path& run, int64_t step) {
  fs::remove(run / nonfinite_file);
  remove_output(run / diverged_folder, checkpoint_folder);
  if (!fs::exists(run / telemetry_file)) return;
  OutputFile kept(run / telemetry_file);
  for_each_line(run, [&](int64_t at, const std::string& line) {
    if (at <= step) kept.write(line + '\n');
  });
  kept.commit();
}

void write_first_nonfinite(const fs::path& run, const NonFinite& value) {
  write_json(run / nonfinite_file, value);
}

std::vector<TensorStats> from_other_ranks(const Group& group, const std::vector<TensorStats>& own) {
  if (group.size() == 1) return {};
  const std::vector<std::string> texts = group.gather_text(Json(own).dump());
  std::vector<TensorStats> others;
  for (int rank = 1; group.rank() == 0 && rank < group.size(); ++rank) {
    for (const Json& row : Json::parse(texts[rank])) others.push_back(row);
  }
  return others;
}

std::optional<NonFinite> from_rank(const Group& group, int rank,
                                   const std::optional<NonFinite>& own) {
  const Json json = Json::parse(group.gather_text((own ? Json(*own) : Json()).dump())[rank]);
  return json.is_null() ? std::nullopt : std::optional(json.get<NonFinite>());
}

}  // namespace detail
}  // namespace guardbit
