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

constexpr double many = 1e12;

// clang-format off
const std::vector<Field<Settings>> fields{
  {"model", &Settings::model, "train eval generate merge tokenize rows formats bench", "Model", "NAME", "tiny, a folder, a run or checkpoint, a config.json (random weights) or a hub ID[@REVISION]"},
  {"tokenizer", &Settings::tokenizer, "train eval generate merge tokenize rows bench", "Model", "NAME", "A folder, tokenizer.json, hub id or bytes [the model's, else bytes]"},
  {"adapter", &Settings::adapter, "train eval generate merge rows", "Model", "DIR", "A PEFT LoRA adapter: a folder, a run or checkpoint, or a hub id"},
  {"data", &Settings::data, "train eval generate tokenize rows bench", "Data", "FILE...", "Text, rows in JSON, JSONL, CSV or TSV, or 16-bit token ids in a .bin", in_a_branch},
  {"eval-data", &Settings::eval_data, "train", "Data", "FILE...", "Held-out data, measured before and after training", freely},
  {"eval-split", &Settings::eval_split, "train", "Data", "SHARE", "Or hold out this share of --data, chosen by the seed", in_a_branch, Limits{0, 1, Limits::at_high}},
  {"eval-every", &Settings::eval_every, "train", "Data", "N", "Also measure it every N steps", freely, Limits{0, many}},
  {"encoding", &Settings::encoding, "train eval generate tokenize rows", "Data", "NAME", "Of the data files, as iconv names it", in_a_branch},
  {"columns", &Settings::columns, "train eval generate rows", "Data", "A=B,...", "The file's fields under Guardbit's names: prompt=question,completion=answer", in_a_branch},
  {"template", &Settings::template_name, "train eval generate rows", "Data", "NAME", "alpaca, chatml, llama3, none, or another in docs/reference/data.md [the run's, or the model's own]", in_a_branch},
  {"template-date", &Settings::template_date, "train eval generate rows", "Data", "TEXT", "The day that Llama 3.1's and 3.2's templates give [the run's, or the template's own]", in_a_branch},
  {"seq-len", &Settings::seq_len, "train eval bench", "Data", "N", "Cut answers to N tokens, and documents into windows [no cut; windows of 512, or 128 for tiny]", in_a_branch, Limits{1, 1 << 24}},
  {"no-shuffle", &Settings::no_shuffle, "train", "Data", "", "Take the rows in the file's order", in_a_branch},
  {"batch", &Settings::batch, "train eval bench", "Batch", "N", "Rows in a step, over all ranks", in_a_branch, Limits{1, 1 << 20}},
  {"micro-batch", &Settings::micro_batch, "train eval", "Batch", "N", "Rows in one pass [those that fit 1024 tokens; 16384 on CUDA without --exact]", freely, Limits{1, 1 << 20}},
  {"steps", &Settings::steps, "train", "Optimizer", "N", "Stop at step N; skipped steps count, and the data wraps", freely, Limits{1, many}},
  {"epochs", &Settings::epochs, "train", "Optimizer", "X", "Or stop after X passes over the data [1]", freely, Limits{1e-9, 1e6}},
  {"lr", &Settings::lr, "train", "Optimizer", "X", "Peak learning rate [LoRA 3e-4, full 2e-5; from scratch 6e-4, or 3e-3 if small]", in_a_branch, Limits{0, many}},
  {"min-lr", &Settings::min_lr, "train", "Optimizer", "X", "Where the schedule ends", in_a_branch, Limits{0, many}},
  {"schedule", &Settings::schedule, "train", "Optimizer", "NAME", "constant, linear or cosine", in_a_branch},
  {"warmup", &Settings::warmup, "train", "Optimizer", "N", "Steps over which the rate rises to its peak", in_a_branch, Limits{0, many}},
  {"optimizer", &Settings::optimizer, "train", "Optimizer", "NAME", "adamw, sgd, or muon for the layers' matrices with AdamW for the rest"},
  {"momentum", &Settings::momentum, "train", "Optimizer", "X", "Muon's or SGD's [0.95 for muon, 0 for sgd]", in_a_branch, Limits{0, 1, Limits::at_high}},
  {"betas", &Settings::betas, "train", "Optimizer", "X,Y", "AdamW's", in_a_branch, Limits{0, 1, Limits::at_high}},
  {"eps", &Settings::eps, "train", "Optimizer", "X", "AdamW's", in_a_branch, Limits{0, many}},
  {"weight-decay", &Settings::weight_decay, "train", "Optimizer", "X", "For matrices only", in_a_branch, Limits{0, many}},
  {"clip", &Settings::clip, "train", "Optimizer", "X", "The largest gradient norm; 0 for no clipping", in_a_branch, Limits{0}},
  {"lora-rank", &Settings::lora_rank, "train bench", "LoRA", "N", "0 trains every weight", never, Limits{0, 1 << 16}},
  {"lora-alpha", &Settings::lora_alpha, "train", "LoRA", "X", "The update is scaled by alpha / rank [twice the rank]", never, Limits{1e-9, many}},
  {"lora-targets", &Settings::lora_targets, "train", "LoRA", "A,B", "Ends of module paths, such as q_proj,v_proj"},
  {"lora-dropout", &Settings::lora_dropout, "train", "LoRA", "X", "On the adapter's input", in_a_branch, Limits{0, 1, Limits::at_high}},
  {"modules-to-save", &Settings::modules_to_save, "train", "LoRA", "A,B", "Modules to train whole beside the adapter, such as lm_head"},
  {"precision", &Settings::precision, "train eval generate merge bench", "Machine", "RECIPE", "PRESET{,[GLOB:]role=value}, such as fp16-mixed,frozen=int8 [the run's, else bf16-mixed]", in_a_branch},
  {"seed", &Settings::seed, "train eval generate merge formats bench", "Machine", "N", "For fresh weights, shuffling, dropout and sampling", in_a_branch},
  {"rounding-seed", &Settings::rounding_seed, "train", "Machine", "N", "For stochastic rounding alone: the weights, data order and dropout stay", in_a_branch},
  {"device", &Settings::device, "train eval generate selftest replay bench", "Machine", "NAME", "cpu, cuda or cuda:N", freely},
  {"exact", &Settings::exact, "train eval generate selftest bench", "Machine", "", "On CUDA, use slower kernels that give exactly the CPU's results", freely},
  {"threads", &Settings::threads, "train eval generate merge tokenize formats lesson selftest replay bench", "Machine", "N", "CPU threads for each rank; the results do not depend on it [all, shared out]", freely, Limits{1, 4096}},
  {"fsdp", &Settings::fsdp, "train eval replay", "Machine", "N", "Shard the model and the micro-batches over N ranks; the results do not depend on it", freely, Limits{1, max_ranks}},
  {"tp", &Settings::tp, "train eval replay", "Machine", "N", "Split each layer over N ranks, by heads and features; the results stay the same on the CPU, or with --exact", freely, Limits{1, max_ranks}},
  {"timeout", &Settings::timeout, "train eval replay", "Machine", "SECONDS", "End the job if a rank keeps another waiting this long", freely, Limits{0.1, many}},
  {"recompute", &Settings::recompute, "train", "Machine", "", "Keep only each transformer layer's input, and run the layer again in backward", freely},
  {"observe", &Settings::observe, "train", "Machine", "N", "Record each module's ranges and losses in telemetry.jsonl every N steps", freely, Limits{0, many}},
  {"save-every", &Settings::save_every, "train", "Output", "N", "Steps between checkpoints; 0 saves only at the end", freely, Limits{0, many}},
  {"keep", &Settings::keep, "train", "Output", "N", "Checkpoints to keep, besides the best on held-out data; 0 keeps all", freely, Limits{0, many}},
  {"dtype", &Settings::dtype, "train merge", "Output", "FORMAT", "Of the saved weights: fp32, bf16, fp16 or fp64 [as trained; for merge, fp32, or bf16 with --quantise]", freely},
  {"fits-rows", &Settings::fits_rows},
  {"split-seed", &Settings::split_seed},
  {"layout-version", &Settings::layout_version},
  {"model-commit", &Settings::model_commit},
  {"tokenizer-commit", &Settings::tokenizer_commit},
  {"adapter-commit", &Settings::adapter_commit},
  {.name = "held-out-examples", .member = &Settings::held_out_examples, .changes = freely, .limits = Limits{0, many}},
};
// clang-format on

std::string key_of(const Field<Settings>& field) {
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

Json value_of(const Settings& settings, const Field<Settings>& field) {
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

const std::vector<std::string> built_in_rules{"adamw", "muon", "sgd"};

bool is_built_in(const std::string& rule) { return std::ranges::count(built_in_rules, rule) > 0; }

void check_optimizer(const Settings& s) {
  const std::string name = s.rule().name;
  if (s.own_rule && is_built_in(name))
    refuse("a rule of your own cannot be called {}, as a built-in one is. Rename it.", name);
  if (s.own_rule && s.optimizer != name && s.optimizer != Settings().optimizer)
    refuse("give --optimizer {} or your own rule {}, not both.", s.optimizer, name);
  if (s.momentum && name != "muon" && name != "sgd")
    refuse("--momentum is for --optimizer muon or sgd, and {} would ignore it. Drop it.", name);
}

// A checkpoint holds one rule's state, and no other rule can go on from that.
void require_same_rule(const Settings& stored, const std::string& asked) {
  if (asked != stored.optimizer) {
    refuse(
        "--optimizer is {0}, but the run was made with {1}, whose state {0} cannot go on from. "
        "Keep {1}, or start a new run from the trained weights.",
        asked, stored.optimizer);
  }
  if (stored.own_rule || is_built_in(asked)) return;
  refuse("the run was made with {}, which is not built in. Give that rule again, in Python or C++.",
         asked);
}

}  // namespace

OptimizerRule Settings::rule() const {
  if (own_rule) {
    OptimizerRule titled = *own_rule;
    if (titled.title.empty()) titled.title = titled.name;
    return titled;
  }
  if (!is_built_in(optimizer))
    refuse("--optimizer: \"{}\" is unknown. {}", optimizer, choices(optimizer, built_in_rules));
  if (optimizer == "muon") return muon(momentum.value_or(default_muon_momentum));
  return optimizer == "sgd" ? sgd(momentum.value_or(0)) : adamw();
}

std::span<const Field<Settings>> setting_fields() { return fields; }

void check(const Settings& s) {
  for (const Field<Settings>& field : fields) field.check_limits(s);
  Limits{0, s.lr.value_or(many)}.check("min-lr", s.min_lr);
  Limits{1, std::floor(double(max_ranks) / double(s.tp))}.check("fsdp", double(s.fsdp));
  if (s.betas.size() != 2) refuse("--betas takes two numbers, such as 0.9,0.999.");
  const std::vector<std::string> shapes(Schedule::shapes.begin(), Schedule::shapes.end());
  if (std::find(shapes.begin(), shapes.end(), s.schedule) == shapes.end()) {
    refuse("--schedule: \"{}\" is unknown. {}", s.schedule, choices(s.schedule, shapes));
  }
  check_optimizer(s);
  if (s.eval_split > 0 && (!s.eval_data.empty() || s.held_out_examples > 0))
    refuse("give --eval-data or --eval-split, not both.");
  if (s.eval_every > 0 && !s.holds_out()) {
    refuse("--eval-every needs --eval-data or --eval-split: no rows are held out unasked.");
  }
  check_reading(s);
  gpu_index(s.device);
  if (!s.precision.empty()) const Recipe recipe(s.precision);
  if (!s.dtype.empty()) export_format(s.dtype);
}

void require_obeyed(const Settings& s, std::span<const std::string> given, Module& model) {
  const OptimizerRule chosen = s.rule();
  const detail::RuleOfEach rules = detail::assign_rules(model, chosen);
  const std::vector<Field<Settings>> changed = differences(s, {});
  for (const std::string_view flag : detail::rule_flags) {
    const bool is_set = std::ranges::count(given, flag) > 0 ||
                        std::ranges::count(changed, flag, &Field<Settings>::name) > 0;
    const auto obeys = [&](const auto& each) {
      return std::ranges::count(each.second->flags, flag) > 0;
    };
    if (!is_set || rules.empty() || std::ranges::any_of(rules, obeys)) continue;
    refuse("--{} would be ignored: {} does not use it{}. Drop it.", flag, chosen.name,
           chosen.covers ? ", and leaves AdamW no parameter here" : "");
  }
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
  stored.own_rule = given.own_rule;
  require_same_rule(stored, given.own_rule          ? given.own_rule->name
                            : is_given("optimizer") ? given.optimizer
                                                    : stored.optimizer);
  if (allowed == in_a_branch && is_given("momentum") && given.momentum > 0.0 &&
      stored.optimizer == "sgd" && stored.rule().state.empty()) {
    refuse(
        "--momentum is {}, but the run kept no momentum to go on from. Drop the flag, or start a "
        "new run from the trained weights.",
        *given.momentum);
  }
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
  for (const Field<Settings>& field : fields) {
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

std::vector<Field<Settings>> differences(const Settings& a, const Settings& b) {
  std::vector<Field<Settings>> found = fields;
  std::erase_if(found, [&](const auto& field) { return value_of(a, field) == value_of(b, field); });
  return found;
}

Json settings_to_json(const Settings& settings) {
  Json json = Json::object();
  for (const Field<Settings>& field : fields) json[key_of(field)] = value_of(settings, field);
  return json;
}

Settings settings_from_json(const Json& json) {
  Settings settings;
  for (const Field<Settings>& field : fields) {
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
