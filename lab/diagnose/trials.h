#pragma once

#include "lab/diagnose/subject.h"

namespace guardbit::detail {

/// Runs recipes on a subject's batches, each only once on a batch. Batch 0 is the one examined.
class Trials {
 public:
  explicit Trials(Subject& subject) : subject(subject), outcomes_(subject.batches) {}

  const Outcome& run(const std::string& recipe) { return first_over(recipe, {0}, INFINITY); }
  /// Runs these batches until one has an excess over 1 at this tolerance. Returns that outcome, or
  /// else the first.
  const Outcome& first_over(const std::string& recipe, const std::vector<size_t>& batches,
                            double tolerance);
  /// On every batch.
  std::vector<Outcome> run_all(const std::string& recipe);
  Examination examine(const std::string& recipe);
  /// The error on batch 0 if the roundings all fall anew, in the way numbered `draw`.
  double reshuffled_error(const std::string& recipe, int draw);
  /// The norms of the error's mean and of its spread, over seeds, relative to the gradient's.
  std::pair<double, double> bias_and_noise(const std::string& recipe, double loss_scale);
  void swap_with_first(size_t batch) {
    subject.swap_with_first(batch);
    outcomes_[batch] = std::exchange(outcomes_[0], {});
  }

  /// Whether the work so far leaves room for trials that can only shorten a fix.
  bool can_afford_more() const { return subject.passes < subject.affordable_passes; }

  Subject& subject;

 private:
  std::vector<std::map<std::string, Outcome>> outcomes_;
};

}  // namespace guardbit::detail
