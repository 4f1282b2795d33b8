#include <fmt/format.h>

#include <cmath>
#include <limits>

#include "ops/kernels/digest_math.h"
#include "ops/kernels/kernels.h"
#include "ops/reference/cases.h"

namespace guardbit::reference {
namespace {

using Comparisons = std::vector<Comparison>;

constexpr double inf = std::numeric_limits<double>::infinity();
constexpr double nan = std::numeric_limits<double>::quiet_NaN();

Bounded exactly(const Tensor& x) { return reshaped(stored(x, fp64), 1); }

Tensor misaligned(const Tensor& x, const Format& format, Device& device) {
  return laid_out(x.to(format), Layout::shifted, device);
}

// Each narrow format's ties and limits, the values beside them, and the specials.
Tensor awkward_values(const Shape& shape) {
  std::vector<double> values{0, inf, -inf, nan};
  for (const Format& f : {fp32, tf32, fp16, bf16}) {
    const double u = unit_roundoff(f), tiny = smallest_subnormal(f);
    const double overflow = std::ldexp(2 - u, max_exponent(f));
    for (const double tie : {1 + u, 1 + 3 * u, tiny / 2, 1.5 * tiny, overflow}) {
      for (const double nudge : {0.0, 0x1p-23, -0x1p-23, 0x1p-50, -0x1p-50}) {
        values.insert(values.end(), {tie * (1 + nudge), -tie * (1 + nudge)});
      }
    }
  }
  const Seed seed{2};
  for (auto i = int64_t(values.size()); i < element_count(shape); ++i) {
    values.push_back(std::ldexp(2 * seed.uniform(i) - 1, int(i % 48) - 28));
  }
  return Tensor::from(values, shape, fp64);
}

Comparisons convert(const Format& from, const Format& to, Device& device) {
  const Shape shape{3, 5, 37};
  const Tensor values = awkward_values(shape).to(from);
  const Bounded expected = exactly(values);
  const Tensor x = misaligned(values, from, device);

  const Tensor whole = Tensor::empty(shape, to, device);
  whole.assign(x);
  const Tensor swapped = Tensor::empty({37, 5, 3}, to, device);
  swapped.assign(x.transposed(0, 2));
  const Tensor repeated = Tensor::empty({3, 5, 37}, to, device);
  repeated.assign(x.sliced(1, 0, 1).broadcast(shape));
  const Bounded first_rows = gather(expected, slice_indices(shape, 1, 0, 1));

  const Tensor frame = Tensor::zeros({3, 5, 40}, to, device);
  frame.sliced(2, 1, 38).assign(x);
  Bounded framed = expected.zeros(frame.count(), 1);
  place(framed, slice_indices(frame.shape(), 2, 1, 38), expected);

  return {{"contiguous", whole, expected, to},
          {"transposed", swapped, gather(expected, transpose_indices(shape, 0, 2)), to},
          {"broadcast", repeated, gather(first_rows, broadcast_indices({3, 1, 37}, shape)), to},
          {"into a slice", frame, framed, to}};
}

Comparisons copy_indices(Device& device) {
  // As floats these would be signalling NaNs, and they have too many digits for one.
  std::vector<int32_t> ids(35);
  for (int32_t i = 0; i < 35; ++i) ids[i] = 0x7f800001 + i;
  const std::vector<int32_t> got =
      Tensor::indices(ids, device).reshaped({5, 7}).transposed().clone().to_vector<int32_t>();
  const Bounded expected = transposed(Bounded({ids.begin(), ids.end()}, 7, fp64));
  return {{"transposed", Tensor::from({got.begin(), got.end()}, {7, 5}, fp64), expected, fp64}};
}

// The order of the additions is fixed, so the sum is known to the bit.
Comparisons add(const std::vector<Format>& formats, const Format& result, int64_t count,
                Device& device) {
  Format wide = wide_for(result);
  for (const Format& format : formats) wide = format == fp64 ? fp64 : wide;
  Tensors terms;
  std::vector<Array> arrays;
  std::vector<double> total(count);
  for (const Format& format : formats) {
    const Tensor x = uniform({count}, -4, 4, Seed{terms.size()});
    terms.push_back(count % 2 == 0 ? x.to(format).to(device) : misaligned(x, format, device));
    arrays.push_back(terms.back().array());
    const Bounded term = exactly(terms.back());
    for (int64_t i = 0; i < count; ++i) total[i] = nearest(total[i] + term.value[i], wide);
  }
  const Tensor out = result == formats[0] ? terms[0] : Tensor::empty({count}, result, device);
  device.add(arrays, out.array(), count);
  return {{"the sum", out, Bounded(total, 1, fp64), result}};
}

// The sum of the squares, and then the hash. `x` is digested in pieces of `length`.
Tensor digested(const Tensor& x, int64_t length) {
  constexpr int64_t digits = element::ExactSum::digits;
  const Tensor sums = Tensor::zeros({digits + 2}, fp64, x.device());
  auto* const squares = static_cast<double*>(sums.data());
  std::vector<detail::Run> runs;
  for (int64_t at = 0; at < x.count(); at += length) {
    runs.push_back(
        {x.array() + at, std::min(length, x.count() - at), squares, squares + digits + 1, at});
  }
  detail::kernels(x.device()).digest(runs);
  detail::kernels(x.device()).round_sum(squares, squares + digits);
  const std::vector<double> found = sums.to_vector<double>();
  return Tensor::from({found[digits], std::fmod(found[digits + 1], 0x1p32)}, {2}, fp64);
}

Comparisons digest(const Format& format, Device& device) {
  Comparisons all;
  const auto sum_of = [&](const Tensor& x) { return digested(x, x.count()).sliced(0, 0, 1); };
  // Squares that overflow or vanish in the format itself.
  for (const double size :
       {std::min(largest_finite(format), 1e100), 1.0, std::max(smallest_normal(format), 1e-50)}) {
    std::vector<double> values(1500);
    for (size_t i = 0; i < values.size(); ++i) {
      values[i] = std::ldexp(size * (2 * Seed{3}.uniform(i) - 1), -int(i % 97));
    }
    const Tensor x = misaligned(Tensor::from(values, {std::ssize(values)}, fp64), format, device);
    const Tensor whole = digested(x, x.count());
    all.push_back({"the sum", whole.sliced(0, 0, 1), column_sums(exactly(x) * exactly(x)), fp64});
    all.push_back({"in pieces", digested(x, 333), exactly(whole), fp64});
    all.push_back({"aligned", digested(x.clone(), x.count()), exactly(whole), fp64});
    all.push_back({"on the CPU", digested(x.to(cpu()), 777), exactly(whole), fp64});
  }
  std::vector<double> uneven(1025, 0x1p-14);
  uneven[0] = 0x1p14;
  all.push_back({"terms that a running total in fp64 would drop",
                 sum_of(Tensor::from(uneven, {1025}, format, device)),
                 Bounded({0x1p28 + 0x1p-18}, 1, fp64), fp64});
  for (const double fault : {inf, nan}) {
    all.push_back({"a sum that is not finite",
                   sum_of(Tensor::from({1, -fault}, {2}, format, device)),
                   Bounded({fault}, 1, fp64), fp64});
  }
  return all;
}

struct Step {
  std::string name;
  double clip, loss_scale;
  element::StepTotals totals;
};

struct AdamState {
  Bounded weights, first, second;
};

// torch.nn.utils.clip_grad_norm_, then torch.optim.AdamW.
AdamState adamw_step(const AdamState& old, const Bounded& gradient, const element::AdamSettings& s,
                     double sum_of_squares, bool decays) {
  const double norm = std::sqrt(sum_of_squares) / s.loss_scale;
  const double clipping = s.clip > 0 ? std::min(1.0, s.clip / (norm + 1e-6)) : 1;
  const Bounded g = gradient / s.loss_scale * clipping;
  const Bounded m = old.first + (1 - s.beta1) * (g - old.first);
  const Bounded v = s.beta2 * old.second + (1 - s.beta2) * g * g;
  const Bounded decayed = decays ? old.weights * (1 - s.lr * s.weight_decay) : old.weights;
  return {decayed - s.lr / s.correction1 * m / (sqrt(v) / std::sqrt(s.correction2) + s.eps), m, v};
}

Comparisons adamw(const Formats& f, const Step& step, Device& device) {
  const element::AdamSettings settings{.lr = 0.02,
                                       .beta1 = 0.9,
                                       .beta2 = 0.95,
                                       .eps = 1e-3,
                                       .weight_decay = 0.3,
                                       .correction1 = 1 - 0.9 * 0.9,
                                       .correction2 = 1 - 0.95 * 0.95,
                                       .clip = step.clip,
                                       .loss_scale = step.loss_scale};
  const bool finite = std::isfinite(step.totals.sum_of_squares + step.totals.loss);
  std::vector<detail::AdamTensor> tensors;
  Tensors gradients, working_copies, masters;
  Comparisons all;
  for (const int64_t count : {1, 1100, 37, 43}) {
    const auto make = [&](double low, double high, const Format& format, uint64_t label) {
      const Tensor x = uniform({count}, low, high, Seed{label}.with(count));
      // A GPU reads this one in whole packs, but for its end.
      return count == 43 ? x.to(format).to(device) : misaligned(x, format, device);
    };
    const Tensor weights = make(-1, 1, f.weights, 0), first = make(-0.1, 0.1, f.first_moment, 1);
    const Tensor second = make(0, 0.01, f.second_moment, 2);
    const Tensor gradient = make(-step.loss_scale, step.loss_scale, f.grads, 3);
    const Tensor value_shard = f.compute == f.weights ? Tensor() : make(-1, 1, f.compute, 4);
    const bool decays = count != 37;
    tensors.push_back({weights.array(), gradient.array(), first.array(), second.array(),
                       value_shard.array(), count, decays});
    gradients.push_back(gradient);

    const Format wide = wide_for(f.weights);
    AdamState state{stored(weights, wide), stored(first, wide), stored(second, wide)};
    if (finite) {
      state =
          adamw_step(state, stored(gradient, wide), settings, step.totals.sum_of_squares, decays);
    }
    all.push_back({"weights", weights, state.weights, f.weights});
    all.push_back({"first moments", first, state.first, f.first_moment});
    all.push_back({"second moments", second, state.second, f.second_moment});
    if (!value_shard) continue;
    working_copies.push_back(value_shard);
    masters.push_back(finite ? weights : value_shard.clone());
  }
  const Tensor totals =
      Tensor::from({step.totals.sum_of_squares, step.totals.loss}, {2}, fp64, device);
  detail::kernels(device).adamw(tensors, settings,
                                static_cast<const element::StepTotals*>(totals.data()));
  for (size_t i = 0; i < masters.size(); ++i) {
    all.push_back({"the working copy", working_copies[i], exactly(masters[i]), f.compute});
  }
  return all;
}

std::vector<Check> make_kernel_checks() {
  std::vector<Check> all;
  for (const Format& from : {fp64, fp32, fp16, bf16}) {
    for (const Format& to : {fp64, fp32, tf32, fp16, bf16}) {
      all.push_back({fmt::format("convert {} to {}", from.name, to.name), 2000,
                     [=](Device& device) { return convert(from, to, device); }});
    }
    all.push_back({fmt::format("digest {}", from.name), 6000,
                   [=](Device& device) { return digest(from, device); }});
  }
  all.push_back({"convert int32", 70, copy_indices});

  struct Sum {
    std::vector<Format> terms;
    Format result;
    int64_t count = 1031;
  };
  for (const Sum& sum : std::vector<Sum>{{{fp32}, bf16},
                                         {{fp32, bf16}, fp32, 40001},
                                         {{bf16, bf16}, bf16, 1},
                                         {{bf16, fp32, fp16}, fp32, 1030},
                                         {{fp16, fp16, fp32}, fp16},
                                         {{fp32, fp32, fp32, fp32}, fp32},
                                         {{bf16, bf16, bf16, bf16}, bf16},
                                         {{fp32, fp64}, bf16},
                                         {{fp32, fp32, fp16}, fp64}}) {
    std::string name = "add";
    for (const Format& term : sum.terms) name += fmt::format(" {}", term.name);
    all.push_back({fmt::format("{} to {}", name, sum.result.name), 3 * sum.count,
                   [=](Device& device) { return add(sum.terms, sum.result, sum.count, device); }});
  }

  for (const char* recipe : {"fp64", "fp32", "bf16-mixed", "fp16-mixed", "bf16-true",
                             "fp16-mixed,weights=bf16,moments.first=bf16"}) {
    for (const Step& step : std::vector<Step>{{"unclipped", 0, 1, {25, 2}},
                                              {"below the limit", 6, 1024, {25 * 0x1p20, 2}},
                                              {"clipped", 1, 1024, {25 * 0x1p20, 2}},
                                              {"infinite gradient", 1, 1024, {inf, 2}},
                                              {"NaN gradient", 0, 1, {nan, 2}},
                                              {"NaN loss", 1, 1, {25, nan}}}) {
      all.push_back({fmt::format("adamw {} [{}]", step.name, recipe), 6000,
                     [=](Device& device) { return adamw(Recipe(recipe).at(""), step, device); }});
    }
  }
  return all;
}

}  // namespace

const std::vector<Check>& kernel_checks() {
  static const std::vector<Check> list = make_kernel_checks();
  return list;
}

}  // namespace guardbit::reference
