#pragma once

#include <algorithm>

#include "models/transformer.h"
#include "train/data/dataset.h"
#include "train/workload.h"

namespace guardbit {

/// Rows of tokens end to end, with no padding.
struct TokenBatch {
  std::vector<int32_t> inputs, targets, lengths;

  void add(const Example& row) {
    inputs.insert(inputs.end(), row.inputs.begin(), row.inputs.end());
    targets.insert(targets.end(), row.targets.begin(), row.targets.end());
    lengths.push_back(int32_t(row.inputs.size()));
  }
  /// The targets that count in the loss.
  int64_t counted() const {
    return std::count_if(targets.begin(), targets.end(), [](int32_t id) { return id >= 0; });
  }
  Loss loss(const Transformer& model, double weight = 1) const {
    return model.loss(inputs, targets, Rows(lengths, model.device()), weight);
  }
  /// The model must outlive the result.
  MicroBatch on(const Transformer& model) const {
    return {counted(), std::ssize(inputs),
            [&model, rows = *this](double weight) { return rows.loss(model, weight); }};
  }
};

}  // namespace guardbit
