#include "train/run/run_folder.h"

#include <charconv>
#include <fstream>
#include <nlohmann/json.hpp>

#include "engine/error.h"
#include "train/run/machine.h"

namespace guardbit {

std::string Summary::json() const {
  const Progress& p = progress;
  const bool has_steps_between = p.first_eval_loss && p.first_eval_step < p.step;
  // JSON has null for a NaN.
  Json json{{"steps", p.step},
            {"skipped_steps", p.skipped},
            {"first_loss", p.first_loss.value_or(NAN)},
            {"first_loss_step", p.earlier_steps},
            {"loss", p.loss.value_or(NAN)},
            {"first_eval_loss", has_steps_between ? *p.first_eval_loss : NAN},
            {"first_eval_step", has_steps_between ? Json(p.first_eval_step) : Json()},
            {"eval_loss", p.eval_loss.value_or(NAN)},
            {"best_eval_loss", p.best ? p.best->eval_loss : NAN},
            {"best_step", p.best ? Json(p.best->step) : Json()},
            {"best_checkpoint", p.best ? Json(checkpoint_path("", p.best->step)) : Json()},
            {"tokens_per_second", tokens_per_second},
            {"peak_memory_bytes", peak_memory_bytes},
            {"fingerprint", fingerprint},
            {"cut_rows", cut_rows},
            {"dropped_rows", dropped_rows},
            {"held_out", held_out.empty() ? Json() : Json(held_out.filename())},
            {"held_out_in_training", held_out_in_training}};
  add_version_and_machine(json, device);
  return json.dump(2) + "\n";
}

fs::path checkpoint_path(const fs::path& run, int64_t step) {
  return run / "checkpoints" / fmt::format("step-{}", step);
}

std::map<int64_t, fs::path> checkpoints_of(const fs::path& run) {
  std::error_code error;
  const fs::directory_iterator entries(run / "checkpoints", error);
  // A run whose checkpoints cannot be listed must not be taken for one that has none.
  if (error && error != std::errc::no_such_file_or_directory &&
      error != std::errc::not_a_directory) {
    refuse("cannot read {}: {}.", (run / "checkpoints").string(), error.message());
  }
  constexpr std::string_view prefix = "step-";
  std::map<int64_t, fs::path> found;
  for (const fs::directory_entry& entry : entries) {
    const fs::path& path = entry.path();
    const std::string name = path.filename();
    int64_t step = 0;
    if (name.starts_with(prefix)) std::from_chars(&name[prefix.size()], &name[name.size()], step);
    // What the user put into a checkpoint stays behind in its folder when it is pruned.
    const bool is_pruned =
        !fs::exists(path / "state.json", error) && !fs::exists(path / "run.json", error) && !error;
    if (name == checkpoint_path(run, step).filename() && !is_pruned) found[step] = path;
  }
  return found;
}

std::optional<fs::path> latest_checkpoint(const fs::path& run, int64_t before) {
  const auto found = checkpoints_of(run);
  const auto after = found.lower_bound(before);
  return after == found.begin() ? std::nullopt : std::optional(std::prev(after)->second);
}

fs::path weights_of_run(const fs::path& run) {
  const std::optional<fs::path> latest = latest_checkpoint(run);
  // A finished run that was carried on and stopped has an export that is out of date.
  if (latest && !fs::exists(run / "summary.json")) return *latest;
  for (const char* name : {"adapter", "model"}) {
    if (export_folder.describes(run / name)) return run / name;
  }
  if (latest) return *latest;
  refuse("the run {0} has saved no weights. Carry it on with: guardbit train --resume --out {0}",
         run.string());
}

void for_each_metric(const fs::path& run, const std::function<void(const Json&)>& visit) {
  std::ifstream metrics(run / "metrics.jsonl");
  for (std::string line; std::getline(metrics, line);) {
    // A killed run may have left half a line.
    const Json record = Json::parse(line, nullptr, false);
    if (!record.contains("step") || !record["step"].is_number_integer()) return;
    visit(record);
  }
}

void RunFolder::begin(const RunInfo& info, int64_t step) {
  write_json(path() / "run.json", run_info_to_json(info, path()));
  fs::remove(path() / "summary.json");
  std::string kept;
  for_each_metric(path(), [&](const Json& record) {
    if (record["step"] <= step) kept += record.dump() + '\n';
  });
  write_file(path() / "metrics.jsonl", kept);
  // A line at a time, since a long run's hashes can take hundreds of MB.
  OutputFile hashes(path() / hashes_file);
  for_each_step_hash(path(), [&](const StepHashes& each) {
    if (each.step <= step) hashes.write(each.line());
    return each.step < step;
  });
  hashes.commit();
  restore_permissions();
}

void RunFolder::append(const StepRecord& r, const StepHashes& hashes) const {
  Json line{{"step", r.step},
            {"loss", r.loss},
            {"grad_norm", r.update.gradient_norm},
            {"lr", r.update.lr},
            {"loss_scale", r.update.loss_scale},
            {"skipped", r.update.skipped},
            {"tokens", r.tokens},
            {"seconds", r.seconds},
            {"hash", hashes.hash}};
  if (r.eval_loss) line["eval_loss"] = *r.eval_loss;
  const auto add = [](const fs::path& file, const std::string& text) {
    if (!(std::ofstream(file, std::ios::app) << text << std::flush)) {
      throw WriteError(file, {errno, std::generic_category()});
    }
  };
  add(path() / "metrics.jsonl", line.dump() + '\n');
  add(path() / hashes_file, hashes.line());
}

void RunFolder::prune(int64_t keep, const std::optional<Progress::Best>& best) {
  restore_permissions();
  if (keep == 0) return;
  auto found = checkpoints_of(path());
  if (best && best->is_extra) found.erase(best->step);
  while (std::ssize(found) > keep) {
    const auto old = found.extract(found.begin());
    if (!best || old.key() != best->step) remove_output(old.mapped(), checkpoint_folder);
  }
}

void RunFolder::remove_checkpoints() {
  restore_permissions();
  for (const auto& [step, folder] : checkpoints_of(path()))
    remove_output(folder, checkpoint_folder);
  std::error_code is_not_empty;
  fs::remove(path() / "checkpoints", is_not_empty);
}

void RunFolder::finish(const Summary& summary) const {
  write_file(path() / "summary.json", summary.json());
}

}  // namespace guardbit
