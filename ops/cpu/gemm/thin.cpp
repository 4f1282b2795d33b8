// LoRA's products, which use each element of their large operand only a few times. Packing that
// operand would cost as much as the arithmetic, so these kernels read it once, in the order in
// which it lies, and fetch ahead as they go.

#include "ops/cpu/targets.h"

#include <atomic>

#include "ops/cpu/kernels-inl.h"

HWY_BEFORE_NAMESPACE();
namespace guardbit::detail::HWY_NAMESPACE {
namespace {

// The elements from `row` and column 0 on, as an address to prefetch. It may lie past the end.
uintptr_t address(const Matrix& m, int64_t row) {
  return uintptr_t(m.array.data) + row * m.row_stride * element_bytes(m.array.format);
}

// x A' and dy B: many rows, whose results each fit one vector.
class FewColumns {
 public:
  using D = hn::CappedTag<float, 8>;
  static constexpr int64_t width = hn::MaxLanes(D()), height = 8;

  static void run(const Gemm& g) {
    const Product& product = g.main;
    const int64_t k = product.a.columns;
    const Scratch<float> packed(k * panel<float>), room(k * width);
    const float* b = room;  // [k, width]
    if (const Matrix& m = product.b; m.scales == nullptr && m.columns == width &&
                                     m.row_stride == width && m.column_stride == 1) {
      b = read_run<float>(m, 0, 0, k * width, product.b_format, room);
    } else {
      pack<panel<float>, float>(m, 0, k, 0, m.columns, product.b_format, packed);
      for (int64_t p = 0; p < k; ++p)
        hn::StoreU(hn::LoadU(D(), packed + p * panel<float>), D(), room + p * width);
    }

    const int64_t grain = round_up(rows_per_task(k), height);
    parallel_for(g.out.rows, grain, [&](int64_t begin, int64_t end) HWY_ATTR {
      const Scratch<float> buffer(height * k), sums(grain * width);
      const Runs<float> runs(product.a, product.a_format);
      const Place place{begin, end - begin, 0, g.out.columns};
      if (g.start) start_sums<float>(g, place, sums, width);
      for (int64_t i = begin; i < end; i += height) {
        const float* rows[height];
        for (int64_t r = 0; r < height; ++r) {
          rows[r] = runs(std::min(i + r, end - 1), 0, k, buffer + r * k);
        }
        multiply_rows(g, rows, b, address(product.a, i + height), sums + (i - begin) * width);
      }
      finish<float>(g, place, sums, width);
    });
  }

 private:
  HWY_NOINLINE static void multiply_rows(const Gemm& g, const float* const* rows, const float* b,
                                         uintptr_t ahead, float* totals) {
    const D d;
    const Product& product = g.main;
    const int64_t k = product.a.columns;
    // Eight steps use up 64 elements, and ask for as many of the next rows.
    const int64_t quarter = 16 * element_bytes(product.a.array.format);
    int64_t offsets[height];
#pragma GCC unroll 8
    for (int r = 0; r < height; ++r) offsets[r] = (rows[r] - rows[0]) * int64_t{sizeof(float)};
    const float* a = rows[0];
    for (int64_t p = 0; p < k; p += k_chunk) {
      hn::Vec<D> sums[height];
#pragma GCC unroll 8
      for (auto& sum : sums) sum = hn::Zero(d);
      const auto step = [&](int s) HWY_ATTR __attribute__((always_inline)) {
        const auto column = hn::LoadU(d, b + s * width);
#pragma GCC unroll 8
        for (int r = 0; r < height; ++r) {
          if (r > 0) pin(offsets[r]);
          add_product(d, sums[r], hn::Set(d, *offset_by(a + s, offsets[r])), column);
        }
      };
      const float* const end = a + std::min(k_chunk, k - p);
      while (end - a >= 8) {
#pragma GCC unroll 8
        for (int s = 0; s < 8; ++s) {
          if (s % 2 == 0) fetch(ahead), ahead += quarter;
          step(s);
        }
        pin(a += 8), b += 8 * width;
      }
      for (; a != end; ++a, b += width) step(0);
#pragma GCC unroll 8
      for (int r = 0; r < height; ++r) {
        add_chunk(d, sums[r], float(product.scale), p == 0 && !g.start, totals + r * width);
      }
    }
  }
};

// LoRA's weight gradients: a few rows of sums, which wait in L1 while the rows of B go by.
class FewRows {
 public:
  static constexpr int64_t most = 16;

  // With `turned`, the product is the transpose of g's.
  static void run(const Gemm& g, const Product& product, bool turned) {
    const int64_t m = product.a.rows, k = product.a.columns, n = product.b.columns;
    const Scratch<float> a(m * k);
    const Matrix& from = product.a;
    // [k, m], as a transposed A has it already.
    const bool dense = from.column_stride == m;
    for (int64_t p = 0; p < (dense ? 1 : k); ++p) {
      const int64_t count = dense ? k * m : m;
      const float* run = read_run<float>(from, 0, p, count, product.a_format, a + p * m);
      if (run != a + p * m) std::copy_n(run, count, a + p * m);
    }

    // A task is one chunk of k, for a stretch of columns whose sums fit L1.
    const int64_t chunks = ceil_div(k, k_chunk);
    const int64_t threads = std::clamp<int64_t>(n * k / task_size, 1, thread_count());
    const int64_t wanted = std::max(ceil_div(n * m, 4096), ceil_div(threads, chunks));
    const int64_t pitch = round_up(ceil_div(n, wanted), 16), stretches = ceil_div(n, pitch);
    const Scratch<float> sums(stretches * chunks * m * pitch);
    std::vector<std::atomic<int64_t>> done(stretches);
    parallel_for(stretches * chunks, 1, [&](int64_t task, int64_t) HWY_ATTR {
      const int64_t stretch = task % stretches, chunk = task / stretches;
      const int64_t column = stretch * pitch, columns = std::min(pitch, n - column);
      float* const own = sums + stretch * chunks * m * pitch;
      sum_chunk(product, a, chunk * k_chunk, column, columns, pitch, own + chunk * m * pitch);
      if (++done[stretch] < chunks) return;

      const Scratch<float> totals(m * pitch);
      for (int64_t c = 0; c < chunks; ++c) {
        for (int64_t at = 0; at < m * pitch; at += lanes<float>) {
          add_chunk(D(), hn::LoadU(D(), own + c * m * pitch + at), float(product.scale), c == 0,
                    totals + at);
        }
      }
      if (!turned) return finish<float>(g, {0, m, column, columns}, totals, pitch);
      for (int64_t i = 0; i < m; ++i) {
        for (int64_t j = 0; j < columns; ++j) own[j * m + i] = totals[i * pitch + j];
      }
      finish(g, {column, columns, 0, m}, own, m);
    });
  }

 private:
  static constexpr int64_t depth = 8;
  using D = hn::ScalableTag<float>;

  // The rows to fetch meanwhile, in bytes.
  struct Lines {
    uintptr_t first;
    int64_t stride, element;
  };

  static void sum_chunk(const Product& product, const float* a, int64_t first, int64_t column,
                        int64_t columns, int64_t pitch, float* sums) {
    const Matrix& b = product.b;
    const int64_t m = product.a.rows, k = b.rows, bytes = element_bytes(b.array.format);
    const Scratch<float> buffer(depth * pitch);
    const Runs<float> runs(b, product.b_format);
    std::fill_n(sums, m * pitch, 0.0F);
    for (int64_t p = first; p < std::min(k, first + k_chunk); p += depth) {
      const int64_t count = std::min(depth, k - p);
      const float* rows[depth];
      for (int64_t r = 0; r < count; ++r) {
        rows[r] = runs(p + r, column, columns, buffer + r * pitch);
      }
      const Lines next{address(b, p + depth) + column * bytes, b.row_stride * bytes, bytes};
      if (count == depth) add_rows<depth>(a + p * m, m, rows, columns, sums, pitch, next);
      for (int64_t r = 0; count < depth && r < count; ++r) {
        add_rows<1>(a + (p + r) * m, m, rows + r, columns, sums, pitch, next);
      }
    }
  }

  // Carries each chain on by Depth products.
  template <int Depth>
  HWY_NOINLINE static void add_rows(const float* a, int64_t m, const float* const* rows,
                                    int64_t columns, float* sums, int64_t pitch,
                                    const Lines& next) {
    const D d;
    for (int64_t j = 0; j < columns; j += lanes<float>) {
      hn::Vec<D> values[Depth];
#pragma GCC unroll 8
      for (int r = 0; r < Depth; ++r) values[r] = hn::LoadU(d, rows[r] + j);
      if (j * next.element % 64 == 0) {
#pragma GCC unroll 8
        for (int r = 0; r < Depth; ++r) fetch(next.first + r * next.stride + j * next.element);
      }
#pragma GCC unroll 4
      for (int64_t i = 0; i < m; ++i) {
        auto sum = hn::LoadU(d, sums + i * pitch + j);
#pragma GCC unroll 8
        for (int r = 0; r < Depth; ++r) sum = fused(d, hn::Set(d, a[r * m + i]), values[r], sum);
        hn::StoreU(sum, d, sums + i * pitch + j);
      }
    }
  }
};

Product transposed(const Product& p) {
  return {p.b.transposed(), p.a.transposed(), p.b_format, p.a_format, p.scale};
}

}  // namespace

bool multiply_thin(const Gemm& g) {
  const Product& p = g.main;
  if (g.extra.a || HWY_TARGET == HWY_SCALAR) return false;
  if (has_consecutive_rows(p.a)) {
    if (g.out.columns > FewColumns::width) return false;
    FewColumns::run(g);
    return true;
  }
  // dB is tall and thin, with its long side consecutive in A. Turned over, that side fills the
  // vectors, and each sum is the same chain.
  const bool turned = g.out.columns < g.out.rows;
  const Product job = turned ? transposed(p) : p;
  if (g.start || !has_consecutive_rows(p.b) || job.a.scales != nullptr ||
      job.a.rows > FewRows::most || job.b.columns % lanes<float> != 0) {
    return false;
  }
  FewRows::run(g, job, turned);
  return true;
}

}  // namespace guardbit::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
