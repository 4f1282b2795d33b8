#pragma once

// Which sum a Gemm asks for. Every back end decides by these.
//
// Under a stochastic accumulator, element (i, j) of an [m, n] result draws
// seed.with(i).noise(t * n + j), where t is 0 for its starting sum and p + 1 for its p-th term.
// Where a Gemm has an `origin`, all of these count in the larger product.

#include <stdexcept>

#include "engine/formats/tensor_core.h"
#include "ops/kernels/kernels.h"
#include "ops/kernels/orders.h"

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

constexpr CodeScales scales_for_term(const CodeScales& scales, int64_t p) {
  return {scales.data + (scales.length > 0 ? p / scales.length * scales.step : 0), scales.stride};
}

/// Both operands are integers with scales. Each `integer_block` terms are summed exactly, and then
/// total = fma(sum * a's scale, b's scale, total), in fp32 and in order.
constexpr bool has_block_sums(const Product& p) {
  return p.a_scales.length > 0 || p.b_scales.length > 0;
}

/// The product with the scales that are left to apply once it is summed.
constexpr Product with_last_scales(Product p) {
  if (has_block_sums(p)) p.a_scales = p.b_scales = {};
  return p;
}

/// Whether one exact sum runs over all of k.
constexpr bool has_integer_sums(const Product& p) {
  return p.a_scales.data != nullptr && p.b_scales.data != nullptr && !has_block_sums(p) &&
         p.a.array.format.storage == Storage::i8 && p.b.array.format.storage == Storage::i8;
}

/// Whether nothing comes between the products and an ordinary wide sum.
constexpr bool is_plain(const Gemm& g) { return !is_chain(g.accumulate) && !has_scales(g.main); }

/// Otherwise the addend is added last.
constexpr bool starts_from_addend(const Gemm& g) {
  return g.addend && !g.start && is_chain(g.accumulate) && !has_scales(g.main) && g.main.scale == 1;
}

constexpr Format wide_format(const Gemm& g) {
  for (const Matrix* m : {&g.main.a, &g.main.b, &g.extra.a, &g.extra.b, &g.addend, &g.out}) {
    if (*m && m->array.format.storage == Storage::f64) return fp64;
  }
  const bool starts_wide = g.start && g.start.array.format == fp64 && !has_integer_sums(g.main);
  return starts_wide ? fp64 : wide_for(g.accumulate);
}

/// The random numbers of one product's stochastic sums.
struct Draws {
  Seed seed;
  Origin origin;

  GUARDBIT_HOST_DEVICE Seed of_row(int64_t i) const { return seed.with(origin.row + i); }
  GUARDBIT_HOST_DEVICE int64_t index(int64_t t, int64_t j) const {
    return (origin.term + t) * origin.columns + origin.column + j;
  }
};

inline Draws main_draws(const Gemm& g) {
  Draws draws{g.seed, g.origin};
  if (draws.origin.columns == 0) draws.origin.columns = g.out.columns;
  return draws;
}

/// `extra` must not repeat the draws of `main`, and is never cut along its k.
inline Draws extra_draws(const Gemm& g) {
  Draws draws{g.seed.with("extra"), main_draws(g).origin};
  draws.origin.term = 0;
  return draws;
}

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

/// The Gemm for a rectangle of g's result.
inline Gemm tile_of(Gemm g, int64_t row, int64_t rows, int64_t column, int64_t columns) {
  g.origin = main_draws(g).origin;
  g.origin.row += row;
  g.origin.column += column;
  for (Product* p : {&g.main, &g.extra}) {
    if (!p->a) continue;
    p->a = rows_of(p->a, row, rows);
    p->b = columns_of(p->b, column, columns);
    p->a_scales.data += row * p->a_scales.stride;
    p->b_scales.data += column * p->b_scales.stride;
  }
  for (Matrix* m : {&g.addend, &g.out}) {
    if (*m) *m = columns_of(rows_of(*m, row, rows), column, columns);
  }
  return g;
}

/// A sum can be cut along k at multiples of this, where its whole state is one running total.
inline int64_t cut_unit(const Gemm& g) {
  if (has_integer_sums(g.main)) return 1;
  if (has_block_sums(g.main)) return integer_block;
  if (!is_chain(g.accumulate)) return k_chunk;
  const Accumulator& sum = g.accumulate.accumulator;
  if (sum.promote > 0) return sum.promote;
  return sum.core != Core::none ? model_for(g.accumulate, g.main).block : 1;
}

/// The format of that running total. Doubles hold integer sums exactly.
constexpr Format total_format(const Gemm& g) {
  return has_integer_sums(g.main) ? fp64 : wide_format(g);
}

/// One of the Gemms that give g's bits when they run one after another, each on a stretch of the
/// main product's k. g has this stretch's operands. `before` is the total so far, absent for the
/// first stretch; `after` takes the new total, and is absent for the last, which writes g's result.
/// `one` points to a 1 in the device's memory.
inline Gemm stretch_of(Gemm g, const Matrix& before, const Matrix& after, const float* one) {
  // A wide sum begins with the extra product and ends with the addend. Any other may begin with the
  // addend, and ends with its scales and the extra product.
  const bool plain = is_plain(g);
  if (starts_from_addend(g) ? before : after) g.addend = {};
  if (plain ? before : after) g.extra = {};
  g.start = before;
  if (!after) return g;
  g.out = after;
  if (plain) return g;
  g.main.scale = 1;
  if (has_block_sums(g.main)) return g;
  g.main.a_scales = g.main.b_scales = has_integer_sums(g.main) ? CodeScales{one} : CodeScales{};
  return g;
}

}  // namespace guardbit::detail
