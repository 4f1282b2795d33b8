#pragma once

// A workload as the subject of a search: a few of its batches, run on the engine under any recipe
// and measured against a reference.

#include "lab/diagnose/error_map.h"
#include "train/prepare.h"

namespace guardbit::detail {

/// A model's tensors under one recipe, which are freed again with it.
class Loaded {
 public:
  Loaded(const Workload& workload, Recipe text, Device& device, bool recompute);
  ~Loaded();
  Loaded(const Loaded&) = delete;
  Loaded& operator=(const Loaded&) = delete;

  const Recipe recipe;
  Shards shards;

 private:
  Module& model_;
};

/// The model's tree, with the roles of its parameters, and those of the ops that `trace` has seen.
Node tree_of(const Module& module, const Trace& trace = {});

/// It holds the reference's gradients of batch 0, and of the other batches only sketches.
class WorkloadSubject {
 public:
  /// Runs the reference on the run's next batches of `rows` rows, as many as `request` asks for and
  /// the data has. A recipe's cost is that under `on_mesh`.
  WorkloadSubject(const Prepared& run, Device& device, const DiagnoseRequest& request, int64_t rows,
                  const Settings& on_mesh);
  WorkloadSubject(const WorkloadSubject&) = delete;
  WorkloadSubject& operator=(const WorkloadSubject&) = delete;

  /// Makes this batch change places with batch 0.
  void swap_with_first(size_t batch);
  /// The norms of the error's mean and of its spread, over seeds, relative to the gradient's.
  std::pair<double, double> bias_and_noise(const std::string& recipe, double loss_scale);

  struct Batch {
    std::vector<MicroBatch> parts;
    int64_t step = 0, rows = 0, tokens = 0;
    Seed seed;
    Outcome reference;
    /// Of the reference's `results`, without the loss scale.
    std::vector<Sketch> sketches;
    /// The reference's discrete choices, in order. Every other run makes the same, since one that
    /// went another way would differ by far more than its rounding.
    std::vector<std::vector<int32_t>> choices;
  };
  const Batch& first() const { return batches_[0]; }
  Module& model() const { return *run_.workload.model; }
  const Trace& trace() const { return trace_; }
  double gradient_norm() const { return gradient_norm_; }
  /// One for each trainable parameter, with one axis, and the reference's loss scale in it.
  const Tensors& reference_gradients() const { return truth_; }
  /// Whether the model's result is no loss. It is then run forward only, and that result is judged.
  bool judges_output() const { return judges_output_; }

  Subject subject;

 private:
  std::shared_ptr<Loaded> load(const std::string& recipe) const;
  void run_reference(size_t batches);
  Outcome pass(Loaded& loaded, const Trial& trial, const Observer& watcher = {});
  Outcome settle(Loaded& loaded, size_t batch,
                 const std::function<Observer(double)>& watcher_at = {});
  double run_parts(Loaded& loaded, const Trial& trial, const StepProbe& probe);
  /// What the last pass is judged by: the gradients, or else the outputs.
  Tensors results() const;
  Outcome measured(Outcome outcome, size_t batch) const;
  Examination examine(const std::string& recipe, double loss_scale);

  const Prepared& run_;
  Device& device_;
  const DiagnoseRequest& request_;
  std::vector<Batch> batches_;
  Trace trace_;
  Tensors truth_, outputs_;
  bool judges_output_ = false, is_reference_ = false;
  double gradient_norm_ = 0;
};

}  // namespace guardbit::detail
