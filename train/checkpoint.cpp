#include "train/checkpoint.h"

#include <nlohmann/json.hpp>

#include "engine/error.h"
#include "engine/text.h"
#include "models/json_object.h"

namespace guardbit {
namespace {

constexpr std::string_view first_suffix = ".first_moment", second_suffix = ".second_moment";
constexpr std::string_view remainder_suffix = ".remainder";

// For the two JSON files, as `xxh128sum` writes it. state.json has the checksums of the shards.
constexpr std::string_view checksum_file = "checksums.txt";

std::string checksum_line(const fs::path& file) {
  return fmt::format("{}  {}\n", hash_file(file), file.filename().string());
}

// A run's own folder has no checksums, nor has a checkpoint of the first release.
void require_as_saved(const fs::path& file) {
  const fs::path list = file.parent_path() / checksum_file;
  if (!fs::exists(list) || !fs::exists(file.parent_path() / "state.json")) return;
  if (read_file(list, 1 << 16).find(checksum_line(file)) != std::string::npos) return;
  refuse(
      "{} is not as it was saved. Remove its folder to go on from the checkpoint before it, or "
      "only {} if you edited the file.",
      file.string(), checksum_file);
}

int64_t read_count(const detail::JsonObject& file, const char* key) {
  return file.integer(key, 0, int64_t{1} << 62);
}

std::optional<double> read_loss(const detail::JsonObject& file, const char* key) {
  if (file.find(key) == nullptr) return {};
  return file.number(key, -INFINITY, INFINITY);
}

// Calls `read` on a file's JSON, and blames the file for whatever it lacks.
template <class Read>
void read_versioned(const fs::path& file, const Read& read) {
  require_as_saved(file);
  const Json json = read_json(file);
  const detail::JsonObject fields(json, file.string());
  if (const int64_t version = read_count(fields, "format_version"); version > format_version) {
    refuse("{} has format version {}, and this release reads up to {}. Use a newer Guardbit.",
           file.string(), version, format_version);
  }
  try {
    read(json, fields);
  } catch (const Json::exception& error) {
    const std::string_view cause = error.what();  // "[json.exception.KIND] CAUSE"
    refuse("{} is damaged: {}. Use another checkpoint.", file.string(),
           cause.substr(cause.find(' ') + 1));
  }
}

}  // namespace

void write_run_info(const fs::path& file, const RunInfo& info) {
  write_json(file, {{"format_version", format_version},
                    {"settings", settings_to_json(info.settings)},
                    {"recipe", Recipe(info.settings.precision).spelled_out()},
                    {"inputs", info.inputs},
                    {"base_seed", info.base_seed},
                    {"has_chats", info.has_chats},
                    {"end_tokens", info.end_tokens},
                    {"pass_tokens", info.pass_tokens}});
}

std::string recipe_of_version_1(const std::string& recipe) {
  // e8m0 then had a sign, a zero and infinities.
  std::string result;
  for (const std::string_view entry : split(recipe, ',')) {
    const size_t value = entry.rfind('=') + 1, end = std::min(entry.find('/', value), entry.size());
    const bool is_e8m0 = lower_case(trim(entry.substr(value, end - value))) == "e8m0";
    result +=
        fmt::format(",{}{}{}", entry.substr(0, end), is_e8m0 ? "/ieee" : "", entry.substr(end));
  }
  return lower_case(recipe).find("e8m0") == recipe.npos ? recipe : result.substr(1);
}

RunInfo read_run_info(const fs::path& file) {
  RunInfo info;
  read_versioned(file, [&](const Json& json, const detail::JsonObject& fields) {
    info.settings = settings_from_json(json.at("settings"));
    json.at("inputs").get_to(info.inputs);
    info.base_seed = fields.integer("base_seed", INT64_MIN, INT64_MAX);
    if (json.at("format_version") == 1) {
      info.settings.layout_version = 1;
      info.settings.precision = recipe_of_version_1(info.settings.precision);
      return;
    }
    info.has_chats = fields.flag("has_chats", false);
    json.at("end_tokens").get_to(info.end_tokens);
    info.pass_tokens = read_count(fields, "pass_tokens");
  });
  return info;
}

Checkpoint::Checkpoint(fs::path folder, const Group& readers) : folder_(std::move(folder)) {
  read_versioned(folder_ / "state.json", [&](const Json& json, const detail::JsonObject& state) {
    progress_ = {read_count(state, "step"),    read_count(state, "position"),
                 read_count(state, "skipped"), read_loss(state, "first_loss"),
                 read_loss(state, "loss"),     read_loss(state, "first_eval_loss"),
                 read_loss(state, "eval_loss")};
    updates_ = read_count(state, "updates");
    scaler_ =
        LossScaler({json.at("dynamic_scale"), state.number("loss_scale", 0x1p-1074, INFINITY)});
    scaler_.clean_steps = read_count(state, "clean_steps");
    tensors_.emplace(folder_, json.at("shards"));
  });
  tensors_->require_intact(readers);
  info_ = read_run_info(folder_ / "run.json");
}

void Checkpoint::save(const fs::path& folder, const RunInfo& info, const Progress& progress,
                      const Shards& shards, const Optimizer& optimizer) {
  std::vector<detail::NamedShard> tensors;
  for (const auto& [p, first, second] : optimizer.states) {
    tensors.insert(tensors.end(),
                   {{p, "", p->master}, {p, first_suffix, first}, {p, second_suffix, second}});
    if (p->remainder) tensors.push_back({p, remainder_suffix, p->remainder});
  }
  std::optional<OutputFolder> draft;
  if (shards.mesh().leads()) draft.emplace(folder);
  shards.mesh().world.barrier();
  const Json index = detail::write_shards(OutputFolder::draft_of(folder), shards, tensors);
  if (!draft) return;
  const fs::path run = draft->path() / "run.json", state = draft->path() / "state.json";
  write_run_info(run, info);
  // JSON has null for a NaN.
  write_json(state, {{"format_version", format_version},
                     {"step", progress.step},
                     {"position", progress.position},
                     {"skipped", progress.skipped},
                     {"first_loss", progress.first_loss.value_or(NAN)},
                     {"loss", progress.loss.value_or(NAN)},
                     {"first_eval_loss", progress.first_eval_loss.value_or(NAN)},
                     {"eval_loss", progress.eval_loss.value_or(NAN)},
                     {"updates", optimizer.updates},
                     {"dynamic_scale", optimizer.scaler.dynamic},
                     {"loss_scale", optimizer.scaler.scale},
                     {"clean_steps", optimizer.scaler.clean_steps},
                     {"shards", index}});
  write_file(draft->path() / checksum_file, checksum_line(run) + checksum_line(state));
  draft->commit();
}

void Checkpoint::supply_weights(Module& model) const {
  for (Parameter* p : model.parameters()) {
    if (p->trainable) p->source = tensors_->source(*p);
  }
}

void Checkpoint::restore(const Shards& shards, Optimizer& optimizer) const {
  const Recipe saved_with(info_.settings.precision);
  for (const auto& [p, first, second] : optimizer.states) {
    first.assign(shards.read(*p, tensors_->source(*p, first_suffix), first.format()));
    second.assign(shards.read(*p, tensors_->source(*p, second_suffix), second.format()));
    const Formats saved = saved_with.at(p->name.substr(0, p->name.rfind('.')), p->reach);
    if (saved.weights != p->formats.weights) continue;
    const Format& format = p->master.format();
    if (p->remainder && saved.update == UpdateRule::kahan) {
      p->remainder.assign(shards.read(*p, tensors_->source(*p, remainder_suffix), format));
    }
    // Loading has chosen these blocks' scales afresh, which can move values that were on the grid.
    if (is_scaled(saved.weights)) {
      p->master.assign(shards.read(*p, tensors_->source(*p), format));
      p->working.assign(p->master);
    }
  }
  tensors_->close();
  optimizer.updates = updates_;
  if (optimizer.scaler.dynamic && scaler_.dynamic) {
    optimizer.scaler.scale = scaler_.scale;
    optimizer.scaler.clean_steps = scaler_.clean_steps;
  }
}

}  // namespace guardbit
