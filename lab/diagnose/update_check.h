#pragma once

// The optimizer's part in a diagnosis: do the steps that its rule asks for reach the weights?

#include "lab/diagnose/subject.h"

namespace guardbit::detail {

/// Of a parameter and its gradient, which has a loss scale in it. Each tensor gets its share of a
/// model with this many trained `elements`, so that it counts as it does in the whole model.
Sample sample_of(const Parameter& p, const Tensor& gradient, double loss_scale, double elements);

/// Takes a few steps on a sample of each trained tensor, at the run's peak learning rate and with
/// the reference's gradient each time.
class UpdateTrials {
 public:
  UpdateTrials(const Subject& subject, const Settings& settings);

  struct Result : UpdateCheck {
    /// Like `error`, but of the stored weights alone, and with the noise of stochastic rounding.
    double stored_error = 0;
  };
  Result run(const Recipe& recipe) const;
  /// The entries to try for the role that the rule rounds to inside its step. The first is empty.
  std::vector<std::string> inner_cures(const Recipe& recipe) const;
  /// Those in use: the chosen one, and then AdamW if that leaves it any parameter.
  const std::vector<OptimizerRule>& rules() const { return rules_; }

 private:
  struct Movement {
    std::vector<double> stored, whole;
    std::vector<bool> stochastic;
    /// For each element: its rule's place in `rules`.
    std::vector<uint8_t> rule;
    double erased = 0;
  };
  Movement simulate(const Recipe& recipe) const;
  Result judge(const Movement& found, size_t rule) const;

  const Node& model_;
  OptimizerOptions options_;
  std::vector<OptimizerRule> rules_;
  std::vector<Sample> samples_;
  std::vector<double> truth_;
  // The error that the rule's inner roundings make under any preset but fp64.
  double usual_error_ = 0;
};

}  // namespace guardbit::detail
