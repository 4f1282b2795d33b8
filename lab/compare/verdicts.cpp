// From the runs of a comparison to its table and its finding.

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <numbers>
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

// P(|T| < sqrt(n) tan(angle)) for Student's T with n degrees of freedom: a finite series.
double student_mass(int64_t n, double angle) {
  const double cos = std::cos(angle);
  double term = n % 2 == 0 ? 1 : cos, series = 0;
  for (int64_t power = n % 2; power <= n - 2; power += 2) {
    series += term;
    term *= cos * cos * double(power + 1) / double(power + 2);
  }
  series *= std::sin(angle);
  return n % 2 == 0 ? series : (angle + series) * 2 / std::numbers::pi;
}

// The half-width of the 95% interval for the mean of two values or more.
double margin_of(const std::vector<double>& x) {
  const int64_t n = std::ssize(x) - 1;
  double low = 0, high = std::numbers::pi / 2;
  for (int i = 0; i < 60; ++i) {
    const double middle = (low + high) / 2;
    (student_mass(n, middle) < 0.95 ? low : high) = middle;
  }
  return std::sqrt(double(n)) * std::tan(low) * deviation_of(x) / std::sqrt(double(x.size()));
}

void judge(ComparedRecipe& row, const std::vector<double>& differences) {
  if (differences.empty()) {
    row.verdict = "no baseline";
    return;
  }
  row.difference = mean_of(differences);
  // Where a seed changes nothing, as in a branch with --no-shuffle, its runs are one sample.
  if (deviation_of(differences) == 0) {
    row.verdict = *row.difference == 0 ? "identical" : "noise unknown";
    return;
  }
  row.margin = margin_of(differences);
  row.verdict = std::fabs(*row.difference) <= *row.margin ? "within seed noise"
                : *row.difference > 0                     ? "worse"
                                                          : "better";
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

std::vector<std::string> find(const Comparison& c, double seed_deviation) {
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

Comparison summarise(std::vector<ComparedRun> runs, size_t recipes, bool held_out) {
  Comparison c{.held_out = held_out, .runs = std::move(runs)};
  const auto loss_of = [&](size_t i) { return held_out ? c.runs[i].eval_loss : c.runs[i].loss; };
  double seed_deviation = 0;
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
      judge(row, differences);
    } else {
      row.verdict = "baseline";
      seed_deviation = deviation_of(losses);
    }
  }
  c.finding = find(c, seed_deviation);
  return c;
}

}  // namespace guardbit
