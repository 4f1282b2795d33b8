#pragma once

// When a recipe counts as a cure, and when a site counts as a cause.

#include "lab/diagnose/trials.h"

namespace guardbit::detail {

/// The first half of the batches choose a fix, and the others are kept back to confirm it.
class Judge {
 public:
  struct Rules {
    double tolerance = 0;
    /// After an overflow: a value within a factor of two of the limit fails too.
    bool needs_headroom = false;
    /// Optional: whether training under a recipe gets past the step on which a run failed.
    std::function<bool(const std::string&)> survives;
  };
  Judge(Trials& trials, Rules rules);

  /// On the batches that choose: the first outcome that fails, or else batch 0's.
  const Outcome& outcome(const std::string& recipe);
  /// That outcome's overflow, or the value that leaves too little headroom.
  std::optional<NonFinite> overflow(const std::string& recipe);
  /// At most 1 if it passes.
  double excess(const std::string& recipe) { return excess_of(outcome(recipe)); }

  /// Whether it also passes on the batches that were kept back, and survives training.
  bool confirms(const std::string& recipe);
  /// Lets a kept batch on which this recipe fails choose from now on. As a rule, another must
  /// stay kept back.
  bool learn_from(const std::string& recipe);
  int64_t kept_back() const { return std::ssize(kept_); }

  /// Whether widening a site, which turns `without` into `with`, removes this share of the squared
  /// error over all batches, and gains more than rounding luck does.
  bool gains(const std::string& without, const std::string& with, double share);
  /// The range of the errors when the recipe's roundings are reshuffled, over the largest.
  double measure_luck(const std::string& recipe);
  std::optional<double> luck() const { return luck_; }

 private:
  double excess_of(const Outcome& outcome) const;
  const Outcome& first_failure(const std::string& recipe, const std::vector<size_t>& batches);

  Trials& trials_;
  Rules rules_;
  std::vector<size_t> choosing_, kept_;
  std::optional<double> luck_;
};

}  // namespace guardbit::detail
