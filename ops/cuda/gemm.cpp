// Brings a Gemm into the forms that cuBLASLt or our own kernels take, and keeps its one rounding.

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <vector>

#include "ops/cuda/blas.h"
#include "ops/cuda/launches.h"
#include "ops/kernels/sums.h"

namespace guardbit::detail::cuda {
namespace {

bool has_aligned_rows(const Matrix& m) {
  return m.column_stride == 1 && m.row_stride >= m.columns && is_aligned(m.array) &&
         is_aligned(m.at(1, 0));
}

bool has_aligned_lines(const Matrix& m) {
  return has_aligned_rows(m.column_stride == 1 ? m : m.transposed());
}

// Sums of so many products of -128 x -128 still fit an int32.
constexpr int64_t safe_integer_terms = (1 << 17) - 1;

bool is_fp8(const Format& f) {
  return code_bits(f) == 8 && core_model(Core::h100, f, f) != nullptr;
}

// For ./run gpu-check, which compares the models with the GPU.
bool uses_own_instruction(const Stream& stream, const Product& p, const Format& accumulate) {
  return accumulate.accumulator.core != Core::none && accumulate.accumulator.promote == 0 &&
         stream.capability() >= 80 && model_for(accumulate, p).operand == bf16 &&
         std::getenv("GUARDBIT_CUDA_MMA") != nullptr;
}

// scale = copies * factor, where multiplying a value of `type` by the factor is exact.
struct ExactScale {
  int copies = 0;  // Zero if there is no such split.
  double factor = 1;
};

ExactScale split_scale(double scale, const Format& type) {
  // A power of two can push an fp16 value out of range. bf16 has the range of the sum itself.
  for (int copies = 1, exponent = 0; copies <= 4; ++copies) {
    const double factor = scale / copies;
    if (factor == 1 || (type == bf16 && std::frexp(factor, &exponent) == 0.5)) {
      return {copies, factor};
    }
  }
  return {};
}

class GemmRun {
 public:
  GemmRun(Stream& stream, Blas& blas, const Gemm& g, bool exact)
      : stream_(stream), blas_(blas), g_(g), wide_(wide_format(g)), exact_(exact) {}

  void run() {
    if (is_plain(g_)) return exact_ ? run_exactly() : run_plain();
    const Matrix main =
        unscaled(g_.main, main_draws(g_), starts_from_addend(g_) ? g_.addend : g_.start);
    finish_gemm(stream_, g_, main, g_.extra.a ? unscaled(g_.extra, extra_draws(g_), {}) : Matrix{});
  }

  // `main` stands for the main product, in fp8 with its scales.
  void run_with(const Multiplication& main) {
    const Format& format = g_.out.array.format;
    if ((format == fp16 || format == bf16) && can_round_to_out() && !g_.extra.a)
      return multiply(main, addend_for(g_.out), g_.out);
    sum_wide(main);
  }

 private:
  void run_exactly() {
    const bool in_place = g_.out.array.format == wide_ && !g_.addend;
    const Matrix sum = in_place ? g_.out : temporary(g_.out.rows, g_.out.columns, wide_);
    if (g_.start && g_.start.array.data != sum.array.data) convert(stream_, g_.start, sum);
    if (g_.extra.a) multiply_exactly(g_.extra, bool(g_.start), sum);
    multiply_exactly(g_.main, g_.start || g_.extra.a, sum);
    if (!in_place)
      finish_gemm(stream_, {.addend = g_.addend, .out = g_.out, .accumulate = wide_}, sum, {});
  }

  void multiply_exactly(const Product& p, bool adds, const Matrix& sum) {
    exact_product(stream_, prepared(p.a, p.a_format, wide_), prepared(p.b, p.b_format, wide_),
                  p.scale, adds, sum);
  }

  // The product before any of its scales, wide or in int32. Only chains and blocks take `start`.
  Matrix unscaled(Product p, const Draws& draws, const Matrix& start) {
    const int64_t m = g_.out.rows, n = g_.out.columns;
    p.scale = 1;
    if (has_block_sums(p)) {
      const Matrix sum = temporary(m, n, fp32);
      block_sums(stream_, p, start, sum);
      return sum;
    }
    if (has_integer_sums(p)) {
      if (p.a.columns <= safe_integer_terms && Blas::sums_integers_rightly())
        return product_of_bytes(p, int8, int32);
      // A double holds the sums exactly too, and the longer ones.
      const Matrix sum = temporary(m, n, fp64);
      multiply({prepared(p.a, fp64, fp64), prepared(p.b, fp64, fp64), fp64}, {}, sum);
      return sum;
    }
    const bool chain = is_chain(g_.accumulate);
    if (!chain && !exact_ && has_scales(p) && wide_ == fp32 && is_fp8(p.a_format) &&
        multiplies_codes(stream_, p.a_format, p.b_format)) {
      return product_of_bytes(p, e4m3, fp32);
    }
    const Matrix sum = temporary(m, n, wide_);
    if (!chain) {
      exact_ ? multiply_exactly(p, false, sum) : multiply(prepared(p), {}, sum);
      return sum;
    }
    // Neighbouring threads share a row of a, and read neighbouring columns of b.
    p.a = rounded_rows(p.a, p.a_format);
    p.b = rounded_rows(p.b, p.b_format);
    uses_own_instruction(stream_, p, g_.accumulate)
        ? instruction_sums(stream_, p, start, sum)
        : chain_sums(stream_, p, g_.accumulate, draws, start, sum);
    return sum;
  }

  Matrix rounded_rows(const Matrix& m, const Format& format) {
    const Matrix copy = temporary(m.rows, m.columns, wide_);
    convert(stream_, m, copy, format);
    return copy;
  }

  // cuBLASLt takes bytes only along k, and only in sizes that zeros fill up here.
  Matrix product_of_bytes(const Product& p, const Format& type, const Format& result) {
    const int64_t k = divide_up(p.a.columns, 16) * 16, n = divide_up(p.b.columns, 16) * 16;
    const auto bytes = [&](const Matrix& lines, int64_t count, Format format) {
      if (lines.array.format.storage == Storage::i8 && has_aligned_rows(lines) &&
          lines.rows == count && lines.columns == k) {
        return lines;
      }
      format.storage = Storage::i8;
      const Matrix copy = temporary(count, k, format);
      encode_codes(stream_, lines, format, copy);
      return copy;
    };
    const Matrix sum = temporary(p.a.rows, n, result);
    multiply({bytes(p.a, p.a.rows, p.a_format), bytes(p.b.transposed(), n, p.b_format).transposed(),
              type},
             {}, sum);
    return columns_of(sum, 0, p.b.columns);
  }

  // Whether cuBLASLt's own rounding of the result can be the only one.
  bool can_round_to_out() const {
    return has_aligned_rows(g_.out) &&
           (!g_.addend || holds(g_.out.array.format, g_.addend.array.format));
  }

  void run_plain() {
    const Format type = operand_type(g_.main);
    const bool narrow =
        element_bytes(type) == 2 && g_.out.array.format == type && can_round_to_out();
    if (narrow && !g_.extra.a) return multiply(prepared(g_.main), addend_for(g_.out), g_.out);
    if (narrow && should_join(type)) return multiply(joined(type), addend_for(g_.out), g_.out);
    sum_wide(prepared(g_.main));
  }

  void sum_wide(const Multiplication& main) {
    const bool in_place = g_.out.array.format == wide_ && has_aligned_rows(g_.out);
    const Matrix sum = in_place ? g_.out : temporary(g_.out.rows, g_.out.columns, wide_);
    Matrix addend = addend_for(sum);
    // The short product first: the long one hides the time to read the sum back.
    if (g_.extra.a) {
      multiply(prepared(g_.extra), addend, sum);
      addend = sum;
    }
    multiply(main, addend, sum);
    if (!in_place) convert(stream_, sum, g_.out);
  }

  // The fastest type that holds both operands' formats.
  Format operand_type(const Product& p) const {
    if (wide_ == fp64) return fp64;
    for (const Format& type : {fp16, bf16, tf32}) {
      if (holds(type, p.a_format) && holds(type, p.b_format) &&
          has_tensor_cores_for(stream_, type)) {
        return type;
      }
    }
    return fp32;
  }

  // A bias is spread over `sum` too. cuBLASLt has an epilogue for one, but does not promise to add
  // it before the result is rounded.
  Matrix addend_for(const Matrix& sum) {
    const Matrix& addend = g_.addend;
    if (!addend || (addend.array.format == sum.array.format && has_aligned_rows(addend))) {
      return addend;
    }
    convert(stream_, addend, sum);
    return sum;
  }

  // Row-major. Padded rows keep odd widths, such as a rank of 1, on the fast kernels.
  Matrix temporary(int64_t rows, int64_t columns, const Format& format) {
    const int64_t unit = columns < 64 ? 8 : 64, stride = divide_up(columns, unit) * unit;
    held_.emplace_back(stream_, rows * stride * element_bytes(format));
    return {{held_.back().data(), format}, rows, columns, stride};
  }

  Matrix temporary_like(const Matrix& m, int64_t rows, int64_t columns, const Format& format) {
    if (m.column_stride == 1) return temporary(rows, columns, format);
    return temporary(columns, rows, format).transposed();
  }

  Matrix prepared(const Matrix& m, const Format& format, const Format& type) {
    const Format& stored = m.array.format;
    if (stored.storage == type.storage && holds(format, stored) && has_aligned_lines(m)) return m;
    const Matrix copy = temporary_like(m, m.rows, m.columns, type);
    convert(stream_, m, copy, format);
    return copy;
  }

  Multiplication prepared(const Product& p) {
    const Format type = operand_type(p);
    return {prepared(p.a, p.a_format, type), prepared(p.b, p.b_format, type), type, p.scale};
  }

  // Joining reads and writes both operands once more. A wide sum is written, read and rounded.
  bool should_join(const Format& type) const {
    const int64_t m = g_.out.rows, n = g_.out.columns, k = g_.main.a.columns;
    return operand_type(g_.extra) == type && g_.main.scale == 1 &&
           split_scale(g_.extra.scale, type).copies > 0 && 4 * k * (m + n) < 10 * m * n;
  }

  // Both products as one, side by side along k.
  Multiplication joined(const Format& type) {
    const Product &main = g_.main, &extra = g_.extra;
    const ExactScale scale = split_scale(extra.scale, type);
    const int64_t k = main.a.columns, rank = extra.a.columns, total = k + scale.copies * rank;
    const Matrix a = temporary_like(main.a, main.a.rows, total, type);
    const Matrix b = temporary_like(main.b, total, main.b.columns, type);
    convert(stream_, main.a, columns_of(a, 0, k), main.a_format);
    convert(stream_, main.b, rows_of(b, 0, k), main.b_format);
    for (int64_t first = k; first < total; first += rank) {
      convert(stream_, extra.a, columns_of(a, first, rank), extra.a_format);
      convert(stream_, extra.b, rows_of(b, first, rank), extra.b_format, scale.factor);
    }
    return {a, b, type};
  }

  void multiply(Multiplication m, const Matrix& addend, const Matrix& out) {
    m.addend = addend;
    m.out = out;
    blas_.multiply(m);
  }

  Stream& stream_;
  Blas& blas_;
  const Gemm& g_;
  Format wide_;
  bool exact_;
  std::vector<Scratch> held_;
};

// The main operands of some ScalingGemms, as fp8. One that they share is rounded once.
class Fp8Operands {
 public:
  struct Bytes {
    Matrix along_k;
    const float* scale;
  };

  explicit Fp8Operands(Stream& stream) : stream_(stream), scales_(stream, 16 * most_fp8_operands) {}

  // `lines` has a row along k for each row or column of the result.
  static bool can_take(const Matrix& lines, const Format& f) {
    const Matrix in = as_stored(lines);
    return f.rounding.mode == Rounding::nearest && !f.rounding.flush &&
           f.transform == Transform{} && f.scaling.rule != ScaleRule::nested &&
           f.scaling.search == Search::none && f.function == nullptr && has_aligned_rows(in) &&
           in.columns % 16 == 0;
  }

  Bytes add(const Matrix& lines, const Format& format, double remembered, float* maximum) {
    const Matrix in = as_stored(lines);
    auto x = std::ranges::find_if(all_, [&](const Fp8Operand& other) {
      const auto view = [](const Matrix& m) {
        return std::tuple(m.array.data, m.array.format, m.rows, m.columns, m.row_stride);
      };
      return view(other.in) == view(in) && other.format == format &&
             other.remembered == remembered && other.maxima[1] == nullptr;
    });
    if (x == all_.end())
      x = all_.insert(x, {in, format, remembered, scales_.data<float>() + 4 * all_.size()});
    x->maxima[x->maxima[0] != nullptr ? 1 : 0] = maximum;
    Matrix& bytes = lines.column_stride == 1 ? x->straight : x->transposed;
    if (!bytes) {
      const int64_t k = divide_up(lines.columns, 16) * 16;
      void* const room = held_.emplace_back(stream_, lines.rows * k).data();
      bytes = {{room, {.grid = format.grid, .storage = Storage::i8}}, lines.rows, k, k};
    }
    return {bytes, x->scale};
  }

  void write() { round_to_fp8(stream_, all_); }

 private:
  static Matrix as_stored(const Matrix& m) { return m.column_stride == 1 ? m : m.transposed(); }

  Stream& stream_;
  Scratch scales_;
  std::vector<Fp8Operand> all_;
  std::vector<Scratch> held_;
};

}  // namespace

bool fp8_gemms(Stream& stream, Blas& blas, std::span<const ScalingGemm> all) {
  for (const ScalingGemm& each : all) {
    const Product& p = each.gemm.main;
    if (each.gemm.accumulate != fp32 || wide_format(each.gemm) != fp32 || !is_fp8(p.a_format) ||
        !multiplies_codes(stream, p.a_format, p.b_format) || p.b.columns % 16 != 0 ||
        !Fp8Operands::can_take(p.a, p.a_format) ||
        !Fp8Operands::can_take(p.b.transposed(), p.b_format)) {
      return false;
    }
  }
  Fp8Operands operands(stream);
  std::vector<Multiplication> products;
  for (const auto& [g, remembered, maxima] : all) {
    const Product& p = g.main;
    const auto a = operands.add(p.a, p.a_format, remembered[0], maxima);
    const auto b = operands.add(p.b.transposed(), p.b_format, remembered[1], maxima + 1);
    products.push_back(
        {a.along_k, b.along_k.transposed(), e4m3, p.scale, {}, {}, a.scale, b.scale});
  }
  operands.write();
  for (size_t i = 0; i < all.size(); ++i)
    GemmRun(stream, blas, all[i].gemm, false).run_with(products[i]);
  return true;
}

bool multiplies_codes(const Stream& stream, const Format& a, const Format& b) {
  // cuBLASLt cannot scale blocks of integers, so those are multiplied as their values.
  if (a.scaling.length > 0 || b.scaling.length > 0) return false;
  if (has_byte_codes(a) && has_byte_codes(b)) return true;
  // There is no e5m2 x e5m2.
  return stream.capability() >= 89 && is_fp8(a) && is_fp8(b) &&
         std::min(a.grid.exponent_bits, b.grid.exponent_bits) == 4;
}

void gemm(Stream& stream, Blas& blas, const Gemm& g, bool exact) {
  GemmRun(stream, blas, g, exact).run();
}

}  // namespace guardbit::detail::cuda
