#pragma once

// The error that each op adds, apart from the error that it inherits.

#include <map>
#include <tuple>

#include "lab/diagnose/subject.h"
#include "lab/telemetry/measure.h"

namespace guardbit::detail {

/// What is kept of the reference run's ops, other than views and casts.
class Trace {
 public:
  struct Traits {
    Role output = Role::compute;
    OpKind kind = OpKind::other;
    /// The module of a parameter that it reads.
    std::optional<std::string> reads;
    std::string inner_role;
    double inner_peak = 0;
  };
  /// Notes what kind of op it is.
  void see_op(const Event& event);
  /// After that: measures its results.
  void see_values(const Event& event, double loss_scale);
  void forget_values();

  /// By their names.
  std::map<std::string, Traits> ops_in(const std::string& module) const;
  /// Of one of an op's results, without the loss scale. Null if the reference had no such op.
  const Sketch* find(const Event& event, size_t result) const;

  std::optional<std::string> first_to_round;
  /// Whether the logits, and so their gradient, lie inside the loss's op.
  bool hides_logits = false;
  /// Of any tensor, without the loss scale.
  double largest_gradient = 0;

 private:
  std::map<std::string, std::map<std::string, Traits>> ops_;
  std::map<std::tuple<uint64_t, Pass, size_t>, Sketch> sketches_;
};

/// The errors of each op, over all its calls in one module and pass.
class ErrorTable {
 public:
  /// One result of a call.
  struct Result {
    /// As the op gave it, and as it does in fp64 on the same inputs.
    Tensor found, exact;
    /// The reference run's, or null.
    const Sketch* truth = nullptr;
    bool is_of_parameter = false;
  };
  /// `gradient_norm` is that of the reference's whole gradient.
  ErrorTable(double gradient_norm, double loss_scale)
      : gradient_norm_(gradient_norm), loss_scale_(loss_scale) {}

  /// `input` is given for a product's forward pass.
  void add(std::string_view module, std::string_view op, Pass pass,
           const std::vector<Result>& results, const Tensor& input = {},
           std::string_view source = "");
  /// `column` is left as the module's path inside its block.
  std::vector<OpError> errors(const std::optional<NonFinite>& first,
                              const std::vector<std::string>& blocks) const;

 private:
  struct Cell {
    std::string module, op;
    Pass pass = Pass::forward;
    std::string source;
    // First of activations or their gradients, then of parameters' gradients.
    std::array<Difference, 2> added, inherited;
    // Sums of squared relative errors, each of a whole tensor or of a token, and their number.
    double harm = 0, calls = 0;
    TensorStats input;
  };

  double gradient_norm_, loss_scale_;
  std::vector<Cell> cells_;
  std::map<std::tuple<std::string, std::string, Pass>, size_t> places_;
};

/// Runs each of the engine's ops that it sees again in fp64.
class ErrorMap {
 public:
  ErrorMap(const Trace& trace, double gradient_norm, double loss_scale)
      : trace_(trace), table_(gradient_norm, loss_scale) {}

  void see(const Event& event);
  std::vector<OpError> errors(const std::optional<NonFinite>& first,
                              const std::vector<Module*>& blocks) const;
  /// After a whole backward pass.
  double reduction_error(Module& model);

 private:
  Call exact_call(const Event& event);

  const Trace& trace_;
  ErrorTable table_;
  // By the event's id: a loss's gradients in fp64, from its forward pass until its backward.
  std::map<uint64_t, Tensors> loss_outputs_;
  // Each parameter's gradient, summed with no rounding.
  std::map<const Parameter*, Sketch> unreduced_;
};

}  // namespace guardbit::detail
