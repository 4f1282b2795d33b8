#pragma once

// Delayed scaling: an operand's scale comes from its maxima in earlier steps.

#include <algorithm>
#include <array>
#include <utility>

#include "engine/tensor.h"

namespace guardbit {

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

  /// Notes a maximum of this step. It stays on its device, so that nothing waits for it.
  void see(Tensor maximum) { seen_.push_back(std::move(maximum)); }

  /// The largest finite one of those, which are then forgotten.
  double take_seen() {
    double most = 0;
    for (const Tensor& maximum : std::exchange(seen_, {})) {
      if (const auto size = maximum.item<double>(); math::is_finite(size))
        most = std::max(most, size);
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
  Tensors seen_;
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
