#pragma once

// Training under the microscope: what `--observe` records, and where a run that diverged first went
// wrong. docs/reference/diagnosis.md describes the files. JSON keys are the fields' names, and a
// number that is not finite or not there is null.

#include <optional>
#include <string>
#include <vector>

#include "engine/error.h"
#include "train/train.h"

namespace guardbit {

/// The magnitudes that a format holds. All are 0 for a scaled format, whose range moves.
struct FormatRange {
  double smallest_subnormal = 0, smallest_normal = 0, largest_finite = 0;
};

/// How the values of a tensor, or of several, lie in their format. Its JSON is flat, with the
/// fields of `range` among the rest.
struct TensorStats {
  std::string module;
  /// The op that made the values; for a parameter, its name inside the module, such as "weight".
  std::string op;
  /// "activation" (an op's result), "gradient" (what its backward gives), "weight" or
  /// "weight_gradient"; or where `matmul` rounds a linear layer's input or its result's gradient
  /// again, "operand" and "gradient_operand".
  std::string kind;
  std::string format;
  FormatRange range;
  int64_t count = 0;
  /// The least and greatest finite magnitudes other than zero; 0 if there are none.
  double smallest = 0, largest = 0;
  /// Shares of `count`. `flushed` is the part of `zero` that was not zero before it was rounded.
  double overflowed = 0, zero = 0, flushed = 0, subnormal = 0;
  /// Trained weights only: the share of this step's updates that left their weight as it was.
  std::optional<double> erased;
  /// `histogram[i]` counts the magnitudes in [2^(first_exponent + i), 2^(first_exponent + i + 1)).
  int first_exponent = 0;
  std::vector<int64_t> histogram;
};

/// One observed step. In telemetry.jsonl each tensor is a line, with `step` and `loss_scale` added.
struct Observation {
  int64_t step = 0;
  /// Gradients are measured as they are stored, with this factor in them.
  double loss_scale = 1;
  std::vector<TensorStats> tensors;
};

/// The first infinity or NaN of a step.
struct NonFinite {
  std::string module, op;
  /// "forward", "backward" or "update".
  std::string pass;
  /// The role whose format could not hold the value, and that format.
  std::string role, format;
  /// The magnitude that it would have had, if that can be known, and the format's largest.
  std::optional<double> magnitude;
  double limit = 0;
  int rank = 0;
  int64_t step = 0;
  double loss_scale = 1;
  /// The cause, as a sentence or two.
  std::string finding;
  /// In a PyTorch model: the FILE:LINE that called the op. Otherwise empty, and not in the JSON.
  std::string source;
};

/// What `train_observed` throws. The message has the place and the `diagnose` command to run.
struct DivergedAt : Diverged {
  DivergedAt(const std::string& message, std::optional<NonFinite> first)
      : Diverged(message), first(std::move(first)) {}

  std::optional<NonFinite> first;
};

/// `train`, with telemetry every `settings.observe` steps. If the run diverges, it replays the step
/// to find the first bad value, and leaves that and the state before the step in the run's folder.
Summary train_observed(const TrainRequest& request, const TrainCallbacks& callbacks = {});
Summary train_observed(const TrainRequest& request, const TrainCallbacks& callbacks,
                       const Worker& worker);

/// From a run's telemetry.jsonl, in order: all its observed steps, or `most` of them evenly spread,
/// the last among them. Nothing if the run has none.
std::vector<Observation> read_telemetry(const fs::path& run, int64_t most = INT64_MAX);
/// From the first_nonfinite.json of a run that diverged.
std::optional<NonFinite> read_first_nonfinite(const fs::path& run);

void to_json(Json& json, const TensorStats& stats);
void from_json(const Json& json, TensorStats& stats);
void to_json(Json& json, const NonFinite& value);
void from_json(const Json& json, NonFinite& value);

}  // namespace guardbit
