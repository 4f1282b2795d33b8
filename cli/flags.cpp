#include <fmt/format.h>
#include <toml++/toml.h>

#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <charconv>

#include "cli/options.h"
#include "engine/error.h"
#include "engine/text.h"
#include "lab/lessons/lesson.h"

namespace guardbit::cli {
namespace {

using enum Changes;

// The flags that no run stores. Those of a run's settings are in train/settings.cpp.
// clang-format off
const std::vector<Field<Options>> own_fields{
  {"show", &Options::show, "train eval generate", "Data", "N", "First print N rows as the model will see them, with the counted part marked", never, Limits{0}},
  {"prompt", &Options::prompt, "generate", "Sampling", "TEXT", "The instruction, or with --template none the text to continue"},
  {"system", &Options::system, "generate", "Sampling", "TEXT", "The system prompt [the template's own, if it has one]"},
  {"max-tokens", &Options::max_tokens, "generate bench", "Sampling", "N", "The most tokens to write [the model's, else 128; for bench, 32]", never, Limits{1}},
  {"temperature", &Options::temperature, "generate", "Sampling", "X", "0 always takes the likeliest token", never, Limits{0}},
  {"top-k", &Options::top_k, "generate", "Sampling", "N", "Draw among the N likeliest tokens; 0 for all [the model's, else 0]", never, Limits{0}},
  {"top-p", &Options::top_p, "generate", "Sampling", "X", "Draw among the likeliest tokens that have this share [the model's, else 1]", never, Limits{0, 1}},
  {"repetition-penalty", &Options::repetition_penalty, "generate", "Sampling", "X", "Weakens the tokens that the text has already [the model's, else 1]", never, Limits{0, INFINITY, Limits::at_low}},
  {"round", &Options::numbers, "formats", "Numbers", "X...", "Show what each number rounds to, and how it is encoded"},
  {"gemm", &Options::products, "bench", "Work", "MxNxK...", "A linear layer's product: M rows, N outputs and K inputs"},
  {"work", &Options::works, "bench", "Work", "KIND...", "For --model: train, eval, decode or attention [train]"},
  {"past", &Options::past, "bench", "Work", "N", "Tokens in the cache before decoding", never, Limits{0, 1 << 24}},
  {"peer", &Options::peers, "bench", "Work", "NAME...", "Who else does the same work: torch, torch-compile, or a script of your own"},
  {"seconds", &Options::seconds, "bench", "Work", "X", "Time each row for at least this long", never, Limits{0.001, 3600}},
  {"patience", &Options::patience, "bench", "Work", "SECONDS", "Give no figure for a peer whose step takes longer", never, Limits{0.5}},
  {"keep-values", &Options::keep_values, "bench", "Output", "", "Keep each work's inputs in --out, to check an error by hand"},
  {"serve", &Options::serve, "bench", "", "", "Be the process of one row"},
  {"batches", &Options::batches, "diagnose", "Machine", "N", "Batches to measure: half choose the cure, and the rest confirm it [4; 3 for a large model]"},
  {"step", &Options::step, "replay", "Machine", "N", "Replay up to step N, from the latest checkpoint before it [the last]", never, Limits{1}},
  {"seeds", &Options::seeds, "compare", "Machine", "N", "Runs of each recipe, with seeds from --seed up [3]"},
  {"card-memory", &Options::card_memory, "plan", "Machine", "GB", "Also find the smallest mesh that fits GPUs of this size", never, Limits{0, INFINITY, Limits::at_low}},
  {"out", &Options::out, "train generate merge rows bench lesson samples", "Output", "PATH", "The folder to write, or for generate and rows the file [for train, runs/1, runs/2, ...]"},
  {"overwrite", &Options::overwrite, "train eval generate merge rows bench lesson", "Output", "", "Replace what this command wrote there before, and nothing else"},
  {"resume", &Options::resume, "train", "Output", "", "Carry on in --out with its stored settings"},
  {"from", &Options::from, "train", "Output", "DIR", "Branch from a checkpoint into a new run; the recipe may change"},
  {"reference", &Options::reference, "eval diagnose", "Output", "RECIPE", "The recipe to measure against; eval adds the KL divergence [for diagnose, fp64]"},
  {"reference-model", &Options::reference_model, "eval", "Output", "MODEL", "Add the KL divergence from this model, which runs under --reference or else fp32"},
  {"quantise", &Options::quantise, "merge", "Output", "FORMAT", "Write the blocks' matrices as compressed-tensors: e4m3/row, int8, int4/block128, nvfp4, ... --dtype is then bf16 by default"},
  {"tolerance", &Options::tolerance, "diagnose", "Output", "X", "The largest healthy relative error of the gradient [by preset; 0.1 for bf16]"},
  {"margin", &Options::margin, "compare", "Output", "X", "Call a recipe equivalent if its loss is shown to lie within X of the first's"},
  {"no-weights", &Options::no_weights, "train", "Output", "", "Keep only the records: a run that ends leaves no checkpoint and no model"},
  {"logprobs", &Options::logprobs, "eval", "Output", "FILE", "Save each counted token's log-probability, one a line"},
  {"filter", &Options::filter, "selftest", "Output", "TEXT", "Run only the checks with this in their name"},
  {"profile", &Options::profile, "train eval generate", "Output", "", "End with each op's time and share of the CPU's peak"},
  {"json", &Options::json, "train eval generate merge tokenize rows formats lesson samples selftest replay bench", "Output", "", "Print the result as JSON"},
};
// clang-format on

void for_each_flag(Options& o, const auto& visit) {
  for (const Field<Settings>& field : setting_fields()) {
    if (!field.commands.empty()) visit(field, o.settings);
  }
  for (const Field<Options>& field : own_fields) visit(field, o);
}

// These examine or repeat the run that `train` would make.
bool follows_train(std::string_view command) {
  return command == "plan" || command == "diagnose" || command == "compare";
}

bool is_among(std::string_view command, std::string_view commands) {
  return std::ranges::count(split(commands, ' '), command) > 0 ||
         (follows_train(command) && is_among("train", commands));
}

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

// A shell variable that was never set must not pass for zero, or for the default.
std::string not_empty(const std::string& text) { return text.empty() ? "it is empty" : ""; }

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
    return app.add_option(name, value)->take_last()->check(not_empty);
  } else {
    // The last wins, so that a flag can be changed by adding it to the end of a command.
    return app.add_option(name, value)->take_last();
  }
}

template <class T>
std::string with_default(std::string_view help, const T& value) {
  std::string shown;
  if constexpr (std::is_same_v<T, std::string> || std::is_same_v<T, int64_t> ||
                std::is_same_v<T, double>) {
    shown = fmt::to_string(value);
  } else if constexpr (std::is_same_v<T, std::vector<double>> ||
                       std::is_same_v<T, std::vector<std::string>>) {
    shown = fmt::to_string(fmt::join(value, ","));
  }
  return shown.empty() || help.ends_with(']') ? std::string(help)
                                              : fmt::format("{} [{}]", help, shown);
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
  ConfigFile(std::string command, std::vector<std::string> own, std::vector<std::string> all)
      : command_(std::move(command)), own_(std::move(own)), all_(std::move(all)) {}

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
      // Those that follow `train` must not write to its folder.
      if (const toml::table* train = top["train"].as_table();
          train != nullptr && follows_train(command_)) {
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
    for (const auto& [key, value] : table) {
      if (value.is_table() && is_command(key.str())) continue;
      CLI::ConfigItem item{.name = lower_case(key.str())};
      std::replace(item.name.begin(), item.name.end(), '_', '-');
      if (std::find(all_.begin(), all_.end(), item.name) == all_.end()) {
        refuse("--config, line {}: \"{}\" is no flag or command. The nearest flag is {}.",
               key.source().begin.line, key.str(), nearest(item.name, all_));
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
  std::vector<std::string> own_, all_;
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

// Each lesson has flags of its own, so its name is looked for before the flags are parsed.
void add_lesson_flags(CLI::App& app, Options& o, std::vector<std::string>& own) {
  for (size_t i = 1; i < o.arguments.size(); ++i) {
    const Lesson* const lesson = find_lesson(o.arguments[i]);
    if (lesson == nullptr || o.arguments[i - 1] == "--out") continue;
    for (const Lesson::Flag& flag : lesson->flags) {
      cli::bind(app, "--" + own.emplace_back(flag.name),
                o.lesson_flags[std::string(flag.name)] = flag.value)
          ->description(with_default(flag.help, flag.value))
          ->group("This lesson")
          ->option_text("X");
    }
    return;
  }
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

// In "fp32,bf16-true,update=kahan", only a preset has no "=", so a list can be told from a recipe.
std::vector<std::string> split_recipes(const std::vector<std::string>& values) {
  std::vector<std::string> recipes;
  for (const std::string& value : values) {
    const size_t before = recipes.size();
    for (const std::string_view entry : split(value, ',')) {
      const bool is_preset = !entry.empty() && entry.find_first_of("=[") == std::string_view::npos;
      if (recipes.size() == before || is_preset) {
        recipes.emplace_back(entry);
      } else {
        recipes.back().append(",").append(entry);
      }
    }
  }
  return recipes;
}

std::optional<Options> parse_flags(const Command& command, int argc, const char* const* argv) {
  const std::string name(command.name);
  CLI::App app(std::string(command.summary), "guardbit " + name);
  app.get_formatter()->column_width(26);
  app.allow_extras();

  Options options;
  options.arguments.assign(argv, argv + argc);
  if (name == "lesson") app.add_option("NAME", options.lesson, "With none, they are listed");
  if (name == "replay") app.add_option("RUN", options.out, "The folder that train wrote");
  std::vector<std::string> own, all;
  for_each_flag(options, [&](const auto& field, auto& owner) {
    const std::string flag = "--" + all.emplace_back(field.name);
    if (!is_among(name, field.commands)) return;
    own.emplace_back(field.name);
    const auto add = [&](auto member) {
      return bind(app, flag, owner.*member)->description(with_default(field.help, owner.*member));
    };
    CLI::Option* option =
        (name == "compare" || name == "bench") && flag == "--precision"
            ? app.add_option(flag, options.recipes,
                             name == "bench" ? "The recipes [fp32 fp16-mixed bf16-mixed int8]"
                                             : "Give it for each recipe; the first is the baseline")
        : name == "compare" && flag == "--lr"
            ? bind(app, flag, options.rates)
                  ->check(not_empty)
                  ->description("Peak learning rate, or several to sweep [train's]")
            : std::visit(add, field.member);
    option->group(std::string(field.group));
    if (!field.value.empty()) option->option_text(std::string(field.value));
  });
  if (name == "lesson") add_lesson_flags(app, options, own);
  if (name == "formats")
    app.add_option("FORMAT", options.formats, "Such as bf16, e5m4 or int4/block32");
  app.config_formatter(std::make_shared<ConfigFile>(name, own, all));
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
  for (const Field<Options>& field : own_fields) field.check_limits(options);
  require_unambiguous(options, "model", options.settings.model, "tiny");
  require_unambiguous(options, "tokenizer", options.settings.tokenizer, "bytes");
  return options;
}

}  // namespace guardbit::cli
