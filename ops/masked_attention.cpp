// Attention under any mask, from the general ops. It rounds where the fused, causal op does.

#include "engine/context.h"
#include "ops/operands.h"
#include "ops/ops.h"
#include "ops/transformer.h"

namespace guardbit {
namespace {

class Heads {
 public:
  explicit Heads(const Call& c)
      : q(c.inputs[0].to(c.formats.wide())),
        k(c.inputs[1].to(q.format())),
        v(c.inputs[2].to(q.format())),
        scale(1 / std::sqrt(double(q.size(-1)))),
        call_(c) {}

  Tensor scores() const { return matmul(q, k.transposed()); }

  Tensor probabilities() const {
    const Tensor scaled =
        rounded(scores(), call_.formats.scores, call_.seed).to(q.format()) * scale;
    const Tensor& mask = call_.inputs[3];
    return softmax(mask ? scaled + mask.to(q.format()) : scaled);
  }

  Tensor narrowed(const Tensor& x) const { return x.to(call_.formats.compute).to(q.format()); }

  const Tensor q, k, v;
  const double scale;

 private:
  const Call& call_;
};

Tensors attention_gradient(const Call& c) {
  const Heads heads(c);
  const Tensor dy = c.dy.to(heads.q.format()), p = heads.probabilities();
  const Tensor dp = matmul(dy, heads.v.transposed());
  const Tensor dmasked = p * (dp - sum(p * dp, -1));
  const Tensor dscores = heads.narrowed(dmasked * heads.scale);
  return {matmul(dscores, heads.k), matmul(dscores.transposed(), heads.q),
          matmul(heads.narrowed(p).transposed(), dy),
          c.wanted[3] ? detail::sum_to(dmasked, c.inputs[3].shape(), *c.wanted[3]) : Tensor()};
}

}  // namespace

Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& mask) {
  const auto without = [](const Tensor& x, int axis) {
    Shape shape = x.shape();
    shape.erase(shape.begin() + x.resolve_axis(axis));
    return shape;
  };
  if (without(q, -2) != without(k, -2) || without(k, -1) != without(v, -1) || k.count() == 0) {
    refuse(
        "attention: q {}, k {} and v {} are not [..., queries, n], [..., keys, n] and [..., keys, "
        "m].",
        to_string(q.shape()), to_string(k.shape()), to_string(v.shape()));
  }
  Shape of_scores = q.shape();
  of_scores.back() = k.size(-2);
  detail::require_floating("attention", {mask});
  if (mask) mask.broadcast(of_scores);  // It refuses a mask that does not fit.

  const auto forward = [](const Call& c) {
    const Heads heads(c);
    return Tensors{matmul(heads.narrowed(heads.probabilities()), heads.v).to(c.output)};
  };
  const auto peak = [](const Call& c) {
    const detail::Bare bare;
    return c.inputs[0].count() > 0 ? max(abs(Heads(c).scores())).item<double>() : 0;
  };
  return apply({.name = "attention",
                .forward = forward,
                .gradient = attention_gradient,
                .inner = InnerValues{"scores", &Formats::scores, peak}},
               {{q}, {k}, {v}, {mask, Role::stored}})[0];
}

}  // namespace guardbit
