// The GEMM rounds plain operands as it reads them. The others get a pass of their own here.

#include "ops/product.h"

#include "engine/roles.h"

namespace guardbit::detail {
namespace {

// A factor as the kernel takes it, with the tensors that its description points into.
struct Operand {
  Tensor x;
  Format format;
  bool transposed = false;
  Tensor scales;

  Matrix elements() const {
    Matrix m = matrix(x);
    if (scales) m.scales = nullptr;
    return transposed ? m.transposed() : m;
  }
  CodeScales code_scales() const {
    if (!scales) return {};
    return {static_cast<const float*>(scales.data()), scales.count() == 1 ? 0 : 1};
  }
};

Product product(const Operand& a, const Operand& b, double scale) {
  return {a.elements(), b.elements(), a.format, b.format, scale, a.code_scales(), b.code_scales()};
}

// Each rank fills its own slot, so that the sum gathers them.
Tensor largest_over_ranks(const LinearSplit& split, const Tensor& own) {
  const Tensor slots = Tensor::zeros({split.parts, own.count()}, own.format(), own.device());
  slots.sliced(0, split.part, split.part + 1).assign(own.reshaped({1, own.count()}));
  return block_maxima(split.sum(slots, own.format()), split.parts, 1).reshaped(own.shape());
}

// The format of a code. Nothing rounds to it any more.
Format code_format(Format f) {
  f.storage = is_integer(f) ? Storage::i8 : Storage::f32;
  f.scaling = {};
  f.rounding.mode = Rounding::nearest;
  f.transform = {};
  return f;
}

// A scale that is the same all along k can wait until after the sum, as it does in hardware.
bool takes_codes(const Sum& sum, Device& device) {
  const Format &a = sum.main.a.format, &b = sum.main.b.format;
  if (a.scaling.length > 0 || b.scaling.length > 0 || (!is_scaled(a) && !is_scaled(b)))
    return false;
  return sum.accumulate.accumulator.core != Core::none ||
         (sum.accumulate == fp32 && is_scaled(a) && is_scaled(b) &&
          kernels(device).multiplies_codes(a, b));
}

class Operands {
 public:
  Operands(const Sum& sum, Seed seed) : sum_(sum), wide_(wide_for(sum.accumulate)), seed_(seed) {}

  Operand left(const Factor& f, bool codes = false, const Tensor& outliers = {}) const {
    return prepare(f, f.transposed, codes, seed_.with(0), outliers);
  }
  Operand right(const Factor& f, bool codes = false) const {
    return prepare(f, !f.transposed, codes, seed_.with(1), {});
  }

 private:
  Operand prepare(const Factor& f, bool down, bool codes, Seed seed, const Tensor& outliers) const {
    const Format& format = f.format;
    Tensor x = f.x;
    const bool is_int8 = x.format() == int8;
    if (is_int8 && !down && format == int8) {
      return codes ? Operand{x, code_format(format), f.transposed, x.scales()}
                   : Operand{x, wide_, f.transposed};
    }
    if (!rounds_apart(format)) {
      return {is_floating(x.format()) || is_int8 ? x : x.to(format), format, f.transposed};
    }
    if (!is_floating(x.format())) x = x.to(wide_);
    if (format.transform.hadamard > 0) x = rotated(x, format.transform.hadamard, down);
    const auto largest = [this](const Tensor& own) { return largest_over_ranks(*sum_.split, own); };
    const Quantiser quantiser(
        x, format, {down, f.split_axis, largest},
        format.transform.outliers > 0 ? format.transform.outliers : math::not_a_number<double>);
    if (!is_scaled(format)) return {quantiser.values(seed), format, f.transposed};
    if (!codes) return {quantiser.values(seed, 0, outliers), wide_, f.transposed};
    return {quantiser.codes(seed, outliers), code_format(format), f.transposed, quantiser.scales};
  }

  const Sum& sum_;
  Format wide_;
  Seed seed_;
};

// LLM.int8's columns of the input that stay out of the quantised product.
struct Outliers {
  Tensor flags;   // int32, [k]
  Tensor picker;  // [outliers, k]: each row picks one column.

  explicit Outliers(const Factor& input) {
    if (input.format.transform.outliers == 0) return;
    if (input.transposed) refuse("matmul: {} needs a contiguous input.", input.format.name);
    const Tensor& x = input.x;
    const std::vector<double> maxima = block_maxima(x, x.size(0), 1).to_vector<double>();
    std::vector<int32_t> marked(maxima.size());
    std::vector<double> rows;
    for (size_t j = 0; j < maxima.size(); ++j) {
      if (!(maxima[j] >= input.format.transform.outliers)) continue;
      marked[j] = 1;
      rows.resize(rows.size() + maxima.size());
      rows[rows.size() - maxima.size() + j] = 1;
    }
    if (rows.empty()) return;
    flags = Tensor::indices(marked, x.device());
    picker = Tensor::from(rows, {std::ssize(rows) / x.size(1), x.size(1)}, fp32, x.device());
  }

  // Their product with the dequantised weight, both in the input's own format, plus `addend`.
  Tensor term(const Term& main, const Operand& weight, const Matrix& addend, const Tensor& out,
              const Format& wide) const {
    const Tensor& x = main.a.x;
    const Format& narrow = x.format();
    const Tensor columns = Tensor::empty({x.size(0), picker.size(0)}, narrow, x.device());
    const Tensor rows = Tensor::empty({picker.size(0), out.size(1)}, narrow, x.device());
    Tensor sum = empty_like(out, wide);
    Kernels& k = kernels(x);
    k.gemm(
        {.main = {matrix(x), matrix(picker).transposed(), narrow, narrow}, .out = matrix(columns)});
    k.gemm({.main = {matrix(picker), weight.elements(), narrow, narrow}, .out = matrix(rows)});
    k.gemm({{matrix(columns), matrix(rows), narrow, narrow, main.scale},
            {},
            addend,
            matrix(sum),
            wide});
    return sum;
  }
};

void multiply_here(const Sum& sum, const Tensor& out, bool with_the_rest) {
  const Operands main(sum, sum.seed.with(0)), extra(sum, sum.seed.with(1));
  const bool codes = takes_codes(sum, out.device());
  const Outliers outliers(sum.main.a);
  const Operand a = main.left(sum.main.a, codes, outliers.flags), b = main.right(sum.main.b, codes);
  Gemm gemm{.main = product(a, b, sum.main.scale),
            .addend = with_the_rest ? sum.addend : Matrix{},
            .out = matrix(out),
            .accumulate = sum.accumulate,
            .seed = sum.seed.with(2)};

  Operand extra_a, extra_b;
  if (with_the_rest && sum.extra.a.x) {
    extra_a = extra.left(sum.extra.a);
    extra_b = extra.right(sum.extra.b);
    gemm.extra = product(extra_a, extra_b, sum.extra.scale);
  }
  Tensor unquantised;
  if (outliers.flags) {
    unquantised = outliers.term(sum.main, codes ? main.right(sum.main.b) : b, gemm.addend, out,
                                wide_for(sum.accumulate));
    gemm.addend = matrix(unquantised);
  }
  kernels(out).gemm(gemm);
}

}  // namespace

void multiply(const Sum& sum, const Tensor& out) {
  check_product(sum.main.a.format, sum.main.b.format, sum.accumulate);
  if (sum.extra.a.x) check_product(sum.extra.a.format, sum.extra.b.format, sum.accumulate);
  const bool stochastic = is_stochastic(out.format());
  if (!sum.across && !stochastic) return multiply_here(sum, out, true);

  Tensor total = empty_like(out, wide_for(sum.accumulate));
  multiply_here(sum, total, !sum.across || sum.split->part == 0);
  if (sum.across) total = sum.split->sum(total, stochastic ? total.format() : out.format());
  out.assign(rounded(total, out.format(), sum.seed.with(3)));
}

}  // namespace guardbit::detail
