// Muon, as torch.optim.Muon has it: Nesterov's momentum, made nearly orthogonal.

#include "ops/ops.h"
#include "ops/product.h"
#include "train/optimizers/rule.h"

namespace guardbit {
namespace {

// a b, or a b', left wide. The operands stay narrow, so that tensor cores can take them.
Tensor wide_product(const Tensor& a, const Tensor& b, bool transposed = false) {
  const Format wide = wide_for(a.format());
  Tensor out = Tensor::empty({a.size(0), b.size(transposed ? 0 : 1)}, wide, a.device());
  detail::multiply({.main = {{a, a.format()}, {b, b.format(), transposed}}, .accumulate = wide},
                   out);
  return out;
}

// Five Newton-Schulz iterations, which move all but the tiniest singular values to about 1. Each
// `round` is a rounding that PyTorch makes in bf16.
Tensor orthogonalised(const Tensor& matrix, const Format& format, Seed seed) {
  constexpr double a = 3.4445, b = -4.775, c = 2.0315, least_norm = 1e-7;
  // Rounded values are held without the random mode, so that no product draws for them again.
  Format held = format;
  if (is_stochastic(format)) held.rounding.mode = Rounding::nearest;
  uint64_t roundings = 0;
  const auto round = [&](const Tensor& x) {
    return rounded(x, format, seed.with(roundings++)).to(held);
  };
  const auto wide = [&](const Tensor& x) { return x.to(wide_for(format)); };

  // x x' is the smaller of the two squares.
  const bool is_tall = matrix.size(0) > matrix.size(1);
  Tensor x = wide(round(is_tall ? matrix.transposed().contiguous() : matrix));
  x = round(x / clamp(wide(round(sqrt(sum(x * x)))), least_norm, INFINITY));
  for (int iteration = 0; iteration < 5; ++iteration) {
    const Tensor y = round(wide_product(x, x, true));
    const Tensor z = round(wide(y) * b + wide_product(y, y) * c);
    x = round(wide(x) * a + wide_product(z, x));
  }
  return (is_tall ? x.transposed() : x).to(matrix.format());
}

}  // namespace

bool is_hidden_matrix(const Module& module, const Parameter& p) {
  const bool is_factor = p.name.ends_with(".lora_A.weight") || p.name.ends_with(".lora_B.weight");
  return p.shape.size() == 2 && (is_factor ? module.reach : p.reach) == Reach::always;
}

OptimizerRule muon(double momentum) {
  const auto step = [momentum](const OptimizerRule::Piece& p, const OptimizerRule::Step& now) {
    const Tensor& average = p.state[0];
    const auto toward_gradient = [&] { return average + (p.gradient - average) * (1 - momentum); };
    average.assign(toward_gradient());
    // Nesterov's look ahead is the same move once more.
    const Tensor direction = orthogonalised(toward_gradient(), p.parameter->formats.muon, p.seed);
    const double aspect = double(p.weights.size(0)) / double(p.weights.size(1));
    p.weights.assign(p.weights * (1 - now.lr * now.options.weight_decay) -
                     direction * (now.lr * std::sqrt(std::max(1.0, aspect))));
  };
  return {.name = "muon",
          .title = "Muon",
          .state = {{"momentum"}},
          .step = step,
          .flags = {"weight-decay"},
          .covers = is_hidden_matrix,
          .takes_whole = true,
          .inner = {{"muon", &Formats::muon}}};
}

}  // namespace guardbit
