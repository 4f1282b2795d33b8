// The GEMM rounds plain operands as it reads them. The others get a pass of their own here.

#include "ops/product.h"

#include "engine/formats/defined.h"
#include "engine/formats/packing.h"
#include "engine/module.h"
#include "engine/parallel.h"
#include "engine/roles.h"
#include "ops/kernels/sums.h"

namespace guardbit::detail {
namespace {

using Operand = KernelOperand;

Product product(const Operand& a, const Operand& b, double scale) {
  return {a.elements(), b.elements(), a.format, b.format, scale, a.by, b.by};
}

// This rank's part of each axis of the main product, [m, k] x [k, n]. At most one is split.
struct Splits {
  Split m, k, n;

  explicit Splits(const Sum& sum) {
    const auto of = [&](const Factor& f, int axis) {
      return f.split_axis == (f.transposed ? 1 - axis : axis) ? sum.split->features : Split{};
    };
    m = of(sum.main.a, 0);
    k = of(sum.main.a, 1);
    n = of(sum.main.b, 1);
  }
};

// The format of a code. Nothing rounds to it any more.
Format code_format(Format f) {
  f.storage = is_integer(f) ? Storage::i8 : Storage::f32;
  f.scaling = {};
  f.rounding.mode = Rounding::nearest;
  f.transform = {};
  return f;
}

// `scales` has one for each block of `format`, whose k runs down or along the rows of `codes`.
Operand with_scales(const Tensor& codes, const Format& format, bool transposed, Tensor scales,
                    bool down) {
  const int64_t length = format.scaling.length;
  if (length == 0) {
    const CodeScales by{floats(scales), scales.count() == 1 ? 0 : 1};
    return {codes, code_format(format), transposed, scales, by};
  }
  if (format.scaling.extent == Scaling::tile) {
    // Each row or column gets its own copy of its tile's scale.
    if (down) scales = scales.transposed();
    const int64_t tiles = scales.size(0), along = scales.size(1);
    scales = scales.reshaped({tiles, 1, along}).broadcast({tiles, length, along});
    scales = scales.reshaped({tiles * length, along});
    down = false;
  }
  const CodeScales by{floats(scales), down ? 1 : scales.size(1), length, down ? scales.size(1) : 1};
  return {codes, code_format(format), transposed, scales, by};
}

bool has_blocks(const Term& t) {
  return t.a.format.scaling.length > 0 || t.b.format.scaling.length > 0;
}

// A scale that is the same all along k can wait until after the sum, as it does in hardware, and
// that of a block of integers until after the block's. A tensor core's model always takes codes.
bool takes_codes(const Sum& sum, Device& device) {
  const Format &a = sum.main.a.format, &b = sum.main.b.format;
  if (sum.accumulate.accumulator.core != Core::none) return is_scaled(a) || is_scaled(b);
  return is_scaled(a) && is_scaled(b) && a.scaling.length % integer_block == 0 &&
         b.scaling.length % integer_block == 0 && sum.accumulate == fp32 &&
         kernels(device).multiplies_codes(a, b);
}

// Whether all of a tensor's scales share a factor that is no power of two.
bool has_outer_scale(const Format& f) {
  const Scaling& s = f.scaling;
  return s.rule == ScaleRule::nested || (s.rule == ScaleRule::e8m0_floor && s.headroom);
}

// A type of the device's tensor cores that holds each code times its block's scale, apart from that
// factor. MXFP8's values have 4 digits and NVFP4's have 6, where bf16 has 8.
std::optional<Format> type_for_blocks(const Format& f, const Tensor& x) {
  if (f.scaling.length == 0 || is_table(f) || f.scaling.zero_point || x.format() == fp64) return {};
  const Format scale = scale_format(f);
  const bool is_power = scale.grid.fraction_bits == 0;
  const int digits = f.grid.fraction_bits + (is_integer(f) ? 0 : 1) +
                     (is_power ? 0 : scale.grid.fraction_bits + 1);
  double step = smallest_subnormal(f) * smallest_subnormal(scale);
  // Where the step is finer than x's own, rounding leaves x as it is.
  if (is_power && !has_outer_scale(f)) step = std::max(step, smallest_subnormal(x.format()));
  for (const Format& type : {bf16, tf32, fp16}) {
    const bool has_range =
        type != fp16 || largest_finite(f) * largest_finite(scale) <= largest_finite(fp16);
    if (x.device().has_tensor_cores_for(type) && digits <= type.grid.fraction_bits + 1 &&
        step >= smallest_subnormal(type) && has_range) {
      return type;
    }
  }
  return {};
}

// Whether a packed weight has the very integers that the product asks for.
bool has_its_codes(const Factor& f, bool down) {
  return !down && f.format.scaling.extent == Scaling::block && has_byte_codes(f.format) &&
         f.x.format() == f.format;
}

Operand unpacked_codes(const Factor& f) {
  const int64_t rows = f.x.size(0), columns = f.x.size(1);
  const Tensor codes = empty_like(f.x, byte);
  const Tensor scales =
      Tensor::empty({rows, ceil_div(columns, f.format.scaling.length)}, fp32, f.x.device());
  f.x.device().unpack({f.x.array(), rows, columns, codes.array(), nullptr, floats(scales)});
  return with_scales(codes, f.format, f.transposed, scales, false);
}

// Decoding uses each weight once, which would not repay unpacking it.
bool can_stay_packed(const Sum& sum, bool codes, const Tensor& out) {
  const Factor& b = sum.main.b;
  return out.size(0) == 1 && b.transposed && b.x.format().storage == Storage::packed &&
         (codes ? has_its_codes(b, false) : !rounds_apart(b.format));
}

class Operands {
 public:
  // With `narrow`, blocks may come in a tensor core's type, with a scale that is left to apply.
  Operands(const Sum& sum, Seed seed, bool narrow = false)
      : sum_(sum), wide_(wide_for(sum.accumulate)), seed_(seed), narrow_(narrow) {}

  Operand left(const Factor& f, bool codes = false, const Tensor& outliers = {}) const {
    return prepare(f, f.transposed, codes, seed_.with(0), outliers);
  }
  Operand right(const Factor& f, bool codes = false) const {
    return prepare(f, !f.transposed, codes, seed_.with(1), {});
  }

 private:
  Operand prepare(const Factor& f, bool down, bool codes, Seed seed, const Tensor& outliers) const {
    Format format = f.format;
    // The caller has seen to these.
    format.transform.reuse = format.transform.smooth = false;
    const Split split = f.split_axis < 0 ? Split{} : sum_.split->features;
    Tensor x = f.x;
    const bool is_int8 = x.format() == int8;
    if (is_int8 && !down && format == int8) {
      return codes ? with_scales(x, format, f.transposed, x.scales(), down)
                   : Operand{x, wide_, f.transposed};
    }
    if (has_its_codes(f, down))
      return codes ? unpacked_codes(f) : Operand{x.to(wide_), wide_, f.transposed};
    if (!rounds_apart(format)) {
      return {is_floating(x.format()) || is_int8 ? x : x.to(format), format, f.transposed};
    }
    if (!is_floating(x.format())) x = x.to(wide_);
    if (format.transform.hadamard > 0) x = rotated(x, format.transform.hadamard, down);
    if (format.function != nullptr) {
      const Tensor whole = split ? joined(x, f.split_axis, split) : x;
      x = down ? rounded_by_function(whole.transposed(), format).transposed()
               : rounded_by_function(whole, format);
      return {as_rows(split ? own_part(x, f.split_axis, split) : x), wide_, f.transposed};
    }
    const Quantiser quantiser(x, format, {down, f.split_axis, split, false, f.history});
    if (!is_scaled(format))
      return {quantiser.values(seed), is_table(format) ? wide_ : format, f.transposed};
    if (const auto type = narrow_ && !codes ? type_for_blocks(format, x) : std::nullopt) {
      const Tensor outer = has_outer_scale(format) ? quantiser.scales.outer : Tensor();
      return {quantiser.inner_values(*type, seed), *type, f.transposed, outer, {floats(outer)}};
    }
    if (!codes) return {quantiser.values(seed, 0, outliers), wide_, f.transposed};
    return with_scales(quantiser.codes(is_integer(format) ? byte : fp32, seed, 0, outliers), format,
                       f.transposed, quantiser.scales.of_blocks, down);
  }

  const Sum& sum_;
  Format wide_;
  Seed seed_;
  bool narrow_;
};

// LLM.int8's columns of the input that stay out of the quantised product.
struct Outliers {
  Tensor flags;   // int32, [k]
  Tensor picker;  // [outliers, k]: each row picks one column, or none if another rank has it.
  Split k;

  Outliers(const Factor& input, const Split& split) : k(split) {
    if (input.format.transform.outliers == 0) return;
    if (input.transposed) refuse("matmul: {} needs a contiguous input.", input.format.name);
    const Tensor& x = input.x;
    const Tensor own = block_maxima(x, x.size(0), 1);
    const std::vector<double> maxima = (k ? k.peers->gathered(own) : own).to_vector<double>();
    const int64_t width = x.size(1), run = k ? k.run : width;
    std::vector<int32_t> marked(width);
    std::vector<double> rows;
    for (int64_t place = 0; place < width * k.parts; ++place) {
      const int64_t part = place / run % k.parts, j = place / run / k.parts * run + place % run;
      if (!(maxima[part * width + j] >= input.format.transform.outliers)) continue;
      rows.resize(rows.size() + width);
      if (part == k.part) rows[rows.size() - width + j] = marked[j] = 1;
    }
    if (rows.empty()) return;
    flags = Tensor::indices(marked, x.device());
    picker = Tensor::from(rows, {std::ssize(rows) / width, width}, fp32, x.device());
  }

  // Their product with the dequantised weight, both in the input's own format, plus `addend`.
  Tensor term(const Term& main, const Operand& weight, const Matrix& addend, const Tensor& out,
              const Format& wide) const {
    const Tensor& x = main.a.x;
    const Format& narrow = x.format();
    const auto picked = [&](const Matrix& a, const Matrix& b) {
      const Tensor own = Tensor::empty({a.rows, b.columns}, narrow, x.device());
      kernels(x).gemm({.main = {a, b, narrow, narrow}, .out = matrix(own)});
      // The other ranks add zeros.
      return k ? k.peers->sum(own.to(wide_for(narrow)), narrow) : own;
    };
    const Tensor columns = picked(matrix(x), matrix(picker).transposed());
    const Tensor rows = picked(matrix(picker), weight.elements());
    Tensor sum = empty_like(out, wide);
    kernels(x).gemm({{matrix(columns), matrix(rows), narrow, narrow, main.scale},
                     {},
                     addend,
                     matrix(sum),
                     wide});
    return sum;
  }
};

// A stochastic sum draws by its place in the whole result, which takes a Gemm for each run.
void multiply_runs(const Gemm& whole, const Splits& splits, Kernels& kernels) {
  const int64_t m = whole.out.rows, n = whole.out.columns;
  const int64_t height = splits.m.adjoining(0, m), width = splits.n.adjoining(0, n);
  for (int64_t i = 0; i < m; i += height) {
    for (int64_t j = 0; j < n; j += width) {
      Gemm run = tile_of(whole, i, height, j, width);
      run.origin = {splits.m.whole(i), splits.n.whole(j), 0, n * splits.n.parts};
      kernels.gemm(run);
    }
  }
}

// The usual way to sum over ranks: each sums its own stretch of k, and their totals are added.
void add_totals(Gemm gemm, const Split& k, const Tensor& out) {
  const Tensor total = empty_like(out, wide_for(gemm.accumulate));
  gemm.out = matrix(total);
  if (k.part > 0) gemm.extra = {}, gemm.addend = {};
  kernels(out).gemm(gemm);
  out.assign(k.peers->sum(total, out.format()));
}

// DeepSeek-V3's product. The tensor core sums the codes between two promotions, and that sum is
// multiplied by both blocks' scales as it joins the fp32 total.
void promote_blocks(const Gemm& whole, const Tensor& out) {
  const int64_t k = whole.main.a.columns, interval = whole.accumulate.accumulator.promote;
  const Tensor total = empty_like(out, fp32);
  for (int64_t first = 0; first < k; first += interval) {
    const int64_t terms = std::min(interval, k - first);
    Gemm g = whole;
    g.main.a = columns_of(whole.main.a, first, terms);
    g.main.b = rows_of(whole.main.b, first, terms);
    g.main.a_scales = scales_for_term(whole.main.a_scales, first);
    g.main.b_scales = scales_for_term(whole.main.b_scales, first);
    if (first > 0) g.addend = matrix(total);
    if (first + terms < k) g.out = matrix(total), g.extra = {};
    kernels(out).gemm(g);
  }
}

// The same sum, with every rank holding all of k.
Sum with_whole_k(Sum sum, const Split& k) {
  for (Factor* f : {&sum.main.a, &sum.main.b}) {
    f->x = joined(is_floating(f->x.format()) ? f->x : f->x.to(fp32), f->split_axis, k);
    f->split_axis = -1;
  }
  return sum;
}

// A sum's Gemm but for its main product, with the tensors that it points into.
struct OtherTerms {
  OtherTerms(const Sum& sum, const Tensor& out)
      : gemm{.addend = sum.addend,
             .out = matrix(out),
             .accumulate = sum.accumulate,
             .seed = sum.seed.with(2)} {
    if (!sum.extra.a.x) return;
    check_product(sum.extra.a.format, sum.extra.b.format, sum.accumulate);
    const Operands extra(sum, sum.seed.with(1));
    a = extra.left(sum.extra.a);
    b = extra.right(sum.extra.b);
    gemm.extra = product(a, b, sum.extra.scale);
  }

  Gemm gemm;
  Operand a, b;
};

// For fp8 on a GPU, where passes of their own for each operand would cost more than the product.
bool device_scales_and_multiplies(std::span<const SumInto> sums) {
  const auto has_one_scale = [](const Factor& f) {
    return f.format.scaling.extent == Scaling::tensor && is_floating(f.x.format()) &&
           f.split_axis < 0;
  };
  Device& device = sums[0].out.device();
  for (const auto& [sum, out] : sums) {
    if (!device.has_tensor_cores_for(bf16) || !has_one_scale(sum.main.a) ||
        !has_one_scale(sum.main.b) || is_stochastic(out.format())) {
      return false;
    }
    check_product(sum.main.a.format, sum.main.b.format, sum.accumulate);
  }

  const auto [maxima, first] = Maxima::room_for(2 * std::ssize(sums), device);
  std::vector<OtherTerms> held;
  std::vector<ScalingGemm> all;
  std::vector<ScaleHistory*> histories;
  for (const auto& [sum, out] : sums) {
    const auto& [a, b, scale] = sum.main;
    ScalingGemm g{held.emplace_back(sum, out).gemm, {}, maxima->data() + first + histories.size()};
    g.gemm.main = product({a.x, a.format, a.transposed}, {b.x, b.format, b.transposed}, scale);
    for (const Factor* f : {&a, &b}) {
      if (f->history != nullptr) g.remembered[f == &b] = f->history->remembered(f->format);
      histories.push_back(f->history);
    }
    all.push_back(g);
  }
  if (!kernels(device).scaling_gemms(all)) return false;
  for (int64_t i = 0; i < std::ssize(histories); ++i) {
    if (histories[i] != nullptr) histories[i]->see(maxima, first + i);
  }
  return true;
}

}  // namespace

Tensor rounded_factor(const Sum& sum, const Factor Term::* which) {
  const Operands main(sum, sum.seed.with(0));
  const Operand operand = which == &Term::a ? main.left(sum.main.a) : main.right(sum.main.b);
  return as_rows(operand.x.to(operand.format));
}

ScaleHistory* history_of(const Call& call, LayerHistories::Operand operand) {
  const MatmulFormats& m = call.formats.matmul;
  const Format& format = *std::array{&m.forward_input, &m.forward_weight, &m.dgrad_grad,
                                     &m.dgrad_weight,  &m.wgrad_grad,     &m.wgrad_input}[operand];
  if (format.scaling.history == 0 || !call.is_training) return nullptr;
  const Parameter* const weight = call.owners.at(1);
  if (weight == nullptr || !weight->histories) {
    refuse(
        "{} keeps its history with a layer's weight, from step to step, and this product has no "
        "such weight. Train a module with `train`, or use a scale with no history, such as "
        "/tensor.",
        format.name);
  }
  return weight->histories->are_kept ? &weight->histories->of[operand] : nullptr;
}

void multiply(std::span<const SumInto> sums) {
  if (sums.size() > 1 && device_scales_and_multiplies(sums)) return;
  for (const auto& [sum, out] : sums) multiply(sum, out);
}

void multiply(const Sum& sum, const Tensor& out) {
  check_product(sum.main.a.format, sum.main.b.format, sum.accumulate);
  if (is_scaled(sum.main.a.format) && &out.device() != &cpu()) {
    const SumInto only{sum, out};
    if (device_scales_and_multiplies({&only, 1})) return;
  }
  const Splits splits(sum);
  if (is_stochastic(out.format())) {
    const Tensor total = empty_like(out, wide_for(sum.accumulate));
    multiply(sum, total);
    return out.assign(rounded(total, out.format(), sum.seed.with(3), 0, splits.n));
  }

  const bool codes = takes_codes(sum, out.device());
  const bool promotes_blocks = codes && has_blocks(sum.main) && is_chain(sum.accumulate);
  if (promotes_blocks && splits.k) return multiply(with_whole_k(sum, splits.k), out);

  const Outliers outliers(sum.main.a, splits.k);
  const Operands main(sum, sum.seed.with(0), sum.accumulate == fp32 && !outliers.flags);
  const Operand a = main.left(sum.main.a, codes, outliers.flags);
  OtherTerms others(sum, out);
  Gemm& gemm = others.gemm;
  if (!splits.k && !outliers.flags && can_stay_packed(sum, codes, out)) {
    gemm.main = product(a, {sum.main.b.x, sum.main.b.format, true}, sum.main.scale);
    if (kernels(out).packed_gemm(gemm)) return;
  }
  const Operand b = main.right(sum.main.b, codes);
  gemm.main = product(a, b, sum.main.scale);
  Tensor unquantised;
  if (outliers.flags) {
    unquantised = outliers.term(sum.main, codes ? main.right(sum.main.b) : b, gemm.addend, out,
                                wide_for(sum.accumulate));
    gemm.addend = matrix(unquantised);
  }

  if (promotes_blocks) return promote_blocks(gemm, out);
  if (splits.k) {
    // cuBLASLt's wide sums have no order that could be kept.
    const bool has_order = &out.device().exact() == &out.device() || is_chain(sum.accumulate);
    return has_order && sum.split->keeps_order ? relay(gemm, a, b, splits.k, out)
                                               : add_totals(gemm, splits.k, out);
  }
  is_stochastic(sum.accumulate) ? multiply_runs(gemm, splits, kernels(out))
                                : kernels(out).gemm(gemm);
}

}  // namespace guardbit::detail
