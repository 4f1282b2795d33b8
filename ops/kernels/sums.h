#pragma once

// Which sum a Gemm asks for. Every back end decides by these.
//
// Under a stochastic accumulator, element (i, j) of an [m, n] result draws
// seed.with(i).noise(t * n + j), where t is 0 for its starting sum and p + 1 for its p-th term.

#include <stdexcept>

#include "engine/formats/tensor_core.h"
#include "ops/kernels/kernels.h"

namespace guardbit::detail {

/// Whether the accumulator is a chain over all of k, and not a wide sum in the back end's order.
constexpr bool is_chain(const Format& accumulate) {
  return accumulate != fp32 && accumulate != fp64;
}

constexpr bool has_scales(const Product& p) {
  return p.a_scales.data != nullptr || p.b_scales.data != nullptr;
}

constexpr float scale_at(const CodeScales& scales, int64_t i) {
  return scales.data != nullptr ? scales.data[i * scales.stride] : 1;
}

constexpr bool has_integer_sums(const Product& p) {
  return p.a_scales.data != nullptr && p.b_scales.data != nullptr &&
         p.a.array.format.storage == Storage::i8 && p.b.array.format.storage == Storage::i8;
}

/// Whether nothing comes between the products and an ordinary wide sum.
constexpr bool is_plain(const Gemm& g) { return !is_chain(g.accumulate) && !has_scales(g.main); }

/// Otherwise the addend is added last.
constexpr bool starts_from_addend(const Gemm& g) {
  return g.addend && is_chain(g.accumulate) && !has_scales(g.main) && g.main.scale == 1;
}

constexpr Format wide_format(const Gemm& g) {
  for (const Matrix* m : {&g.main.a, &g.main.b, &g.extra.a, &g.extra.b, &g.addend, &g.out}) {
    if (*m && m->array.format.storage == Storage::f64) return fp64;
  }
  return wide_for(g.accumulate);
}

/// `extra` must not repeat the draws of `main`.
inline Seed extra_seed(const Gemm& g) { return g.seed.with("extra"); }

inline const CoreModel& model_for(const Format& accumulate, const Product& p) {
  const CoreModel* model = core_model(accumulate.accumulator.core, p.a_format, p.b_format);
  if (model == nullptr || accumulate.accumulator.promote % model->block != 0) {
    // Not `fail`, since nvcc cannot read fmt. check_product has refused this with a better message.
    throw std::logic_error("gemm: the accumulator has no model for these operands.");
  }
  return *model;
}

constexpr Matrix columns_of(Matrix m, int64_t first, int64_t count) {
  if (m.scales != nullptr && m.scales_by_column) m.scales += first;
  m.array = m.at(0, first);
  m.columns = count;
  return m;
}

constexpr Matrix rows_of(const Matrix& m, int64_t first, int64_t count) {
  return columns_of(m.transposed(), first, count).transposed();
}

}  // namespace guardbit::detail
