#include "lab/diagnose/trials.h"

#include <numeric>

namespace guardbit::detail {

const Outcome& Trials::first_over(const std::string& recipe, const std::vector<size_t>& batches,
                                  double tolerance) {
  std::function<Outcome(const Trial&)> run_one;
  for (const size_t batch : batches) {
    std::map<std::string, Outcome>& known = outcomes_[batch];
    if (!known.contains(recipe)) {
      if (!run_one) run_one = subject.load(recipe);
      known.emplace(recipe, run_one({batch}));
    }
    // Under an infinite tolerance an overflow's excess is NaN, and so no batch is over.
    if (known[recipe].excess(tolerance) > 1) return known[recipe];
  }
  return outcomes_[batches[0]][recipe];
}

std::vector<Outcome> Trials::run_all(const std::string& recipe) {
  std::vector<size_t> all(outcomes_.size());
  std::iota(all.begin(), all.end(), 0);
  first_over(recipe, all, INFINITY);
  std::vector<Outcome> found;
  found.reserve(all.size());
  for (const auto& known : outcomes_) found.push_back(known.at(recipe));
  return found;
}

Examination Trials::examine(const std::string& recipe) {
  const LossScaling scaling = Recipe(recipe).loss_scaling();
  Examination seen =
      subject.examine(recipe, scaling.dynamic ? run(recipe).loss_scale : scaling.initial);
  outcomes_[0][recipe] = seen.outcome;
  return seen;
}

double Trials::reshuffled_error(const std::string& recipe, int draw) {
  const Outcome& plain = run(recipe);
  return subject.load(recipe)({0, plain.loss_scale, uint64_t(draw + 1), plain.error}).error;
}

std::pair<double, double> Trials::bias_and_noise(const std::string& recipe, double loss_scale) {
  const auto run_one = subject.load(recipe);
  Sketch sum;
  double draws = 0, squares = 0;
  for (int64_t draw = 1; draw <= std::clamp<int64_t>(subject.affordable_passes / 8, 4, 16);
       ++draw) {
    const Outcome outcome = run_one({0, loss_scale, uint64_t(draw)});
    if (outcome.first_nonfinite) continue;
    sum.add(outcome.deviation);
    squares += outcome.deviation.squared_norm();
    ++draws;
  }
  const double norm = subject.first.gradient_norm;
  if (draws < 2 || norm == 0) return {NAN, NAN};
  // The mean of n draws still holds 1/n of their variance.
  const double mean = sum.squared_norm() / (draws * draws);
  const double variance = std::max(0.0, (squares - draws * mean) / (draws - 1));
  return {std::sqrt(std::max(0.0, mean - variance / draws)) / norm, std::sqrt(variance) / norm};
}

}  // namespace guardbit::detail
