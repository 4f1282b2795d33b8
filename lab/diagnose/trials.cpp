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

// One early module rounds at random, which changes how nearly every later value is rounded. Its
// format is its own, or one that is coarse enough to add a thousandth of the recipe's error.
double Trials::reshuffled_error(const std::string& recipe, int draw) {
  const Outcome& plain = run(recipe);
  const std::string& path = subject.first_to_round;
  const Format own = Recipe(recipe).at(path).compute;
  const int bits = -std::ilogb(std::clamp(1e-3 * plain.error, 0x1p-22, 0x1p-4));
  const std::string format =
      own.grid.fraction_bits <= bits ? std::string(own.name) : fmt::format("e8m{}", bits);
  const std::string nudged =
      fmt::format("{},{}{}compute={}/stochastic", recipe, path, path.empty() ? "" : ":", format);
  return subject.load(nudged)({0, plain.loss_scale, uint64_t(draw + 1)}).error;
}

}  // namespace guardbit::detail
