// A task owns one tile of the result. For each slab of k it packs its part of B, which stays in L2,
// and streams A through L1 six rows at a time. Both are widened as they are read. A product costs
// one fork and join.

#include "ops/cpu/targets.h"

#include <utility>

#include "ops/cpu/kernels-inl.h"
#include "ops/kernels/sums.h"

HWY_BEFORE_NAMESPACE();
namespace guardbit::detail::HWY_NAMESPACE {
namespace {

// A stretch of one product's k, whose sum is one chain.
struct Chunk {
  const Product* product;
  int64_t p, k;
  int64_t depth;  // Where it starts in its slab.
};

// Short chunks, such as LoRA's, share a slab with a whole one, and so cost no pass over the result.
constexpr int64_t slab_depth = k_chunk * 3 / 2;
// A transposed A is packed this many rows at a time, so that whole cache lines are used.
constexpr int64_t packed_rows = 8 * int64_t{tile_rows};

int64_t group_rows(const Gemm& g) {
  const bool by_rows =
      has_consecutive_rows(g.main.a) && (!g.extra.a || has_consecutive_rows(g.extra.a));
  return by_rows ? 2 * int64_t{tile_rows} : packed_rows;
}

std::vector<std::vector<Chunk>> slabs_of(const Gemm& g) {
  std::vector<std::vector<Chunk>> slabs(1);
  int64_t depth = 0;
  for (const Product* product : {&g.extra, &g.main}) {
    for (int64_t p = 0; product->a && p < product->a.columns; p += k_chunk) {
      const int64_t k = std::min(k_chunk, product->a.columns - p);
      if (depth + k > slab_depth) slabs.emplace_back(), depth = 0;
      slabs.back().push_back({product, p, k, depth});
      depth += k;
    }
  }
  return slabs;
}

// The cache lines that the next rows will need, for the kernel to fetch while it does these.
class Lookahead {
 public:
  void clear() { count_ = 0; }

  // Rows [i, i + rows) and columns [j, j + columns), or the given one of some equal shares of them.
  void add(const Matrix& m, int64_t i, int64_t rows, int64_t j, int64_t columns, int share = 0,
           int shares = 1) {
    const bool by_rows = has_consecutive_rows(m);
    const auto runs = int(by_rows ? rows : columns);
    const int64_t width = element_bytes(m.array.format);
    const int64_t pitch = (by_rows ? m.row_stride : m.column_stride) * width;
    const int64_t bytes = (by_rows ? columns : rows) * width;
    const auto first = uintptr_t(m.at(i, j).data);
    const int last = runs * (share + 1) / shares;
    for (int run = runs * share / shares; run < last && count_ < capacity; ++run) {
      const uintptr_t start = first + run * pitch;
      runs_[count_++] = {start / 64 * 64, start + bytes};
    }
  }

  Wanted wanted() {
    runs_[count_] = {};
    return {runs_[0], runs_ + 1};
  }

 private:
  static constexpr int64_t capacity = 128;
  Wanted::Bytes runs_[capacity + 1];
  int64_t count_ = 0;
};

// One thread's work on one tile.
template <class T>
class TileProduct {
 public:
  // `later` is a tile whose B is worth fetching meanwhile, or null.
  TileProduct(const Gemm& g, const std::vector<std::vector<Chunk>>& slabs, Tile& tile,
              const Place* later)
      : g_(g),
        slabs_(slabs),
        tile_(tile),
        later_(later),
        width_(round_up(tile.columns, panel<T>)),
        group_(group_rows(g)),
        in_place_(g.out.array.format == format_of<T> && tile.columns % lanes<T> == 0 &&
                  g.addend.array.data != g.out.array.data),
        pairs_(sizeof(T) == 4 && g.main.a_format == bf16 && g.main.b_format == bf16 &&
               multiplies_pairs()),
        sums_(tile_rows * width_),
        b_(slab_depth * width_),
        a_(slab_depth * packed_rows),
        rows_(tile_rows * k_chunk),
        b_pairs_(pairs_ ? slab_depth / 2 * width_ : 0),
        a_pairs_(tile_rows * k_chunk / 2) {}

  void run(bool as_host) {
    const auto work = [this](Tile::Step step, Tile::Step next) HWY_ATTR {
      if (std::exchange(packed_slab_, step.slab) != step.slab) pack_b();
      const int64_t end = std::min(tile_.rows, step.row + group_);
      for (int64_t i = step.row; i < end; i += tile_rows) {
        look_ahead(i, end, next);
        add_rows(i);
      }
    };
    if (!as_host) return tile_.work_as_guest(work);
    const Scratch<T> sums(in_place_ || slabs_.size() == 1 ? 0 : tile_.rows * width_);
    tile_.work_as_host(sums, work);
  }

 private:
  bool is_last_slab() const { return packed_slab_ + 1 == std::ssize(slabs_); }
  bool is_paired(const Chunk& c) const { return pairs_ && c.product == &g_.main && c.k % 2 == 0; }

  void pack_b() {
    least_b_ = math::infinity<float>;
    for (const Chunk& chunk : slabs_[packed_slab_]) {
      T* const b = b_ + chunk.depth * width_;
      pack<panel<T>, T>(chunk.product->b, chunk.p, chunk.k, tile_.column, tile_.columns,
                        chunk.product->b_format, b);
      if constexpr (has_pairs && sizeof(T) == 4) {
        if (!is_paired(chunk)) continue;
        least_b_ = std::min(least_b_, pair_up<panel<T>>(b, chunk.k * width_ / panel<T>,
                                                        b_pairs_ + chunk.depth / 2 * width_));
      }
    }
  }

  void add_rows(int64_t i) {
    const int64_t row = tile_.row + i;
    Wanted wanted = ahead_.wanted();
    Block<T> block{.m = std::min<int64_t>(tile_rows, tile_.rows - i),
                   .n = tile_.columns,
                   .c = in_place_            ? static_cast<T*>(g_.out.at(row, tile_.column).data)
                        : slabs_.size() == 1 ? +sums_
                                             : static_cast<T*>(tile_.sums()) + i * width_,
                   .c_row = in_place_ ? g_.out.row_stride : width_,
                   .wanted = &wanted};
    const Place place{row, block.m, tile_.column, tile_.columns};
    if (g_.start && packed_slab_ == 0) start_sums(g_, place, block.c, block.c_row);
    for (const Chunk& chunk : slabs_[packed_slab_]) {
      block.k = chunk.k;
      block.b = b_ + chunk.depth * width_;
      block.add = g_.start || packed_slab_ > 0 || chunk.depth > 0;
      block.scale = T(chunk.product->scale);
      load_a(chunk, i, block);
      block.paired = is_paired(chunk) && use_pairs(chunk, block);
      block.b_panel = block.k * panel<T>;
      multiply(block);
    }
    if (!is_last_slab() || (in_place_ && !g_.addend)) return;
    finish(g_, place, block.c, block.c_row);
  }

  // Rounded or packed, the block's A has no gaps.
  bool use_pairs([[maybe_unused]] const Chunk& chunk, [[maybe_unused]] Block<T>& block) const {
    if constexpr (has_pairs && sizeof(T) == 4) {
      const bool by_rows = block.a_step == 1;
      const float least_a = by_rows ? pair_up<1>(block.a, block.m * block.k, a_pairs_)
                                    : pair_up<tile_rows>(block.a, block.k, a_pairs_);
      if (stays_normal(least_a, least_b_)) {
        block.k /= 2;
        block.a = a_pairs_;
        block.a_row = by_rows ? block.k : 1;
        block.b = b_pairs_ + chunk.depth / 2 * width_;
        return true;
      }
    }
    return false;
  }

  void load_a(const Chunk& chunk, int64_t i, Block<T>& block) {
    const Matrix& a = chunk.product->a;
    const Format& format = chunk.product->a_format;
    if (!has_consecutive_rows(a)) {
      T* const room = a_ + chunk.depth * packed_rows;
      if (i % packed_rows == 0) {
        pack<tile_rows, T>(a.transposed(), chunk.p, chunk.k, tile_.row + i,
                           std::min(packed_rows, tile_.rows - i), format, room);
      }
      block.a = room + i % packed_rows * chunk.k;
      block.a_row = 1;
      block.a_step = tile_rows;
      return;
    }
    const Runs<T> runs(a, format);
    block.a_row = runs.in_place() ? a.row_stride : chunk.k;
    block.a_step = 1;
    for (int64_t r = runs.in_place() ? 0 : block.m - 1; r >= 0; --r) {
      block.a = runs(tile_.row + i + r, chunk.p, chunk.k, rows_ + r * chunk.k);
    }
  }

  // In the order of need: what `finish` touches, the next rows of A, and a share of the next B.
  void look_ahead(int64_t i, int64_t end, Tile::Step next) {
    ahead_.clear();
    const bool last = is_last_slab();
    const int64_t rows = std::min<int64_t>(tile_rows, tile_.rows - i);
    if (last && !in_place_) ahead_.add(g_.out, tile_.row + i, rows, tile_.column, tile_.columns);

    const bool by_rows = has_consecutive_rows(g_.main.a);
    if (by_rows && i + tile_rows < end) next = {packed_slab_, i + tile_rows};
    if (next.slab < std::ssize(slabs_)) {
      const int64_t group = by_rows ? tile_rows : packed_rows;
      const auto [p, k] = main_stretch(next.slab);
      ahead_.add(g_.main.a, tile_.row + next.row, std::min(group, tile_.rows - next.row), p, k,
                 by_rows ? 0 : i % packed_rows / tile_rows, group / tile_rows);
    }
    if (const Place* const place = last ? later_ : &tile_) {
      const auto [p, k] = main_stretch(last ? 0 : packed_slab_ + 1);
      ahead_.add(g_.main.b, p, k, place->column, place->columns, i / tile_rows,
                 ceil_div(tile_.rows, tile_rows));
    }
  }

  // The start and length of the main product's part of a slab.
  std::pair<int64_t, int64_t> main_stretch(size_t slab) const {
    const Chunk &first = slabs_[slab].front(), &last = slabs_[slab].back();
    if (last.product != &g_.main) return {0, 0};
    const int64_t p = first.product == &g_.main ? first.p : 0;
    return {p, last.p + last.k - p};
  }

  const Gemm& g_;
  const std::vector<std::vector<Chunk>>& slabs_;
  Tile& tile_;
  const Place* later_;
  int64_t width_, group_, packed_slab_ = -1;
  bool in_place_;  // Whether the sums grow in the result itself.
  bool pairs_;
  float least_b_ = 0;
  Scratch<T> sums_, b_, a_, rows_, b_pairs_, a_pairs_;
  Lookahead ahead_;
};

template <class T>
void gemm_as(const Gemm& g) {
  const int64_t m = g.out.rows, n = g.out.columns, k = g.main.a.columns;
  const int64_t threads = m * n * k < 64 * task_size ? 1 : thread_count();
  const std::vector<std::vector<Chunk>> slabs = slabs_of(g);
  // B takes about half of L2.
  const int64_t widest = l2_cache_bytes() * 9 / 16 / (k_chunk * int64_t{sizeof(T)});
  std::deque<Tile> tiles;
  for (const Place& place : places_of(m, n, threads, tile_rows, panel<T>, widest)) {
    tiles.emplace_back(place, std::ssize(slabs), group_rows(g));
  }
  const int64_t count = std::ssize(tiles);
  std::atomic<int64_t> begun = 0;
  parallel_for(count, 1, [&](int64_t t, int64_t) HWY_ATTR {
    const Place* const later = t + threads < count ? &tiles[t + threads] : nullptr;
    ++begun;
    TileProduct<T>(g, slabs, tiles[t], later).run(true);
    // Cores differ in speed, and tiles in size.
    while (Tile* const tile = begun == count ? Tile::neediest(tiles) : nullptr) {
      TileProduct<T>(g, slabs, *tile, nullptr).run(false);
    }
  });
}

}  // namespace

template <class T>
void finish(const Gemm& g, const Place& place, T* sums, int64_t pitch) {
  const bool dense = !g.addend && pitch == place.columns && g.out.row_stride == pitch;
  const int64_t count = place.columns * (dense ? place.rows : 1);
  for (int64_t i = 0; i < (dense ? 1 : place.rows); ++i, sums += pitch) {
    if (g.addend) {
      const Scratch<T> buffer(count);
      const T* addend = read<T>(g.addend.at(place.row + i, place.column), count, buffer);
#pragma omp simd
      for (int64_t j = 0; j < count; ++j) sums[j] += addend[j];
    }
    write(sums, count, g.out.at(place.row + i, place.column));
  }
}

template void finish(const Gemm&, const Place&, float*, int64_t);

void gemm(const Gemm& g) {
  if (wide_format(g) == fp64) return gemm_as<double>(g);
  if (!multiply_one_row(g) && !multiply_thin(g)) gemm_as<float>(g);
}

bool packed_gemm(const Gemm& g) {
  if (wide_format(g) == fp64 || is_chain(g.accumulate)) return false;
  return has_scales(g.main) ? multiply_one_row_of_codes(g) : multiply_one_row(g);
}

}  // namespace guardbit::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
