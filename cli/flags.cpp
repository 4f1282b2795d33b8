#include <fmt/format.h>
#include <toml++/toml.h>

#include <CLI/CLI.hpp>
#include <charconv>

#include "cli/options.h"
#include "engine/error.h"
#include "engine/text.h"

namespace guardbit::cli {
namespace {

struct Flag {
  std::string_view group, name, value, help;
};

// clang-format off
constexpr Flag flags[] = {
  {"Model", "model", "NAME", "tiny, a folder, a run or checkpoint, a config.json (random weights) or a hub ID[@REVISION]"},
  {"Model", "tokenizer", "NAME", "A folder, tokenizer.json, hub id or bytes [the model's, else bytes]"},
  {"Model", "adapter", "DIR", "A PEFT LoRA adapter: a folder, a run or checkpoint, or a hub id"},
  {"Data", "data", "FILE...", "Text, rows in JSON, JSONL, CSV or TSV, or 16-bit token ids in a .bin"},
  {"Data", "eval-data", "FILE...", "Held-out data, measured before and after training"},
  {"Data", "eval-split", "SHARE", "Or hold out this share of --data, chosen by the seed"},
  {"Data", "eval-every", "N", "Also measure it every N steps"},
  {"Data", "encoding", "NAME", "Of the data files, as iconv names it [utf-8]"},
  {"Data", "columns", "A=B,...", "The file's fields under Guardbit's names: prompt=question,completion=answer"},
  {"Data", "template", "NAME", "alpaca, chatml, llama3, none, or another in docs/data.md [the run's, or the model's own]"},
  {"Data", "template-date", "TEXT", "The day that Llama 3.1's and 3.2's templates give [the run's, or the template's own]"},
  {"Data", "seq-len", "N", "Cut answers to N tokens, and documents into windows [no cut; windows of 512, or 128 for tiny]"},
  {"Data", "show", "N", "First print N rows as the model will see them, with the counted part marked"},
  {"Data", "no-shuffle", "", "Take the rows in the file's order"},
  {"Batch", "batch", "N", "Rows in a step, over all ranks [8]"},
  {"Batch", "micro-batch", "N", "Rows in one pass [those that fit 1024 tokens; 16384 on CUDA]"},
  {"Optimizer", "steps", "N", "Stop at step N; skipped steps count, and the data wraps"},
  {"Optimizer", "epochs", "X", "Or stop after X passes over the data [1]"},
  {"Optimizer", "lr", "X", "Peak learning rate [LoRA 3e-4, full 2e-5; from scratch 6e-4, or 3e-3 if small]"},
  {"Optimizer", "min-lr", "X", "Where the schedule ends [0]"},
  {"Optimizer", "schedule", "NAME", "constant, linear or cosine [cosine]"},
  {"Optimizer", "warmup", "N", "Steps over which the rate rises to its peak [0]"},
  {"Optimizer", "betas", "X,Y", "AdamW's [0.9,0.999]"},
  {"Optimizer", "eps", "X", "AdamW's [1e-8]"},
  {"Optimizer", "weight-decay", "X", "For matrices only [0]"},
  {"Optimizer", "clip", "X", "The largest gradient norm; 0 for no clipping [1]"},
  {"LoRA", "lora-rank", "N", "0 trains every weight [0]"},
  {"LoRA", "lora-alpha", "X", "The update is scaled by alpha / rank [twice the rank]"},
  {"LoRA", "lora-targets", "A,B", "Ends of module paths, such as q_proj,v_proj [all-linear]"},
  {"LoRA", "lora-dropout", "X", "On the adapter's input [0]"},
  {"LoRA", "modules-to-save", "A,B", "Modules to train whole beside the adapter, such as lm_head"},
  {"Sampling", "prompt", "TEXT", "The instruction, or with --template none the text to continue"},
  {"Sampling", "system", "TEXT", "The system prompt [the template's own, if it has one]"},
  {"Sampling", "max-tokens", "N", "The most tokens to write [the model's, else 128]"},
  {"Sampling", "temperature", "X", "0 always takes the likeliest token [0]"},
  {"Sampling", "top-k", "N", "Draw among the N likeliest tokens; 0 for all [the model's, else 0]"},
  {"Sampling", "top-p", "X", "Draw among the likeliest tokens that have this share [the model's, else 1]"},
  {"Sampling", "repetition-penalty", "X", "Weakens the tokens that the text has already [the model's, else 1]"},
  {"Numbers", "round", "X...", "Show what each number rounds to, and its bits"},
  {"Machine", "precision", "RECIPE", "PRESET{,[GLOB:]role=value}, such as fp16-mixed,frozen=int8 [the run's, else bf16-mixed]"},
  {"Machine", "seed", "N", "For fresh weights, shuffling, dropout and sampling [0]"},
  {"Machine", "rounding-seed", "N", "For stochastic rounding alone: the weights, data order and dropout stay [0]"},
  {"Machine", "batches", "N", "Batches to measure: half choose the cure, and the rest confirm it [4; 3 for a large model]"},
  {"Machine", "seeds", "N", "Runs of each recipe, with seeds from --seed up [3]"},
  {"Machine", "device", "NAME", "cpu, cuda or cuda:N [cpu]"},
  {"Machine", "threads", "N", "CPU threads for each rank; the results do not depend on it [all, shared out]"},
  {"Machine", "fsdp", "N", "Shard the model and the micro-batches over N ranks; no bit changes [1]"},
  {"Machine", "tp", "N", "Split each layer over N ranks, by heads and features [1]"},
  {"Machine", "timeout", "SECONDS", "End the job if a rank keeps another waiting this long [300]"},
  {"Machine", "card-memory", "GB", "Also find the smallest mesh that fits GPUs of this size"},
  {"Machine", "recompute", "", "Keep only each block's input, and run the block again in backward"},
  {"Machine", "observe", "N", "Record each module's ranges and losses in telemetry.jsonl every N steps"},
  {"Output", "out", "PATH", "The folder to write, or for generate and rows the file [for train, runs/1, runs/2, ...]"},
  {"Output", "overwrite", "", "Replace what this command wrote there before, and nothing else"},
  {"Output", "save-every", "N", "Steps between checkpoints; 0 saves only at the end [500]"},
  {"Output", "keep", "N", "Checkpoints to keep, besides the best on held-out data; 0 keeps all [2]"},
  {"Output", "resume", "", "Carry on in --out with its stored settings"},
  {"Output", "from", "DIR", "Branch from a checkpoint into a new run; the recipe may change"},
  {"Output", "reference", "RECIPE", "The recipe to measure against; eval adds the KL divergence [for diagnose, fp64]"},
  {"Output", "tolerance", "X", "The largest healthy relative error of the gradient [by preset; 0.1 for bf16]"},
  {"Output", "margin", "X", "Call a recipe equivalent if its loss is shown to lie within X of the first's"},
  {"Output", "logprobs", "FILE", "Save each counted token's log-probability, one a line"},
  {"Output", "dtype", "FORMAT", "Of the saved weights: fp32, bf16, fp16 or fp64 [as trained; for merge, fp32]"},
  {"Output", "filter", "TEXT", "Run only the checks with this in their name"},
  {"Output", "profile", "", "End with each op's time and share of the CPU's peak"},
  {"Output", "json", "", "Print the result as JSON"},
};
// clang-format on

// CLI11 would read 010 as octal and 0x10 as hexadecimal, and cap a number that is too large.
std::string as_decimal(std::string& text) {
  int64_t value = 0;
  const char *start = text.data() + (text.starts_with('+') ? 1 : 0),
             *end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(start, end, value);
  if (error != std::errc() || stop != end)
    return fmt::format("\"{}\" is no whole number of up to 18 digits", text);
  text = fmt::to_string(value);
  return {};
}

template <class T>
CLI::Option* bind(CLI::App& app, const std::string& name, T& value) {
  if constexpr (std::is_same_v<T, bool>) {
    return app.add_flag(name, value);
  } else if constexpr (std::is_same_v<T, std::vector<fs::path>>) {
    return app.add_option(name, value);  // A file's name may have a comma.
  } else if constexpr (requires { value.emplace_back(); }) {
    return app.add_option(name, value)->delimiter(',');
  } else if constexpr (std::is_same_v<T, int64_t> || std::is_same_v<T, std::optional<int64_t>>) {
    return app.add_option(name, value)->take_last()->transform(CLI::Validator(as_decimal, ""));
  } else if constexpr (std::is_same_v<T, double> || std::is_same_v<T, std::optional<double>>) {
    // A shell variable that was never set must not pass for zero, or for the default.
    const auto is_there = [](const std::string& text) { return text.empty() ? "it is empty" : ""; };
    return app.add_option(name, value)->take_last()->check(is_there);
  } else {
    // The last wins, so that a flag can be changed by adding it to the end of a command.
    return app.add_option(name, value)->take_last();
  }
}

CLI::Option* bind_flag(CLI::App& app, std::string_view name, Options& o) {
  const std::string flag = "--" + std::string(name);
  if (name == "round") return bind(app, flag, o.numbers);
  for (const SettingField& field : setting_fields()) {
    if (field.name != name) continue;
    return std::visit([&](auto member) { return bind(app, flag, o.settings.*member); },
                      field.member);
  }
  const std::map<std::string_view, std::variant<std::string*, fs::path*, bool*, int64_t*, double*,
                                                std::optional<int64_t>*, std::optional<double>*>>
      others{{"out", &o.out},
             {"overwrite", &o.overwrite},
             {"resume", &o.resume},
             {"from", &o.from},
             {"json", &o.json},
             {"profile", &o.profile},
             {"reference", &o.reference},
             {"tolerance", &o.tolerance},
             {"logprobs", &o.logprobs},
             {"prompt", &o.prompt},
             {"max-tokens", &o.max_tokens},
             {"system", &o.system},
             {"top-k", &o.top_k},
             {"top-p", &o.top_p},
             {"repetition-penalty", &o.repetition_penalty},
             {"show", &o.show},
             {"temperature", &o.temperature},
             {"card-memory", &o.card_memory},
             {"seeds", &o.seeds},
             {"batches", &o.batches},
             {"margin", &o.margin},
             {"filter", &o.filter}};
  return std::visit([&](auto* value) { return bind(app, flag, *value); }, others.at(name));
}

std::string text_of(const toml::node& value) {
  if (const auto* text = value.as_string()) return text->get();
  if (const auto* whole = value.as_integer()) return fmt::to_string(whole->get());
  if (const auto* real = value.as_floating_point()) return fmt::to_string(real->get());
  if (const auto* truth = value.as_boolean()) return fmt::to_string(truth->get());
  refuse("--config, line {}: give text, a number, true, false, or a list of them.",
         value.source().begin.line);
}

// TOML whose keys are flags. One file can serve every command: each skips the others' flags, and
// takes its own [section] over the top of the file. CLI11's reader knows too little of TOML.
class ConfigFile : public CLI::ConfigBase {
 public:
  ConfigFile(std::string command, std::vector<std::string> own)
      : command_(std::move(command)), own_(std::move(own)) {}

  std::vector<CLI::ConfigItem> from_config(std::istream& file) const override {
    // toml++ recurses once for each dot in a key, with no limit of its own.
    constexpr int64_t size_limit = 1 << 20, dot_limit = 4096;
    std::string text(size_limit + 1, '\0');
    text.resize(file.read(text.data(), std::ssize(text)).gcount());
    if (std::ssize(text) > size_limit || std::count(text.begin(), text.end(), '.') > dot_limit) {
      refuse("--config: the file is past the limit of {} bytes or {} dots.", size_limit, dot_limit);
    }
    // Of two items for one flag, CLI11 keeps the first.
    std::vector<CLI::ConfigItem> items;
    try {
      const toml::table top = toml::parse(text);
      if (const toml::table* section = top[command_].as_table()) add(*section, items);
      // These examine or repeat the run that `train` would make, but must not write to its folder.
      const bool follows_train =
          command_ == "plan" || command_ == "diagnose" || command_ == "compare";
      if (const toml::table* train = top["train"].as_table(); train != nullptr && follows_train) {
        toml::table run = *train;
        for (const char* key : {"out", "overwrite", "resume"}) run.erase(key);
        add(run, items);
      }
      add(top, items);
    } catch (const toml::parse_error& error) {
      refuse("--config, line {}: {}. The file is TOML, in which text needs quotes.",
             error.source().begin.line, error.description());
    }
    return items;
  }

 private:
  void add(const toml::table& table, std::vector<CLI::ConfigItem>& items) const {
    std::vector<std::string> all;
    for (const Flag& flag : flags) all.emplace_back(flag.name);
    for (const auto& [key, value] : table) {
      if (value.is_table() && is_command(key.str())) continue;
      CLI::ConfigItem item{.name = lower_case(key.str())};
      std::replace(item.name.begin(), item.name.end(), '_', '-');
      if (std::find(all.begin(), all.end(), item.name) == all.end()) {
        refuse("--config, line {}: \"{}\" is no flag or command. The nearest flag is {}.",
               key.source().begin.line, key.str(), nearest(item.name, all));
      }
      if (std::find(own_.begin(), own_.end(), item.name) == own_.end()) continue;
      if (const toml::array* list = value.as_array()) {
        for (const toml::node& element : *list) item.inputs.push_back(text_of(element));
      } else {
        item.inputs.push_back(text_of(value));
      }
      if (!item.inputs.empty()) items.push_back(std::move(item));
    }
  }

  std::string command_;
  std::vector<std::string> own_;
};

// CLI11 takes the words after the command, last first. It would read -inf or -.5 as a flag, so
// each number after --round gets one of its own.
std::vector<std::string> words_for_parser(const std::vector<std::string>& arguments) {
  std::vector<std::string> words;
  bool numbers = false;
  for (size_t i = 1; i < arguments.size(); ++i) {
    const std::string& word = arguments[i];
    const bool is_number = numbers && !word.starts_with("--");
    if (is_number && words.back() == "--round") words.pop_back();
    words.push_back(is_number ? "--round=" + word : word);
    numbers = is_number || word == "--round";
  }
  return {words.rbegin(), words.rend()};
}

// `tiny` and `bytes` must not stand in for a model or tokenizer of that name in this folder.
void require_unambiguous(const Options& o, std::string_view flag, const std::string& name,
                         std::string_view built_in) {
  std::error_code absent;
  if (name != built_in || fs::equivalent(name, o.out, absent)) return;
  for (const char* file : {"config.json", "tokenizer.json", "run.json"}) {
    if (!fs::is_regular_file(name, absent) && !fs::exists(fs::path(name) / file, absent)) continue;
    refuse(
        "--{0} {1} could be the built-in {1} or the one in this folder. Write ./{1} for that, or "
        "rename it to use the built-in one.",
        flag, name);
  }
}

}  // namespace

std::optional<Options> parse_flags(const Command& command, int argc, const char* const* argv) {
  const std::string name(command.name);
  CLI::App app(std::string(command.summary), "guardbit " + name);
  app.get_formatter()->column_width(26);
  app.allow_extras();

  Options options;
  options.arguments.assign(argv, argv + argc);
  std::vector<std::string_view> wanted = split(command.flags, ' ');
  if (name == "plan") wanted.emplace_back("card-memory");
  if (name == "diagnose") wanted.insert(wanted.end(), {"reference", "tolerance", "batches"});
  if (name == "compare") wanted.insert(wanted.end(), {"seeds", "margin"});
  if (name == "lesson") app.add_option("NAME", options.lesson, "With none, they are listed");
  std::vector<std::string> own;
  for (const Flag& flag : flags) {
    if (std::find(wanted.begin(), wanted.end(), flag.name) == wanted.end()) continue;
    own.emplace_back(flag.name);
    const bool several = name == "compare" && flag.name == "precision";
    CLI::Option* option = several ? app.add_option("--precision", options.recipes)
                                  : bind_flag(app, flag.name, options);
    option->group(std::string(flag.group));
    option->description(several ? "Give it for each recipe; the first is the baseline"
                                : std::string(flag.help));
    if (!flag.value.empty()) option->option_text(std::string(flag.value));
  }
  if (name == "formats")
    app.add_option("FORMAT", options.formats, "Such as bf16, e5m4 or int4/block32");
  app.config_formatter(std::make_shared<ConfigFile>(name, own));
  app.set_config("--config", "", "Read flags from a TOML file; those given here win")
      ->option_text("FILE");

  try {
    app.parse(words_for_parser(options.arguments));
  } catch (const CLI::CallForHelp&) {
    // Newer releases of CLI11 would wrap a footer, and a wrapped command cannot be pasted.
    fmt::print("{}Example:\n  guardbit {} {}\n", app.help(), name, command.example);
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    refuse("{}. See `guardbit {} --help`.", error.what(), name);
  }
  for (const std::string& extra : app.remaining()) {
    const std::string_view word = split(extra, '=')[0];
    refuse("{} does not take \"{}\".{} See `guardbit {} --help`.", name, extra,
           word.starts_with("--")
               ? fmt::format(" The nearest flag is --{}.", nearest(word.substr(2), own))
               : "",
           name);
  }
  for (const std::string& flag : own) {
    if (app.count("--" + flag) > 0) options.given.push_back(flag);
  }
  require_unambiguous(options, "model", options.settings.model, "tiny");
  require_unambiguous(options, "tokenizer", options.settings.tokenizer, "bytes");
  return options;
}

}  // namespace guardbit::cli
