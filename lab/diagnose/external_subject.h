#pragma once

// A model that PyTorch runs, as the subject of a search. python/guardbit/torch/ runs each pass, and
// its results are measured here, where they lie.

#include "lab/diagnose/error_map.h"

namespace guardbit::detail {

/// Where an examined pass reports its ops.
struct OpReports {
  ErrorTable errors;
  std::vector<TensorStats> tensors;

  /// `kind` is as in TensorStats. The values of one op's calls are counted together.
  void count(const std::string& module, const std::string& op, const std::string& kind,
             const Tensor& values);
};

struct ExternalModel {
  struct Request {
    std::string recipe;
    /// The items of the data, each a micro-batch.
    int64_t first_item = 0, items = 1;
    double loss_scale = 1;
    uint64_t rounding_seed = 0;
    bool reshuffles = false, is_reference = false;
    /// Whether this is the batch that is examined.
    bool is_first = false;
    OpReports* reports = nullptr;
  };
  struct Result {
    /// Without its errors.
    Outcome outcome;
    bool is_loss = true;
    /// The gradient of each trained parameter, with the loss scale in it. Or else each output.
    Tensors tensors;
    /// Of the reference only.
    double largest_gradient = 0, operations = 0;
  };
  /// What the reference has shown of the model.
  struct Description {
    Node model;
    std::vector<std::string> sites, blocks;
  };
  struct Trained {
    std::string module, name;
    Tensor weights;
  };

  int64_t items = 0;
  /// Empty unless the updates are to be tested.
  std::vector<Trained> trained;
  std::function<Result(const Request&)> run;
  std::function<Description()> describe;
  std::function<double(const std::string& recipe)> bytes;
  /// Adds `code` and `notes`, and the `reference` that could be run.
  std::function<void(Diagnosis&)> conclude;
};

class ExternalSubject {
 public:
  /// Runs the reference on batches of `rows` items.
  ExternalSubject(const DiagnoseRequest& request, int64_t rows);
  ExternalSubject(const ExternalSubject&) = delete;
  ExternalSubject& operator=(const ExternalSubject&) = delete;

  Subject subject;

 private:
  struct Batch {
    int64_t number = 0;
    std::vector<Sketch> sketches;
  };
  ExternalModel::Result pass(ExternalModel::Request asked, size_t batch);
  Outcome trial(const std::string& recipe, const Trial& trial, OpReports* reports = nullptr);
  /// Returns the operations that it took, or nothing if it was not finite.
  std::optional<double> run_reference(size_t batch);

  const DiagnoseRequest& request_;
  const ExternalModel& model_;
  int64_t rows_;
  std::vector<Batch> batches_;
  std::vector<std::string> blocks_;
};

}  // namespace guardbit::detail
