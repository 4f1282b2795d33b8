#pragma once

// All that the search for a fix knows of a model: plain data and callbacks, so that the model need
// not run on this engine.

#include <set>

#include "lab/diagnose/diagnose.h"

namespace guardbit::detail {

/// Thrown when the user has asked to stop.
struct Stopped {};

struct Outcome {
  std::optional<NonFinite> first_nonfinite;
  /// The first value of the forward pass that is within a factor of two of overflowing.
  std::optional<NonFinite> near_limit;
  double loss = NAN, loss_scale = 1;
  /// Of the whole gradient, and of the median tensor's.
  double error = INFINITY, typical_error = INFINITY;
  /// The share of discrete choices that would have differed from the reference's, if there are any.
  std::optional<double> flipped;

  /// At most 1 if the gradient is healthy. One huge tensor can hide the loss of all the others from
  /// the norm, though Adam weighs them alike, so the median has a limit too.
  double excess(double tolerance) const {
    return std::max(error / tolerance, typical_error / typical_tolerance(tolerance));
  }
  static double typical_tolerance(double tolerance) { return std::max(0.25, 1.5 * tolerance); }
};

/// An outcome with all that can be seen of the way there.
struct Examination {
  Outcome outcome;
  std::vector<OpError> map;
  /// The error that comes from rounding to `reduce` and summing in `grads`.
  double reduction_error = 0;
  std::vector<TensorStats> tensors;
};

/// A module, with those inside it.
struct Node {
  std::string path;
  Reach reach = Reach::always;
  /// The roles that act in this module itself, beside `compute` and `residual`, which act in all.
  /// Each has the reach of the tensor or product that it acts on.
  std::set<std::pair<std::string, Reach>> roles;
  /// Whether it runs ops of its own, other than views and residual sums.
  bool computes = false;
  /// The elements of its own parameters.
  int64_t parameters = 0;
  /// The path of another module whose parameter it reads, as a tied head does.
  std::optional<std::string> borrows_from;
  std::vector<Node> children;

  /// This and all inside it, parents first.
  std::vector<const Node*> all() const {
    std::vector<const Node*> found{this};
    for (const Node& child : children) std::ranges::copy(child.all(), std::back_inserter(found));
    return found;
  }
};

/// One run of a recipe on one batch.
struct Trial {
  size_t batch = 0;
  /// By default the recipe's, lowered as training would lower a dynamic one.
  std::optional<double> loss_scale;
  /// Unless it is 0, stochastic roundings draw other numbers.
  uint64_t rounding_seed = 0;
};

struct Subject {
  Node model;
  /// The paths of the sites, if there are better ones than `sites_of` would find.
  std::vector<std::string> sites;
  /// The module that first rounds to `compute`. Nearly every later value depends on it.
  std::string first_to_round;
  size_t batches = 1;
  /// In the reference run, and without a loss scale. 0 if there is no backward pass.
  double largest_gradient = 0;

  /// Loads the model under a recipe, for as long as the function that it returns lives.
  std::function<std::function<Outcome(const Trial&)>(const std::string& recipe)> load;
  /// Runs batch 0, and measures the error that each op adds.
  std::function<Examination(const std::string& recipe, double loss_scale)> examine;
  /// What a rank would hold under a recipe.
  std::function<double(const std::string& recipe)> bytes;

  /// Forward and backward passes: those that the callbacks have run, and those that are affordable.
  int64_t passes = 0, affordable_passes = 0;
  /// What the passes that follow are for, to tell the user.
  std::string purpose;
};

}  // namespace guardbit::detail
