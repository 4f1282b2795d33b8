#pragma once

#include "engine/math.h"

namespace guardbit::element {

/// The numbers of one optimizer step that the host knows before it starts.
struct AdamSettings {
  double lr = 0, beta1 = 0, beta2 = 0, eps = 0, weight_decay = 0;
  /// 1 - beta^t.
  double correction1 = 1, correction2 = 1;
  /// The largest gradient norm, or 0 for no clipping.
  double clip = 0;
  double loss_scale = 1;
};

/// What the device alone knows until the step's end. Both are doubles in its memory.
struct StepTotals {
  /// Of the gradients as they are stored, with the loss scale in them.
  double sum_of_squares;
  double loss;

  GUARDBIT_HOST_DEVICE bool finite() const {
    return math::is_finite(sum_of_squares) && math::is_finite(loss);
  }
  GUARDBIT_HOST_DEVICE double gradient_norm(double loss_scale) const {
    return std::sqrt(sum_of_squares) / loss_scale;
  }
  /// What unscales and clips the gradients. The limit applies to the true norm: clipping scaled
  /// gradients would shrink them by the scale.
  GUARDBIT_HOST_DEVICE double gradient_factor(double clip, double loss_scale) const {
    const double limit = clip / (gradient_norm(loss_scale) + 1e-6);
    return (clip > 0 && limit < 1 ? limit : 1) / loss_scale;
  }
};

/// PyTorch's AdamW for one element. Build it once, outside the loop.
template <class T>
class AdamUpdate {
 public:
  GUARDBIT_HOST_DEVICE AdamUpdate(const AdamSettings& s, const StepTotals& totals, bool decays)
      : keep_(T(decays ? 1 - s.lr * s.weight_decay : 1)),
        rate1_(T(1 - s.beta1)),
        beta2_(T(s.beta2)),
        rate2_(T(1 - s.beta2)),
        step_(T(s.lr / s.correction1)),
        root2_(T(std::sqrt(s.correction2))),
        eps_(T(s.eps)),
        unscale_(T(totals.gradient_factor(s.clip, s.loss_scale))) {}

  GUARDBIT_HOST_DEVICE void operator()(T gradient, T& weight, T& first, T& second) const {
    const T g = gradient * unscale_;
    first = first + rate1_ * (g - first);
    second = beta2_ * second + rate2_ * g * g;
    weight = weight * keep_ - step_ * (first / (std::sqrt(second) / root2_ + eps_));
  }

 private:
  T keep_, rate1_, beta2_, rate2_, step_, root2_, eps_, unscale_;
};

}  // namespace guardbit::element
