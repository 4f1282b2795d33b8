// Products in a narrow accumulator, in a tensor core's arithmetic, or on codes with scales. A task
// owns one tile of the result, and each element has a vector lane to itself.

#include "ops/cpu/targets.h"

#include <bit>

#include "engine/formats/rounding.h"
#include "ops/cpu/kernels-inl.h"
#include "ops/kernels/sum_math.h"
#include "ops/kernels/sums.h"

HWY_BEFORE_NAMESPACE();
namespace guardbit::detail::HWY_NAMESPACE {
namespace {

// A chain's tile is at most this wide, so that a block of its B stays in L1. It takes the operands
// `span` terms at a time, which is a whole number of any model's blocks.
constexpr int64_t chain_width = 64, span = 128;

// Rows of `Pitch` rounded operands, and for a tensor core their exponents.
template <class Real, int64_t Pitch>
class Factors {
 public:
  explicit Factors(int64_t rows) : values(rows * Pitch), exponents(rows * Pitch) {}

  // All of m, with zeros up to [height, width].
  template <class T>
  void load(const Matrix& m, const Format& format, int64_t height, int64_t width) {
    for (int64_t i = 0; i < height; ++i) {
      std::fill(values + i * Pitch + (i < m.rows ? m.columns : 0), values + i * Pitch + width, 0);
    }
    T buffer[span];
    if (has_consecutive_rows(m)) {
      for (int64_t i = 0; i < m.rows; ++i) {
        const T* row = read_run<T>(m, i, 0, m.columns, format, buffer);
        decode<Real>({const_cast<T*>(row), format_of<T>}, m.columns, values + i * Pitch);
      }
      return;
    }
    for (int64_t j = 0; j < m.columns; ++j) {
      const T* column = read_run<T>(m, 0, j, m.rows, format, buffer);
      for (int64_t i = 0; i < m.rows; ++i) values[i * Pitch + j] = column[i];
    }
  }

  void find_exponents(int32_t least, int64_t height, int64_t width) {
    for (int64_t i = 0; i < height; ++i) {
      const Real* from = values + i * Pitch;
      int32_t* to = exponents + i * Pitch;
#pragma omp simd
      for (int64_t j = 0; j < width; ++j) to[j] = element::aligning_exponent(float(from[j]), least);
    }
  }

  Scratch<Real> values;
  Scratch<int32_t> exponents;
};

// One block more in each of a row's sums, or with `Half`, one of its halves.
template <int Terms, bool Half = false>
HWY_NOINLINE void add_block(const element::BlockSum unit, const double* a,
                            const int32_t* a_exponents, const double* b, const int32_t* b_exponents,
                            int64_t width, double* sums) {
  using element::BlockSum;
  constexpr auto place = [](int p) { return Half ? CoreModel::place_in_half(p) : p; };
  // Two loops, each short enough for the processor to overlap its rounds.
  int32_t tops[chain_width];
#pragma omp simd
  for (int64_t j = 0; j < width; ++j) {
    int32_t top = unit.first_top(float(sums[j]));
#pragma GCC unroll 32
    for (int p = 0; p < Terms; ++p) {
      top = BlockSum::raised(top, a_exponents[place(p)] + b_exponents[place(p) * chain_width + j]);
    }
    tops[j] = top;
  }
#pragma omp simd
  for (int64_t j = 0; j < width; ++j) {
    const double scale = unit.scale(tops[j]);
    double steps = BlockSum::steps(sums[j], scale);
#pragma GCC unroll 32
    for (int p = 0; p < Terms; ++p) {
      steps += BlockSum::steps(a[place(p)] * b[place(p) * chain_width + j], scale);
    }
    sums[j] = unit.result(steps, tops[j]);
  }
}

void add_halves(const element::BlockSum unit, const double* a, const int32_t* a_exponents,
                const double* b, const int32_t* b_exponents, int64_t width, double* sums) {
  double both[chain_width] = {};
  for (const int64_t p : {0, 2}) {
    add_block<16, true>(unit, a + p, a_exponents + p, b + p * chain_width,
                        b_exponents + p * chain_width, width, both);
  }
#pragma omp simd
  for (int64_t j = 0; j < width; ++j) sums[j] = float(sums[j]) + float(both[j]);
}

// `terms` more in each of a row's sums. A stochastic term's draws start `n` after the last one's.
template <bool Stochastic, class Real>
HWY_NOINLINE void add_terms(const Rounder<Real>& rounder, const Real* a, const Real* b,
                            int64_t terms, int32_t width, Real* sums, Seed seed, uint32_t draw,
                            uint32_t n) {
  const Rounder<Real> round = rounder;
  for (int64_t p = 0; p < terms; ++p, b += chain_width, draw += n) {
    const Real factor = a[p];
#pragma omp simd
    for (int32_t j = 0; j < width; ++j)
      sums[j] = element::add_product_to_odd(sums[j], factor, b[j]);
#pragma omp simd
    for (int32_t j = 0; j < width; ++j) {
      sums[j] = Stochastic ? round(sums[j], seed.noise(draw + j)) : round(sums[j]);
    }
  }
}

// Whether floats, at twice the speed, give the bits of doubles. They must hold every product that
// can decide a tie, and two bits more than the accumulator.
bool floats_suffice(const Product& p, const Format& sum) {
  const int product_bits = p.a_format.grid.fraction_bits + p.b_format.grid.fraction_bits + 2;
  return sum.rounding.mode == Rounding::nearest && sum.grid.fraction_bits <= 21 &&
         product_bits <= 24 && min_exponent(sum) - sum.grid.fraction_bits - product_bits >= -149;
}

// The chains of one tile. Operands are rounded in T, and summed in Real.
template <class T, class Real>
class Chains {
 public:
  // `product` is cut to the tile, whose place decides its draws.
  Chains(const Product& product, const Format& accumulate, const Draws& draws, const Place& place)
      : product_(product),
        accumulate_(accumulate),
        draws_(draws),
        place_(place),
        width_(round_up(place.columns, lanes<float>)),
        sums_(place.rows * chain_width),
        a_(place.rows),
        b_(span) {}

  // `to` has rows of chain_width, and comes with the starting sums.
  void run(T* to) {
    const int64_t k = product_.a.columns, count = place_.rows * chain_width;
    const int64_t promote = accumulate_.accumulator.promote;
    Real* const sums = sums_;
    promote > 0 ? void(std::fill_n(sums, count, 0)) : start(to);
    for (int64_t first = 0; first < k; first += span) {
      const int64_t terms = std::min(span, k - first);
      load(first, terms);
      for (int64_t p = 0; p < terms;) {
        const int64_t end = promote > 0 ? round_up(first + p + 1, promote) - first : terms;
        const int64_t stop = std::min(end, terms);
        add(first, p, stop);
        p = stop;
        if (promote == 0 || (stop < end && first + stop < k)) continue;
#pragma omp simd
        for (int64_t at = 0; at < count; ++at) {
          to[at] = float(to[at]) + float(sums[at]);
          sums[at] = 0;
        }
      }
    }
    if (promote == 0) encode<Real>(sums, count, {to, format_of<T>});
  }

 private:
  void start(T* from) {
    const bool is_core = accumulate_.accumulator.core != Core::none;
    decode<Real>({from, format_of<T>}, place_.rows * chain_width, sums_);
    for (int64_t i = 0; i < place_.rows; ++i) {
      Real* row = sums_ + i * chain_width;
      round_values(row, width_, is_core ? fp32 : accumulate_, row, draws_.of_row(place_.row + i),
                   draws_.index(0, place_.column));
    }
  }

  void load(int64_t first, int64_t terms) {
    const bool is_core = accumulate_.accumulator.core != Core::none;
    const int64_t padded =
        is_core ? round_up(terms, model_for(accumulate_, product_).block) : terms;
    a_.template load<T>(columns_of(product_.a, first, terms), product_.a_format, place_.rows,
                        padded);
    b_.template load<T>(rows_of(product_.b, first, terms), product_.b_format, padded, width_);
    if (!is_core) return;
    const CoreModel& model = model_for(accumulate_, product_);
    a_.find_exponents(model.least_exponent(product_.a_format), place_.rows, padded);
    b_.find_exponents(model.least_exponent(product_.b_format), padded, width_);
  }

  // Terms [begin, end) of the span that starts at `first`.
  void add(int64_t first, int64_t begin, int64_t end) {
    auto kernel = add_terms<false, Real>;
    if constexpr (std::is_same_v<Real, double>) {
      if (accumulate_.accumulator.core != Core::none) return add_blocks(begin, end);
      if (is_stochastic(accumulate_)) kernel = add_terms<true, Real>;
    }
    const Rounder<Real> round(accumulate_);
    for (int64_t i = 0; i < place_.rows; ++i) {
      kernel(round, a_.values + i * span + begin, b_.values + begin * chain_width, end - begin,
             width_, sums_ + i * chain_width, draws_.of_row(place_.row + i),
             draws_.index(first + begin + 1, place_.column), draws_.origin.columns);
    }
  }

  void add_blocks(int64_t begin, int64_t end) {
    const CoreModel& model = model_for(accumulate_, product_);
    const element::BlockSum unit(model);
    static constexpr std::array by_size{add_block<4>, add_block<8>, add_block<16>, add_block<32>};
    const auto kernel =
        model.in_halves ? add_halves : by_size.at(std::countr_zero(unsigned(model.block)) - 2);
    for (int64_t p = begin; p < end; p += model.block) {
      for (int64_t i = 0; i < place_.rows; ++i) {
        kernel(unit, a_.values + i * span + p, a_.exponents + i * span + p,
               b_.values + p * chain_width, b_.exponents + p * chain_width, width_,
               sums_ + i * chain_width);
      }
    }
  }

  const Product& product_;
  const Format& accumulate_;
  Draws draws_;
  Place place_;
  int64_t width_;
  Scratch<Real> sums_;
  Factors<Real, span> a_;
  Factors<Real, chain_width> b_;
};

template <class T>
class TileSums {
 public:
  TileSums(const Gemm& g, const Place& place, int64_t pitch)
      : g_(g),
        place_(place),
        pitch_(pitch),
        main_(round_up(place.rows, tile_rows) * pitch),
        buffer_(pitch) {}

  void run() {
    const Scratch<T> extra(g_.extra.a ? place_.rows * pitch_ : 1);
    sum(g_.main, main_draws(g_), starts_from_addend(g_) ? g_.addend : g_.start, main_);
    if (g_.extra.a) sum(g_.extra, extra_draws(g_), {}, extra);
    const Scratch<T> column_scales(pitch_);
    const Product last = with_last_scales(g_.main);
    for (int64_t j = 0; j < place_.columns; ++j) {
      column_scales[j] = scale_at(last.b_scales, place_.column + j);
    }
    for (int64_t i = 0; i < place_.rows; ++i) {
      T* const row = main_ + i * pitch_;
      const T* const of_columns = column_scales;
      const T of_row = scale_at(last.a_scales, place_.row + i), scale = T(g_.main.scale);
#pragma omp simd
      for (int64_t j = 0; j < place_.columns; ++j) row[j] = row[j] * of_row * of_columns[j] * scale;
      if (g_.extra.a) add_to(row, extra + i * pitch_, T(g_.extra.scale));
      if (g_.addend && !starts_from_addend(g_)) add_to(row, row_of<T>(g_.addend, i, buffer_), 1);
      encode(row, place_.columns, g_.out.at(place_.row + i, place_.column));
    }
  }

 private:
  template <class As>
  const As* row_of(const Matrix& m, int64_t i, As* buffer) const {
    return read<As>(m.at(place_.row + i, place_.column), place_.columns, buffer);
  }

  // The total so far is exact, and is rounded only together with these terms.
  void add_integers(const Product& part, const Matrix& start, T* to) const {
    const Scratch<double> sums(place_.rows * pitch_);
    integer_sums<double>(part.a, part.b, sums, pitch_);
    for (int64_t i = 0; i < place_.rows; ++i) {
      const double *const before = row_of<double>(start, i, nullptr), *const own =
                                                                          sums + i * pitch_;
#pragma omp simd
      for (int64_t j = 0; j < place_.columns; ++j) to[i * pitch_ + j] = T(before[j] + own[j]);
    }
  }

  void sum_blocks(const Matrix& start, T* to) const {
    const int64_t count = round_up(place_.rows, tile_rows) * pitch_;
    const Scratch<float> room(sizeof(T) == 4 ? 0 : count);
    float* const totals = staging<float>({to, format_of<T>}, room);
    std::fill_n(totals, count, 0.0F);
    if (start) start_sums(g_, place_, totals, pitch_);
    add_block_sums(tile_of(g_, place_.row, place_.rows, place_.column, place_.columns).main, totals,
                   pitch_);
    write(totals, count, {to, format_of<T>});
  }

  void add_to(T* row, const T* term, T scale) const {
#pragma omp simd
    for (int64_t j = 0; j < place_.columns; ++j) row[j] += scale * term[j];
  }

  // The tile's part of a product, before any scale.
  void sum(const Product& whole, const Draws& draws, const Matrix& start, T* to) const {
    if (has_block_sums(whole)) return sum_blocks(start, to);
    const Product part{rows_of(whole.a, place_.row, place_.rows),
                       columns_of(whole.b, place_.column, place_.columns), whole.a_format,
                       whole.b_format};
    if (has_integer_sums(whole)) {
      return start ? add_integers(part, start, to) : integer_sums(part.a, part.b, to, pitch_);
    }
    if (!is_chain(g_.accumulate)) {
      return gemm({.main = part, .out = {{to, format_of<T>}, place_.rows, place_.columns, pitch_}});
    }
    std::fill_n(to, place_.rows * pitch_, T(0));
    for (int64_t i = 0; start && i < place_.rows; ++i) {
      std::copy_n(row_of<T>(start, i, buffer_), place_.columns, to + i * pitch_);
    }
    floats_suffice(part, g_.accumulate)
        ? Chains<T, T>(part, g_.accumulate, draws, place_).run(to)
        : Chains<T, double>(part, g_.accumulate, draws, place_).run(to);
  }

  const Gemm& g_;
  Place place_;
  int64_t pitch_;
  Scratch<T> main_, buffer_;
};

}  // namespace

void modelled_gemm(const Gemm& g) {
  const int64_t m = g.out.rows, n = g.out.columns;
  // A taller tile reads B less often. Its size changes no bit, so it may follow the threads.
  const bool chain = is_chain(g.accumulate);
  const int64_t width = chain ? chain_width : 192, across = ceil_div(n, width);
  const int64_t wanted = round_up(ceil_div(m, chain ? span : 512) * across, thread_count());
  const int64_t height =
      round_up(ceil_div(m, ceil_div(wanted, across)), chain ? 16 : integer_tile_rows);
  const int64_t down = ceil_div(m, height);
  const bool doubles = wide_format(g) == fp64;
  parallel_for(down * across, 1, [&](int64_t task, int64_t) HWY_ATTR {
    const int64_t row = task % down * height, column = task / down * width;
    const Place place{row, std::min(height, m - row), column, std::min(width, n - column)};
    doubles ? TileSums<double>(g, place, width).run() : TileSums<float>(g, place, width).run();
  });
}

}  // namespace guardbit::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
