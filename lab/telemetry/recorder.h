#pragma once

#include <map>
#include <set>

#include "lab/telemetry/telemetry.h"

namespace guardbit::detail {

/// Collects one step's telemetry. Every rank has one, and makes the same calls.
class Recorder {
 public:
  /// Frozen tensors never change, so a run measures them `with_frozen` only once.
  Recorder(Module& model, const Shards& shards, bool with_frozen);

  void see(const Event& event);
  /// When the gradients are summed, and the weights still as they were.
  void see_parameters();
  /// After a step that was not skipped.
  void see_update();

  /// Over all ranks. Only the first gets it.
  std::vector<TensorStats> gather();

 private:
  void see_results(const Event& event);
  void see_operand(const Event& event);
  void see_contributions(const Event& event);
  bool is_own(const Event& event, bool on_input_side) const;
  bool is_own(const Parameter& parameter) const;
  void add(std::string_view module, std::string_view op, std::string_view kind, TensorStats stats);
  std::vector<double> sample_of(const Parameter& parameter, const Source& shard) const;

  const Shards& shards_;
  bool with_frozen_;
  std::vector<const Parameter*> trained_;

  std::vector<TensorStats> rows_;
  std::map<std::string, size_t> places_;
  std::set<const Parameter*> frozen_seen_;
  // For each trained parameter: elements of its micro-batches' gradients, and those of them that
  // the way to its summed gradient flushes.
  std::map<const Parameter*, std::pair<int64_t, double>> contributions_;
  struct Before {
    std::vector<double> weights, gradient;
  };
  std::vector<Before> before_;
  // Two for each trained parameter: the updates that were erased, and all that were sampled.
  std::vector<double> erased_;
};

}  // namespace guardbit::detail
