#include "train/optimizers/wide_step.h"

#include "engine/context.h"
#include "ops/operands.h"
#include "ops/ops.h"

namespace guardbit::detail {
namespace {

// Whole units, so that no scale block is cut, and few enough to stay in cache.
constexpr int64_t piece_size = 64 * unit_size, piece_size_on_a_gpu = 16384 * unit_size;

Tensor widened(const Tensor& x, const Format& wide) {
  return x.format() == wide ? x.clone() : x.to(wide);
}

// fp32 arithmetic would leave nothing below an fp32 weight's last place to keep or to draw on.
Format wide_enough(const Formats& f) {
  const bool keeps_more = f.update != UpdateRule::nearest || is_stochastic(f.weights);
  if (keeps_more && f.weights.grid.fraction_bits > fp16.grid.fraction_bits) return fp64;
  for (const Format& state : {f.weights, f.first_moment, f.second_moment}) {
    if (wide_for(state) == fp64) return fp64;
  }
  return fp32;
}

}  // namespace

bool steps_wide(const Formats& f) {
  return f.update != UpdateRule::nearest || rounds_apart(f.weights) ||
         rounds_apart(f.first_moment) || rounds_apart(f.second_moment);
}

void step_wide(Parameter& p, const Tensor& first, const Tensor& second,
               const element::AdamSettings& settings, const Tensor& totals, Seed seed) {
  const Bare bare;
  const Formats& f = p.formats;
  const Format wide = wide_enough(f);
  Format weights = f.weights;
  if (f.update == UpdateRule::stochastic) weights.rounding.mode = Rounding::stochastic;

  const int64_t count = p.master.count();
  const int64_t piece = &totals.device() == &cpu() ? piece_size : piece_size_on_a_gpu;
  for (int64_t begin = 0; begin < count; begin += piece) {
    const auto part = [&](const Tensor& x) {
      return x.sliced(0, begin, std::min(count, begin + piece));
    };
    const auto store = [&](const Tensor& to, const Tensor& exact, const Format& format,
                           std::string_view purpose) {
      part(to).assign(rounded(exact, format, p.seed_for(purpose, seed), p.first + begin));
    };
    Tensor w = widened(part(p.master), wide);
    if (p.remainder) w = w + part(p.remainder).to(wide);
    const Tensor m = widened(part(first), wide), v = widened(part(second), wide);
    const AdamTensor tensor{.weights = w.array(),
                            .gradient = part(p.gradient).array(),
                            .first = m.array(),
                            .second = v.array(),
                            .count = w.count(),
                            .decays = p.shape.size() > 1};
    kernels(w).adamw({&tensor, 1}, settings,
                     static_cast<const element::StepTotals*>(totals.data()));

    store(p.master, w, weights, "weights");
    store(first, m, f.first_moment, "first moment");
    store(second, v, f.second_moment, "second moment");
    if (p.remainder) store(p.remainder, w - part(p.master).to(wide), f.weights, "remainder");
    if (p.value_shard) part(p.value_shard).assign(part(p.master));
  }
}

}  // namespace guardbit::detail
