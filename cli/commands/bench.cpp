// The command bench.

#include "lab/bench/bench.h"

#include "cli/console.h"
#include "cli/options.h"
#include "cli/torch_peer.h"
#include "engine/error.h"
#include "engine/system.h"
#include "engine/text.h"
#include "lab/report/report.h"

namespace guardbit::cli {
namespace {

const std::vector<std::string> model_kinds{"train", "eval", "decode", "attention"};
const std::vector<std::string> usual_recipes{"fp32", "fp16-mixed", "bf16-mixed", "int8"};

Work product_for(const std::string& text, Seed seed) {
  Shape sizes;
  for (const std::string lower = lower_case(text);
       const std::string_view part : split(lower, 'x')) {
    const bool is_number = part.size() <= 9 && part.find_first_not_of("0123456789") == part.npos;
    sizes.push_back(is_number ? std::strtol(std::string(part).c_str(), nullptr, 10) : 0);
  }
  if (sizes.size() != 3 || std::ranges::count(sizes, 0) > 0) {
    refuse("--gemm \"{}\" is not MxNxK, three sizes from 1 to 999999999, such as 1024x1536x576.",
           text);
  }
  return product_work(sizes[0], sizes[1], sizes[2], seed);
}

// A flag that no work would obey is refused.
void check_flags(const Options& o, const std::vector<std::string>& kinds) {
  if (!o.has("gemm") && !o.has("model"))
    refuse("give --gemm MxNxK, a product to time, or --model, or both.");
  if (o.has("work") && !o.has("model")) refuse("--work needs --model.");
  if (o.keep_values && o.out.empty()) refuse("--keep-values needs --out.");
  if (o.has("patience") && o.peers.empty()) refuse("--patience needs --peer.");
  for (const std::string& kind : kinds) {
    if (std::ranges::count(model_kinds, kind) == 0)
      refuse("--work: \"{}\" is unknown. {}", kind, choices(kind, model_kinds));
  }
  for (const auto& [flag, users] : {std::pair{"lora-rank", "train"},
                                    {"past", "decode"},
                                    {"max-tokens", "decode"},
                                    {"batch", "train, eval, attention"},
                                    {"seq-len", "train, eval, attention"},
                                    {"data", "train, eval, decode"},
                                    {"tokenizer", "train, eval, decode"}}) {
    const auto obeys = [list = split(users, ',')](const std::string& kind) {
      return std::ranges::count(list, kind) > 0;
    };
    if (o.has(flag) && std::ranges::none_of(kinds, obeys))
      refuse("--{} would be ignored: it is for a --model whose --work is {}.", flag, users);
  }
  for (const fs::path& file : o.settings.data) {
    if (is_there(file) && !fs::is_regular_file(file))
      refuse("--data {} is no plain file, and each row of the table reads it.", file.string());
  }
}

Engine peer_for(const std::string& name) {
  // The Python package sets this to its own interpreter.
  const char* const chosen = std::getenv("GUARDBIT_PYTHON");
  const std::string python = chosen != nullptr ? chosen : "python3";
  // -P, so that no file of the current folder is imported in a library's place.
  if (name == "torch" || name == "torch-compile")
    return {name, {python, "-P", "-c", std::string(torch_peer), name}};
  if (!name.ends_with(".py") || !is_there(name))
    refuse("--peer \"{}\" is not torch, torch-compile, or a Python script that is there.", name);
  return {fs::path(name).stem(), {python, fs::absolute(name)}};
}

BenchRequest request_for(const Options& o) {
  std::vector<std::string> kinds = o.works;
  if (kinds.empty() && o.has("model")) kinds = {"train"};
  check_flags(o, kinds);
  set_up(o.settings);
  BenchRequest request{.settings = o.settings, .seconds = o.seconds, .patience = o.patience};
  for (const std::string& text : o.recipes.empty() ? usual_recipes : split_recipes(o.recipes))
    request.recipes.emplace_back(text);
  for (const std::string& text : o.products)
    request.works.push_back(product_for(text, o.settings.seed_for("values")));
  if (o.has("model")) {
    const ModelWorks asked{kinds, o.past, o.max_tokens.value_or(ModelWorks().new_tokens),
                           o.has("batch"), o.has("lora-rank")};
    std::ranges::move(model_works(o.settings, asked, request.recipes),
                      std::back_inserter(request.works));
  }
  std::vector<std::string> again{detail::program_path(), "bench", "--serve"};
  again.insert(again.end(), o.arguments.begin() + 1, o.arguments.end());
  request.engines = {{"guardbit", again}};
  for (const std::string& name : o.peers) request.engines.push_back(peer_for(name));
  return request;
}

std::string time_of(double seconds) {
  if (seconds >= 1) return fmt::format("{:.2f} s", seconds);
  return seconds >= 1e-3 ? fmt::format("{:.2f} ms", seconds * 1e3)
                         : fmt::format("{:.2f} us", seconds * 1e6);
}

void print_row(const BenchRow& row, const auto& line) {
  const std::optional<Timing>& t = row.timing;
  const auto rate = [&] {
    return row.tokens > 0 ? fmt::format("{:.0f} tokens/s", row.tokens / t->seconds)
                          : fmt::format("{:.1f} GFLOP/s", row.flops / t->seconds / 1e9);
  };
  std::string more = row.kl ? fmt::format("KL {:.2e}", *row.kl) : "";
  if (!row.note.empty()) more += (more.empty() ? "" : "; ") + row.note;
  line(row.recipe, row.engine, t ? time_of(t->seconds) : "-",
       t ? fmt::format("{:.0f}%", 100 * t->spread) : "-", t ? rate() : "-",
       row.share ? fmt::format("{:.0f}% {}", 100 * *row.share, row.limit) : "-",
       row.memory_bytes && row.floor_bytes
           ? fmt::format("{:.0f} + {:.0f}", double(*row.floor_bytes) / 1e6,
                         double(*row.memory_bytes - *row.floor_bytes) / 1e6)
           : "-",
       row.error ? fmt::format("{:.2e}", *row.error) : "-", more);
}

void print_table(const Benchmark& b) {
  size_t recipes = 6, engines = 6;
  for (const BenchRow& row : b.rows)
    recipes = std::max(recipes, row.recipe.size()), engines = std::max(engines, row.engine.size());
  const auto line = [&](auto&&... cells) {
    const std::string text =
        fmt::format("  {2:{0}}  {3:{1}}  {4:>10}  {5:>6}  {6:>16}  {7:>14}  {8:>18}  {9:>8}  {10}",
                    recipes, engines, cells...);
    fmt::print("{}\n", text.substr(0, text.find_last_not_of(' ') + 1));
  };
  fmt::print("{}", b.device);
  if (b.peak && b.bandwidth)
    fmt::print(": peak {:.0f} GFLOP/s, bandwidth {:.1f} GB/s", *b.peak / 1e9, *b.bandwidth / 1e9);
  for (const auto& [name, version] : b.versions) fmt::print("; {} {}", name, version);
  fmt::print("\n");
  for (std::string work; const BenchRow& row : b.rows) {
    if (std::exchange(work, row.work) != row.work) {
      fmt::print("\n{}\n", row.work);
      line("recipe", "engine", "time", "spread", "speed", "of the limit", "MB: floor + growth",
           "error", "");
    }
    print_row(row, line);
  }
}

}  // namespace

int bench_command(Options& o) {
  BenchRequest request = request_for(o);
  if (o.serve) return serve_bench(request), 0;

  std::optional<LockedFolder> folder;
  std::optional<OutputFolder> draft;
  Stopping stopping;
  stopping.listen();
  if (!o.out.empty()) {
    std::vector<fs::path> inputs = paths_of(o.settings);
    inputs.insert(inputs.end(), o.peers.begin(), o.peers.end());
    folder.emplace(o.out, benchmark_folder);
    check_output(o.out, benchmark_folder, {inputs, o.overwrite});
    if (o.keep_values) request.values = draft.emplace(o.out, benchmark_folder).path();
  }
  request.on_progress = [&](const std::string& status) {
    if (stopping.is_asked()) fail("stopped before the benchmark was done. Nothing was written.");
    show_status(status);
  };
  const Benchmark result = bench(request);
  clear_status();
  // First, so that a full disk does not lose what was measured.
  o.json ? print_result(result.json()) : print_table(result);
  if (folder) {
    folder->clear();
    write_file(o.out / "bench.json", result.json());
    write_file(o.out / "bench.csv", result.csv());
    write_bench_report(o.out / "report.html", result.json());
    if (draft) {
      fs::copy(draft->path(), o.out / "values", fs::copy_options::recursive);
    }
    flush_results();
    say(fmt::format("The report is {}", (o.out / "report.html").string()));
  }
  if (result.has_failed) fail("Guardbit could not do every row. Their notes say why.");
  return 0;
}

}  // namespace guardbit::cli
