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

  const Trace& trace() const { return trace_; }

  Subject subject;

 private:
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

  std::shared_ptr<Loaded> load(const std::string& recipe) const;
  void run_reference(size_t batches);
  Outcome pass(Loaded& loaded, const Trial& trial, const Observer& watcher = {});
  Outcome settle(Loaded& loaded, size_t batch,
                 const std::function<Observer(double)>& watcher_at = {});
  double run_parts(Loaded& loaded, const Trial& trial, const StepProbe& probe);
  /// What the last pass is judged by: the gradients, or else the outputs.
  Tensors results() const;
  Outcome measured(Outcome outcome, const Trial& trial) const;
  std::string reshuffling(const std::string& recipe, double error) const;
  Examination examine(const std::string& recipe, double loss_scale);

  const Prepared& run_;
  Device& device_;
  const DiagnoseRequest& request_;
  std::vector<Batch> batches_;
  Trace trace_;
  /// The reference's `results` of batch 0, with its loss scale in them.
  Tensors truth_;
  Tensors outputs_;
  bool is_reference_ = false;
};

}  // namespace guardbit::detail
