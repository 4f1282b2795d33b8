// Running a comparison. What its runs add up to is in verdicts.cpp.

#include "lab/compare/compare.h"

#include <fmt/ranges.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include <set>

#include "engine/error.h"
#include "engine/parallel.h"
#include "lab/compare/progress.h"
#include "lab/formats.h"
#include "lab/report/report.h"
#include "lab/telemetry/records.h"
#include "lab/telemetry/telemetry.h"
#include "ops/cpu/memory.h"
#include "train/prepare.h"

namespace guardbit {
namespace {

using detail::CompareProgress;

constexpr int64_t default_seeds = 3, most_runs = 1000;

// Each recipe at each rate.
size_t rows_of(const CompareRequest& request) {
  return request.recipes.size() * std::max<size_t>(1, request.rates.size());
}

// Seed by seed and rate by rate, so that a machine that slows down does so for all recipes alike.
TrainRequest request_for(const CompareRequest& request, size_t run) {
  const size_t recipes = request.recipes.size(), rows = rows_of(request);
  TrainRequest one = request.train;
  Settings& s = one.settings;
  s.precision = request.recipes[run % recipes];
  s.seed += int64_t(run / rows);
  one.given.insert(one.given.end(), {"precision", "seed"});
  if (!request.rates.empty()) s.lr = request.rates[run % rows / recipes];
  one.out /= fmt::format("recipe-{}/{}seed-{}", run % recipes + 1,
                         request.rates.empty() ? "" : fmt::format("lr-{}-", *s.lr), s.seed);
  one.overwrite = false;
  return one;
}

// Sorts the rates. The lowest becomes a setting like any other, and one alone makes no sweep.
CompareRequest with_rates_settled(CompareRequest request) {
  std::vector<double>& rates = request.rates;
  if (rates.empty()) return request;
  for (const double rate : rates) {
    check({.lr = rate});
    if (rates.size() > 1 && (rate == 0 || std::ranges::count(rates, rate) > 1)) {
      refuse("--lr is {}, but the rates of a sweep must differ, and be above 0.",
             fmt::join(rates, ","));
    }
  }
  std::ranges::sort(rates);
  request.train.settings.lr = rates[0];
  request.train.given.emplace_back("lr");
  if (rates.size() == 1) rates.clear();
  return request;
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
  if (std::ranges::count(asked.given, "lr") > 0 && request.rates != stored.rates) {
    refuse("--lr differs from the comparison's own{}{}. Drop the flag.",
           stored.rates.empty() ? ", which has one rate" : ": ", fmt::join(stored.rates, ","));
  }
  if (request.seeds && request.seeds < stored.seeds) {
    refuse("--seeds is {}, and the comparison has {}. Seeds can only be added.", *request.seeds,
           *stored.seeds);
  }
  if (request.seeds) stored.seeds = request.seeds;
  if (request.margin) stored.margin = request.margin;
  if (request.no_weights) stored.no_weights = request.no_weights;

  std::vector<std::string> given = asked.given;
  std::erase(given, "precision");
  Settings& s = stored.train.settings;
  const Settings before = s;
  s = overlay(s, anchored(asked.settings), given, Changes::freely);
  std::set<std::string_view> fixed{"steps", "epochs", "eval-every", "micro-batch"};
  if (s.has_cpu_bits() != before.has_cpu_bits()) fixed.insert("exact");
  if (!s.has_cpu_bits()) fixed.insert("tp");
  for (const Field<Settings>& field : differences(before, s)) {
    if (!fixed.contains(field.name)) continue;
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

CompareProgress checked(const CompareRequest& asked) {
  const CompareRequest request = with_rates_settled(asked);
  CompareProgress progress = request.train.resume ? resumed(request) : CompareProgress{request};
  CompareRequest& r = progress.request;
  const int64_t rows = int64_t(rows_of(r)), seeds = r.seeds.value_or(default_seeds);
  if (rows < 2) {
    refuse(
        "compare needs two recipes or more, and has {}. Give --precision for each, as in "
        "--precision fp32 --precision bf16-mixed. One is enough with several values of --lr.",
        r.recipes.size());
  }
  if (seeds < 1 || seeds > most_runs / rows) {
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

// An operand has the bits of the narrowest format that it passes through on its way to the product.
// A layer counts by its number of weights, as its share of the arithmetic does.
std::optional<double> forward_bits(Module& model) {
  const auto bits = [](const Format& format) { return facts_of(format).bits; };
  double total = 0, count = 0;
  for (const Parameter* p : model.parameters()) {
    if (p->reach != Reach::always) continue;
    const Formats& f = p->formats;
    const double input = std::min(bits(f.compute), bits(f.matmul.forward_input));
    const double weight = std::min({bits(p->trainable ? f.weights : f.frozen),
                                    bits(p->value_format()), bits(f.matmul.forward_weight)});
    total += double(p->count()) * (input + weight) / 2;
    count += double(p->count());
  }
  return count > 0 ? std::optional(total / count) : std::nullopt;
}

// What is known before the first run.
struct Outlook {
  std::vector<fs::path> inputs;
  // What the runs to come will add to the disk, at the most.
  double bytes = 0;
  // For each recipe.
  std::vector<std::optional<double>> bits;
  // The rate of every run, unless it is a sweep.
  double lr = 0;

  void label(ComparedRun& run, const CompareRequest& request, size_t index) const {
    run.lr = request.rates.empty() ? lr : *request_for(request, index).settings.lr;
    run.bits = bits[index % bits.size()];
  }
};

// Checks each recipe, and pins the inputs.
Outlook prepare_runs(CompareProgress& progress, const Worker& worker) {
  CompareRequest& request = progress.request;
  const size_t recipes = request.recipes.size();
  const int64_t runs_each = *request.seeds * int64_t(rows_of(request) / recipes);
  Outlook outlook;
  double passing = 0;
  for (size_t recipe = 0; recipe < recipes; ++recipe) {
    const detail::Prepared run = detail::prepare(request_for(request, recipe), worker);
    const Settings& found = run.info.settings;
    Settings& s = request.train.settings;
    std::tie(s.model, s.adapter) = std::tie(found.model, found.adapter);
    std::tie(s.model_commit, s.adapter_commit, s.tokenizer_commit) =
        std::tie(found.model_commit, found.adapter_commit, found.tokenizer_commit);
    request.train.pinned = run.info.inputs;
    request.train.from = run.info.from;
    std::ranges::copy(run.workload.inputs, std::back_inserter(outlook.inputs));
    outlook.bits.push_back(forward_bits(*run.workload.model));
    outlook.lr = *found.lr;

    const detail::DiskUse use = detail::disk_use(run, 0, request.no_weights.value_or(false));
    const size_t ended = (progress.runs.size() + recipes - 1 - recipe) / recipes;
    const int64_t to_come = runs_each - int64_t(ended);
    outlook.bytes += use.at_end * double(to_come);
    if (to_come > 0) passing = std::max(passing, use.peak - use.at_end);
  }
  outlook.bytes += passing;
  return outlook;
}

// Reads the figures from the metrics, which hold the steps before a --resume too.
void tally_steps(ComparedRun& run) {
  std::vector<double> losses;
  run.seconds = 0;
  for_each_metric(run.folder, [&](const Json& line) {
    run.steps = line["step"];
    run.skipped_steps += line.value("skipped", false);
    *run.seconds += line.value("seconds", 0.0);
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
    if (!summary.is_finished) return false;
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

// Leaves the run's records, and any file of the user's.
void remove_weights(const ComparedRun& run) {
  std::vector<std::pair<fs::path, const FolderKind*>> saved{
      {run.folder / "model", &export_folder},
      {run.folder / "adapter", &export_folder},
      {run.folder / detail::diverged_folder, &checkpoint_folder}};
  for (const auto& [step, path] : checkpoints_of(run.folder)) {
    saved.emplace_back(path, &checkpoint_folder);
  }
  std::erase_if(saved, [](const auto& each) { return !each.second->describes(each.first); });
  if (saved.empty()) return;
  for (const auto& [path, kind] : saved) remove_output(path, *kind);
  std::error_code is_not_empty;
  fs::remove(run.folder / "checkpoints", is_not_empty);
  write_train_report(run.folder, run.failure);  // It named the best checkpoint.
}

// Of a comparison that was stopped: the seeds that every row has. Within the first seed, the rates
// that every recipe has, or else the first rate's recipes.
Comparison summarise(const CompareProgress& progress) {
  const CompareRequest& request = progress.request;
  std::vector<ComparedRun> runs = progress.runs;
  const size_t ended = runs.size(), rows = rows_of(request), all = *request.seeds * rows;
  Comparison comparison;
  if (const size_t recipes = std::min(request.recipes.size(), ended); recipes > 0) {
    runs.resize(ended - ended % (ended < rows ? recipes : rows));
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
  Outlook outlook;
  world.together([&] {
    progress = checked(request);
    outlook = prepare_runs(progress, worker);
  });
  for (size_t i = 0; i < progress.runs.size(); ++i) {
    outlook.label(progress.runs[i], progress.request, i);
  }
  const bool no_weights = progress.request.no_weights.value_or(false);
  world.together([&] {
    if (!folder) return;
    const bool resumes = request.train.resume;
    const double replaced =
        check_output(out, comparison_folder, {outlook.inputs, request.train.overwrite || resumes});
    // A kill may have left some, or the flag may be new.
    if (no_weights) std::ranges::for_each(progress.runs, remove_weights);
    require_room(out, outlook.bytes - (resumes ? 0 : replaced),
                 no_weights ? "--save-every 0 needs the least."
                            : "--no-weights, fewer --seeds, or --keep 1, need less.");
    if (!resumes) folder->clear();
    progress.write();
  });

  const size_t count = *progress.request.seeds * rows_of(progress.request);
  while (progress.runs.size() < count) {
    const bool is_asked = callbacks.train.should_stop && callbacks.train.should_stop();
    const std::vector<double> asked = world.gather({double(is_asked)});
    if (std::count(asked.begin(), asked.end(), 1.0) > 0) break;
    TrainRequest one = request_for(progress.request, progress.runs.size());
    one.no_weights = no_weights;
    ComparedRun run{one.settings.precision, one.settings.seed, one.out};
    outlook.label(run, progress.request, progress.runs.size());
    if (callbacks.on_begin) callbacks.on_begin(run, std::ssize(progress.runs) + 1, int64_t(count));
    if (!train_one(one, run, callbacks.train, worker)) break;
    if (no_weights && !run.failure.empty()) {
      run.failure +=
          "\n--no-weights keeps no checkpoint. To diagnose this run, first repeat it with train.";
    }
    if (callbacks.on_end) callbacks.on_end(run);
    progress.runs.push_back(run);
    if (folder) progress.write();
    // A run that diverged still has some.
    if (folder && no_weights) remove_weights(run);
  }
  Comparison comparison = summarise(progress);
  comparison.device = worker.device->description();
  if (folder && !comparison.runs.empty()) {
    write_file(out / "compare.json", comparison.json());
    write_file(out / "runs.csv", comparison.csv());
    write_compare_report(out);
  }
  return comparison;
}

}  // namespace guardbit
