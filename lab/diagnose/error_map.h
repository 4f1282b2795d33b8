#pragma once

// The error that each op adds, apart from the error that it inherits.

#include <map>
#include <tuple>

#include "lab/diagnose/diagnose.h"
#include "lab/telemetry/measure.h"

namespace guardbit::detail {

/// The greatest magnitude of some kind of value, and the module that has it.
struct Peak {
  double value = 0;
  std::string module;
};

/// What is kept of the reference run's ops.
class Trace {
 public:
  void see(const Event& event, const MicroBatch& batch, int64_t head_size, double loss_scale);

  /// Of one of an op's results, without the loss scale. Null if the reference had no such op.
  const Sketch* find(const Event& event, size_t result) const;

  /// The greatest |q.k| in each attention.
  std::map<std::string, double> scores;
  Peak logit;
  /// The greatest gradient of any tensor, without the loss scale.
  double gradient = 0;

 private:
  std::map<std::tuple<uint64_t, Pass, size_t>, Sketch> sketches_;
};

/// Runs each op that it sees again in fp64.
class ErrorMap {
 public:
  /// `gradient_norm` is that of the reference's whole gradient.
  ErrorMap(Transformer& model, const Trace& trace, double gradient_norm, double loss_scale);

  void see(const Event& event);
  /// After a whole backward pass.
  void see_gradients();

  struct Cell {
    std::string module, op;
    Pass pass = Pass::forward;
    /// First of activations or their gradients, then of parameters' gradients.
    std::array<Difference, 2> added, inherited;
    /// Sums of squared relative errors, each of a whole tensor or of a token, and their number.
    double harm = 0, calls = 0;
    /// For a linear layer's forward pass: its input.
    TensorStats input;

    double added_error() const { return std::max(added[0].relative(), added[1].relative()); }
    /// The square of an estimate of its share in the error of the whole gradient.
    double weight() const { return harm / std::max(calls, 1.0); }
  };
  const std::vector<Cell>& cells() const { return cells_; }
  std::vector<OpError> errors(const std::optional<NonFinite>& first) const;
  double reduction_error() const { return reduction_.relative(); }

 private:
  Call exact_call(const Event& event);
  Cell& cell_of(const Event& event);

  Transformer& model_;
  const Trace& trace_;
  double gradient_norm_, loss_scale_;
  std::vector<Cell> cells_;
  std::map<std::tuple<std::string, std::string_view, Pass>, size_t> places_;
  // For each op that ran forward, by its seed: the parameter behind each input, if there is one.
  std::map<uint64_t, std::vector<const Parameter*>> owners_;
  Tensors head_outputs_;
  // Each parameter's gradient, summed with no rounding.
  std::map<const Parameter*, Sketch> unreduced_;
  Difference reduction_;
};

/// Whether `path` is that of `module`, or of one inside it.
bool is_within(std::string_view path, std::string_view module);

}  // namespace guardbit::detail
