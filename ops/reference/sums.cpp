// The accumulators as docs/reference/accumulators.md states them, one number at a time, and the
// checks of the GEMM against them. They share no arithmetic with the kernels.

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "engine/formats/rounding.h"
#include "engine/formats/tensor_core.h"
#include "ops/operands.h"
#include "ops/reference/cases.h"

namespace guardbit::reference {
namespace {

using Factors = std::span<const double>;
using Comparisons = std::vector<Comparison>;

int exponent(double x, const Format& f) { return std::max(std::ilogb(x), min_exponent(f)); }

double core_block(Factors a, Factors b, double c, const Format& a_format, const Format& b_format,
                  const CoreModel& model) {
  std::vector<double> terms{c};
  double plain = c;
  for (size_t p = 0; p < a.size(); ++p) plain += terms.emplace_back(a[p] * b[p]);
  if (!std::isfinite(plain)) return plain;

  int top = model.core == Core::h100 || model.core == Core::b200 ? -133 : -999;
  if (c != 0) top = std::max(top, exponent(c, fp32));
  for (size_t p = 0; p < a.size(); ++p) {
    if (terms[p + 1] != 0) top = std::max(top, exponent(a[p], a_format) + exponent(b[p], b_format));
  }
  int64_t steps = 0;
  for (const double term : terms) steps += int64_t(std::ldexp(term, model.kept_bits - top));
  if (steps == 0) return 0;
  const double sum = std::ldexp(double(steps), top - model.kept_bits);
  const int last = std::max(std::ilogb(sum) - std::min(model.kept_bits, 23), -149);
  return nearest(std::ldexp(std::trunc(std::ldexp(sum, -last)), last), fp32);
}

// x + y with one rounding: the two neighbours in the format are compared with the exact sum. It
// goes up if it is more than the fraction `limit` of the way.
double rounded_sum(double x, double y, const Format& f, double limit = 0.5) {
  if (std::fabs(x) < std::fabs(y)) std::swap(x, y);
  const double sum = x + y, size = std::fabs(sum);
  if (sum == 0 || !std::isfinite(sum)) return sum;
  const double beyond = (y - (sum - x)) * std::copysign(1.0, sum);
  const double inside = beyond < 0 ? std::nextafter(size, 0.0) : size;
  const double step = std::ldexp(1.0, exponent(inside, f) - f.grid.fraction_bits);
  const double below = std::floor(inside / step), middle = (below + limit) * step;
  if (f.rounding.mode == Rounding::zero) {
    return std::copysign(std::min(below * step, largest_finite(f)), sum);
  }
  const bool tie_goes_up =
      beyond > 0 || (beyond == 0 && !is_stochastic(f) && std::fmod(below, 2) == 1);
  const double result = (below + (size > middle || (size == middle && tie_goes_up))) * step;
  return std::copysign(result > largest_finite(f) ? HUGE_VAL : result, sum);
}

// The B200's instruction for 8-bit operands.
double block_in_halves(Factors a, Factors b, double c, const CoreModel& model) {
  double sum = 0;
  for (const bool first : {true, false}) {
    std::vector<double> x, y;
    for (size_t p = 0; p < a.size(); ++p) {
      if ((p % 4 < 2) == first) x.push_back(a[p]), y.push_back(b[p]);
    }
    sum = core_block(x, y, sum, fp16, fp16, model);
  }
  return rounded_sum(c, sum, fp32);
}

// One element of a product. Its t-th rounding draws seed.noise(first_draw + t * draw_step).
struct Dot {
  Factors a, b;
  Format a_format, b_format, accumulate;
  Seed seed;
  int64_t first_draw, draw_step;

  double chain(size_t begin, size_t end, double sum) const {
    if (accumulate.accumulator.core == Core::none) {
      sum = rounded_sum(sum, 0, accumulate, limit(0));
      for (size_t p = begin; p < end; ++p)
        sum = rounded_sum(sum, a[p] * b[p], accumulate, limit(p + 1));
      return sum;
    }
    const CoreModel& model = *core_model(accumulate.accumulator.core, a_format, b_format);
    for (size_t p = begin; p < end; p += model.block) {
      const size_t terms = std::min<size_t>(model.block, end - p);
      const Factors x = a.subspan(p, terms), y = b.subspan(p, terms);
      sum = model.in_halves ? block_in_halves(x, y, sum, model)
                            : core_block(x, y, sum, a_format, b_format, model);
    }
    return sum;
  }

  double from(double start) const {
    const size_t stretch = accumulate.accumulator.promote;
    if (stretch == 0) return chain(0, a.size(), start);
    for (size_t p = 0; p < a.size(); p += stretch) {
      start = rounded_sum(start, nearest(chain(p, std::min(p + stretch, a.size()), 0), fp32), fp32);
    }
    return start;
  }

  double limit(size_t t) const {
    return is_stochastic(accumulate) ? threshold<double>(seed.noise(first_draw + t * draw_step))
                                     : 0.5;
  }
};

// The kernel's side of a check, and the values that it should see.
struct Side {
  Tensor stored;
  std::vector<double> lines;  // Each row of a, or column of b.
};

struct SumCase {
  std::string accumulate, a_format, b_format = a_format;
  int64_t m = 5, n = 11, k = 150;
  /// Magnitudes are spread over the binades up to this one.
  int highest = 2, binades = 12;
  bool a_down = false, b_down = false, scaled = false, lora = false;
};

// [lines, k], with some zeros.
Side draw_side(const SumCase& c, int64_t lines, int64_t k, const Format& format, bool down,
               Seed seed, Device& device) {
  Side side;
  for (int64_t i = 0; i < lines * k; ++i) {
    const double x = 2 * seed.uniform(2 * i) - 1;
    const auto choice = int(seed.bits(2 * i + 1) % 1024);
    const double spread = choice < 64 ? 0 : std::ldexp(x, c.highest - choice % c.binades);
    side.lines.push_back(is_integer(format) ? std::floor(128 * x) : nearest(spread, format));
  }
  Tensor x = Tensor::from(side.lines, {lines, k}, fp32);
  if (down) x = x.transposed().clone();
  if (is_integer(format)) {
    const std::vector<float> values = x.to_vector<float>();
    const std::vector<int8_t> codes(values.begin(), values.end());
    side.stored = Tensor::empty({lines * k}, int32, device);
    device.upload(side.stored.data(), codes.data(), lines * k);
  } else {
    side.stored = laid_out(x.to(is_simulated(format) ? fp32 : format), Layout::shifted, device);
  }
  return side;
}

detail::Matrix lines_of(const Side& side, int64_t lines, int64_t k, const Format& f, bool down) {
  const Array array{side.stored.data(), is_integer(f) ? int8 : side.stored.format()};
  return down ? detail::Matrix{array, k, lines, lines}.transposed()
              : detail::Matrix{array, lines, k, k};
}

Comparisons check_sum(const SumCase& c, Seed seed, Device& device) {
  const Format accumulate = parse_format(c.accumulate);
  const Format fa = parse_format(c.a_format), fb = parse_format(c.b_format);
  const int64_t m = c.m, n = c.n, k = c.k, rank = 3;
  const Side a = draw_side(c, m, k, fa, c.a_down, seed.with(0), device);
  const Side b = draw_side(c, n, k, fb, c.b_down, seed.with(1), device);
  const Side low = draw_side(c, m, rank, fp16, false, seed.with(2), device);
  const Side up = draw_side(c, n, rank, fp16, false, seed.with(3), device);
  const double size = std::min(std::ldexp(1.0, 2 * c.highest), 1e38);
  // The result starts as the addend, as a summed gradient does.
  const Tensor out = uniform({m, n}, -size, size, seed.with(4)).to(fp32).to(device);
  const std::vector<double> addend = stored(out, fp64).value;
  const Tensor scales = uniform({m + n}, 0.5, 2, seed.with(5)).to(fp32).to(device);
  const std::vector<double> scale = stored(scales, fp64).value;

  detail::Gemm g{.main = {lines_of(a, m, k, fa, c.a_down),
                          lines_of(b, n, k, fb, c.b_down).transposed(), fa, fb},
                 .addend = detail::matrix(out),
                 .out = detail::matrix(out),
                 .accumulate = accumulate,
                 .seed = seed};
  // One scale for each row and column, or one for all of a.
  const int64_t a_stride = is_integer(fa) ? 1 : 0;
  if (const auto* data = static_cast<const float*>(scales.data()); c.scaled) {
    g.main.a_scales = {data, a_stride};
    g.main.b_scales = {data + m, 1};
  }
  if (c.lora) {
    g.extra = {lines_of(low, m, rank, fp16, false), lines_of(up, n, rank, fp16, false).transposed(),
               fp16, fp16, 0.75};
  }
  detail::kernels(device).gemm(g);

  const auto sums = [&](const Side& x, const Side& y, int64_t terms, const Format& fx,
                        const Format& fy, bool from_addend) {
    std::vector<double> all(m * n);
    if (is_integer(fx) || accumulate == fp32) {
      // Integer sums are exact, and their conversion rounds once.
      Format wide = is_integer(fx) ? fp64 : fp32;
      // A GPU's own fp8 sums may keep as few bits as an H100's.
      if (const CoreModel* model = core_model(Core::h100, fx, fy);
          model != nullptr && detail::kernels(device).multiplies_codes(fx, fy)) {
        wide.grid.fraction_bits = int8_t(model->kept_bits);
      }
      const Bounded sum = product({x.lines, terms, wide}, transposed({y.lines, terms, wide}));
      return is_integer(fx) ? rounded({sum.value, n, fp32}, fp32) : sum;
    }
    for (int64_t at = 0; at < m * n; ++at) {
      const Dot dot{Factors(x.lines).subspan(at / n * terms, terms),
                    Factors(y.lines).subspan(at % n * terms, terms),
                    fx,
                    fy,
                    accumulate,
                    seed.with(at / n),
                    at % n,
                    n};
      all[at] = dot.from(from_addend ? addend[at] : 0);
    }
    return Bounded(all, n, fp32);
  };
  Bounded expected = sums(a, b, k, fa, fb, !c.scaled);
  if (c.scaled) {
    expected = expected * Bounded({scale.begin(), scale.begin() + (a_stride ? m : 1)}, 1, fp32) *
               Bounded({scale.begin() + m, scale.end()}, n, fp32);
  }
  if (c.lora) expected = expected + 0.75 * sums(low, up, rank, fp16, fp16, false);
  if (c.scaled) expected = expected + Bounded(addend, n, fp32);
  return {{"the sum", out, expected, fp32}};
}

std::vector<SumCase> sum_cases() {
  std::vector<SumCase> all;
  for (const CoreModel& model : core_models) {
    const std::string core(name_of(model.core)), f(model.operand.name);
    const int top = max_exponent(model.operand), least = min_exponent(model.operand);
    all.push_back({core, f});
    all.push_back({core + "/promote96", f, f, 3, 9, 300, 2, 2, true, true});
    // Subnormal operands or results, and overflow.
    all.push_back({core, f, f, 5, 11, 40, std::max(least + 2, -66)});
    all.push_back({core, f, f, 5, 11, 40, std::min(top, 65), 3});
  }
  for (const char* accumulate :
       {"fp16", "bf16", "e5m2", "e6m9/zero", "fp32/zero", "e3m28", "fp16/promote7",
        "fp32/promote130", "bf16/stochastic", "fp16/stochastic/promote32"}) {
    all.push_back({accumulate, "bf16"});
    // The products' last bits lie far below a double's.
    all.push_back({accumulate, "fp32", "fp32", 3, 9, 260, 1, 60, true, true});
  }
  all.insert(
      all.end(),
      {{.accumulate = "fp16", .a_format = "fp16", .highest = 8, .binades = 2},
       {.accumulate = "bf16", .a_format = "bf16", .highest = -62, .binades = 10},
       {.accumulate = "bf16", .a_format = "bf16", .highest = 64, .binades = 3},
       {.accumulate = "e6m21", .a_format = "fp16", .k = 400},
       {.accumulate = "h100", .a_format = "bf16", .m = 131, .n = 70, .k = 20},
       {.accumulate = "bf16/stochastic", .a_format = "bf16", .m = 131, .n = 70, .k = 5},
       {.accumulate = "a100", .a_format = "bf16", .lora = true},
       {.accumulate = "bf16", .a_format = "bf16", .lora = true},
       {.accumulate = "h100/promote128", .a_format = "e5m2", .b_format = "e4m3", .scaled = true},
       {.accumulate = "fp32", .a_format = "e4m3", .scaled = true},
       {.accumulate = "fp32",
        .a_format = "e5m2",
        .b_format = "e4m3",
        .a_down = true,
        .b_down = true,
        .scaled = true,
        .lora = true},
       {.accumulate = "fp32", .a_format = "int8", .m = 1, .n = 1, .k = 131'073, .scaled = true},
       {.accumulate = "fp32", .a_format = "int8", .m = 2, .n = 16, .k = 48, .scaled = true},
       {.accumulate = "fp32", .a_format = "int8", .m = 1, .scaled = true},
       {.accumulate = "fp32", .a_format = "int8", .m = 13, .n = 199, .k = 1029, .scaled = true},
       {.accumulate = "fp32",
        .a_format = "int8",
        .a_down = true,
        .b_down = true,
        .scaled = true,
        .lora = true}});
  return all;
}

}  // namespace

std::vector<Check> sum_checks() {
  std::vector<Check> all;
  for (const SumCase& c : sum_cases()) {
    const std::string name =
        fmt::format("accumulate={} of {} x {}, {} x {} x {} below 2^{}{}", c.accumulate, c.a_format,
                    c.b_format, c.m, c.n, c.k, c.highest, c.lora ? ", with LoRA" : "");
    all.push_back({name, (c.m + c.n) * c.k + c.m * c.n,
                   [=](Device& device) { return check_sum(c, Seed{}.with(name), device); }});
  }
  return all;
}

}  // namespace guardbit::reference
