#include "lab/diagnose/history.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>

#include "lab/telemetry/records.h"
#include "train/run/paths.h"

namespace guardbit::detail {
namespace {

// What one retraining may spend, in floating-point operations, as the search counts its own.
constexpr double budget = 1e13;
// A retraining goes at least this far past the failing step.
constexpr int64_t steps_past = 4;

// The request that begins a run again, with the changes that `request` gives.
TrainRequest start_of(const fs::path& run, TrainRequest r) {
  const RunInfo info = read_run_info(run / "run.json");
  r.settings = overlay(info.settings, anchored(r.settings), r.given, Changes::in_a_branch);
  // Of the two, which exclude each other as flags, a run has stored both.
  if (r.settings.epochs) r.settings.steps.reset();
  r.from = info.from;
  if (info.inputs.contains("start")) r.pinned["start"] = info.inputs.at("start");
  for (const Field<Settings>& field : setting_fields()) {
    // A new run refuses a flag that is given and that its optimizer does not use.
    if (r.from.empty() && std::ranges::count(rule_flags, field.name) > 0) continue;
    if (field.changes != Changes::never) r.given.emplace_back(field.name);
  }
  return r;
}

bool changes_training(const TrainRequest& request, const Settings& stored) {
  const Settings asked =
      overlay(stored, anchored(request.settings), request.given, Changes::in_a_branch);
  return std::ranges::count(differences(stored, asked), Changes::in_a_branch,
                            &Field<Settings>::changes) > 0;
}

}  // namespace

TrainRequest state_to_examine(TrainRequest r) {
  if (r.resume) refuse("diagnose takes a run or a checkpoint as --from, not --resume.");
  r.out.clear();
  const fs::path run = r.from;
  if (!run_folder.describes(run) || checkpoint_folder.describes(run)) return r;
  if (checkpoint_folder.describes(run / diverged_folder)) {
    r.from = run / diverged_folder;
    return r;
  }
  return latest_checkpoint(run) ? r : start_of(run, r);
}

TrainRequest on_one_rank(TrainRequest r) {
  Settings& s = r.settings;
  s.fsdp = s.tp = 1;
  s.eval_data.clear();
  s.eval_every = 0;
  r.given.insert(r.given.end(), {"fsdp", "tp", "eval-data", "eval-every"});
  return r;
}

std::unique_ptr<History> History::find(const DiagnoseRequest& request, const Worker& worker) {
  fs::path folder = anchored(request.run.from);
  if (folder.filename() == diverged_folder) folder = folder.parent_path();
  if (!run_folder.describes(folder) || checkpoint_folder.describes(folder)) return {};
  if (changes_training(request.run, read_run_info(folder / "run.json").settings)) return {};

  std::unique_ptr<History> h(new History(request, worker));
  h->first_nonfinite_ = read_first_nonfinite(folder);
  // The first step of the stretch at the end in which no loss is healthy.
  std::optional<int64_t> damaged;
  for_each_metric(folder, [&](const Json& line) {
    const double loss = number_at(line, "loss");
    h->recorded_[line["step"]] = loss;
    if (!std::isfinite(h->first_loss_)) h->first_loss_ = loss;
    const bool is_healthy = std::isfinite(loss) && !has_blown_up(loss, h->first_loss_);
    damaged =
        is_healthy ? std::nullopt : std::optional(damaged.value_or(line["step"].get<int64_t>()));
  });
  const bool has_state = checkpoint_folder.describes(folder / diverged_folder);
  const bool has_diverged = has_state || h->first_nonfinite_;
  if (h->recorded_.empty() || !(damaged || has_diverged)) return {};
  h->failing_step_ = has_diverged ? h->recorded_.rbegin()->first : *damaged;

  // A loss shows the damage of the update before it, so a healthy state has a healthy step after
  // it.
  TrainRequest asked = request.run;
  asked.out.clear();
  h->start_ = start_of(folder, asked);
  for (const auto& [step, checkpoint] : checkpoints_of(folder)) {
    if (step + 1 >= damaged.value_or(h->failing_step_)) break;
    h->start_ = asked;
    h->start_.from = checkpoint;
  }
  const bool is_there = h->start_.from.empty() || fs::exists(h->start_.from);
  int64_t affordable = 0;
  if (is_there) {
    const Prepared& run = h->run_.emplace(prepare(on_one_rank(h->start_), worker));
    const double step_cost =
        run.workload.flops(double(run.info.settings.batch) * run.workload.mean_length);
    affordable = run.progress.step + std::max(2 * steps_past, int64_t(budget / step_cost));
  }
  if (h->failing_step_ + steps_past > affordable) {
    if (!has_state) return {};
    h->start_ = asked;
    h->start_.from = folder / diverged_folder;
    h->run_.emplace(prepare(on_one_rank(h->start_), worker));
  }
  // As far again, so that a change which only puts the failure off is not taken for a cure.
  const int64_t as_far_again = 2 * h->failing_step_ - h->run_->progress.step;
  h->last_step_ = std::max(h->failing_step_ + steps_past, std::min(as_far_again, affordable));
  return h;
}

const std::vector<double>& History::losses(const std::string& text, double lr_factor) {
  if (const auto known = losses_.find({text, lr_factor}); known != losses_.end())
    return known->second;
  const Settings& s = run_->info.settings;
  Loaded loaded(run_->workload, Recipe(text), *worker_.device, s.recompute);
  Optimizer optimizer = make_optimizer(*run_, loaded.recipe, loaded.shards, lr_factor);

  std::vector<double> found;
  Order order = example_order(*run_);
  for (int64_t done = run_->progress.step, at = run_->progress.position; done < last_step_;
       ++done) {
    if (request_.should_stop && request_.should_stop()) throw Stopped{};
    if (request_.on_progress)
      request_.on_progress(fmt::format("step {} again, under {}", done + 1, text));
    const auto batches = batches_at(*run_, order, at, s.batch);
    at += s.batch;
    const StepRecord record =
        train_step(loaded.recipe, loaded.shards, optimizer, batches, step_seed(s, done));
    found.push_back(record.update.incurable ? NAN : record.loss);
    if (record.update.incurable) break;
  }
  if (!optimizer.weights_are_finite()) found.back() = NAN;
  return losses_[{text, lr_factor}] = std::move(found);
}

double History::final_loss(const std::string& recipe, double lr_factor) {
  const std::vector<double>& all = losses(recipe, lr_factor);
  const int64_t count = std::min(steps_past, std::ssize(all));
  return std::accumulate(all.end() - count, all.end(), 0.0) / double(count);
}

bool History::stays_healthy(const std::string& recipe, double lr_factor) {
  const double loss = final_loss(recipe, lr_factor);
  // A run that failed on its first step has no loss of its own to compare with.
  const double first = std::isfinite(first_loss_) ? first_loss_ : losses(recipe, lr_factor)[0];
  return std::isfinite(loss) && !has_blown_up(loss, first);
}

bool History::survives(const std::string& recipe) {
  return stays_healthy(recipe) || (std::isfinite(final_loss(recipe)) && !stays_healthy("fp32"));
}

Remedies History::find_ruinous_roles() {
  // With no update before the failure, no role of the optimizer can have had a part in it.
  const bool failed_in_update = first_nonfinite_ && first_nonfinite_->pass == "update";
  if (failing_step_ == run_->progress.step + 1 && !failed_in_update) return {};
  const std::string& recipe = run_->info.settings.precision;
  Remedies all;
  for (std::string& entry : each_alone(tree_of(*run_->workload.model), recipe,
                                       {"moments", "grads", "reduce", "weights"})) {
    all.push_back({.entries = {std::move(entry)}});
  }
  if (all.empty() || stays_healthy(recipe)) return {};
  for (const Remedy& one : all) {
    if (stays_healthy(with_remedies(recipe, {one}))) return {one};
  }
  if (!stays_healthy(with_remedies(recipe, all))) return {};
  for (size_t i = all.size(); i-- > 0;) {
    Remedies fewer = all;
    fewer.erase(fewer.begin() + std::ptrdiff_t(i));
    if (stays_healthy(with_remedies(recipe, fewer))) all = std::move(fewer);
  }
  return all;
}

Retraining History::describe(const std::optional<std::string>& fix) {
  Retraining found{.from_step = run_->progress.step, .failing_step = failing_step_};
  for (const auto& [step, loss] : recorded_) {
    if (step > found.from_step && step <= last_step_) found.losses.push_back(loss);
  }
  if (fix) found.fix_losses = losses(*fix);
  if ((fix && stays_healthy(*fix)) || stays_healthy("fp32")) return found;
  found.blows_up_in_fp32 = true;
  const Settings& s = run_->info.settings;
  for (double factor = 0.1; factor > 5e-5 && !found.lower_lr; factor /= 10) {
    if (stays_healthy(s.precision, factor)) found.lower_lr = *s.lr * factor;
  }
  return found;
}

}  // namespace guardbit::detail
