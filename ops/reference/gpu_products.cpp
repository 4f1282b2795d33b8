// Products for which a GPU has ways of its own: scaled formats on tensor cores, and sums so long
// that cuBLASLt splits them.

#include <fmt/format.h>

#include <cmath>

#include "engine/parallel.h"
#include "ops/product.h"
#include "ops/reference/cases.h"

namespace guardbit::reference {
namespace {

using detail::Factor;
using detail::Sum;
using detail::Term;

struct ScaledLayer {
  std::string activations, gradients = activations;
  int64_t tokens = 37, in = 48, out = 32;
  Format stored = bf16;
  /// With ones on the diagonals of x and W, the results are dy's own values, as they were rounded.
  bool diagonal = false;
  bool lora = false;
};

// Over 24 binades, and with few digits, so that there are subnormals and ties.
Tensor spread_values(const Shape& shape, Seed seed) {
  std::vector<double> values(element_count(shape));
  for (size_t i = 0; i < values.size(); ++i) {
    const auto digits = double(int64_t(seed.bits(2 * i) % 129) - 64);
    values[i] = std::ldexp(digits, -int(seed.bits(2 * i + 1) % 24));
  }
  // Under this maximum a scale for e4m3 or e5m2 is a power of two, which leaves the ties ties.
  values.back() = 112;
  return Tensor::from(values, shape, fp64);
}

Tensor diagonal(const Shape& shape) {
  std::vector<double> values(element_count(shape));
  for (int64_t i = 0; i < std::min(shape[0], shape[1]); ++i) values[i * shape[1] + i] = 1;
  return Tensor::from(values, shape, fp64);
}

// A GPU applies two scales to the finished sum. Each scale is rounded, and so is each product with
// one, and the sum on its way there.
Bounded with_late_scales(Bounded sum) {
  for (size_t i = 0; i < sum.value.size(); ++i)
    sum.error[i] += 5 * unit_roundoff(fp32) * std::fabs(sum.value[i]);
  return sum;
}

// The operands are the CPU's, whose rounding has checks of its own.
Bounded expected_of(Sum sum, Device& device) {
  Format wide = fp32;
  // A GPU's own fp8 sums may keep as few bits as an H100's.
  if (detail::kernels(device).multiplies_codes(sum.main.a.format, sum.main.b.format))
    wide.grid.fraction_bits = 13;
  const auto values = [](const Tensor& x, bool is_transposed, const Format& format) {
    return is_transposed ? transposed(stored(x, format)) : stored(x, format);
  };
  for (Factor* f : {&sum.main.a, &sum.main.b}) f->x = f->x.to(cpu());
  Bounded main = with_late_scales(
      product(values(detail::rounded_factor(sum, &Term::a), sum.main.a.transposed, wide),
              values(detail::rounded_factor(sum, &Term::b), sum.main.b.transposed, wide)));
  if (!sum.extra.a.x) return main;
  return main + product(stored(sum.extra.a.x, fp32), stored(sum.extra.b.x, fp32));
}

std::vector<Comparison> layer_products(const ScaledLayer& l, Device& device) {
  const auto make = [&](const Shape& shape, bool is_diagonal, std::string_view name) {
    return (is_diagonal ? diagonal(shape) : spread_values(shape, Seed{}.with(name)))
        .to(l.stored)
        .to(device);
  };
  const Tensor x = make({l.tokens, l.in}, l.diagonal, "x"),
               w = make({l.out, l.in}, l.diagonal, "w");
  const Tensor dy = make({l.tokens, l.out}, false, "dy");
  const Format f = parse_format(l.activations), g = parse_format(l.gradients);
  const auto into = [&](const Term& main, const Shape& shape, const Format& format) {
    return detail::SumInto{{.main = main, .accumulate = fp32},
                           Tensor::empty(shape, format, device)};
  };
  std::array all{into({{x, f}, {w, f, true}}, dy.shape(), l.stored),
                 into({{dy, g, true}, {x, f}}, w.shape(), fp32),
                 into({{dy, g}, {w, f}}, x.shape(), l.stored)};
  if (l.lora) {
    all[2].sum.extra = {{make({l.tokens, 3}, false, "dlow"), l.stored},
                        {make({3, l.in}, false, "a"), l.stored}};
  }
  detail::multiply(all[0].sum, all[0].out);
  detail::multiply(std::span(all).subspan(1));

  std::vector<Comparison> found;
  for (const auto& [sum, out] : all) {
    const char* const name = std::array{"y", "dw", "dx"}[found.size()];
    found.push_back({name, out, expected_of(sum, device), out.format()});
  }
  return found;
}

struct Large {
  int64_t m, n, k;
  /// How the operands are stored: forward has b transposed, and a weight's gradient has a.
  bool a_transposed, b_transposed;
  std::vector<std::string> formats;
  Format result = fp32;
};

// Sums of 1, 0 and -1 are exact in any order, so one term that is lost shows.
std::vector<Comparison> large_product(const Large& p, const Format& format, Device& device) {
  const auto factor = [&](Shape shape, bool is_transposed, Seed seed) {
    if (is_transposed) std::swap(shape[0], shape[1]);
    const Tensor x = Tensor::empty(shape, fp32);
    parallel_for(x.count(), 1 << 16, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) detail::floats(x)[i] = float(seed.bits(i) % 3) - 1;
    });
    return Factor{x, fp32, is_transposed};
  };
  Sum sum{.main = {factor({p.m, p.k}, p.a_transposed, Seed{1}),
                   factor({p.k, p.n}, p.b_transposed, Seed{2})},
          .accumulate = fp32};
  const Tensor exact = Tensor::empty({p.m, p.n}, fp32);
  detail::multiply(sum, exact);

  for (Factor* f : {&sum.main.a, &sum.main.b})
    *f = {f->x.to(is_scaled(format) ? bf16 : format).to(device), format, f->transposed};
  const Tensor out = Tensor::empty({p.m, p.n}, p.result, device);
  detail::multiply(sum, out);
  const Bounded expected = stored(exact, fp64);
  return {
      {"the product", out, is_scaled(format) ? with_late_scales(expected) : expected, p.result}};
}

}  // namespace

std::vector<Check> gpu_product_checks() {
  std::vector<ScaledLayer> layers{
      {.activations = "e4m3/tensor", .gradients = "e5m2/tensor"},
      {.activations = "e4m3/tensor", .gradients = "e5m2/tensor", .lora = true},
      {.activations = "e4m3/tensor", .tokens = 150, .in = 272, .out = 144, .stored = fp16},
      // cuBLASLt cannot take this one as it lies.
      {.activations = "e4m3/tensor", .in = 35},
      {.activations = "nvfp4", .lora = true}};
  for (const char* format : {"e4m3/tensor", "e5m2/tensor", "mxfp8", "mxfp4", "mxfp8/unbiased",
                             "int8/block32/e8m0", "nvfp4", "nvfp4/4over6"}) {
    const bool is_fp8 = std::string_view(format).ends_with("tensor");
    for (const Format& stored : {bf16, fp32})
      layers.push_back({is_fp8 ? "e4m3/tensor" : format, format, 41, 48, 48, stored, true});
  }
  std::vector<Check> all;
  all.reserve(layers.size());
  for (const ScaledLayer& l : layers) {
    all.push_back({fmt::format("layer of {} and {} from {}, {}x{}x{}{}{}", l.activations,
                               l.gradients, l.stored.name, l.tokens, l.in, l.out,
                               l.diagonal ? ", diagonal" : "", l.lora ? ", with LoRA" : ""),
                   (l.tokens + l.out) * l.in + l.tokens * l.out,
                   [=](Device& device) { return layer_products(l, device); }});
  }

  const std::vector<std::string> types{"fp32", "tf32", "fp16", "bf16", "e4m3/tensor", "int8"};
  for (const Large& p : std::vector<Large>{
           // Weights' gradients: few results, and a term for each token.
           {896, 896, 16384, true, false, types},
           {128, 896, 16384 + 48, true, false, types},
           {16, 896, 16381, true, false, {"fp16", "bf16"}},
           // LoRA's first factor, and the gradient of a head's input. Both are rounded once.
           {1024, 16, 4864, false, true, {"fp16"}, fp16},
           {256, 256, 151936, false, false, {"bf16"}, bf16},
           // Some releases of cuBLAS refuse integers with a side above 65,536.
           {65600, 4, 16, false, true, {"int8"}},
           {4, 65600, 16, false, true, {"int8"}}}) {
    for (const std::string& format : p.formats) {
      all.push_back({fmt::format("large product {} x {} x {} of {}", p.m, p.n, p.k, format),
                     (p.m + p.n) * p.k + p.m * p.n, [=](Device& device) {
                       return large_product(p, parse_format(format), device);
                     }});
    }
  }
  return all;
}

}  // namespace guardbit::reference
