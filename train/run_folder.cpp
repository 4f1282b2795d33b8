#include "train/run_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <charconv>
#include <cstring>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>

#include "engine/error.h"

namespace guardbit {
namespace {

constexpr std::array own_names{
    "run.json", "metrics.jsonl", "summary.json",    "adapter",
    "model",    "checkpoints",   "telemetry.jsonl", "first_nonfinite.json",
    "diverged", "report.html",   held_out_file};

// A run whose checkpoints cannot be listed must not be taken for one that has none.
std::vector<fs::path> checkpoint_entries(const fs::path& run) {
  std::error_code error;
  const fs::directory_iterator entries(run / "checkpoints", error);
  if (error && error != std::errc::no_such_file_or_directory &&
      error != std::errc::not_a_directory) {
    refuse("cannot read {}: {}.", (run / "checkpoints").string(), error.message());
  }
  return {fs::begin(entries), fs::end(entries)};
}

std::map<int64_t, fs::path> checkpoints(const fs::path& run) {
  constexpr std::string_view prefix = "step-";
  std::map<int64_t, fs::path> found;
  for (const fs::path& path : checkpoint_entries(run)) {
    const std::string name = path.filename();
    if (!name.starts_with(prefix)) continue;
    int64_t step = 0;
    const char* const end = name.data() + name.size();
    const auto [stop, error] = std::from_chars(name.data() + prefix.size(), end, step);
    if (error == std::errc() && stop == end) found[step] = path;
  }
  return found;
}

bool lies_in(const fs::path& inner, const fs::path& outer) {
  const fs::path relative =
      fs::weakly_canonical(inner).lexically_relative(fs::weakly_canonical(outer));
  return !relative.empty() && *relative.begin() != "..";
}

void check_removed(const fs::path& path, const std::error_code& error) {
  if (!error) return;
  fail("cannot remove {}: {}. Check the folder's permissions.", path.string(), error.message());
}

void discard(const fs::path& path) {
  std::error_code error;
  fs::remove_all(path, error);
  check_removed(path, error);
}

}  // namespace

std::string Summary::json() const {
  // JSON has null for a NaN.
  const Json json{{"steps", progress.step},
                  {"skipped_steps", progress.skipped},
                  {"first_loss", progress.first_loss.value_or(NAN)},
                  {"loss", progress.loss.value_or(NAN)},
                  {"first_eval_loss", progress.first_eval_loss.value_or(NAN)},
                  {"eval_loss", progress.eval_loss.value_or(NAN)},
                  {"tokens_per_second", tokens_per_second},
                  {"peak_memory_bytes", peak_memory_bytes},
                  {"fingerprint", fingerprint},
                  {"cut_rows", cut_rows},
                  {"dropped_rows", dropped_rows},
                  {"held_out", held_out.empty() ? Json() : Json(held_out.filename())}};
  return json.dump(2) + "\n";
}

std::vector<fs::path> inputs_of(const Settings& s, const fs::path& from) {
  std::vector<fs::path> inputs{s.model, s.tokenizer, s.adapter, from};
  inputs.insert(inputs.end(), s.data.begin(), s.data.end());
  inputs.insert(inputs.end(), s.eval_data.begin(), s.eval_data.end());
  return inputs;
}

fs::path checkpoint_path(const fs::path& run, int64_t step) {
  return run / "checkpoints" / fmt::format("step-{}", step);
}

std::optional<fs::path> latest_checkpoint(const fs::path& run) {
  const auto found = checkpoints(run);
  return found.empty() ? std::nullopt : std::optional(found.rbegin()->second);
}

void require_unused(const fs::path& run) {
  std::error_code unreadable;
  if (fs::exists(run / "run.json", unreadable)) {
    refuse(
        "{} holds another run. Add --resume to carry it on or --overwrite to replace it, or "
        "choose another --out.",
        run.string());
  }
  for (const char* name : own_names) {
    if (fs::exists(run / name, unreadable)) {
      refuse("{} is in the way, and is not from a run. Choose another --out.",
             (run / name).string());
    }
  }
}

RunFolder::RunFolder(fs::path path) : path_(std::move(path)) {
  std::error_code error;
  fs::create_directories(path_, error);
  lock_ = open(path_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (lock_ < 0) {
    refuse("cannot make the folder {}: {}. Choose another --out.", path_.string(),
           error ? error.message() : std::strerror(errno));
  }
  // Some network file systems have no locks. Only a lock that is really held stops the run.
  if (flock(lock_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    close(lock_);
    refuse("another process is training in {}. Wait for it, or choose another --out.",
           path_.string());
  }
}

RunFolder::~RunFolder() { close(lock_); }

void RunFolder::clear(const std::vector<fs::path>& inputs) const {
  if (!fs::exists(path_ / "run.json")) return require_unused(path_);
  for (const char* name : own_names) {
    for (const fs::path& input : inputs) {
      if (!input.empty() && lies_in(input, path_ / name)) {
        refuse("--overwrite would remove {}, which this run reads. Choose another --out.",
               input.string());
      }
    }
  }
  // run.json goes last: until then the folder is still known to be a run's.
  for (auto name = own_names.rbegin(); name != own_names.rend(); ++name) discard(path_ / *name);
}

void RunFolder::begin(const RunInfo& info, int64_t step) const {
  write_run_info(path_ / "run.json", info);
  discard(path_ / "summary.json");
  for (const fs::path& path : checkpoint_entries(path_)) {
    if (path == OutputFolder::draft_of(path.parent_path() / path.stem())) discard(path);
  }
  std::string kept;
  std::ifstream metrics(path_ / "metrics.jsonl");
  for (std::string line; std::getline(metrics, line);) {
    // A killed run may have left half a line.
    const Json record = Json::parse(line, nullptr, false);
    if (!record.contains("step") || record["step"] > step) break;
    kept += line + '\n';
  }
  write_file(path_ / "metrics.jsonl", kept);
}

void RunFolder::append(const StepRecord& r) const {
  Json line{{"step", r.step},
            {"loss", r.loss},
            {"grad_norm", r.update.gradient_norm},
            {"lr", r.update.lr},
            {"loss_scale", r.update.loss_scale},
            {"skipped", r.update.skipped},
            {"tokens", r.tokens},
            {"seconds", r.seconds}};
  if (r.eval_loss) line["eval_loss"] = *r.eval_loss;
  const fs::path file = path_ / "metrics.jsonl";
  if (!(std::ofstream(file, std::ios::app) << line.dump() + '\n' << std::flush)) {
    fail("cannot write {}: {}. Check the folder's free space and permissions.", file.string(),
         std::strerror(errno));
  }
}

void RunFolder::prune(int64_t keep) const {
  auto found = checkpoints(path_);
  while (keep > 0 && std::ssize(found) > keep) {
    // So that a kill leaves no half of it under a checkpoint's name.
    const fs::path old = found.extract(found.begin()).mapped();
    std::error_code error;
    fs::rename(old, OutputFolder::draft_of(old), error);
    check_removed(old, error);
    discard(OutputFolder::draft_of(old));
  }
}

void RunFolder::finish(const Summary& summary) const {
  write_file(path_ / "summary.json", summary.json());
}

}  // namespace guardbit
