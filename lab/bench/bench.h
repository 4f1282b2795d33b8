#pragma once

// Times work under several recipes, beside other engines, and measures its error against fp64.
// Each row has a process of its own. docs/explanation/performance.md gives the method, and
// docs/reference/results.md the protocol between them.

#include <map>
#include <optional>

#include "lab/bench/turns.h"
#include "lab/bench/work.h"

namespace guardbit {

/// A program that can be asked to do the work.
struct Engine {
  std::string name;
  std::vector<std::string> command;
};

struct BenchRequest {
  std::vector<Work> works;
  std::vector<Recipe> recipes;
  /// The first is Guardbit, whose process calls `serve_bench` with these same works.
  std::vector<Engine> engines;
  /// For `device` and `exact`.
  Settings settings;
  /// The least time that each row is timed for, and the most that a peer's step may take.
  double seconds = 1, patience = 20;
  /// Where to keep each work's values. If empty, they are written only for a peer, and removed.
  fs::path values;
  /// Called often. It may throw, to stop.
  std::function<void(const std::string& status)> on_progress = [](const std::string&) {};
};

struct BenchRow {
  std::string work, recipe, engine;
  std::optional<Timing> timing;
  /// In a step.
  double tokens = 0, flops = 0;
  /// The least time that the machine's limits allow, over the time taken, and which limit that is.
  std::optional<double> share;
  std::string limit;
  /// The most that it held while it was timed, and what it held before it was given any values.
  std::optional<int64_t> memory_bytes, floor_bytes;
  /// From fp64: the relative norm of the difference, and for logits the KL divergence.
  std::optional<double> error, kl;
  /// Why a figure is missing, or how a peer's arithmetic differs.
  std::string note;
};

struct Benchmark {
  std::vector<BenchRow> rows;
  std::string device, model;
  /// Operations and bytes a second, as last measured.
  std::optional<double> peak, bandwidth;
  /// Of the peers' libraries.
  std::map<std::string, std::string> versions;
  /// Whether Guardbit itself could not do a row.
  bool has_failed = false;

  std::string json() const;
  std::string csv() const;
};

/// What cannot be done is refused before anything is timed.
Benchmark bench(const BenchRequest& request);

/// One row's process.
void serve_bench(const BenchRequest& request);

}  // namespace guardbit
