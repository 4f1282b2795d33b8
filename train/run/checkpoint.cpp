#include "train/run/checkpoint.h"

#include <nlohmann/json.hpp>

#include "engine/error.h"
#include "engine/formats/history.h"
#include "engine/text.h"
#include "io/json_object.h"
#include "train/run/machine.h"
#include "train/run/outputs.h"
#include "train/run/paths.h"

namespace guardbit {
namespace {

constexpr const char* remainder_suffix = ".remainder";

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

// For each weight, six lists of [age, maximum].
Json histories_to_json(const Optimizer& optimizer) {
  Json all = Json::object();
  for (const auto& [name, layer] : optimizer.histories) {
    if (std::ranges::all_of(layer->of, [](const ScaleHistory& h) { return h.peaks.empty(); }))
      continue;
    for (const ScaleHistory& history : layer->of) {
      Json peaks = Json::array();
      for (const auto& [age, size] : history.peaks) peaks.push_back({age, size});
      all[name].push_back(std::move(peaks));
    }
  }
  return all;
}

std::shared_ptr<const LayerHistories> histories_from_json(const Json& json) {
  auto layer = std::make_shared<LayerHistories>();
  for (size_t i = 0; i < layer->of.size(); ++i) {
    for (const Json& peak : json.at(i)) layer->of[i].peaks.push_back({peak.at(0), peak.at(1)});
  }
  return layer;
}

// JSON has null for a NaN.
Json state_to_json(const Progress& progress, const Optimizer& optimizer) {
  const Progress::Best best = progress.best.value_or(Progress::Best{.eval_loss = NAN});
  Json missed = Json::object();
  for (size_t i = 0; i < optimizer.states.size(); ++i) {
    if (optimizer.missed[i] > 0) missed[optimizer.states[i].parameter->name] = optimizer.missed[i];
  }
  return {{"format_version", format_version},
          {"step", progress.step},
          {"position", progress.position},
          {"skipped", progress.skipped},
          {"first_loss", progress.first_loss.value_or(NAN)},
          {"loss", progress.loss.value_or(NAN)},
          {"first_eval_loss", progress.first_eval_loss.value_or(NAN)},
          {"first_eval_step", progress.first_eval_step},
          {"eval_loss", progress.eval_loss.value_or(NAN)},
          {"best_eval_loss", best.eval_loss},
          {"best_step", best.step},
          {"best_is_extra", best.is_extra},
          {"earlier_steps", progress.earlier_steps},
          {"earlier_updates", progress.earlier_updates},
          {"updates", optimizer.updates},
          {"missed_updates", missed},
          {"scale_histories", histories_to_json(optimizer)},
          {"dynamic_scale", optimizer.scaler.dynamic},
          {"loss_scale", optimizer.scaler.scale},
          {"clean_steps", optimizer.scaler.clean_steps}};
}

}  // namespace

void read_versioned(const fs::path& file,
                    const std::function<void(const Json&, const detail::JsonObject&)>& read) {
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
    refuse("{} is damaged: {}. Restore it from a copy, or use another checkpoint.", file.string(),
           cause.substr(cause.find(' ') + 1));
  }
}

Json run_info_to_json(const RunInfo& info, const fs::path& folder) {
  Json json{{"format_version", format_version},
            {"base_seed", info.base_seed},
            {"settings", settings_to_json(info.settings)},
            {"recipe", Recipe(info.settings.precision).spelled_out()},
            {"from", text_to_json(info.from)},
            {"inputs", info.inputs},
            {"has_chats", info.has_chats},
            {"end_tokens", info.end_tokens},
            {"pass_tokens", info.pass_tokens}};
  for (const fs::path& path : paths_of(info.settings)) RelativePaths::add(json, path, folder);
  RelativePaths::add(json, info.from, folder);
  add_version_and_machine(json, info.device);
  return json;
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
      // A run on text had no use for a template, and stored none.
      info.has_chats =
          !info.settings.template_name.empty() && info.settings.template_name != "none";
      return;
    }
    const RelativePaths moved(json, file.parent_path());
    change_paths(info.settings, [&](const fs::path& path) { return moved.find(path); });
    info.from = moved.find(text_from_json(json.value("from", Json(""))));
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
    const Json missed = json.value("missed_updates", Json::object());
    const detail::JsonObject counts(missed, state_file().string());
    for (const auto& entry : missed.items())
      missed_[entry.key()] = counts.integer(entry.key().c_str(), 0, updates_);
    const Json histories = json.value("scale_histories", Json::object());
    for (const auto& entry : histories.items())
      histories_[entry.key()] = histories_from_json(entry.value());
    progress_.first_eval_step = state.integer("first_eval_step", 0, progress_.step, 0);
    progress_.earlier_steps = state.integer("earlier_steps", 0, progress_.step, 0);
    progress_.earlier_updates = state.integer("earlier_updates", 0, updates_, 0);
    if (const std::optional<double> best = read_loss(state, "best_eval_loss")) {
      progress_.best = {read_count(state, "best_step"), *best, state.flag("best_is_extra", false)};
    }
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
  for (const auto& [p, rule, moments] : optimizer.states) {
    const auto add = [&tensors, p = p](std::string suffix, const Tensor& x) {
      tensors.push_back({p, std::move(suffix), x.format(), [x] { return x; }});
    };
    add("", p->master);
    // A packed moment is saved as its values, which any mesh and recipe can read.
    for (size_t i = 0; i < moments.size(); ++i) {
      tensors.push_back({p, detail::suffix_of(rule->state[i]), moments[i].value_format(),
                         [moment = &moments[i]] { return moment->values(); }});
    }
    if (p->remainder) add(remainder_suffix, p->remainder);
  }
  const Mesh& mesh = shards.mesh();
  std::optional<OutputFolder> draft;
  mesh.world.together([&] {
    if (mesh.leads()) draft.emplace(folder, checkpoint_folder);
  });
  std::string checksum;
  mesh.world.together(
      [&] { checksum = detail::write_shard(OutputFolder::draft_of(folder), shards, tensors); });
  Json state = state_to_json(progress, optimizer);
  state["shards"] = detail::index_of_shards(shards, tensors, mesh.world.gather_text(checksum));
  mesh.world.together([&] {
    if (!draft) return;
    const fs::path run_file = draft->path() / "run.json", state_file = draft->path() / "state.json";
    write_json(run_file, run_info_to_json(info, folder));
    write_json(state_file, state);
    write_file(draft->path() / checksum_file, checksum_line(run_file) + checksum_line(state_file));
    draft->commit();
  });
}

void Checkpoint::supply_weights(Module& model) const {
  for (Parameter* p : model.parameters()) {
    if (p->trainable) p->source = tensors_->source(*p);
  }
}

void Checkpoint::restore(const Shards& shards, Optimizer& optimizer) const {
  const Recipe saved_with(info_.settings.precision);
  for (auto& [p, rule, moments] : optimizer.states) {
    for (size_t i = 0; i < moments.size(); ++i) {
      const Source stored = tensors_->source(*p, detail::suffix_of(rule->state[i]));
      moments[i].restore(shards.read(*p, stored, moments[i].value_format()));
    }
    const Formats saved = saved_with.at(p->module, p->reach);
    if (saved.weights != p->formats.weights) continue;
    const Format& format = p->master.format();
    if (p->remainder && saved.update == UpdateRule::kahan) {
      p->remainder.assign(shards.read(*p, tensors_->source(*p, remainder_suffix), format));
    }
    // Loading has chosen these blocks' scales afresh, which can move values that were on the grid.
    if (is_scaled(saved.weights)) {
      p->master.assign(shards.read(*p, tensors_->source(*p), format));
      p->value_shard.assign(p->master);
    }
  }
  tensors_->close();
  optimizer.updates = updates_;
  for (size_t i = 0; i < optimizer.states.size(); ++i) {
    const auto found = missed_.find(optimizer.states[i].parameter->name);
    if (found != missed_.end()) optimizer.missed[i] = found->second;
  }
  for (const auto& [name, layer] : optimizer.histories) {
    if (const auto found = histories_.find(name); found != histories_.end())
      layer->of = found->second->of;
  }
  if (optimizer.scaler.dynamic && scaler_.dynamic) {
    optimizer.scaler.scale = scaler_.scale;
    optimizer.scaler.clean_steps = scaler_.clean_steps;
  }
}

}  // namespace guardbit
