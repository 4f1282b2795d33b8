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

  RowNorm describe(double eps, bool centred) const {
    return {x.array(),    gain.array(), bias.array(), x.count() / gain.count(),
            gain.count(), eps,          centred};
  }
};

// A gain's gradient, from that of each head, [heads, width]. Where the heads are split, all ranks
// add up all of them, in one rank's order.
Tensor sum_of_heads(Tensor each, const Split& split, const Tensor& gain, const Format& format) {
  if (split)
    each = split.peers->gathered(each).reshaped({split.parts * each.size(0), each.size(1)});
  return each.size(0) == 1 ? each.reshaped(gain.shape()) : sum_to(each, gain.shape(), format);
}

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
    const int64_t width = in.gain.count(), heads = in.x.size(-1) / width;
    Tensors out(3);
    if (c.wanted[0]) out[0] = empty_like(in.x, *c.wanted[0]);
    for (const int i : {1, 2}) {
      if (!c.wanted[i]) continue;
      const bool is_total = heads == 1 && !c.split;
      out[i] = Tensor::empty({heads, width}, is_total ? *c.wanted[i] : wide_for(*c.wanted[i]),
                             dy.device());
    }
    kernels(dy).norm_gradient(in.describe(eps, centred),
                              {dy.array(), out[0].array(), out[1].array(), out[2].array(), heads});
    for (const int i : {1, 2}) {
      if (out[i]) out[i] = sum_of_heads(out[i], c.split, in.gain, *c.wanted[i]);
    }
    return out;
  };
  return apply(
      {.name = name, .forward = forward, .gradient = gradient, .cheap = true, .split = x.split()},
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
