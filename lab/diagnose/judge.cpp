#include "lab/diagnose/judge.h"

#include <algorithm>

namespace guardbit::detail {
namespace {

constexpr int reshuffles = 3;

}  // namespace

Judge::Judge(Trials& trials, Rules rules) : trials_(trials), rules_(std::move(rules)) {
  for (size_t i = 0; i < trials.subject.batches; ++i) {
    (i == 0 || i < trials.subject.batches / 2 ? choosing_ : kept_).push_back(i);
  }
}

double Judge::excess_of(const Outcome& outcome) const {
  return rules_.needs_headroom && outcome.near_limit ? INFINITY : outcome.excess(rules_.tolerance);
}

const Outcome& Judge::first_failure(const std::string& recipe, const std::vector<size_t>& batches) {
  const Outcome& found = trials_.first_over(recipe, batches, rules_.tolerance);
  if (excess_of(found) > 1) return found;
  // All have been run by now, and only a lack of headroom can still fail one.
  for (const size_t batch : batches) {
    const Outcome& next = trials_.first_over(recipe, {batch}, rules_.tolerance);
    if (excess_of(next) > 1) return next;
  }
  return found;
}

const Outcome& Judge::outcome(const std::string& recipe) {
  return first_failure(recipe, choosing_);
}

std::optional<NonFinite> Judge::overflow(const std::string& recipe) {
  const Outcome& found = outcome(recipe);
  return found.first_nonfinite || !rules_.needs_headroom ? found.first_nonfinite : found.near_limit;
}

bool Judge::confirms(const std::string& recipe) {
  return excess(recipe) <= 1 && (kept_.empty() || excess_of(first_failure(recipe, kept_)) <= 1) &&
         (!rules_.survives || rules_.survives(recipe));
}

bool Judge::learn_from(const std::string& recipe) {
  // An unconfirmed cure is of more use than all of a PyTorch model in fp32.
  if (kept_.size() < 2 && !trials_.subject.is_external) return false;
  const auto failing = std::find_if(kept_.begin(), kept_.end(), [&](size_t batch) {
    return excess_of(first_failure(recipe, {batch})) > 1;
  });
  if (failing == kept_.end()) return false;
  choosing_.push_back(*failing);
  kept_.erase(failing);
  return true;
}

bool Judge::gains(const std::string& without, const std::string& with, double share) {
  const auto squares = [&](const std::string& recipe) {
    double sum = 0;
    for (const Outcome& o : trials_.run_all(recipe)) sum += excess_of(o) * excess_of(o);
    return sum;
  };
  const double left = squares(with) / squares(without);
  // Reshuffled roundings do not change an error tenfold, so such a gain needs no more passes.
  if (left < 0.01) return true;
  return left <= 1 - share && 1 - std::sqrt(left) > measure_luck(without);
}

double Judge::measure_luck(const std::string& recipe) {
  if (luck_) return *luck_;
  double least = trials_.run(recipe).error, most = least;
  if (!(least > 0 && std::isfinite(least))) return 0;
  trials_.subject.purpose = "the same recipe with its roundings reshuffled";
  for (int draw = 0; draw < reshuffles; ++draw) {
    const double error = trials_.reshuffled_error(recipe, draw);
    if (!std::isfinite(error)) continue;
    least = std::min(least, error);
    most = std::max(most, error);
  }
  return *(luck_ = 1 - least / most);
}

}  // namespace guardbit::detail
