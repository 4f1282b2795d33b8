// From the runs of a comparison to its table and its finding.

#include <fmt/ranges.h>

#include <algorithm>
#include <boost/math/distributions/students_t.hpp>
#include <cmath>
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

// Student's test of one recipe's differences from the first.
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

// Recipes have commas of their own, so a list of them has none.
std::string named(const Comparison& c, std::string_view verdict, const char* one,
                  const char* many) {
  std::vector<std::string> names;
  for (const ComparedRecipe& row : c.recipes) {
    if (row.verdict == verdict) names.push_back(row.recipe);
  }
  if (names.empty()) return {};
  return fmt::format("{} {}", fmt::join(names, " and "), names.size() == 1 ? one : many);
}

std::vector<std::string> find(const Comparison& c, double seed_deviation,
                              std::optional<double> margin) {
  const std::string& first = c.recipes[0].recipe;
  const int64_t seeds = std::ssize(c.runs) / std::ssize(c.recipes);
  const char* loss = c.held_out ? "held-out loss" : "training loss";
  std::vector<std::string> lines;

  std::vector<ComparedRecipe> rows = c.recipes;
  const auto gap = [](const ComparedRecipe& row) {
    return row.diverged_runs > 0 ? HUGE_VAL : std::fabs(row.difference.value_or(0));
  };
  std::stable_sort(rows.begin(), rows.end(), [&](auto& a, auto& b) { return gap(a) > gap(b); });
  for (const ComparedRecipe& row : rows) {
    const char* verb = row.difference > 0 ? "trails" : "leads";
    if (row.diverged_runs > 0) {
      lines.push_back(seeds == 1 ? row.recipe + " diverged."
                                 : fmt::format("{} diverged with {} of {} seeds.", row.recipe,
                                               row.diverged_runs, seeds));
    } else if (row.verdict == "worse" || row.verdict == "better") {
      lines.push_back(fmt::format("{} {} {} by {:.3g} ± {:.2g} in {}.", row.recipe, verb, first,
                                  gap(row), *row.margin, loss));
    } else if (row.verdict == "noise unknown") {
      lines.push_back(fmt::format("{} {} {} by {:.3g} in {}, which may be noise.", row.recipe, verb,
                                  first, gap(row), loss));
    }
  }
  if (const std::string who = named(c, "equivalent", "is", "are"); !who.empty()) {
    lines.push_back(
        fmt::format("{} equivalent to {}, to within {:g} in {}.", who, first, *margin, loss));
  }
  if (const std::string who = named(c, "within seed noise", "is", "are"); !who.empty()) {
    lines.push_back(fmt::format("{} within seed noise of {}.", who, first));
  }
  if (const std::string who = named(c, "identical", "gives", "give"); !who.empty()) {
    lines.push_back(fmt::format("{} exactly the {} of {}.", who, loss, first));
  }

  if (seeds == 1) {
    lines.emplace_back("One seed cannot tell a difference from noise: add --seeds 3.");
  } else if (seed_deviation > 0) {
    lines.push_back(fmt::format(
        "For scale, the seed alone moves the loss of {} by {:.2g} (standard deviation).", first,
        seed_deviation));
  } else if (c.recipes[0].loss) {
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
  double seed_deviation = 0;
  std::vector<Test> tests;
  c.recipes.reserve(recipes);  // The tests point to the rows.
  for (size_t r = 0; r < recipes; ++r) {
    ComparedRecipe& row = c.recipes.emplace_back(ComparedRecipe{c.runs[r].recipe});
    std::vector<double> losses, differences, speeds, skips;
    for (size_t i = r; i < c.runs.size(); i += recipes) {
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
      seed_deviation = deviation_of(losses);
    }
  }
  judge(std::move(tests), margin);
  c.finding = find(c, seed_deviation, margin);
  return c;
}

}  // namespace guardbit
