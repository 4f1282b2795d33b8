#include "train/workload.h"

#include <numeric>

namespace guardbit {

Loss MicroBatch::scalar_loss(double weight) const {
  Loss found = loss(weight);
  if (found.total.count() != 1) {
    refuse("the loss has the shape {}, and training needs one number. Take its mean or its sum.",
           to_string(found.total.shape()));
  }
  return found;
}

std::vector<MicroBatch> Workload::micro_batches(std::span<const int64_t> chosen,
                                                size_t rows) const {
  std::vector<MicroBatch> batches;
  for (size_t first = 0; first < chosen.size(); first += rows) {
    batches.push_back(micro_batch(chosen.subspan(first, std::min(rows, chosen.size() - first))));
  }
  return batches;
}

double Workload::flops(double tokens) const {
  double parameters = 0;
  for (const Parameter* p : model->parameters()) parameters += double(p->count());
  return 6 * parameters * tokens;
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
