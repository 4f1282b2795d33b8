// The inner loops of every matrix product: packing an operand, and multiplying in registers.

#include "ops/cpu/targets.h"

#include "ops/cpu/isa.h"
#include "ops/cpu/kernels-inl.h"

HWY_BEFORE_NAMESPACE();
namespace guardbit::detail::HWY_NAMESPACE {
namespace {

// How A's elements lie. The usual ways have kernels of their own, since a core that shares its
// front end with another thread is slowed by every instruction beside the loads and FMAs.
enum class Walk : uint8_t { any, along_rows, down_columns, packed };

// `count` tiles side by side. Each element of c has a register lane to itself, so its sum is the
// same at any vector width.
template <int Rows, int Vectors, Walk Way, bool Paired, class T>
HWY_NOINLINE void multiply_tiles(const Block<T>& block, const T* first_a, const T* first_b, T* c,
                                 int64_t count) {
  const hn::ScalableTag<T> d;
  using V = hn::Vec<decltype(d)>;
  constexpr int unrolled = 8;
  const int64_t a_row = Way == Walk::down_columns || Way == Walk::packed ? 1 : block.a_row;
  const int64_t a_step = Way == Walk::along_rows ? 1 : Way == Walk::packed ? Rows : block.a_step;
  int64_t a_rows[Rows];  // In bytes.
#pragma GCC unroll 8
  for (int i = 0; i < Rows; ++i) a_rows[i] = i * a_row * int64_t{sizeof(T)};
  Wanted wanted = Way != Walk::any && block.wanted != nullptr ? *block.wanted : Wanted{};

  for (; count > 0; --count, first_b += block.b_panel, c += panel<T>) {
    V sums[Rows][Vectors];
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 8
      for (int j = 0; j < Vectors; ++j) {
        if (j * lanes<T> * sizeof(T) % 64 == 0) {
          __builtin_prefetch(c + i * block.c_row + j * lanes<T>, 1);
        }
        sums[i][j] = hn::Zero(d);
      }
    }
    const auto step = [&](const T* a, const T* b) HWY_ATTR __attribute__((always_inline)) {
      V columns[Vectors];
#pragma GCC unroll 8
      for (int j = 0; j < Vectors; ++j) columns[j] = hn::LoadU(d, b + j * lanes<T>);
#pragma GCC unroll 8
      for (int i = 0; i < Rows; ++i) {
        if (Way == Walk::along_rows && i > 0) pin(a_rows[i]);
        const V factor = hn::Set(d, *offset_by(a, a_rows[i]));
#pragma GCC unroll 8
        for (int j = 0; j < Vectors; ++j) {
          if constexpr (Paired) {
            add_pair(d, sums[i][j], factor, columns[j]);
          } else {
            add_product(d, sums[i][j], factor, columns[j]);
          }
        }
      }
    };
    const T *a = first_a, *b = first_b;
    if constexpr (Way != Walk::any) {
      for (const T* const end = b + block.k / unrolled * unrolled * panel<T>; b != end;) {
        if (wanted.now.first < wanted.now.end) {
          fetch(wanted.now.first);
          wanted.now.first += 64;
          if (wanted.now.first >= wanted.now.end) wanted.now = *wanted.later++;
        }
#pragma GCC unroll 8
        for (int p = 0; p < unrolled; ++p) {
          step(Way != Walk::down_columns ? a + p * a_step : a, b + p * panel<T>);
          if constexpr (Way == Walk::down_columns) a += a_step, pin(a);
        }
        if constexpr (Way != Walk::down_columns) a += unrolled * a_step, pin(a);
        b += unrolled * panel<T>;
      }
    }
    for (const T* const end = first_b + block.k * panel<T>; b != end; a += a_step, b += panel<T>) {
      step(a, b);
    }

    const V scale = hn::Set(d, block.scale);
    const int64_t c_row = block.c_row;
    const auto store = [&](const auto& result) HWY_ATTR __attribute__((always_inline)) {
      T* to = c;
#pragma GCC unroll 8
      for (int i = 0; i < Rows; ++i, to += c_row) {
        pin(to);
#pragma GCC unroll 8
        for (int j = 0; j < Vectors; ++j) {
          hn::StoreU(result(sums[i][j], to + j * lanes<T>), d, to + j * lanes<T>);
        }
      }
    };
    if (block.add) {
      store([&](V sum, const T* old) HWY_ATTR { return fused(d, scale, sum, hn::LoadU(d, old)); });
    } else {
      store([&](V sum, const T*) HWY_ATTR { return hn::Mul(scale, sum); });
    }
  }
  if (Way != Walk::any && block.wanted != nullptr) *block.wanted = wanted;
}

template <int Rows, bool Paired, class T>
void multiply_rows(const Block<T>& block, const T* a, T* c) {
  const int64_t vectors = ceil_div(block.n, lanes<T>);
  const int64_t panels = vectors / tile_vectors;
  auto* whole_panels = multiply_tiles<Rows, tile_vectors, Walk::any, Paired, T>;
  if constexpr (Rows == tile_rows && HWY_TARGET != HWY_SCALAR && std::is_same_v<T, float>) {
    if (block.a_step == 1) {
      whole_panels = multiply_tiles<Rows, tile_vectors, Walk::along_rows, Paired, T>;
    } else if (block.a_row == 1) {
      whole_panels = block.a_step == Rows
                         ? multiply_tiles<Rows, tile_vectors, Walk::packed, Paired, T>
                         : multiply_tiles<Rows, tile_vectors, Walk::down_columns, Paired, T>;
    }
  }
  whole_panels(block, a, block.b, c, panels);

  const T* b = block.b + panels * block.b_panel;
  c += panels * panel<T>;
  // One vector alone has too few sums to hide an FMA's latency, and a head of 32 is two.
  if constexpr (tile_vectors == 4) {
    if (vectors % 4 >= 2) {
      multiply_tiles<Rows, 2, Walk::any, Paired>(block, a, b, c, 1);
      b += panel<T> / 2, c += panel<T> / 2;
    }
  }
  if (vectors % 2 == 1) multiply_tiles<Rows, 1, Walk::any, Paired>(block, a, b, c, 1);
}

// Writes element p of each of eight runs to to[p * Width + 0 .. 8).
template <int Width, class T>
void transpose_eight(const T* const* runs, int64_t count, T* to) {
  int64_t p = 0;
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
  if constexpr (std::is_same_v<T, float>) {
    const hn::FixedTag<float, 8> d;
    const hn::FixedTag<float, 4> half;
    const float *r0 = runs[0], *r1 = runs[1], *r2 = runs[2], *r3 = runs[3];
    const float *r4 = runs[4], *r5 = runs[5], *r6 = runs[6], *r7 = runs[7];
    for (; p + 4 <= count; p += 4) {
      // Loading halves does the one step of the transpose that crosses 128-bit lanes.
      const auto x0 = hn::Combine(d, hn::LoadU(half, r4 + p), hn::LoadU(half, r0 + p));
      const auto x1 = hn::Combine(d, hn::LoadU(half, r5 + p), hn::LoadU(half, r1 + p));
      const auto x2 = hn::Combine(d, hn::LoadU(half, r6 + p), hn::LoadU(half, r2 + p));
      const auto x3 = hn::Combine(d, hn::LoadU(half, r7 + p), hn::LoadU(half, r3 + p));
      const auto even_low = hn::InterleaveLower(d, x0, x2);
      const auto even_high = hn::InterleaveUpper(d, x0, x2);
      const auto odd_low = hn::InterleaveLower(d, x1, x3);
      const auto odd_high = hn::InterleaveUpper(d, x1, x3);
      hn::StoreU(hn::InterleaveLower(d, even_low, odd_low), d, to + p * Width);
      hn::StoreU(hn::InterleaveUpper(d, even_low, odd_low), d, to + (p + 1) * Width);
      hn::StoreU(hn::InterleaveLower(d, even_high, odd_high), d, to + (p + 2) * Width);
      hn::StoreU(hn::InterleaveUpper(d, even_high, odd_high), d, to + (p + 3) * Width);
    }
  }
#endif
  for (; p < count; ++p) {
    for (int j = 0; j < 8; ++j) to[p * Width + j] = runs[j][p];
  }
}

// The matrix's rows are consecutive: each is dealt out to the panels.
template <int Width, class T>
void pack_rows(const Matrix& m, int64_t i, int64_t k, int64_t j, int64_t n, const Format& format,
               T* to) {
  constexpr int64_t ahead = 8;
  const Scratch<T> buffer(n);
  const Runs<T> runs(m, format);
  for (int64_t p = 0; p < k; ++p) {
    if (p + ahead < k) prefetch(m.at(i + p + ahead, j), n);
    if (Width % 16 == 0 && n % Width == 0 && runs.only_widens()) {
      for (int64_t column = 0; column < n; column += Width) {
        runs(i + p, j + column, Width, to + column * k + p * Width);
      }
      continue;
    }
    const T* row = runs(i + p, j, n, buffer);
    int64_t column = 0;
    for (; column + Width <= n; column += Width) {
      if constexpr (Width % lanes<T> == 0) {
        const hn::ScalableTag<T> d;
#pragma GCC unroll 8
        for (int v = 0; v < Width; v += lanes<T>) {
          hn::StoreU(hn::LoadU(d, row + column + v), d, to + column * k + p * Width + v);
        }
      } else {
        memcpy(to + column * k + p * Width, row + column, Width * sizeof(T));
      }
    }
    if (column < n) std::copy(row + column, row + n, to + column * k + p * Width);
  }
}

// The matrix's columns are consecutive, as a weight's are in x W'.
template <int Width, class T>
void pack_columns(const Matrix& m, int64_t i, int64_t k, int64_t j, int64_t n, const Format& format,
                  T* to) {
  const Scratch<T> buffer(8 * k);
  const Runs<T> read_column(m, format);
  for (int64_t column = 0; column < n;) {
    T* const target = to + column / Width * Width * k + column % Width;
    const int64_t group = Width % 8 == 0 && column + 8 <= n ? 8 : 1;
    const T* runs[8];
    for (int64_t r = 0; r < group; ++r, ++column) {
      if (column + 8 < n) prefetch(m.at(i, j + column + 8), k);
      runs[r] = read_column(i, j + column, k, buffer + r * k);
    }
    if (group == 8) {
      transpose_eight<Width>(runs, k, target);
    } else {
      for (int64_t p = 0; p < k; ++p) target[p * Width] = runs[0][p];
    }
  }
}

}  // namespace

template <int Width, class T>
void pack(const Matrix& m, int64_t i, int64_t k, int64_t j, int64_t n, const Format& format,
          T* to) {
  if (n % Width != 0) std::fill_n(to + n / Width * Width * k, Width * k, T(0));
  has_consecutive_rows(m) ? pack_rows<Width>(m, i, k, j, n, format, to)
                          : pack_columns<Width>(m, i, k, j, n, format, to);
}

template <class T>
void multiply(const Block<T>& whole) {
  static constexpr auto kernels = []<bool Paired>(std::bool_constant<Paired>) {
    return std::array{multiply_rows<1, Paired, T>, multiply_rows<2, Paired, T>,
                      multiply_rows<3, Paired, T>, multiply_rows<4, Paired, T>,
                      multiply_rows<5, Paired, T>, multiply_rows<6, Paired, T>};
  };
  static constexpr auto single = kernels(std::false_type());
  static constexpr auto paired = kernels(std::bool_constant<has_pairs && sizeof(T) == 4>());
  static_assert(single.size() == tile_rows);
  const auto& by_rows = whole.paired ? paired : single;
  Block<T> chunk = whole;
  for (int64_t p = 0; p < whole.k; p += k_chunk, chunk.add = true) {
    chunk.k = std::min(k_chunk, whole.k - p);
    chunk.b = whole.b + p * panel<T>;
    for (int64_t i = 0; i < whole.m; i += tile_rows) {
      by_rows[std::min<int64_t>(tile_rows, whole.m - i) - 1](
          chunk, whole.a + i * whole.a_row + p * whole.a_step, whole.c + i * whole.c_row);
    }
  }
}

template void multiply(const Block<float>&);
template void multiply(const Block<double>&);
// clang-format off
template void pack<panel<float>>(const Matrix&, int64_t, int64_t, int64_t, int64_t, const Format&, float*);
template void pack<panel<double>>(const Matrix&, int64_t, int64_t, int64_t, int64_t, const Format&, double*);
template void pack<tile_rows>(const Matrix&, int64_t, int64_t, int64_t, int64_t, const Format&, float*);
template void pack<tile_rows>(const Matrix&, int64_t, int64_t, int64_t, int64_t, const Format&, double*);
// clang-format on

// Runs `steps` rounds of independent FMAs in registers, and returns their operations.
double spin(int64_t steps) {
  const hn::ScalableTag<float> d;
  constexpr int chains = tile_rows * tile_vectors;
  // Operands with busy bits, which draw the power that real ones do.
  const auto a = hn::Mul(hn::Iota(d, 1), hn::Set(d, 0.7312345F)), b = hn::Set(d, 1.2345678e-3F);
  hn::Vec<decltype(d)> sums[chains];
#pragma GCC unroll 24
  for (int i = 0; i < chains; ++i) sums[i] = hn::Iota(d, i);
  for (int64_t step = 0; step < steps; ++step) {
#pragma GCC unroll 24
    for (auto& sum : sums) add_product(d, sum, a, b);
  }
  auto total = hn::Zero(d);
#pragma GCC unroll 24
  for (const auto& sum : sums) total = hn::Add(total, sum);
  [[maybe_unused]] const volatile float used = hn::GetLane(total);
  return 2.0 * double(steps * chains * lanes<float>);
}

}  // namespace guardbit::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE

namespace guardbit {
namespace detail {
HWY_EXPORT(spin);
}

double run_fmas() {
  using namespace detail;
  cpu();  // It applies GUARDBIT_ISA.
  std::vector<double> flops(size_t{64} * thread_count());
  parallel_for(std::ssize(flops), 1,
               [&](int64_t i, int64_t) { flops[i] = HWY_DYNAMIC_DISPATCH(spin)(40000); });
  return flops[0] * double(flops.size());
}

}  // namespace guardbit

#endif
