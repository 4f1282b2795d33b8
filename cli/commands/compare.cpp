// The command compare.

#include "lab/compare/compare.h"

#include <cmath>
#include <set>

#include "cli/console.h"
#include "cli/options.h"
#include "engine/error.h"
#include "engine/text.h"

namespace guardbit::cli {
namespace {

// Both numbers end at the margin's second digit.
std::string interval(const ComparedRecipe& row) {
  if (!row.difference) return "-";
  if (!row.margin) return fmt::format("{:+.3g}", *row.difference);
  const int places = std::max(0, 1 - int(std::floor(std::log10(*row.margin))));
  if (places > 6) return fmt::format("{:+.1e} ± {:.1e}", *row.difference, *row.margin);
  return fmt::format("{0:+.{2}f} ± {1:.{2}f}", *row.difference, *row.margin, places);
}

void print_table(const Comparison& c) {
  size_t width = 6;
  for (const ComparedRecipe& row : c.recipes) width = std::max(width, row.recipe.size());
  const auto line = [&](const std::string& rate, auto&&... cells) {
    if (c.is_sweep()) fmt::print("{:<10}  ", rate);
    fmt::print("{1:{0}}  {2:>13}  {3:>22}  {4:>8}  {5:>8}  {6:>7}  {7}\n", width, cells...);
  };
  fmt::print("{}\n\n", c.finding[0]);
  line("lr", "recipe", c.held_out ? "held-out loss" : "training loss", "difference (95%)",
       "tokens/s", "memory", "skipped", "verdict");
  for (const ComparedRecipe& row : c.recipes) {
    const bool timed = row.tokens_per_second > 0;
    const char* mark = c.is_sweep() && row.is_best_lr ? "* " : "";
    line(fmt::to_string(row.lr), row.recipe,
         row.loss ? fmt::format("{}{:.4f}", mark, *row.loss) : "-", interval(row),
         timed ? fmt::format("{:.0f}", row.tokens_per_second) : "-",
         timed ? byte_size(double(row.peak_memory_bytes)) : "-",
         fmt::format("{:g}", std::round(10 * row.skipped_steps) / 10), row.verdict);
  }
  fmt::print("{}\n", c.is_sweep() ? "* at the recipe's best rate\n" : "");
  for (size_t i = 1; i < c.finding.size(); ++i) fmt::print("{}\n", c.finding[i]);
  fmt::print("\nThe report is {}\n", (c.folder / "report.html").string());
}

}  // namespace

int compare_command(Options& o) {
  if (o.out.empty() && o.resume) refuse("--resume needs the --out of the comparison to carry on.");
  CompareRequest request{o, split_recipes(o.recipes), o.seeds, o.margin, o.rates};
  if (o.has("no-weights")) request.no_weights = o.no_weights;
  const Settings asked = settings_of(request);
  const std::optional<Worker> worker = join_or_launch(o, asked);
  if (!worker) return 0;
  const DefaultFolder folder(o.out, *worker);
  request.train.out = o.out;
  if (worker->mesh.leads()) show_rows(o, asked, Purpose::training);

  std::string name;
  int64_t steps = 0;
  std::set<std::string> said;
  const auto say_once = [&](const std::string& text) {
    if (said.insert(text).second) say(text);
  };
  CompareCallbacks callbacks;
  Stopping stopping;
  callbacks.train.should_stop = [&] { return stopping.is_asked(); };
  callbacks.on_begin = [&](const ComparedRun& run, int64_t number, int64_t count) {
    stopping.listen();
    name =
        fmt::format("run {}/{}  {}, lr {}, seed {}", number, count, run.recipe, run.lr, run.seed);
  };
  callbacks.train.on_start = [&](const Settings& s, const Plan& plan, const Progress&) {
    steps = *s.steps;
    for (const std::string& warning : plan.warnings) {
      say_once(fmt::format("Note on {}: {}", s.precision, warning));
    }
  };
  callbacks.train.on_note = say_once;
  callbacks.train.on_step = [&](const StepRecord& r) {
    show_status(fmt::format("{}  step {}/{}  loss {:.4f}", name, r.step, steps, r.loss));
  };
  callbacks.on_end = [&](const ComparedRun& run) {
    say(run.failure.empty()
            ? fmt::format("{}  loss {:.4f}", name, run.eval_loss.value_or(*run.loss))
            : fmt::format("{}  diverged at {}", name, run.failure));
  };
  const Comparison comparison = compare(request, callbacks, *worker);
  if (!gives_result(*worker)) return 0;
  clear_status();
  if (!comparison.runs.empty()) o.json ? print_result(comparison.json()) : print_table(comparison);
  if (comparison.is_stopped) {
    std::fflush(stdout);
    fail("{} All work so far is saved. To go on: {}", lower_case(comparison.finding[0]),
         how_to_resume(o, "compare"));
  }
  return 0;
}

}  // namespace guardbit::cli
