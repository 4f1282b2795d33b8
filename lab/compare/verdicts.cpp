// From the runs of a comparison to its table and its finding.

#include <fmt/ranges.h>

#include <algorithm>
#include <boost/math/distributions/students_t.hpp>
#include <cmath>
#include <map>
#include <numeric>

#include "lab/compare/compare.h"

namespace guardbit {
namespace {

double mean_of(const std::vector<double>& x) {
  return std::accumulate(x.begin(), x.end(), 0.0) / double(x.size());
}

// The sample's standard deviation. Equal values give exactly 0, though their mean is rounded.
double deviation_of(const std::vector<double>& x) {
  if (std::equal(x.begin() + 1, x.end(), x.begin())) return 0;
  const double mean = mean_of(x);
  double squares = 0;
  for (const double value : x) squares += (value - mean) * (value - mean);
  return std::sqrt(squares / double(x.size() - 1));
}

// The chance, in a comparison of equal recipes, that any of them is called different.
constexpr double false_alarms = 0.05;

// Student's test of one recipe's differences from the first, at one rate.
struct Test {
  ComparedRecipe* row;
  boost::math::students_t distribution;
  double standard_error;

  double p_value() const {
    return 2 * cdf(complement(distribution, std::fabs(*row->difference) / standard_error));
  }
};

// Gives the verdict at once where there is no noise to test against.
std::optional<Test> test_of(ComparedRecipe& row, const std::vector<double>& differences) {
  if (differences.empty()) {
    row.verdict = "no baseline";
    return {};
  }
  row.difference = mean_of(differences);
  // Where a seed changes nothing, as in a branch with --no-shuffle, its runs are one sample.
  if (deviation_of(differences) == 0) {
    row.verdict = *row.difference == 0 ? "identical" : "noise unknown";
    return {};
  }
  const auto count = double(differences.size());
  return Test{&row, {count - 1}, deviation_of(differences) / std::sqrt(count)};
}

// Holm's method. The clearest difference is tested at 5% over the number of tests, the next over
// one fewer, and so on until one fails. Each interval has the level at which its test was decided,
// so it leaves out zero exactly when the difference counts.
void judge(std::vector<Test> tests, std::optional<double> of_no_interest) {
  std::stable_sort(tests.begin(), tests.end(),
                   [](const Test& a, const Test& b) { return a.p_value() < b.p_value(); });
  auto left = double(tests.size()), undecided = left;
  double adjusted = 0;
  for (const Test& test : tests) {
    ComparedRecipe& row = *test.row;
    row.p_value = adjusted = std::clamp(left-- * test.p_value(), adjusted, 1.0);
    row.margin =
        test.standard_error * quantile(complement(test.distribution, false_alarms / undecided / 2));
    const bool differs = adjusted < false_alarms;
    if (differs) --undecided;
    row.verdict = !differs ? "within seed noise" : *row.difference > 0 ? "worse" : "better";
    if (std::fabs(*row.difference) + *row.margin < of_no_interest) row.verdict = "equivalent";
  }
}

using Recipes = std::vector<ComparedRecipe>;
using Sentences = std::vector<std::string>;

// Marks each recipe's lowest loss. Of equal ones, it takes that at the lowest rate.
void mark_best_rates(Recipes& rows, size_t recipes) {
  for (size_t r = 0; r < recipes; ++r) {
    ComparedRecipe* best = nullptr;
    for (size_t i = r; i < rows.size(); i += recipes) {
      if (rows[i].loss && (best == nullptr || rows[i].loss < best->loss)) best = &rows[i];
    }
    if (best != nullptr) best->is_best_lr = true;
  }
}

// For each recipe that has rows which pass the test: those rows.
std::vector<Recipes> rows_where(const Comparison& c, size_t recipes, const auto& passes) {
  std::vector<Recipes> found(recipes);
  for (size_t i = 0; i < c.recipes.size(); ++i) {
    if (passes(c.recipes[i])) found[i % recipes].push_back(c.recipes[i]);
  }
  std::erase_if(found, [](const Recipes& rows) { return rows.empty(); });
  return found;
}

// " at rate 0.01" for these rows of one recipe, or nothing if there is no sweep.
std::string at_rates(const Comparison& c, size_t recipes, const Recipes& rows) {
  if (!c.is_sweep()) return "";
  if (rows.size() * recipes == c.recipes.size()) return " at every rate";
  std::vector<double> rates;
  for (const ComparedRecipe& row : rows) rates.push_back(row.lr);
  if (rates.size() == 1) return fmt::format(" at rate {}", rates[0]);
  return fmt::format(" at rates {} and {}", fmt::join(rates.begin(), rates.end() - 1, ", "),
                     rates.back());
}

// Recipes of which the same can be said.
struct Alike {
  std::string said;
  std::vector<std::string> recipes;

  // Recipes have commas of their own, so a list of them has none.
  std::string names() const { return fmt::to_string(fmt::join(recipes, " and ")); }
};

std::vector<Alike> alike(const std::vector<Recipes>& by_recipe, const auto& say) {
  std::vector<Alike> groups;
  for (const Recipes& rows : by_recipe) {
    const std::string said = say(rows);
    auto group = std::ranges::find(groups, said, &Alike::said);
    if (group == groups.end()) group = groups.insert(group, {said});
    group->recipes.push_back(rows[0].recipe);
  }
  return groups;
}

// A best rate is picked by the very losses that a test would use, so it gets no verdict.
Sentences best_rates(const Comparison& c, size_t recipes, std::string_view loss) {
  const std::vector<Recipes> best =
      rows_where(c, recipes, std::mem_fn(&ComparedRecipe::is_best_lr));
  if (!c.is_sweep() || best.empty()) return {};
  const auto names = [&](const Alike& group) {
    return recipes > 2 && group.recipes.size() == recipes ? "every recipe" : group.names();
  };
  Sentences parts;
  for (const Alike& group : alike(best, [](const Recipes& r) { return fmt::to_string(r[0].lr); })) {
    parts.push_back(fmt::format("{} for {}", group.said, names(group)));
  }
  Sentences lines{fmt::format("The rate with the lowest {} is {}.", loss, fmt::join(parts, "; "))};
  const auto end_of = [&](const Recipes& r) {
    return r[0].lr == c.recipes.front().lr  ? "lower"
           : r[0].lr == c.recipes.back().lr ? "higher"
                                            : "";
  };
  for (const Alike& group : alike(best, end_of)) {
    if (group.said.empty()) continue;
    lines.push_back(fmt::format("A {} rate than any in this sweep may be better still for {}.",
                                group.said, names(group)));
  }
  return lines;
}

// A sentence for each way in which a recipe stands out, the largest gap first.
Sentences gaps(const Comparison& c, size_t recipes, int64_t seeds, std::string_view loss) {
  const auto gap = [](const ComparedRecipe& row) {
    return row.diverged_runs > 0 ? HUGE_VAL : std::fabs(row.difference.value_or(0));
  };
  const auto verb = [](const ComparedRecipe& row) {
    return row.difference > 0 ? "trails" : "leads";
  };
  std::multimap<double, std::string, std::greater<>> ranked;
  const auto add = [&](const Recipes& rows) {
    const ComparedRecipe& row = *std::ranges::max_element(rows, {}, gap);
    const std::string at = at_rates(c, recipes, rows);
    if (row.diverged_runs > 0) {
      int64_t diverged = 0;
      for (const ComparedRecipe& each : rows) diverged += each.diverged_runs;
      const std::string share =
          rows.size() == 1 ? fmt::format(" with {} of {} seeds", diverged, seeds)
                           : fmt::format(", in {} of {} runs", diverged, seeds * std::ssize(rows));
      ranked.emplace(gap(row),
                     fmt::format("{} diverged{}{}.", row.recipe, at, seeds > 1 ? share : ""));
      return;
    }
    ranked.emplace(gap(row),
                   fmt::format("{} {} {} by {}{:.3g}{} in {}{}{}.", row.recipe, verb(row),
                               c.recipes[0].recipe, rows.size() > 1 ? "up to " : "", gap(row),
                               row.margin ? fmt::format(" ± {:.2g}", *row.margin) : "", loss, at,
                               row.margin ? "" : ", which may be noise"));
  };
  for (const std::string_view verdict : {"diverged", "worse", "better", "noise unknown"}) {
    for (const std::string_view way : {"trails", "leads"}) {
      const auto is_so = [&](auto& row) { return row.verdict == verdict && verb(row) == way; };
      std::ranges::for_each(rows_where(c, recipes, is_so), add);
    }
  }
  Sentences lines;
  for (const auto& [size, line] : ranked) lines.push_back(line);
  return lines;
}

// `seed_deviation` is that of the first recipe at its best rate.
Sentences find(const Comparison& c, size_t recipes, std::optional<double> seed_deviation,
               std::optional<double> margin) {
  const std::string& first = c.recipes[0].recipe;
  const int64_t seeds = std::ssize(c.runs) / std::ssize(c.recipes);
  const char* loss = c.held_out ? "held-out loss" : "training loss";
  Sentences lines = best_rates(c, recipes, loss);
  std::ranges::copy(gaps(c, recipes, seeds, loss), std::back_inserter(lines));

  const auto add = [&](std::string_view verdict, const char* one, const char* many,
                       const std::string& rest) {
    const auto found = rows_where(c, recipes, [&](auto& row) { return row.verdict == verdict; });
    for (const Alike& group :
         alike(found, [&](auto& rows) { return at_rates(c, recipes, rows); })) {
      lines.push_back(fmt::format("{} {} {}{}.", group.names(),
                                  group.recipes.size() == 1 ? one : many, rest, group.said));
    }
  };
  add("equivalent", "is", "are",
      fmt::format("equivalent to {}, to within {:g} in {}", first, margin.value_or(0), loss));
  add("within seed noise", "is", "are", "within seed noise of " + first);
  add("identical", "gives", "give", fmt::format("exactly the {} of {}", loss, first));

  if (seeds == 1) {
    lines.emplace_back("One seed cannot tell a difference from noise: add --seeds 3.");
  } else if (seed_deviation > 0) {
    lines.push_back(fmt::format(
        "For scale, the seed alone moves the loss of {}{} by {:.2g} (standard deviation).", first,
        c.is_sweep() ? " at its best rate" : "", *seed_deviation));
  } else if (seed_deviation) {
    lines.emplace_back("The seed changes nothing in these runs, so they cannot measure noise.");
  }
  if (!c.held_out) {
    lines.emplace_back(
        "With no --eval-data, a run's loss is its training loss over the last tenth of its steps.");
  }
  return lines;
}

}  // namespace

Comparison summarise(std::vector<ComparedRun> runs, size_t recipes, bool held_out,
                     std::optional<double> margin) {
  Comparison c{.held_out = held_out, .runs = std::move(runs)};
  const auto loss_of = [&](size_t i) { return held_out ? c.runs[i].eval_loss : c.runs[i].loss; };
  // The rates rise through a seed's runs, and start again with the next seed.
  size_t rows = recipes;
  while (rows < c.runs.size() && c.runs[rows].lr > c.runs[rows - 1].lr) rows += recipes;
  std::vector<double> deviations(rows);
  std::vector<Test> tests;
  c.recipes.reserve(rows);  // The tests point to the rows.
  for (size_t place = 0; place < rows; ++place) {
    const size_t r = place % recipes;
    const ComparedRun& run = c.runs[place];
    ComparedRecipe& row = c.recipes.emplace_back(
        ComparedRecipe{.recipe = run.recipe, .lr = run.lr, .bits = run.bits});
    std::vector<double> losses, differences, speeds, skips;
    for (size_t i = place; i < c.runs.size(); i += rows) {
      skips.push_back(double(c.runs[i].skipped_steps));
      if (!loss_of(i)) {
        ++row.diverged_runs;
        continue;
      }
      losses.push_back(*loss_of(i));
      if (loss_of(i - r)) differences.push_back(*loss_of(i) - *loss_of(i - r));
      // A run that was resumed at its last step has no speed.
      if (c.runs[i].tokens_per_second > 0) speeds.push_back(c.runs[i].tokens_per_second);
      row.peak_memory_bytes = std::max(row.peak_memory_bytes, c.runs[i].peak_memory_bytes);
    }
    row.skipped_steps = mean_of(skips);
    if (!speeds.empty()) row.tokens_per_second = mean_of(speeds);
    // A mean over the runs that survived would flatter the recipe.
    if (row.diverged_runs > 0) {
      row.verdict = "diverged";
      continue;
    }
    row.loss = mean_of(losses);
    if (r > 0) {
      if (const std::optional<Test> test = test_of(row, differences)) tests.push_back(*test);
    } else {
      row.verdict = "baseline";
      deviations[place] = deviation_of(losses);
    }
  }
  judge(std::move(tests), margin);
  mark_best_rates(c.recipes, recipes);
  std::optional<double> seed_deviation;
  for (size_t place = 0; place < rows; place += recipes) {
    if (c.recipes[place].is_best_lr) seed_deviation = deviations[place];
  }
  c.finding = find(c, recipes, seed_deviation, margin);
  return c;
}

}  // namespace guardbit
