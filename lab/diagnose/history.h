#pragma once

// For a run that diverged or blew up: the state before the damage, and training on from there.

#include "lab/diagnose/remedies.h"
#include "lab/diagnose/workload_subject.h"

namespace guardbit::detail {

/// A run's folder stands for the step on which it diverged, or else its latest checkpoint, or else
/// its start.
TrainRequest state_to_examine(TrainRequest request);

/// The same on one rank, which gives the bits of any --fsdp, and with no held-out data.
TrainRequest on_one_rank(TrainRequest request);

class History {
 public:
  /// Null unless `from` names a run that failed, and no flag changes how it trains.
  static std::unique_ptr<History> find(const DiagnoseRequest& request, const Worker& worker);

  /// The last state before the damage, or the failing step's if that one is too far back.
  const TrainRequest& start() const { return start_; }
  const std::optional<NonFinite>& first_nonfinite() const { return first_nonfinite_; }

  /// The roles of the optimizer that ruined the weights: those whose widening alone, or else
  /// together, keeps the loss from blowing up.
  Remedies find_ruinous_roles();
  /// Whether training gets past the failing step, and ends no worse than it would under fp32.
  bool survives(const std::string& recipe);
  /// With the fix's losses. If the loss blows up under fp32 too, it tries lower rates.
  Retraining describe(const std::optional<std::string>& fix);

 private:
  History(const DiagnoseRequest& request, const Worker& worker)
      : request_(request), worker_(worker) {}

  // They end in a NaN if training cannot go on.
  const std::vector<double>& losses(const std::string& recipe, double lr_factor = 1);
  // The mean of the last few.
  double final_loss(const std::string& recipe, double lr_factor = 1);
  bool stays_healthy(const std::string& recipe, double lr_factor = 1);

  const DiagnoseRequest& request_;
  const Worker& worker_;
  TrainRequest start_;
  std::optional<Prepared> run_;
  std::optional<NonFinite> first_nonfinite_;
  // The run's own, by step.
  std::map<int64_t, double> recorded_;
  double first_loss_ = NAN;
  int64_t failing_step_ = 0, last_step_ = 0;
  std::map<std::pair<std::string, double>, std::vector<double>> losses_;
};

}  // namespace guardbit::detail
