#pragma once

// All that the training loop, checkpoints, telemetry, `diagnose` and `compare` know of a model and
// its data. train/language/ makes one from a transformer and text, and own_model.h completes one
// that a user has made.

#include "dist/shards.h"
#include "train/settings.h"

namespace guardbit {

struct RunInfo;

enum class Purpose { training, inference };

/// The examples that go through the model together.
struct MicroBatch {
  /// The number of terms in its loss, and of tokens that go in.
  int64_t counted = 0, inputs = 0;
  /// Runs the model. The result's total is `weight` times the sum of the terms.
  std::function<Loss(double weight)> loss;

  /// The same, but it refuses a total that is not one number.
  Loss scalar_loss(double weight) const;
};

/// The bytes that a pass needs beside the parameters.
struct Activations {
  /// What backward needs of forward.
  double saved = 0;
  /// What lives only for a while, at each place where the peak can fall.
  double in_block = 0, in_last_stage = 0, in_first_stage = 0;
  /// What else stays in memory, such as a tokenizer.
  double overhead = 0;
};

struct Workload {
  /// Described, and not yet filled.
  std::shared_ptr<Module> model;
  ShardingPlan sharding;
  /// The repeated layers: those that `--recompute` runs again, and that reports number.
  std::vector<Module*> blocks;
  /// The paths of the modules that `diagnose` may blame. If there are none, it finds them itself.
  std::vector<std::string> sites;

  int64_t examples = 0;
  /// Of an example, in tokens.
  int64_t longest = 1;
  double mean_length = 1;
  std::function<MicroBatch(std::span<const int64_t> examples)> micro_batch;

  // The rest is optional.

  /// Every rank calls it, and the first writes the trained model inside `run`. Returns where.
  std::function<fs::path(const Shards&, const RunInfo&, const fs::path& run, bool is_finished)>
      export_weights;
  /// Every rank calls it with the trained weights, once the run has finished or been stopped.
  std::function<void(const Shards&)> on_trained;
  /// The mean over the held-out examples. Every rank calls it.
  std::function<double(const Recipe&, Shards&)> held_out_loss;
  std::function<void(const fs::path&)> save_held_out;
  /// For a micro-batch of `tokens` tokens.
  std::function<Activations(const Recipe&, const Settings&, double tokens, bool training)>
      activations;
  /// The format that a parameter is read from, if it comes from a file.
  std::function<std::optional<Format>(const Parameter&)> stored_format;
  /// The recipe that the weights were last trained under.
  std::string trained_under;
  /// The loss of guessing evenly.
  double chance_loss = INFINITY;
  /// What an export takes beside its tensors.
  double export_overhead = 0;

  /// Every file and folder that it reads.
  std::vector<fs::path> inputs;
  /// For the user, a sentence each: about the data, and about what is risky.
  std::vector<std::string> notes, warnings;
  int64_t cut_rows = 0, dropped_rows = 0, held_out_in_training = 0;

  /// Consecutive groups of `rows` of these examples; the last may be smaller.
  std::vector<MicroBatch> micro_batches(std::span<const int64_t> chosen, size_t rows) const;
  /// Roughly, for forward and backward on this many tokens.
  double flops(double tokens) const;
};

/// What a run gives the function that opens its workload.
struct Opening {
  /// To be completed: the settings that were left open, and the hashes of the inputs.
  RunInfo& info;
  /// The run that this one resumes or branches from, or null.
  const RunInfo* origin = nullptr;
  /// The settings that were given, by name.
  std::span<const std::string> given;
  /// Refuses hashes that differ from those that the run is tied to. The run calls it afterwards;
  /// calling it sooner saves slow work.
  std::function<void()> check_inputs;
  /// Whether the trained weights will come from a checkpoint.
  bool has_checkpoint = false;
};

/// The endless order of a run's examples: epoch after epoch, each shuffled by the seed. A place in
/// it is all that a checkpoint needs to know.
class Order {
 public:
  Order(int64_t examples, bool shuffle, Seed seed)
      : examples_(examples), shuffle_(shuffle), seed_(seed) {}

  /// The examples at places [begin, end).
  std::vector<int64_t> take(int64_t begin, int64_t end);

 private:
  int64_t examples_;
  bool shuffle_;
  Seed seed_;
  int64_t epoch_ = -1;
  std::vector<int64_t> permutation_;
};

}  // namespace guardbit
