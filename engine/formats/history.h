#pragma once

// Delayed scaling: an operand's scale comes from its maxima in earlier steps.

#include <algorithm>
#include <array>
#include <memory>
#include <utility>

#include "engine/tensor.h"

namespace guardbit {

/// Maxima that stay on their device until one is read, when a single copy fetches them all.
class Maxima {
 public:
  explicit Maxima(Tensor values) : values_(std::move(values)) {}

  /// Room for `count` more, after those of earlier products. The pair's second is its first place.
  static std::pair<std::shared_ptr<Maxima>, int64_t> room_for(int64_t count, Device& device) {
    constexpr int64_t capacity = 4096;
    thread_local std::weak_ptr<Maxima> latest;
    auto page = latest.lock();
    if (!page || &page->values_.device() != &device || !page->fetched_.empty() ||
        page->used_ + count > capacity) {
      latest = page = std::make_shared<Maxima>(Tensor::empty({capacity}, fp32, device));
    }
    return {page, std::exchange(page->used_, page->used_ + count)};
  }

  float* data() const { return static_cast<float*>(values_.data()); }
  double at(int64_t place) {
    if (fetched_.empty()) fetched_ = values_.to_vector<double>();
    return fetched_[place];
  }

 private:
  Tensor values_;
  int64_t used_ = 0;
  std::vector<double> fetched_;
};

class ScaleHistory {
 public:
  /// A maximum, with the number of steps that have been recorded after it.
  struct Peak {
    int32_t age = 0;
    double size = 0;
  };

  /// The largest of the last `steps` maxima, or 0 if there is none.
  double largest(int steps) const {
    const auto peak = std::ranges::find_if(peaks, [&](const Peak& p) { return p.age < steps; });
    return peak != peaks.end() ? peak->size : 0;
  }

  /// The maximum that a format's scale goes by, or 0 for the tensor's own.
  double remembered(const Format& f) const {
    const double size = largest(f.scaling.history);
    // Transformer Engine starts with a scale of 1, which would round most integers to zero.
    return size == 0 && f.grid.exponent_bits > 0 ? largest_finite(f) : size;
  }

  /// Notes a maximum of this step. It stays on its device, so that nothing waits for it.
  void see(std::shared_ptr<Maxima> maxima, int64_t place = 0) {
    seen_.emplace_back(std::move(maxima), place);
  }

  /// The largest finite one of those, which are then forgotten.
  double take_seen() {
    double most = 0;
    for (const auto& [maxima, place] : std::exchange(seen_, {})) {
      if (const double size = maxima->at(place); math::is_finite(size)) most = std::max(most, size);
    }
    return most;
  }

  /// Records a step's maximum. A zero says nothing of the scale, and is left out.
  void advance(double size) {
    if (size == 0) return;
    constexpr int longest_history = 16384;
    std::erase_if(peaks, [&](const Peak& p) { return p.size <= size || p.age >= longest_history; });
    for (Peak& peak : peaks) ++peak.age;
    peaks.push_back({0, size});
  }

  /// Only the maxima that no later one has reached, the oldest and largest first.
  std::vector<Peak> peaks;

 private:
  std::vector<std::pair<std::shared_ptr<Maxima>, int64_t>> seen_;
};

/// The histories of a linear layer, one for each operand of its three products.
struct LayerHistories {
  enum Operand : uint8_t {
    forward_input,
    forward_weight,
    dgrad_grad,
    dgrad_weight,
    wgrad_grad,
    wgrad_input
  };

  std::array<ScaleHistory, 6> of;
  /// Whether an optimizer advances them. If none does, a scale comes from the tensor at hand.
  bool are_kept = false;
};

}  // namespace guardbit
