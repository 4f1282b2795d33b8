// A task owns one tile of the result. For each chunk of k it packs its part of B, which stays in
// L2, and streams A through L1 six rows at a time. Both are widened as they are read, and tasks
// share nothing, so a product costs one fork and join.

#include "ops/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/gemm.cpp"
#include <hwy/foreach_target.h>

#include "ops/cpu/kernels-inl.h"

HWY_BEFORE_NAMESPACE();
namespace guardbit::detail::HWY_NAMESPACE {
namespace {

struct Tile {
  int64_t row, rows, column, columns;
};

// Adds the addend to finished sums, and rounds them into the result.
template <class T>
void finish(const Gemm& g, int64_t row, int64_t column, int64_t count, T* sums, T* buffer) {
  if (g.out.column_stride != 1 && count > 1) {
    for (int64_t j = 0; j < count; ++j) finish(g, row, column + j, 1, sums + j, buffer);
    return;
  }
  if (g.addend) {
    const T* addend = read(g.addend.at(row, column), count, buffer);
#pragma omp simd
    for (int64_t j = 0; j < count; ++j) sums[j] += addend[j];
  }
  encode(sums, count, g.out.at(row, column));
}

template <class T>
class TileProduct {
 public:
  TileProduct(const Gemm& g, const Tile& tile)
      : g_(g),
        tile_(tile),
        width_(round_up(tile.columns, panel<T>)),
        one_pass_(!g.extra.a && g.main.a.columns <= k_chunk),
        sums_((one_pass_ ? tile_rows : tile.rows) * width_),
        b_(k_chunk * width_),
        a_(std::max(k_chunk * group_rows, width_)) {}

  void run() {
    bool first = true;
    for (const Product* product : {&g_.extra, &g_.main}) {
      const int64_t k = product->a ? product->a.columns : 0;
      for (int64_t p = 0; p < k; p += k_chunk, first = false) {
        add_chunk(*product, p, std::min(k_chunk, k - p), first,
                  product == &g_.main && p + k_chunk >= k);
      }
    }
  }

 private:
  // A transposed A is packed this many rows at a time, so that whole cache lines are used.
  static constexpr int64_t group_rows = 8 * tile_rows;

  void add_chunk(const Product& product, int64_t p, int64_t k, bool first, bool last) {
    pack<panel<T>, T>(product.b, p, k, tile_.column, tile_.columns, product.b_format, b_);
    const Scratch<T> buffer(width_);
    for (int64_t i = 0; i < tile_.rows; i += tile_rows) {
      Block<T> block{.m = std::min<int64_t>(tile_rows, tile_.rows - i),
                     .k = k,
                     .b_panel = k * panel<T>,
                     .c_row = width_,
                     .add = !first,
                     .scale = T(product.scale)};
      load_a(product, i, p, block);
      T* const sums = sums_ + (one_pass_ ? 0 : i * width_);
      sweep(product.a, i, p, block, sums);
      for (int64_t r = 0; last && r < block.m; ++r) {
        finish<T>(g_, tile_.row + i + r, tile_.column, tile_.columns, sums + r * width_, buffer);
      }
    }
  }

  void load_a(const Product& product, int64_t i, int64_t p, Block<T>& block) {
    const Matrix& a = product.a;
    if (!has_consecutive_rows(a)) {
      if (i % group_rows == 0) {
        pack<tile_rows, T>(a.transposed(), p, block.k, tile_.row + i,
                           std::min(group_rows, tile_.rows - i), product.a_format, a_);
      }
      block.a = a_ + i % group_rows * block.k;
      block.a_row = 1;
      block.a_step = tile_rows;
      return;
    }
    for (int64_t r = 0; r < block.m; ++r) {
      const T* row =
          read_run<T>(a, tile_.row + i + r, p, block.k, product.a_format, a_ + r * k_chunk);
      if (r == 0) block.a = row;
    }
    block.a_row = block.a == a_ ? k_chunk : a.row_stride;
    block.a_step = 1;
  }

  // Crosses the tile in up to six parts, and fetches one of the next six rows of A during each.
  void sweep(const Matrix& a, int64_t i, int64_t p, Block<T> block, T* sums) const {
    const int64_t next = i + tile_rows;
    const int64_t coming =
        has_consecutive_rows(a) ? std::min(next + tile_rows, tile_.rows) - next : 0;
    const int64_t panels = width_ / panel<T>;
    const int64_t parts = coming > 0 ? coming : 1;
    for (int64_t part = 0; part < parts; ++part) {
      if (coming > 0) prefetch(a.at(tile_.row + next + part, p), block.k);
      const int64_t begin = part * panels / parts * panel<T>;
      block.n = std::min((part + 1) * panels / parts * panel<T>, tile_.columns) - begin;
      block.b = b_ + begin * block.k;
      block.c = sums + begin;
      if (block.n > 0) multiply(block);
    }
  }

  const Gemm& g_;
  Tile tile_;
  int64_t width_;
  bool one_pass_;
  Scratch<T> sums_, b_, a_;
};

// The tile size that finishes soonest. It changes no bit, so it may follow the machine.
template <class T>
std::pair<int64_t, int64_t> tile_size(int64_t m, int64_t n, int64_t k) {
  constexpr int64_t tallest = 1026;
  // In FMAs of a tile: reading an element of B, and of A.
  constexpr int64_t b_cost = 24, a_cost = 4;
  const int64_t threads = m * n * k < 8 * task_size ? 1 : thread_count();
  // B takes three eighths of L2. For few rows it is used once, so L1 is the place for it.
  const int64_t fits = m == 1 ? 0 : l2_cache_bytes() * 3 / 8 / (k_chunk * int64_t{sizeof(T)});
  const int64_t widest = round_up(std::max<int64_t>(fits, 8 * lanes<T>), panel<T>);
  std::pair<int64_t, int64_t> best;
  int64_t best_cost = INT64_MAX;
  for (int64_t extra = 0; extra < threads; ++extra) {
    const int64_t columns = round_up(ceil_div(n, ceil_div(n, widest) + extra), panel<T>);
    const int64_t across = ceil_div(n, columns);
    for (const int64_t wanted : {int64_t{1}, ceil_div(threads, across), threads}) {
      const int64_t rows = round_up(ceil_div(m, round_up(ceil_div(m, tallest), wanted)), tile_rows);
      const int64_t waves = ceil_div(across * ceil_div(m, rows), threads);
      const int64_t cost = waves * (rows * columns + b_cost * columns + a_cost * rows);
      if (cost < best_cost) std::tie(best, best_cost) = std::pair(std::pair(rows, columns), cost);
    }
  }
  return best;
}

template <class T>
void gemm_as(const Gemm& g) {
  const int64_t m = g.out.rows;
  const int64_t n = g.out.columns;
  const std::pair<int64_t, int64_t> size = tile_size<T>(m, n, g.main.a.columns);
  const int64_t down = ceil_div(m, size.first);
  parallel_for(down * ceil_div(n, size.second), 1, [&](int64_t task, int64_t) HWY_ATTR {
    const int64_t row = task % down * size.first;
    const int64_t column = task / down * size.second;
    TileProduct<T>(g,
                   {row, std::min(size.first, m - row), column, std::min(size.second, n - column)})
        .run();
  });
}

Product transposed(const Product& p) {
  return {p.b.transposed(), p.a.transposed(), p.b_format, p.a_format, p.scale};
}

}  // namespace

void gemm(const Gemm& g) {
  // LoRA's dB is tall and thin, with its long side consecutive in A. Turned over, that side fills
  // the vectors, and each sum is the same chain.
  const bool turn = !has_consecutive_rows(g.main.a) && g.out.columns <= 16 && g.out.rows > 16;
  const Gemm job = turn ? Gemm{transposed(g.main), transposed(g.extra), g.addend.transposed(),
                               g.out.transposed(), g.accumulate}
                        : g;
  const bool wide =
      g.accumulate == fp64 || any_fp64({g.main.a.array, g.main.b.array, g.extra.a.array,
                                        g.extra.b.array, g.addend.array, g.out.array});
  wide ? gemm_as<double>(job) : gemm_as<float>(job);
}

}  // namespace guardbit::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
