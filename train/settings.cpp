#include "train/settings.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "dist/job.h"
#include "engine/error.h"
#include "engine/recipe.h"
#include "engine/text.h"
#include "io/json_object.h"
#include "train/language/open.h"
#include "train/optimizers/schedule.h"
#include "train/run/paths.h"

namespace guardbit {
namespace {

using enum Changes;

const std::vector<SettingField> fields{
    {"model", &Settings::model, never},
    {"tokenizer", &Settings::tokenizer, never},
    {"adapter", &Settings::adapter, never},
    {"data", &Settings::data, in_a_branch},
    {"eval-data", &Settings::eval_data, freely},
    {"eval-split", &Settings::eval_split, in_a_branch},
    {"eval-every", &Settings::eval_every, freely},
    {"encoding", &Settings::encoding, in_a_branch},
    {"columns", &Settings::columns, in_a_branch},
    {"template", &Settings::template_name, in_a_branch},
    {"template-date", &Settings::template_date, in_a_branch},
    {"seq-len", &Settings::seq_len, in_a_branch},
    {"no-shuffle", &Settings::no_shuffle, in_a_branch},
    {"batch", &Settings::batch, in_a_branch},
    {"micro-batch", &Settings::micro_batch, freely},
    {"steps", &Settings::steps, freely},
    {"epochs", &Settings::epochs, freely},
    {"lr", &Settings::lr, in_a_branch},
    {"min-lr", &Settings::min_lr, in_a_branch},
    {"schedule", &Settings::schedule, in_a_branch},
    {"warmup", &Settings::warmup, in_a_branch},
    {"betas", &Settings::betas, in_a_branch},
    {"eps", &Settings::eps, in_a_branch},
    {"weight-decay", &Settings::weight_decay, in_a_branch},
    {"clip", &Settings::clip, in_a_branch},
    {"seed", &Settings::seed, in_a_branch},
    {"rounding-seed", &Settings::rounding_seed, in_a_branch},
    {"lora-rank", &Settings::lora_rank, never},
    {"lora-alpha", &Settings::lora_alpha, never},
    {"lora-targets", &Settings::lora_targets, never},
    {"lora-dropout", &Settings::lora_dropout, in_a_branch},
    {"modules-to-save", &Settings::modules_to_save, never},
    {"precision", &Settings::precision, in_a_branch},
    {"device", &Settings::device, freely},
    {"threads", &Settings::threads, freely},
    {"fsdp", &Settings::fsdp, freely},
    {"tp", &Settings::tp, freely},
    {"timeout", &Settings::timeout, freely},
    {"recompute", &Settings::recompute, freely},
    {"observe", &Settings::observe, freely},
    {"save-every", &Settings::save_every, freely},
    {"keep", &Settings::keep, freely},
    {"dtype", &Settings::dtype, freely},
    {"fits-rows", &Settings::fits_rows, never},
    {"split-seed", &Settings::split_seed, never},
    {"layout-version", &Settings::layout_version, never},
    {"model-commit", &Settings::model_commit, never},
    {"tokenizer-commit", &Settings::tokenizer_commit, never},
    {"adapter-commit", &Settings::adapter_commit, never},
};

std::string key_of(const SettingField& field) {
  std::string key(field.name);
  std::replace(key.begin(), key.end(), '-', '_');
  return key;
}

template <class T>
Json encode(const T& value) {
  return value;
}
template <class T>
Json encode(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}
Json encode(const std::string& text) { return text_to_json(text); }
// One file, the usual case, is written as its path alone.
Json encode(const std::vector<fs::path>& files) {
  if (files.size() <= 1) return text_to_json(files.empty() ? "" : files[0]);
  Json list;
  for (const fs::path& file : files) list.push_back(text_to_json(file));
  return list;
}

template <class T>
void decode(const Json& json, T& value) {
  if (std::is_same_v<T, int64_t> && !detail::is_whole(json)) {
    throw Json::type_error::create(302, "a whole number is needed", &json);
  }
  json.get_to(value);
}
template <class T>
void decode(const Json& json, std::optional<T>& value) {
  json.is_null() ? value.reset() : decode(json, value.emplace());
}
void decode(const Json& json, std::string& text) { text = text_from_json(json); }
void decode(const Json& json, std::vector<fs::path>& files) {
  files.clear();
  for (const Json& path : json.is_array() ? json : Json::array({json})) {
    if (path != "") files.emplace_back(text_from_json(path));
  }
}

Json value_of(const Settings& settings, const SettingField& field) {
  return std::visit([&](auto member) { return encode(settings.*member); }, field.member);
}

// A model or tokenizer may be given again where it now lies, or with the revision that it had.
void rename_input(std::string& stored, std::string& commit, const std::string& given) {
  const auto hub_id = [](const std::string& name) { return name.substr(0, name.find('@')); };
  const bool is_local = fs::path(given).is_absolute();
  if (stored.empty() || stored == given || (!is_local && hub_id(given) != hub_id(stored))) return;
  if (const size_t at = stored.find('@'); at != stored.npos && commit.empty()) {
    commit = stored.substr(at + 1);
  }
  if (is_local || given != hub_id(given)) commit.clear();
  stored = given;
}

// Written so that a NaN is out of every range.
void within(std::string_view flag, std::optional<double> value, double low, double high) {
  if (value && !(*value >= low && *value <= high)) {
    refuse("--{} is {}, and must be from {} to {}.", flag, *value, low, high);
  }
}

void fraction(std::string_view flag, double value) {
  if (!(value >= 0 && value < 1)) {
    refuse("--{} has {}, and must be at least 0 and below 1.", flag, value);
  }
}

}  // namespace

std::span<const SettingField> setting_fields() { return fields; }

void check(const Settings& s) {
  constexpr double many = 1e12;
  within("seq-len", s.seq_len, 1, 1 << 24);
  within("batch", s.batch, 1, 1 << 20);
  within("micro-batch", s.micro_batch, 1, 1 << 20);
  within("steps", s.steps, 1, many);
  within("epochs", s.epochs, 1e-9, 1e6);
  within("eval-every", s.eval_every, 0, many);
  within("lr", s.lr, 0, many);
  within("min-lr", s.min_lr, 0, s.lr.value_or(many));
  within("warmup", s.warmup, 0, many);
  within("eps", s.eps, 0, many);
  within("weight-decay", s.weight_decay, 0, many);
  within("clip", s.clip, 0, INFINITY);
  within("lora-rank", s.lora_rank, 0, 1 << 16);
  within("lora-alpha", s.lora_alpha, 1e-9, many);
  fraction("lora-dropout", s.lora_dropout);
  within("threads", s.threads, 1, 4096);
  within("tp", s.tp, 1, max_ranks);
  within("fsdp", s.fsdp, 1, std::floor(double(max_ranks) / double(s.tp)));
  within("timeout", s.timeout, 0.1, many);
  within("save-every", s.save_every, 0, many);
  within("keep", s.keep, 0, many);
  within("observe", s.observe, 0, many);
  if (s.betas.size() != 2) refuse("--betas takes two numbers, such as 0.9,0.999.");
  for (const double beta : s.betas) fraction("betas", beta);
  const std::vector<std::string> shapes(Schedule::shapes.begin(), Schedule::shapes.end());
  if (std::find(shapes.begin(), shapes.end(), s.schedule) == shapes.end()) {
    refuse("--schedule: \"{}\" is unknown. {}", s.schedule, choices(s.schedule, shapes));
  }
  fraction("eval-split", s.eval_split);
  if (s.eval_split > 0 && !s.eval_data.empty())
    refuse("give --eval-data or --eval-split, not both.");
  if (s.eval_every > 0 && !s.holds_out()) {
    refuse("--eval-every needs --eval-data or --eval-split: no rows are held out unasked.");
  }
  check_reading(s);
  gpu_index(s.device);
  if (!s.precision.empty()) const Recipe recipe(s.precision);
  if (!s.dtype.empty()) export_format(s.dtype);
}

Format export_format(std::string_view dtype) {
  const std::string name(own_format_name(lower_case(dtype)));
  for (const Format& format : {fp32, bf16, fp16, fp64}) {
    if (format.name == name) return format;
  }
  refuse("--dtype is \"{}\". Choose from fp32, bf16, fp16, fp64.", dtype);
}

void change_paths(Settings& s, const std::function<fs::path(const fs::path&)>& change) {
  if (!s.model.empty() && s.model != "tiny") s.model = change(s.model);
  if (!s.tokenizer.empty() && s.tokenizer != "bytes") s.tokenizer = change(s.tokenizer);
  if (!s.adapter.empty()) s.adapter = change(s.adapter);
  for (auto* files : {&s.data, &s.eval_data}) {
    for (fs::path& file : *files) file = change(file);
  }
}

std::vector<fs::path> paths_of(Settings s) {
  std::vector<fs::path> paths;
  change_paths(s, [&](const fs::path& path) { return paths.emplace_back(path); });
  return paths;
}

Settings anchored(Settings s) {
  change_paths(s, [](const fs::path& path) { return anchored(path); });
  return s;
}

Settings overlay(Settings stored, const Settings& given, std::span<const std::string> names,
                 Changes allowed) {
  const auto is_given = [&](std::string_view name) {
    return std::find(names.begin(), names.end(), name) != names.end();
  };
  // These two are one choice, so giving one drops what was stored for the other.
  if (is_given("steps")) stored.epochs.reset();
  if (is_given("epochs")) stored.steps.reset();
  if (allowed == in_a_branch) {
    if (is_given("eval-data") && !given.eval_data.empty()) stored.eval_split = 0;
    if (is_given("eval-split") && given.eval_split > 0) stored.eval_data.clear();
    if (is_given("template") && given.template_name != stored.template_name)
      stored.template_date = {};
    if (is_given("seq-len")) stored.fits_rows = false;
  }
  if (is_given("data") && given.data.size() == stored.data.size()) stored.data = given.data;
  if (is_given("model")) rename_input(stored.model, stored.model_commit, given.model);
  if (is_given("adapter")) rename_input(stored.adapter, stored.adapter_commit, given.adapter);
  if (is_given("tokenizer")) {
    rename_input(stored.tokenizer, stored.tokenizer_commit, given.tokenizer);
  }
  for (const SettingField& field : fields) {
    if (!is_given(field.name) || value_of(stored, field) == value_of(given, field)) continue;
    if (field.changes < allowed) {
      refuse("--{} is {}, but the run was made with {}. {}", field.name,
             value_of(given, field).dump(), value_of(stored, field).dump(),
             field.changes == never ? "A checkpoint belongs to one model: drop the flag."
                                    : "Drop the flag, or branch with --from and a new --out.");
    }
    std::visit([&](auto member) { stored.*member = given.*member; }, field.member);
  }
  return stored;
}

Json settings_to_json(const Settings& settings) {
  Json json = Json::object();
  for (const SettingField& field : fields) json[key_of(field)] = value_of(settings, field);
  return json;
}

Settings settings_from_json(const Json& json) {
  Settings settings;
  for (const SettingField& field : fields) {
    // A setting that is newer than the file keeps its default.
    if (!json.contains(key_of(field))) continue;
    // JSON has null for the infinity that --clip takes.
    const bool is_infinite = field.name == "clip" && json["clip"].is_null();
    const Json value = is_infinite ? Json(INFINITY) : json[key_of(field)];
    try {
      std::visit([&](auto member) { decode(value, settings.*member); }, field.member);
    } catch (const Json::type_error&) {
      const std::string fault = fmt::format("\"{}\" cannot be {}", key_of(field), value.dump());
      throw Json::type_error::create(302, fault, &json);
    }
  }
  return settings;
}

}  // namespace guardbit
