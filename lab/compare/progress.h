#pragma once

#include "lab/compare/compare.h"

namespace guardbit::detail {

/// progress.json: what a comparison was asked to do and the runs that have ended, from which
/// `--resume` goes on.
struct CompareProgress {
  /// Its `train` has the inputs pinned, so that every run reads the same ones. It has `rates`
  /// only if it is a sweep, and then in rising order.
  CompareRequest request;
  /// In the order of `Comparison::runs`.
  std::vector<ComparedRun> runs;

  static CompareProgress read(const fs::path& out);
  void write() const;
};

}  // namespace guardbit::detail
