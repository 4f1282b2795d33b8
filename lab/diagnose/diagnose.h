#pragma once

// Where a recipe loses accuracy, and the smallest cure. docs/explanation/diagnosis.md gives the
// method. JSON keys are the fields' names, and a number that is not finite or not there is null.

#include <functional>

#include "lab/telemetry/telemetry.h"

namespace guardbit {

namespace detail {
struct ExternalModel;
}

struct DiagnoseRequest {
  /// The run to examine, at its next step: `settings`, or `from` with those that are `given`.
  /// Nothing is written, so `out` is not used.
  TrainRequest run;
  std::string reference = "fp64";
  /// The largest `gradient_error` that is healthy. By default, `default_tolerance` of the recipe.
  std::optional<double> tolerance;
  /// How many batches to measure. Half choose the fix, and the rest confirm it.
  std::optional<int64_t> batches;
  /// Optional: asked often. True ends the work, with what has been found so far.
  std::function<bool()> should_stop;
  /// Optional: told what is being run, as a short phrase.
  std::function<void(const std::string&)> on_progress;
  /// Optional: told the files and folders that it reads, once all has been checked.
  std::function<void(const std::vector<fs::path>&)> on_start;
  /// For the Python package: a model that PyTorch runs, in place of the one that `run` names.
  const detail::ExternalModel* external = nullptr;
};

/// A cell of the layer-by-op map. An error is the norm of a difference over the norm of the truth.
struct OpError {
  std::string module, op;
  /// "forward" or "backward".
  std::string pass;
  /// The block's number, or -1 outside the blocks.
  int layer = -1;
  /// A label that the same op has in every block, such as "mlp.down_proj" or "self_attn.rope".
  std::string column;
  /// What this op adds: its result against the same op in fp64, on the same inputs and on weights
  /// that were never rounded. Infinite at the first bad value, where the map ends.
  double added = 0;
  /// What it would have had anyway: that fp64 result against the reference run's.
  double inherited = 0;

  // The rest guides the search, and is not in the JSON.

  /// Whether this is the first bad value.
  bool overflows = false;
  /// The square of an estimate of its share in the error of the whole gradient.
  double weight = 0;
  /// Whether it adds to the residual stream.
  bool is_residual_sum = false;
  /// For a product's forward pass: the magnitudes of its input.
  double largest_input = 0, median_input = 0;
  /// For an op with inner values: their role, and their greatest magnitude in the reference run.
  std::string inner_role;
  double inner_peak = 0;
  /// As in `NonFinite`.
  std::string source;
};

/// A place that the fix has to change.
struct Site {
  /// `module`, or `role` if the fault is the whole model's.
  std::string name;
  /// A part of the model, such as a block's attention or the head; or empty.
  std::string module;
  /// The role at fault, such as "compute", "scores", "matmul", "scale" or "weights".
  std::string role;
  /// The error that arises here. Infinite for an overflow.
  double error = 0;
  /// The evidence, as a sentence or two.
  std::string finding;
  /// Its entries in the fix, with commas between. Empty if those for a whole role cover it.
  std::string overrides;
  /// In a PyTorch model: the FILE:LINE that called the op at fault.
  std::string source;
};

/// The optimizer under the recipe against itself in fp64, given the same gradient.
struct UpdateCheck {
  /// Of the weights' movement, leaving out what stochastic or Kahan updates make up later.
  double error = 0;
  /// The largest `error` that is healthy.
  double tolerance = 0;
  /// The share of updates that left their weight as it was.
  double erased = 0;
};

/// The fix, as it was measured when it was run.
struct Cure {
  double gradient_error = 0, typical_error = 0, update_error = 0, loss_scale = 1;
  /// What `plan` gives for a rank, under the given recipe and under the fix.
  int64_t bytes_before = 0, bytes_after = 0;
  /// False where those leave out the activations, which the workload cannot foretell.
  bool counts_activations = true;
  /// The share of the model's parameters that lie in the modules that it names.
  double parameter_share = 0;
  /// False if the search used up its passes, so that a smaller fix may exist.
  bool minimal = true;
  /// Its `gradient_error` on each batch, and how many of those played no part in choosing it.
  std::vector<double> batch_errors;
  int64_t confirmed_on = 0;
};

/// What one role costs, in the whole model.
struct RoleCost {
  std::string role;
  /// The entry that widens it alone, and the gradient's error and a rank's memory with that.
  std::string overrides;
  double gradient_error = 0;
  int64_t bytes = 0;
};

/// For a run that diverged or blew up: training again, from before the damage to past it.
struct Retraining {
  /// The steps that were done at its start, and the step on which the run failed.
  int64_t from_step = 0, failing_step = 0;
  /// From the step after `from_step`: the run's own losses, and those under the fix.
  std::vector<double> losses, fix_losses;
  /// Whether the loss blows up under fp32 too, and if so a lower rate under which it did not.
  bool blows_up_in_fp32 = false;
  std::optional<double> lower_lr;
};

/// What would happen if scores or logits were rounded to `compute`, as in eager PyTorch.
struct EagerCheck {
  /// "scores" or "logits".
  std::string role;
  std::string format;
  /// The greatest magnitude, where it lies, and the format's largest.
  double largest = 0;
  std::string module;
  double limit = 0;
  /// Under the recipe, less any scaled formats, with this role narrowed. Infinite if that
  /// overflows.
  double gradient_error = 0;
  /// The same with the remedy that the finding names.
  double remedied_error = 0;
  /// "fine", "inaccurate" or "overflows".
  std::string verdict;
  std::string finding;
};

struct Diagnosis {
  std::string model, recipe, reference;
  /// As a sentence names it. It is not in the JSON.
  std::string optimizer;
  /// The step whose batch was run, its rows, and the tokens that count in its loss.
  int64_t step = 0, rows = 0, tokens = 0;

  bool healthy = false;
  /// The verdict, to lead with.
  std::string finding;
  /// What shows it: "map", "roles", "ranges", "updates", "retraining" or "errors".
  std::string figure = "errors";
  /// Whether `should_stop` cut the work short.
  bool is_stopped = false;
  std::optional<NonFinite> first_nonfinite;

  double loss = 0, reference_loss = 0;
  /// After a dynamic scale has been lowered as training would.
  double loss_scale = 1;
  /// Whether the model's result was no loss, and so was judged itself. Each `gradient_error` is
  /// then that result's, and the JSON calls it `output_error`.
  bool judges_output = false;
  /// Infinite with a `first_nonfinite`.
  double gradient_error = 0, tolerance = 0;
  /// `gradient_error` on each batch, starting with the one that is examined.
  std::vector<double> batch_errors;
  /// The share by which that error moves when roundings are only reshuffled, if it was measured.
  std::optional<double> luck;
  /// The share of `topk` and `argmax` choices that rounding would have changed, if there are any.
  std::optional<double> flipped;
  /// The error of the median tensor, whose error a huge tensor cannot hide.
  double typical_error = 0, typical_tolerance = 0;
  /// For a stochastic recipe: the part of the error that no averaging removes, and the rest.
  std::optional<double> bias, noise;
  /// The part that comes from rounding to `reduce` and summing in `grads`.
  double reduction_error = 0;
  UpdateCheck update;

  /// The worst first. Empty if the recipe is healthy.
  std::vector<Site> sites;
  /// The recipe with the sites' overrides, so the recipe itself if that is healthy. Nothing if no
  /// recipe helps, as when the reference is not finite either.
  std::optional<std::string> fix;
  /// There when `fix` differs from `recipe`.
  std::optional<Cure> cure;
  /// Whether PyTorch ran the model. Only then does the JSON have `code` and `notes`.
  bool is_external = false;
  /// `fix` as Python source, if plain PyTorch can run it.
  std::optional<std::string> code;
  /// Where the reference is not quite the model in fp64, a sentence each.
  std::vector<std::string> notes;
  /// Where a role of the whole model is at fault: every role that is narrow, the costliest first.
  std::vector<RoleCost> roles;
  std::optional<Retraining> retraining;

  /// Empty where `compute` is as wide as the scores and logits.
  std::vector<EagerCheck> pytorch;
  /// What PyTorch does that these checks leave out, a phrase each.
  std::vector<std::string> not_modelled;

  /// In the order in which the ops ran.
  std::vector<OpError> map;
  /// Telemetry of the batch under the recipe, up to the first bad value.
  std::vector<TensorStats> tensors;
  /// Forward and backward passes that were run, and the time for all.
  int64_t passes = 0;
  double seconds = 0;
  /// The description of the device that ran them.
  std::string device;

  std::string_view judged() const { return judges_output ? "output" : "gradient"; }

  /// The text that `--json` prints.
  std::string json() const;
  /// The same for people, in lines of at most 100 columns but for recipes.
  std::string text() const;
};

/// Runs in this process, as one rank. Bad input is an InputError; a recipe that overflows is not.
Diagnosis diagnose(const DiagnoseRequest& request);

/// Those of the run that is examined, checked.
Settings settings_of(const DiagnoseRequest& request);

/// That of the recipe's preset, or of scaled formats that it gives to every block, if greater.
double default_tolerance(const Recipe& recipe);

}  // namespace guardbit
