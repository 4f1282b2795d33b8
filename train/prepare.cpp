#include "train/prepare.h"

#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

#include "engine/error.h"
#include "engine/formats/defined.h"
#include "engine/parallel.h"
#include "train/language/open.h"
#include "train/own_model.h"
#include "train/run/provenance.h"
#include "train/warnings.h"

namespace guardbit {
namespace detail {
namespace {

struct RunOrigin {
  // The run whose settings this one starts from: itself if it is resumed, or the one it branches
  // from.
  std::optional<RunInfo> info;
  fs::path checkpoint;
  // Whether the checkpoint is another run's. A resumed branch that has none yet starts there again.
  bool is_branching = false;
};

// Only a run that has nothing to lose starts again from its beginning.
void require_restartable(const fs::path& run, const RunInfo& info) {
  for (const char* name : {"adapter", "model"}) {
    if (const auto saved = Provenance::read(run / name); !saved || saved->is_unfinished) continue;
    refuse(
        "{} has no checkpoint to go on from, and starting again would replace {}. Train on from "
        "that with --{} and another --out, or start afresh with --overwrite.",
        run.string(), (run / name).string(), name);
  }
  int64_t first_step = 0;
  for_each_metric(run, [&](const Json& line) {
    if (first_step == 0) first_step = line["step"];
  });
  if (first_step > 1 && info.from.empty()) {
    refuse(
        "{} is a branch with no checkpoint of its own, and the release that began it did not "
        "record its start. Give its first command again, with --overwrite.",
        run.string());
  }
  if (!info.from.empty() && !fs::exists(info.from / "state.json")) {
    refuse("{} has no checkpoint of its own yet, and {}, which it branched from, is gone.",
           run.string(), info.from.string());
  }
}

RunOrigin find_origin(const TrainRequest& r, std::optional<int64_t> before_step = {}) {
  check_resume_flags(r);
  if (r.resume) {
    if (checkpoint_folder.describes(r.out) || !fs::exists(r.out / "run.json")) {
      refuse("--resume: {} holds no run. Give the --out of the run to carry on.", r.out.string());
    }
    const RunInfo info = read_run_info(r.out / "run.json");
    if (const auto own = latest_checkpoint(r.out, before_step.value_or(INT64_MAX)))
      return {info, *own};
    if (!before_step) require_restartable(r.out, info);
    return {info, info.from, !info.from.empty()};
  }
  if (r.from.empty()) return {};
  const fs::path folder = latest_checkpoint(r.from).value_or(r.from);
  if (!fs::exists(folder / "state.json")) {
    refuse("--from: {} is no checkpoint. Give RUN/checkpoints/step-N, or a run that has one.",
           r.from.string());
  }
  return {read_run_info(folder / "run.json"), anchored(folder), true};
}

Settings settings_after(const std::optional<RunInfo>& origin, const TrainRequest& request) {
  if (request.settings.steps && request.settings.epochs) {
    refuse("give --steps or --epochs, not both.");
  }
  Settings s = anchored(request.settings);
  s.precision = with_tables_spelt_out(s.precision);
  if (origin) {
    // A quantised checkpoint adds entries to the recipe as it is opened. `prepare` compares then.
    Settings stored = origin->settings;
    if (request.resume && !s.precision.empty() && stored.precision.starts_with(s.precision + ",") &&
        std::ranges::count(request.given, "precision") > 0) {
      stored.precision = s.precision;
    }
    s = overlay(stored, s, request.given, request.resume ? Changes::freely : Changes::in_a_branch);
  }
  check(s);
  if (s.own_rule) s.optimizer = s.own_rule->name;
  if (!s.momentum && s.optimizer != "adamw" && !s.own_rule)
    s.momentum = s.optimizer == "muon" ? default_muon_momentum : 0;
  return s;
}

// Runs of format version 1 stored fewer hashes, and are held to those alone.
void require_same(const InputHashes& now, const InputHashes& pinned, const Settings& s,
                  const Settings& before, const fs::path& from) {
  const auto name = [&](const Settings& settings, const std::string& key) -> std::string {
    if (key == "model") return settings.model;
    if (key == "tokenizer") return settings.tokenizer.empty() ? "the model's" : settings.tokenizer;
    if (key == "from") return from;
    if (!key.ends_with("data")) return settings.adapter;
    const auto& files = key == "data" ? settings.data : settings.eval_data;
    return fmt::to_string(fmt::join(std::vector<std::string>(files.begin(), files.end()), " or "));
  };
  for (const auto& [key, hash] : now) {
    if (!differs(now, pinned, key)) continue;
    if (now.contains("module") && key != "from") {
      refuse("{} are not those that the run began with. Give the same again, or start a new run.",
             key == "module"  ? "the model's parameters, shapes or frozen weights"
             : key == "start" ? "the model's starting weights"
                              : "the examples");
    }
    const std::string flag = key == "eval_data" ? "eval-data" : key.substr(0, key.find('_'));
    const char* other_way = key == "data" ? "branch with --from" : "start a new run";
    if (name(s, key) == name(before, key)) {
      refuse("--{}: {} has changed since the run began. Put it back, or {}.", flag, name(s, key),
             other_way);
    }
    refuse("--{} is {}, but the run was made with {}, which differs. Drop the flag, or {}.", flag,
           name(s, key), name(before, key), other_way);
  }
}

bool has_same_examples(const Settings& a, const Settings& b) {
  return (a.seq_len == b.seq_len || (a.fits_rows && b.fits_rows)) && a.eval_split == b.eval_split &&
         a.columns == b.columns;
}

// Finds the place to go on from, and drops the losses that no longer compare with those to come.
void continue_from_checkpoint(Prepared& p, bool is_branching) {
  const Settings& s = p.info.settings;
  const RunInfo& saved = p.checkpoint->info();
  Progress& at = p.progress = p.checkpoint->progress();
  p.checkpoint->supply_weights(*p.workload.model);
  if (differs(p.info.inputs, saved.inputs, "data")) {
    at = {.step = at.step,
          .skipped = at.skipped,
          .earlier_steps = at.step,
          .earlier_updates = p.checkpoint->updates()};
  }
  if (is_branching && !has_same_examples(s, saved.settings)) at.position = 0;
  if (is_branching || !s.holds_out() || differs(p.info.inputs, saved.inputs, "eval_data")) {
    at.first_eval_loss = at.eval_loss = {};
    at.best.reset();
  }
  if (is_branching) return;
  const fs::path run = p.checkpoint->folder().parent_path().parent_path();
  if (at.best && !fs::exists(checkpoint_path(run, at.best->step))) at.best.reset();
  const Settings& before = saved.settings;
  if (s.has_cpu_bits() != before.has_cpu_bits() || (!s.has_cpu_bits() && s.tp != before.tp)) {
    p.workload.notes.emplace_back(
        "Without --exact, a GPU's order of sums is its own and depends on --tp, so the rounding "
        "errors change.");
  }
  if (s.micro_batch != before.micro_batch) {
    p.workload.notes.emplace_back(
        "A new --micro-batch orders the sums differently, which changes the rounding errors.");
  }
}

void choose_length(Prepared& p, bool is_branching) {
  Settings& s = p.info.settings;
  const Progress& at = p.progress;
  if (!s.steps && !s.epochs) s.epochs = 1;
  if (s.epochs) {
    p.end_position = int64_t(std::ceil(*s.epochs * double(p.workload.examples)));
    s.steps = at.step + ceil_div(std::max<int64_t>(0, p.end_position - at.position), s.batch);
  }
  if (*s.steps < at.step + (is_branching ? 1 : 0)) {
    refuse(
        "the checkpoint is at step {}, and --steps and --epochs count from the start of the "
        "first run. Give --steps {} or more.",
        at.step, at.step + 1);
  }
}

}  // namespace

void check_resume_flags(const TrainRequest& r) {
  if (r.resume && (r.overwrite || !r.from.empty())) {
    refuse("--resume carries on in --out, so it cannot go with --from or --overwrite.");
  }
}

Prepared prepare(const TrainRequest& request, const Worker& worker,
                 std::optional<int64_t> before_step) {
  const RunOrigin origin = find_origin(request, before_step);
  const RunInfo* before = origin.info ? &*origin.info : nullptr;
  Prepared run{.info = {.settings = settings_after(origin.info, request),
                        .device = worker.device->description()}};
  RunInfo& info = run.info;
  const Settings& s = info.settings;
  if (!origin.checkpoint.empty()) run.checkpoint.emplace(origin.checkpoint, worker.mesh.world);
  if (s.threads) set_thread_count(int(*s.threads));

  InputHashes pinned = before != nullptr ? before->inputs : InputHashes();
  pinned.erase("eval_data");
  if (!request.resume)
    std::erase_if(pinned, [](auto& i) { return i.first == "data" || i.first == "from"; });
  for (const auto& [key, hash] : request.pinned) pinned[key] = hash;
  if (origin.is_branching) info.inputs["from"] = hash_file(run.checkpoint->state_file());
  const auto check_inputs = [&] {
    require_same(info.inputs, pinned, s, before != nullptr ? before->settings : s,
                 origin.checkpoint);
  };
  const Opening opening{info, before, request.given, check_inputs, run.checkpoint.has_value()};
  run.workload =
      request.open ? open_own_model(request.open, opening) : open_language_model(opening);
  check_inputs();
  if (request.resume)
    overlay(before->settings, s, std::array{std::string("precision")}, Changes::freely);

  run.recipe = Recipe(s.precision);
  // A flag that repeats what the run has stored asks for nothing.
  require_obeyed(s, before == nullptr ? request.given : std::vector<std::string>(),
                 *run.workload.model);
  run.plan = make_plan(run.workload, run.recipe, s);
  if (before == nullptr || s.precision != before->settings.precision) {
    require_scaled_state_in_use(run.workload, run.recipe, s);
  }
  require_fit(run.plan, s, *worker.device, worker.local_ranks);
  warn_of_idle_tensor_cores(run.plan.warnings, run.recipe, *worker.device);

  info.from = origin.is_branching ? origin.checkpoint : before != nullptr ? before->from : "";
  if (pinned.contains("from")) info.inputs.emplace("from", pinned["from"]);
  if (origin.is_branching) {
    run.workload.inputs.insert(run.workload.inputs.end(), {request.from, origin.checkpoint});
  }
  if (run.checkpoint) continue_from_checkpoint(run, origin.is_branching);
  if (request.resume && (origin.is_branching || origin.checkpoint.empty())) {
    run.workload.notes.emplace_back("The run has no checkpoint, so it starts again.");
  }
  choose_length(run, origin.is_branching);
  return run;
}

Optimizer make_optimizer(const Prepared& run, const Recipe& recipe, const Shards& shards,
                         double lr_factor) {
  OptimizerOptions options = run.info.settings.optimizer_options();
  options.schedule.peak *= lr_factor;
  options.schedule.floor *= lr_factor;
  options.schedule.steps = *run.info.settings.steps - run.progress.earlier_steps;
  options.schedule.start = run.progress.earlier_updates;
  Optimizer optimizer(*run.workload.model, options, LossScaler(recipe.loss_scaling()));
  if (run.checkpoint) run.checkpoint->restore(shards, optimizer);
  return optimizer;
}

DiskUse disk_use(const Prepared& run, int64_t existing, bool no_weights) {
  const Settings& s = run.info.settings;
  const auto size = [](const Format& format) { return double(element_bytes(carrier(format))); };
  // The JSON files and the report are allowed for roughly.
  constexpr double small_files = 2e5;
  double checkpoint = 1e5, exported = small_files + run.workload.export_overhead, hashes = 0;
  const OptimizerRule chosen = s.rule();
  for (const auto& [p, rule] : assign_rules(*run.workload.model, chosen)) {
    const Formats& f = p->formats;
    checkpoint += double(p->count()) * size(f.weights) * (f.update == UpdateRule::kahan ? 2 : 1);
    // Packed moments are saved as their values.
    for (const auto& state : rule->state) checkpoint += double(p->count()) * size(f.*state.format);
    // Each step records two short hashes of the tensor.
    hashes += 2.0 * StepHashes::digits * double(*s.steps - run.progress.step);
    exported += double(p->count()) * size(s.dtype.empty() ? f.weights : export_format(s.dtype));
  }
  const int64_t from = run.progress.step, to = *s.steps;
  const int64_t between = s.save_every > 0 ? (to - 1) / s.save_every - from / s.save_every : 0;
  const int64_t saves = to > from ? between + (no_weights ? 0 : 1) : 0;
  const int64_t best = s.eval_every > 0 && s.save_every > 0 ? 1 : 0;
  const int64_t kept = s.keep > 0 ? std::min(existing + saves, s.keep) : existing + saves;
  const double added = double(kept + best - existing) * checkpoint + hashes;
  // A new checkpoint is whole before an old one goes.
  const double passing = kept < existing + saves || best > 0 ? checkpoint : 0;
  if (no_weights) return {added + passing + small_files, hashes + small_files};
  return {added + std::max(passing, exported), added + exported};
}

}  // namespace detail

Settings settings_of(const TrainRequest& request) {
  Settings s = detail::settings_after(detail::find_origin(request).info, request);
  if (!request.out.empty() && !request.resume) {
    OutputRules rules{paths_of(s), request.overwrite};
    rules.inputs.push_back(request.from);
    check_output(request.out, run_folder, rules);
  }
  return s;
}

}  // namespace guardbit
