#include "lab/compare/progress.h"

#include <nlohmann/json.hpp>

#include "engine/error.h"
#include "io/json_object.h"
#include "lab/telemetry/records.h"
#include "train/run/machine.h"
#include "train/run/paths.h"

namespace guardbit {
namespace {

using detail::optional_number;

constexpr std::string_view progress_file = "progress.json";

}  // namespace

// A NaN is written as null.
Json ComparedRun::json(const fs::path& out) const {
  return {{"recipe", recipe},
          {"lr", lr},
          {"seed", seed},
          {"folder", folder.lexically_relative(out).string()},
          {"diverged", !failure.empty()},
          {"failure", failure.empty() ? Json() : Json(failure)},
          {"steps", steps},
          {"skipped_steps", skipped_steps},
          {"loss", loss.value_or(NAN)},
          {"eval_loss", eval_loss.value_or(NAN)},
          {"bits", bits.value_or(NAN)},
          {"seconds", seconds.value_or(NAN)},
          {"tokens_per_second", tokens_per_second},
          {"peak_memory_bytes", peak_memory_bytes},
          {"fingerprint", fingerprint}};
}

std::string Comparison::json() const {
  Json json{{"held_out", held_out}, {"finding", finding}, {"stopped", is_stopped}};
  for (const ComparedRecipe& row : recipes) {
    json["recipes"].push_back({{"recipe", row.recipe},
                               {"lr", row.lr},
                               {"best_lr", row.is_best_lr},
                               {"bits", row.bits.value_or(NAN)},
                               {"loss", row.loss.value_or(NAN)},
                               {"difference", row.difference.value_or(NAN)},
                               {"margin", row.margin.value_or(NAN)},
                               {"p_value", row.p_value.value_or(NAN)},
                               {"verdict", row.verdict},
                               {"diverged_runs", row.diverged_runs},
                               {"skipped_steps", row.skipped_steps},
                               {"tokens_per_second", row.tokens_per_second},
                               {"peak_memory_bytes", row.peak_memory_bytes}});
  }
  for (const ComparedRun& run : runs) json["runs"].push_back(run.json(folder));
  add_version_and_machine(json, device);
  return json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

// The rate and the bits follow from the request, so `compare` sets them afresh.
ComparedRun ComparedRun::from_json(const Json& json, const fs::path& out) {
  const detail::JsonObject run(json, (out / progress_file).string());
  return {.recipe = run.text("recipe"),
          .seed = run.integer("seed", INT64_MIN, INT64_MAX),
          .folder = out / run.text("folder"),
          .failure = run.text("failure", ""),
          .steps = run.integer("steps", 0, INT64_MAX),
          .skipped_steps = run.integer("skipped_steps", 0, INT64_MAX),
          .loss = optional_number(json.at("loss")),
          .eval_loss = optional_number(json.at("eval_loss")),
          .tokens_per_second = run.number("tokens_per_second", 0, INFINITY),
          .peak_memory_bytes = run.integer("peak_memory_bytes", 0, INT64_MAX),
          .fingerprint = run.text("fingerprint"),
          .seconds = optional_number(json.value("seconds", Json()))};
}

namespace detail {

CompareProgress CompareProgress::read(const fs::path& out) {
  if (!comparison_folder.describes(out) || !fs::exists(out / progress_file)) {
    refuse("--resume: {} holds no comparison to carry on. Give the --out of one.", out.string());
  }
  CompareProgress progress{{{.out = out}}};
  read_versioned(out / progress_file, [&](const Json& json, const JsonObject& fields) {
    const RelativePaths moved(json, out);
    TrainRequest& train = progress.request.train;
    train.settings = settings_from_json(json.at("settings"));
    change_paths(train.settings, [&](const fs::path& path) { return moved.find(path); });
    train.given = fields.texts("given");
    train.from = moved.find(text_from_json(json.at("from")));
    json.at("inputs").get_to(train.pinned);
    progress.request.recipes = fields.texts("recipes");
    progress.request.seeds = fields.integer("seeds", 1, INT32_MAX);
    progress.request.margin = optional_number(json.at("margin"));
    progress.request.rates = json.value("rates", std::vector<double>());
    progress.request.no_weights = fields.flag("no_weights", false);
    for (const Json& run : json.at("runs"))
      progress.runs.push_back(ComparedRun::from_json(run, out));
  });
  return progress;
}

void CompareProgress::write() const {
  const TrainRequest& train = request.train;
  Json json{{"format_version", format_version},
            {"recipes", request.recipes},
            {"seeds", *request.seeds},
            {"margin", request.margin.value_or(NAN)},
            {"rates", request.rates},
            {"no_weights", request.no_weights.value_or(false)},
            {"settings", settings_to_json(train.settings)},
            {"given", train.given},
            {"from", text_to_json(train.from)},
            {"inputs", train.pinned},
            {"runs", Json::array()}};
  for (const ComparedRun& run : runs) json["runs"].push_back(run.json(train.out));
  for (const fs::path& path : paths_of(train.settings)) RelativePaths::add(json, path, train.out);
  RelativePaths::add(json, train.from, train.out);
  write_json(train.out / progress_file, json);
}

}  // namespace detail
}  // namespace guardbit
