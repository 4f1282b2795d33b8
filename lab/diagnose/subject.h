#pragma once

// All that the search for a fix knows of a model: plain data and callbacks, so that the model need
// not run on this engine.

#include <set>

#include "lab/diagnose/diagnose.h"
#include "lab/telemetry/measure.h"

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
  /// For batch 0 under a `rounding_seed`: the whole gradient less the reference's.
  Sketch deviation;

  /// Sets both errors, from each tensor's.
  void measure(const std::vector<Difference>& tensors);
  /// The same from tensors with the loss scale in them, and sketches of the reference's.
  void compare(const Tensors& found, const std::vector<Sketch>& truth, bool keeps_deviation);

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
  /// The roles that act in this module itself, beside `compute`, which acts in all.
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
  /// Whether to disturb an early value, which changes how nearly every later one is rounded. This
  /// is the recipe's error without that.
  std::optional<double> reshuffles;
};

/// Runs passes until the loss scale is one that training would keep.
Outcome settle(LossScaler scaler, const std::function<Outcome(double loss_scale)>& pass);

/// Some elements of a trained tensor and of its gradient, in fp64.
struct Sample {
  std::string module, name;
  Reach reach = Reach::none;
  std::vector<double> weights, gradient;
  /// That of the whole tensor.
  Shape shape;
};

/// The batch that is examined, under the reference.
struct Examined {
  int64_t step = 0, rows = 0, tokens = 0;
  Outcome reference;
  /// Without the loss scale, like the samples.
  double gradient_norm = 0;
  std::vector<Sample> samples;
};

struct Subject {
  Node model;
  /// The paths of the sites, if there are better ones than `sites_of` would find.
  std::vector<std::string> sites;
  /// Whether a site is a part that the user knows. If not, the module at fault inside it is named.
  bool has_known_parts = false;
  /// Whether PyTorch runs it. Any module is then a site for an overflow, and a cure is in fp32.
  bool is_external = false;
  /// Whether the model's result is no loss. It is then run forward only, and that result is judged.
  bool judges_output = false;
  size_t batches = 1;
  Examined first;
  /// In the reference run, and without a loss scale. 0 if there is no backward pass.
  double largest_gradient = 0;

  /// Loads the model under a recipe, for as long as the function that it returns lives.
  std::function<std::function<Outcome(const Trial&)>(const std::string& recipe)> load;
  /// Runs batch 0, and measures the error that each op adds.
  std::function<Examination(const std::string& recipe, double loss_scale)> examine;
  /// Makes this batch change places with batch 0.
  std::function<void(size_t batch)> swap_with_first;
  /// What a rank would hold under a recipe, and whether that has the activations in it.
  std::function<double(const std::string& recipe)> bytes;
  bool counts_activations = false;

  /// Forward and backward passes: those that the callbacks have run, and those that are affordable.
  int64_t passes = 0, affordable_passes = 0;
  /// What the passes that follow are for, to tell the user.
  std::string purpose = "the reference";

  /// For passes of this many floating-point operations. Returns how many batches to measure.
  /// The budget is not in seconds, so that the answer is the same on every machine.
  int64_t plan_passes(double cost, std::optional<int64_t> asked, int64_t available);
  void begin_pass(const DiagnoseRequest& request);
};

}  // namespace guardbit::detail
