#include "train/language/batches.h"

#include <algorithm>
#include <numeric>

namespace guardbit {

void MicroBatch::add(const Example& row) {
  inputs.insert(inputs.end(), row.inputs.begin(), row.inputs.end());
  targets.insert(targets.end(), row.targets.begin(), row.targets.end());
  lengths.push_back(int32_t(row.inputs.size()));
}

int64_t MicroBatch::counted() const {
  return std::count_if(targets.begin(), targets.end(), [](int32_t id) { return id >= 0; });
}

std::vector<MicroBatch> micro_batches(const Dataset& data, std::span<const int64_t> examples,
                                      int64_t rows) {
  std::vector<MicroBatch> batches;
  for (int64_t i = 0; i < std::ssize(examples); ++i) {
    if (i % rows == 0) batches.emplace_back();
    batches.back().add(data[examples[i]]);
  }
  return batches;
}

int64_t default_micro_batch(std::string_view device, int64_t longest_row) {
  return std::max<int64_t>(1, (device == "cpu" ? 1024 : 16384) / longest_row);
}

std::vector<int64_t> Order::take(int64_t begin, int64_t end) {
  std::vector<int64_t> taken;
  for (int64_t place = begin; place < end; ++place) {
    if (shuffle_ && place / examples_ != epoch_) {
      epoch_ = place / examples_;
      permutation_.resize(examples_);
      std::iota(permutation_.begin(), permutation_.end(), 0);
      // Not std::shuffle, whose draws differ between standard libraries.
      const Seed draws = seed_.with(epoch_);
      for (int64_t i = examples_ - 1; i > 0; --i) {
        std::swap(permutation_[i], permutation_[draws.bits(i) % (i + 1)]);
      }
    }
    taken.push_back(shuffle_ ? permutation_[place % examples_] : place % examples_);
  }
  return taken;
}

}  // namespace guardbit
