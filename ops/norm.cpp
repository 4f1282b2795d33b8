#include "ops/operands.h"
#include "ops/transformer.h"

namespace guardbit {
namespace {

using namespace detail;

// Holds the contiguous tensors that a kernel's description points into.
struct NormOperands {
  Tensor x, gain, bias;

  explicit NormOperands(const Call& c)
      : x(c.inputs[0].contiguous()),
        gain(c.inputs[1].contiguous()),
        bias(contiguous_or_absent(c.inputs[2])) {}

  Norm describe(double eps, bool centred) const {
    return {x.array(),    gain.array(), bias.array(), x.count() / gain.count(),
            gain.count(), eps,          centred};
  }
};

Tensor norm(std::string_view name, const Tensor& x, const Tensor& gain, const Tensor& bias,
            double eps, bool centred) {
  if (x.rank() == 0 || x.count() == 0 || gain.rank() != 1 || gain.count() == 0 ||
      x.size(-1) % gain.count() != 0 || (bias && bias.shape() != gain.shape())) {
    refuse("{}: an input of {} does not fit a gain of {}{}.", name, to_string(x.shape()),
           to_string(gain.shape()), bias ? " and a bias of " + to_string(bias.shape()) : "");
  }
  require_floating(name, {x, gain, bias});

  const auto forward = [=](const Call& c) {
    const NormOperands in(c);
    const Tensor y = empty_like(in.x, c.output);
    kernels(y).norm(in.describe(eps, centred), y.array());
    return Tensors{y};
  };
  const auto gradient = [=](const Call& c) {
    const NormOperands in(c);
    const Tensor dy = c.dy.contiguous();
    Tensors out(3);
    for (int i = 0; i < 3; ++i) {
      if (c.wanted[i]) out[i] = empty_like(c.inputs[i], *c.wanted[i]);
    }
    kernels(dy).norm_gradient(in.describe(eps, centred),
                              {dy.array(), out[0].array(), out[1].array(), out[2].array()});
    return out;
  };
  return apply({.name = name, .forward = forward, .gradient = gradient, .cheap = true},
               {{x, Role::stored}, {gain, Role::stored}, {bias, Role::stored}})[0];
}

}  // namespace

Tensor rms_norm(const Tensor& x, const Tensor& gain, double eps) {
  return norm("rms_norm", x, gain, {}, eps, false);
}

Tensor layer_norm(const Tensor& x, const Tensor& gain, const Tensor& bias, double eps) {
  return norm("layer_norm", x, gain, bias, eps, true);
}

}  // namespace guardbit
