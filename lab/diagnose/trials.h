#pragma once

// A few batches of one model, run under any recipe and measured against a reference.

#include <map>

#include "lab/diagnose/error_map.h"
#include "train/prepare.h"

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
  ErrorMap map;
  std::vector<TensorStats> tensors;
};

/// A model's tensors under one recipe, which are freed again with it.
class Loaded {
 public:
  Loaded(Transformer& model, Recipe text, Device& device);
  ~Loaded();
  Loaded(const Loaded&) = delete;
  Loaded& operator=(const Loaded&) = delete;

  const Recipe recipe;
  Shards shards;

 private:
  Transformer& model_;
};

/// It holds the reference's gradients, and the model under one recipe at a time. Batch 0 is the one
/// that is examined. Of the others' gradients it keeps only sketches.
class Trials {
 public:
  /// Runs the reference on the run's next batches of `rows` rows, as many as `request` asks for and
  /// the data has.
  Trials(const Prepared& run, Device& device, const DiagnoseRequest& request, int64_t rows);

  /// With a dynamic scale lowered as training would. A recipe is run only once on a batch.
  const Outcome& run(const std::string& recipe) { return first_over(recipe, {0}, INFINITY); }
  /// Runs these batches until one has an excess over 1 at this tolerance. Returns that outcome, or
  /// else the first.
  const Outcome& first_over(const std::string& recipe, const std::vector<size_t>& batches,
                            double tolerance);
  /// On every batch.
  std::vector<Outcome> run_all(const std::string& recipe);
  /// The error on batch 0 if the roundings all fall anew, in the way numbered `draw`.
  double reshuffled_error(const std::string& recipe, int draw);
  /// Makes this batch change places with batch 0.
  void focus_on(size_t batch);
  /// Runs batch 0, with every op run again in fp64.
  Examination examine(const std::string& recipe);
  /// The norms of the error's mean and of its spread, over seeds, relative to the gradient's.
  std::pair<double, double> bias_and_noise(const std::string& recipe);

  /// Whether the work so far leaves room for trials that can only shorten a fix.
  bool can_afford_more() const { return passes_ < affordable_; }
  int64_t passes() const { return passes_; }
  /// What the passes that follow are for, to tell the user.
  void set_purpose(std::string purpose) { purpose_ = std::move(purpose); }

  Transformer& model() const { return model_; }
  size_t batches() const { return batches_.size(); }
  int64_t step() const { return batches_[0].step; }
  int64_t rows() const { return batches_[0].rows; }
  int64_t tokens() const { return batches_[0].tokens; }
  const Outcome& reference() const { return batches_[0].reference; }
  const Trace& trace() const { return trace_; }
  double gradient_norm() const { return gradient_norm_; }
  /// With one axis, and the reference's loss scale in it. Frozen parameters have none.
  const std::map<const Parameter*, Tensor>& reference_gradients() const { return truth_; }

 private:
  using Watcher = std::function<void(const Event&, const MicroBatch&)>;

  struct Batch {
    std::vector<MicroBatch> parts;
    int64_t step = 0, rows = 0, tokens = 0;
    Seed seed;
    Outcome reference;
    // Of the reference's gradients, without the loss scale.
    std::map<const Parameter*, Sketch> sketches;
    std::map<std::string, Outcome> outcomes;
  };

  void run_reference(size_t batches);
  Outcome pass(Loaded& loaded, const Batch& batch, double scale, Seed seed,
               const Watcher& watcher = {});
  Outcome settle(Loaded& loaded, const Batch& batch,
                 const std::function<Watcher(double)>& watcher_at = {});
  void measure_error(Outcome& outcome, const Batch& batch) const;
  Sketch sketch(const Recipe& recipe, double scale, Seed seed);

  const Prepared& run_;
  Transformer& model_;
  Device& device_;
  const DiagnoseRequest& request_;
  Recipe reference_;
  std::string purpose_ = "the reference";
  std::vector<Batch> batches_;
  int64_t passes_ = 0, affordable_ = 0;

  Trace trace_;
  std::map<const Parameter*, Tensor> truth_;
  double gradient_norm_ = 0;
};

}  // namespace guardbit::detail
