#pragma once

#include <span>
#include <vector>

#include "engine/random.h"
#include "train/data/dataset.h"

namespace guardbit {

/// Rows end to end, with no padding.
struct MicroBatch {
  std::vector<int32_t> inputs, targets, lengths;

  void add(const Example& row);
  /// The targets that count in the loss.
  int64_t counted() const;
};

/// Consecutive groups of `rows` examples; the last may be smaller.
std::vector<MicroBatch> micro_batches(const Dataset& data, std::span<const int64_t> examples,
                                      int64_t rows);

/// The rows that fit a token budget which depends on the kind of device alone.
int64_t default_micro_batch(std::string_view device, int64_t longest_row);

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
