// The inner loops of every matrix product: packing an operand, and multiplying in registers.

#include "ops/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/microkernel.cpp"
#include <hwy/foreach_target.h>

#include "ops/cpu/kernels-inl.h"

HWY_BEFORE_NAMESPACE();
namespace guardbit::detail::HWY_NAMESPACE {
namespace {

template <class D, class V>
HWY_INLINE V fused(D d, V a, V b, V c) {
  if constexpr (HWY_TARGET == HWY_SCALAR) {
    return hn::Set(d, std::fma(hn::GetLane(a), hn::GetLane(b), hn::GetLane(c)));
  } else {
    return hn::MulAdd(a, b, c);
  }
}

// Each element of c has a register lane to itself, so its sum is the same at any vector width.
template <int Rows, int Vectors, class T>
HWY_NOINLINE void multiply_tile(const Block<T>& block, const T* a, const T* b, T* c) {
  const hn::ScalableTag<T> d;
  using V = hn::Vec<decltype(d)>;
  const int64_t a_row = block.a_row;
  const int64_t a_step = block.a_step;
  const int64_t b_panel = block.b_panel;
  V sums[Rows][Vectors];
#pragma GCC unroll 8
  for (int i = 0; i < Rows; ++i) {
    __builtin_prefetch(c + i * block.c_row, 1);
#pragma GCC unroll 8
    for (int j = 0; j < Vectors; ++j) sums[i][j] = hn::Zero(d);
  }
#pragma GCC unroll 4
  for (int64_t left = block.k; left > 0; --left, a += a_step, b += panel<T>) {
    V columns[Vectors];
#pragma GCC unroll 8
    for (int j = 0; j < Vectors; ++j) {
      columns[j] = hn::LoadU(d, b + j / tile_vectors * b_panel + j % tile_vectors * lanes<T>);
    }
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i) {
      const V factor = hn::Set(d, a[i * a_row]);
#pragma GCC unroll 8
      for (int j = 0; j < Vectors; ++j) sums[i][j] = fused(d, factor, columns[j], sums[i][j]);
    }
  }
  const V scale = hn::Set(d, block.scale);
  const bool add = block.add;
  const int64_t c_row = block.c_row;
#pragma GCC unroll 8
  for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 8
    for (int j = 0; j < Vectors; ++j) {
      T* to = c + i * c_row + j * lanes<T>;
      hn::StoreU(add ? fused(d, scale, sums[i][j], hn::LoadU(d, to)) : hn::Mul(scale, sums[i][j]),
                 d, to);
    }
  }
}

template <int Rows, class T>
void multiply_rows(const Block<T>& block, const T* a, T* c) {
  const int64_t vectors = ceil_div(block.n, lanes<T>);
  const auto b_at = [&](int64_t v) {
    return block.b + v / tile_vectors * block.b_panel + v % tile_vectors * lanes<T>;
  };
  int64_t v = 0;
  if constexpr (Rows == 1) {
    // Decoding has one row. It takes eight independent chains to hide the FMA's latency.
    for (; v + 8 <= vectors; v += 8) multiply_tile<1, 8>(block, a, b_at(v), c + v * lanes<T>);
  }
  for (; v + tile_vectors <= vectors; v += tile_vectors) {
    multiply_tile<Rows, tile_vectors>(block, a, b_at(v), c + v * lanes<T>);
  }
  for (; v < vectors; ++v) multiply_tile<Rows, 1>(block, a, b_at(v), c + v * lanes<T>);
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
  for (int64_t p = 0; p < k; ++p) {
    if (p + ahead < k) prefetch(m.at(i + p + ahead, j), n);
    const T* row = read_run<T>(m, i + p, j, n, format, buffer);
    int64_t column = 0;
    for (; column + Width <= n; column += Width) {
      if constexpr (Width % lanes<T> == 0) {
        const hn::ScalableTag<T> d;
        for (int v = 0; v < Width; v += lanes<T>) {
          hn::StoreU(hn::LoadU(d, row + column + v), d, to + column * k + p * Width + v);
        }
      } else {
        memcpy(to + column * k + p * Width, row + column, Width * sizeof(T));
      }
    }
    std::copy(row + column, row + n, to + (column < n ? column * k + p * Width : 0));
  }
}

// The matrix's columns are consecutive, as a weight's are in x W'.
template <int Width, class T>
void pack_columns(const Matrix& m, int64_t i, int64_t k, int64_t j, int64_t n, const Format& format,
                  T* to) {
  const Scratch<T> buffer(8 * k);
  for (int64_t column = 0; column < n;) {
    T* const target = to + column / Width * Width * k + column % Width;
    const int64_t group = Width % 8 == 0 && column + 8 <= n ? 8 : 1;
    const T* runs[8];
    for (int64_t r = 0; r < group; ++r, ++column) {
      if (column + 8 < n) prefetch(m.at(i, j + column + 8), k);
      runs[r] = read_run<T>(m, i, j + column, k, format, buffer + r * k);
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
  static constexpr std::array by_rows{multiply_rows<1, T>, multiply_rows<2, T>,
                                      multiply_rows<3, T>, multiply_rows<4, T>,
                                      multiply_rows<5, T>, multiply_rows<6, T>};
  static_assert(by_rows.size() == tile_rows);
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

}  // namespace guardbit::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
