// Running a comparison. What its runs add up to is in verdicts.cpp.

#include "lab/compare/compare.h"

#include <fmt/ranges.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include <set>

#include "engine/error.h"
#include "engine/parallel.h"
#include "lab/compare/progress.h"
#include "lab/report/report.h"
#include "lab/telemetry/records.h"
#include "lab/telemetry/telemetry.h"
#include "ops/cpu/memory.h"
#include "train/prepare.h"

namespace guardbit {
namespace {

using detail::CompareProgress;

constexpr int64_t default_seeds = 3, most_runs = 1000;

// Seed by seed, so that a machine that slows down does so for all recipes alike.
TrainRequest request_for(const CompareRequest& request, size_t run) {
  const size_t recipe = run % request.recipes.size();
  TrainRequest one = request.train;
  one.settings.precision = request.recipes[recipe];
  one.settings.seed += int64_t(run / request.recipes.size());
  one.given.insert(one.given.end(), {"precision", "seed"});
  one.out /= fmt::format("recipe-{}/seed-{}", recipe + 1, one.settings.seed);
  one.overwrite = false;
  return one;
}

// The runs that have ended stand, so only what cannot change a result may change.
CompareProgress resumed(const CompareRequest& request) {
  const TrainRequest& asked = request.train;
  detail::check_resume_flags(asked);
  CompareProgress progress = CompareProgress::read(asked.out);
  CompareRequest& stored = progress.request;
  stored.train.open = asked.open;
  if (!request.recipes.empty() && request.recipes != stored.recipes) {
    refuse("--precision differs from the comparison's own: {}. Drop the flag.",
           fmt::join(stored.recipes, " and "));
  }
  if (request.seeds && request.seeds < stored.seeds) {
    refuse("--seeds is {}, and the comparison has {}. Seeds can only be added.", *request.seeds,
           *stored.seeds);
  }
  if (request.seeds) stored.seeds = request.seeds;
  if (request.margin) stored.margin = request.margin;

  std::vector<std::string> given = asked.given;
  std::erase(given, "precision");
  Settings& s = stored.train.settings;
  const Settings before = s;
  s = overlay(s, anchored(asked.settings), given, Changes::freely);
  const std::set<std::string_view> fixed{"steps", "epochs", "eval-every", "micro-batch", "exact"};
  for (const Field<Settings>& field : differences(before, s)) {
    if (!fixed.contains(field.name) && (field.name != "tp" || s.has_cpu_bits())) continue;
    refuse("--{} would make the runs to come unlike those that have ended. Drop the flag.",
           field.name);
  }
  if ((s.eval_data.empty() && s.held_out_examples == 0) ==
      stored.train.pinned.contains("eval_data")) {
    refuse("--eval-data would make the runs to come unlike those that have ended. Drop the flag.");
  }
  for (const std::string& flag : given) {
    std::erase(stored.train.given, flag);
    stored.train.given.push_back(flag);
  }
  return progress;
}

CompareProgress checked(const CompareRequest& request) {
  CompareProgress progress = request.train.resume ? resumed(request) : CompareProgress{request};
  CompareRequest& r = progress.request;
  const int64_t recipes = std::ssize(r.recipes), seeds = r.seeds.value_or(default_seeds);
  if (recipes < 2) {
    refuse(
        "compare needs two recipes or more, and has {}. Give --precision for each, as in "
        "--precision fp32 --precision bf16-mixed.",
        recipes);
  }
  if (seeds < 1 || seeds > most_runs / recipes) {
    refuse("--seeds is {}, and must be at least 1, for at most {} runs in all.", seeds, most_runs);
  }
  if (r.margin && !(*r.margin > 0 && std::isfinite(*r.margin))) {
    refuse(
        "--margin is {}. Give the largest difference in loss that is of no interest, such as 0.01.",
        *r.margin);
  }
  // A slip in the last recipe should not wait for the first to train.
  for (const std::string& recipe : r.recipes) const Recipe parsed(recipe);
  r.seeds = seeds;

  Settings& s = r.train.settings;
  if (!request.train.resume) {
    const fs::path out = std::exchange(r.train.out, {});
    s = settings_of(r.train);
    r.train.out = out;
    // A branch takes both from its origin, but only one may be asked for.
    if (s.epochs) s.steps.reset();
    if (!out.empty()) check_output(out, comparison_folder, {paths_of(s), r.train.overwrite});
  }
  check(s);
  if (s.seed > INT64_MAX - seeds) refuse("--seed {} leaves no room for --seeds.", s.seed);
  return progress;
}

// Checks each recipe, and pins the inputs. Returns them, and the bytes that the runs will add.
std::pair<std::vector<fs::path>, double> prepare_runs(CompareProgress& progress,
                                                      const Worker& worker) {
  CompareRequest& request = progress.request;
  const size_t recipes = request.recipes.size();
  std::vector<fs::path> inputs;
  double kept = 0, passing = 0;
  for (size_t recipe = 0; recipe < recipes; ++recipe) {
    const detail::Prepared run = detail::prepare(request_for(request, recipe), worker);
    const Settings& found = run.info.settings;
    Settings& s = request.train.settings;
    std::tie(s.model, s.adapter) = std::tie(found.model, found.adapter);
    std::tie(s.model_commit, s.adapter_commit, s.tokenizer_commit) =
        std::tie(found.model_commit, found.adapter_commit, found.tokenizer_commit);
    request.train.pinned = run.info.inputs;
    request.train.from = run.info.from;
    inputs.insert(inputs.end(), run.workload.inputs.begin(), run.workload.inputs.end());

    const detail::DiskUse use = detail::disk_use(run, 0);
    const size_t ended = (progress.runs.size() + recipes - 1 - recipe) / recipes;
    kept += use.at_end * double(*request.seeds - int64_t(ended));
    passing = std::max(passing, use.peak - use.at_end);
  }
  return {inputs, kept + passing};
}

// Reads the figures from the metrics, which hold the steps before a --resume too.
void tally_steps(ComparedRun& run) {
  std::vector<double> losses;
  for_each_metric(run.folder, [&](const Json& line) {
    run.steps = line["step"];
    run.skipped_steps += line.value("skipped", false);
    losses.push_back(detail::number_at(line, "loss"));
  });
  double sum = 0, count = 0;
  for (size_t i = losses.size() - ceil_div(std::ssize(losses), 10); i < losses.size(); ++i) {
    if (std::isfinite(losses[i])) sum += losses[i], ++count;
  }
  if (run.failure.empty()) run.loss = sum / count;
}

// Returns false if it was stopped.
bool train_one(TrainRequest request, ComparedRun& run, const TrainCallbacks& callbacks,
               const Worker& worker) {
  request.resume = run_folder.describes(request.out);
  if (request.resume) request.from.clear();
  worker.mesh.world.barrier();  // All must have looked before the first rank writes there.
  TrainCallbacks watching = callbacks;
  watching.on_start = [&](const Settings& s, const Plan& plan, const Progress& progress) {
    run.peak_memory_bytes = int64_t(plan.memory.total());
    if (callbacks.on_start) callbacks.on_start(s, plan, progress);
  };

  // A process has one peak, which would otherwise be that of the widest recipe so far.
  const bool measured = worker.device == &cpu() && detail::restart_peak_resident_bytes();
  try {
    const Summary summary = train_observed(request, watching, worker);
    if (summary.exported.empty()) return false;
    if (measured) run.peak_memory_bytes = summary.peak_memory_bytes;
    run.tokens_per_second = summary.tokens_per_second;
    run.fingerprint = summary.fingerprint;
    if (std::isfinite(summary.progress.eval_loss.value_or(0))) {
      run.eval_loss = summary.progress.eval_loss;
    } else {
      run.failure = fmt::format("step {}: the held-out loss is not finite.", summary.progress.step);
    }
  } catch (const Diverged& error) {
    run.failure = error.what();
  }
  tally_steps(run);
  return true;
}

// Of a comparison that was stopped: the seeds that every recipe has, or else the first's recipes.
Comparison summarise(const CompareProgress& progress) {
  const CompareRequest& request = progress.request;
  std::vector<ComparedRun> runs = progress.runs;
  const int64_t ended = std::ssize(runs), all = *request.seeds * std::ssize(request.recipes);
  Comparison comparison;
  if (const size_t recipes = std::min(request.recipes.size(), runs.size()); recipes > 0) {
    runs.resize(runs.size() / recipes * recipes);
    comparison =
        summarise(std::move(runs), recipes, request.train.settings.holds_out(), request.margin);
  }
  comparison.folder = request.train.out;
  comparison.is_stopped = ended < all;
  if (comparison.is_stopped) {
    comparison.finding.insert(comparison.finding.begin(),
                              fmt::format("Stopped after {} of {} runs.", ended, all));
  }
  return comparison;
}

}  // namespace

Settings settings_of(const CompareRequest& request) {
  return checked(request).request.train.settings;
}

Comparison compare(const CompareRequest& request, const CompareCallbacks& callbacks,
                   const Worker& worker) {
  const fs::path& out = request.train.out;
  const Group& world = worker.mesh.world;
  if (out.empty()) refuse("compare needs a folder to write to: give --out.");
  std::optional<LockedFolder> folder;
  world.together([&] {
    if (worker.mesh.leads()) folder.emplace(out, comparison_folder);
  });
  CompareProgress progress;
  std::pair<std::vector<fs::path>, double> needs;
  world.together([&] {
    progress = checked(request);
    needs = prepare_runs(progress, worker);
  });
  world.together([&] {
    if (!folder) return;
    const auto& [inputs, bytes] = needs;
    const bool resumes = request.train.resume;
    const double replaced =
        check_output(out, comparison_folder, {inputs, request.train.overwrite || resumes});
    require_room(out, bytes - (resumes ? 0 : replaced), "Fewer --seeds, or --keep 1, need less.");
    if (!resumes) folder->clear();
    progress.write();
  });

  const size_t count = *progress.request.seeds * progress.request.recipes.size();
  while (progress.runs.size() < count) {
    const bool is_asked = callbacks.train.should_stop && callbacks.train.should_stop();
    const std::vector<double> asked = world.gather({double(is_asked)});
    if (std::count(asked.begin(), asked.end(), 1.0) > 0) break;
    const TrainRequest one = request_for(progress.request, progress.runs.size());
    ComparedRun run{one.settings.precision, one.settings.seed, one.out};
    if (callbacks.on_begin) callbacks.on_begin(run, std::ssize(progress.runs) + 1, int64_t(count));
    if (!train_one(one, run, callbacks.train, worker)) break;
    if (callbacks.on_end) callbacks.on_end(run);
    progress.runs.push_back(run);
    if (folder) progress.write();
  }
  Comparison comparison = summarise(progress);
  comparison.device = worker.device->description();
  if (folder && !comparison.runs.empty()) {
    write_file(out / "compare.json", comparison.json());
    write_compare_report(out);
  }
  return comparison;
}

}  // namespace guardbit
