// AdamW. Its arithmetic is in ops/kernels/adamw_math.h, which every device compiles.

#include "ops/operands.h"
#include "train/optimizers/rule.h"

namespace guardbit {
namespace {

using Piece = OptimizerRule::Piece;
using Step = OptimizerRule::Step;

// 1 - beta^t
double bias_correction(double beta, int64_t t) { return -math::expm1(double(t) * math::log(beta)); }

void update(std::span<const Piece> pieces, const Step& step, const Tensor& totals, double clip,
            double loss_scale) {
  std::vector<detail::AdamTensor> tensors;
  for (const Piece& p : pieces) {
    tensors.push_back({p.weights.array(), p.gradient.array(), p.state[0].array(),
                       p.state[1].array(), p.value_shard.array(), p.weights.count(), p.decays});
  }
  const OptimizerOptions& o = step.options;
  detail::kernels(totals).adamw(
      tensors,
      {step.lr, o.beta1, o.beta2, o.eps, o.weight_decay, bias_correction(o.beta1, step.t),
       bias_correction(o.beta2, step.t), clip, loss_scale},
      static_cast<const element::StepTotals*>(totals.data()));
}

void plain_step(const Piece& piece, const Step& step) {
  update({&piece, 1}, step, Tensor::zeros({2}, fp64, piece.weights.device()), 0, 1);
}

void fused_step(std::span<const Piece> pieces, const Step& step, const Tensor& totals,
                double loss_scale) {
  update(pieces, step, totals, step.options.clip, loss_scale);
}

}  // namespace

const OptimizerRule& adamw() {
  static const OptimizerRule rule{.name = "adamw",
                                  .title = "Adam",
                                  .state = {{"first moment", &Formats::first_moment},
                                            {"second moment", &Formats::second_moment, true}},
                                  .step = plain_step,
                                  .flags = {"betas", "eps", "weight-decay"},
                                  .fused_step = fused_step};
  return rule;
}

}  // namespace guardbit
