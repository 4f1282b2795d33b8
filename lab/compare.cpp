// Running a comparison. What its runs add up to is in comparison.cpp.

#include "lab/compare.h"

#include <cmath>

#include "engine/error.h"
#include "lab/report.h"
#include "lab/telemetry.h"
#include "ops/cpu/peak.h"
#include "train/prepare.h"

namespace guardbit {
namespace {

constexpr int64_t most_runs = 1000;

TrainRequest request_for(const CompareRequest& request, size_t recipe, int64_t seed) {
  TrainRequest one = request.train;
  one.settings.precision = request.recipes[recipe];
  one.settings.seed = seed;
  one.given.insert(one.given.end(), {"precision", "seed"});
  one.out = one.out / fmt::format("recipe-{}", recipe + 1) / fmt::format("seed-{}", seed);
  return one;
}

void check_request(const CompareRequest& request) {
  const int64_t recipes = std::ssize(request.recipes);
  if (recipes < 2) {
    refuse(
        "compare needs two recipes or more, and has {}. Give --precision for each, as in "
        "--precision fp32 --precision bf16-mixed.",
        recipes);
  }
  if (request.seeds < 1 || request.seeds > most_runs / recipes) {
    refuse("--seeds is {}, and must be at least 1, for at most {} runs in all.", request.seeds,
           most_runs);
  }
  if (request.train.resume) refuse("a comparison cannot be resumed. Branch with --from.");
  const fs::path& out = request.train.out;
  if (out.empty()) refuse("compare needs a folder to write to: give --out.");
  std::error_code unreadable;
  if (fs::exists(out / "run.json", unreadable)) {
    refuse("{} holds a training run. Choose another --out.", out.string());
  }
  for (const char* name : {"compare.json", "report.html", "recipe-1"}) {
    if (request.train.overwrite || !fs::exists(out / name, unreadable)) continue;
    refuse("{} is already there. Add --overwrite to replace it, or choose another --out.",
           (out / name).string());
  }
}

std::vector<fs::path> folders_in(const fs::path& parent, std::string_view prefix) {
  std::vector<fs::path> found;
  for (const fs::directory_entry& entry : fs::directory_iterator(parent)) {
    const bool named = entry.path().filename().string().starts_with(prefix);
    if (named && entry.is_directory() && !entry.is_symlink()) found.push_back(entry.path());
  }
  return found;
}

// Removes what an earlier comparison wrote, which may have had more recipes or other seeds.
void clear(const TrainRequest& request, const Settings& s) {
  std::error_code not_empty;
  for (const fs::path& recipe : folders_in(request.out, "recipe-")) {
    for (const fs::path& run : folders_in(recipe, "seed-")) {
      RunFolder(run).clear(inputs_of(s, request.from));
      fs::remove(run, not_empty);
    }
    fs::remove(recipe, not_empty);
  }
  for (const char* name : {"compare.json", "report.html"}) fs::remove(request.out / name);
}

ComparedRun train_one(const TrainRequest& request, const CompareCallbacks& callbacks,
                      const Member& member) {
  ComparedRun run{request.settings.precision, request.settings.seed, request.out};
  if (callbacks.on_begin) callbacks.on_begin(run);

  int64_t last_tenth = 0, counted = 0;
  double loss_sum = 0;
  TrainCallbacks watching = callbacks.train;
  watching.on_start = [&](const Settings& s, const Plan& plan, const Progress& progress) {
    last_tenth = *s.steps - (*s.steps - progress.step - 1) / 10;
    run.peak_memory_bytes = int64_t(plan.memory.total());
    if (callbacks.train.on_start) callbacks.train.on_start(s, plan, progress);
  };
  watching.on_step = [&](const StepRecord& record) {
    run.steps = record.step;
    run.skipped_steps += record.update.skipped;
    if (record.step >= last_tenth && std::isfinite(record.loss)) {
      loss_sum += record.loss;
      ++counted;
    }
    if (callbacks.train.on_step) callbacks.train.on_step(record);
  };

  // A process has one peak, which would otherwise be that of the widest recipe so far.
  const bool measured = member.device == &cpu() && detail::restart_peak_resident_bytes();
  try {
    const Summary summary = train_observed(request, watching, member);
    if (summary.exported.empty()) fail("the comparison was stopped in {}.", run.folder.string());
    if (measured) run.peak_memory_bytes = summary.peak_memory_bytes;
    run.tokens_per_second = summary.tokens_per_second;
    run.fingerprint = summary.fingerprint;
    if (std::isfinite(summary.progress.eval_loss.value_or(0))) {
      run.loss = loss_sum / double(counted);
      run.eval_loss = summary.progress.eval_loss;
    } else {
      run.failure = fmt::format("step {}: the held-out loss is not finite.", run.steps);
    }
  } catch (const Diverged& error) {
    run.failure = error.what();
  }
  if (callbacks.on_end) callbacks.on_end(run);
  return run;
}

}  // namespace

Settings settings_of(const CompareRequest& request) {
  check_request(request);
  TrainRequest shared = request.train;
  shared.overwrite = true;  // The folder has just been checked, by a comparison's own rules.
  return settings_of(shared);
}

Comparison compare(const CompareRequest& request, const CompareCallbacks& callbacks,
                   const Member& member) {
  const Settings s = settings_of(request);
  if (s.seed > INT64_MAX - request.seeds) refuse("--seed {} leaves no room for --seeds.", s.seed);
  // A slip in the last recipe should not wait for the first to train.
  for (const std::string& recipe : request.recipes) const Recipe parsed(recipe);
  for (size_t recipe = 0; recipe < request.recipes.size(); ++recipe) {
    detail::prepare(request_for(request, recipe, s.seed), member);
  }
  member.mesh.world.barrier();

  const fs::path& out = request.train.out;
  std::optional<RunFolder> lock;
  if (member.mesh.leads()) {
    lock.emplace(out);
    if (request.train.overwrite) clear(request.train, s);
  }
  member.mesh.world.barrier();

  // Seed by seed, so that a machine that slows down does so for all recipes alike.
  std::vector<ComparedRun> runs;
  for (int64_t seed = s.seed; seed < s.seed + request.seeds; ++seed) {
    for (size_t recipe = 0; recipe < request.recipes.size(); ++recipe) {
      runs.push_back(train_one(request_for(request, recipe, seed), callbacks, member));
    }
  }
  Comparison comparison = summarise(std::move(runs), request.recipes.size(), s.holds_out());
  comparison.folder = out;
  if (member.mesh.leads()) {
    write_file(out / "compare.json", comparison.json());
    write_compare_report(out);
  }
  return comparison;
}

}  // namespace guardbit
