// int8 x int8 with exact sums. A 32-bit word holds consecutive codes along k, and one instruction
// adds a word's products to a lane.

#include "ops/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/gemm/integer_gemm.cpp"
#include <hwy/foreach_target.h>

#include <vector>

#include "ops/cpu/kernels-inl.h"

HWY_BEFORE_NAMESPACE();
namespace guardbit::detail::HWY_NAMESPACE {
namespace {

using Words = hn::ScalableTag<int32_t>;
using Vector = hn::Vec<Words>;

constexpr int block_rows = 6, block_vectors = HWY_TARGET == HWY_AVX3 ? 4 : 2;
constexpr int block_columns = block_vectors * lanes<int32_t>;
constexpr int64_t chunk_words = 256;
// So many products of 255 x 128 still fit an int32. Longer sums are carried on in int64.
constexpr int64_t safe_terms = 65536;

#if HWY_TARGET != HWY_SCALAR
// Two 16-bit codes a word. AVX2's instruction for bytes saturates, and avoiding that costs as much.
struct Pairs {
  using Code = int16_t;
  static constexpr int a_offset = 0;

  static HWY_INLINE void add(Vector a, Vector b, Vector& sum, Vector& other) {
    const hn::Repartition<Code, Words> codes;
    const auto x = hn::BitCast(codes, a), y = hn::BitCast(codes, b);
#if HWY_ARCH_X86
    // Left to itself, GCC puts off the additions until after all the products, and spills.
    const Vector products = hn::ReorderWidenMulAccumulate(Words(), x, y, hn::Zero(Words()), other);
    asm("vpaddd %1, %0, %0" : "+v"(sum.raw) : "v"(products.raw));
#else
    sum = hn::ReorderWidenMulAccumulate(Words(), x, y, sum, other);
#endif
  }
  static HWY_INLINE Vector total(Vector sum, Vector other) {
    return hn::RearrangeToOddPlusEven(sum, other);
  }
};
#endif

#if HWY_TARGET != HWY_NEON
// Four bytes a word, as VNNI takes them: those of `a` have no sign, so they carry an offset.
// Plain scalars use this layout too, and so every machine tests it.
struct Quads {
  using Code = uint8_t;
  static constexpr int a_offset = 128;

  static HWY_INLINE void add(Vector a, Vector b, Vector& sum, Vector&) {
#if HWY_TARGET == HWY_AVX3
    asm("vpdpbusd %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
#elif HWY_TARGET == HWY_AVX2
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum.raw) : "x"(a.raw), "x"(b.raw));
#else
    for (int at = 0; at < 32; at += 8) sum.raw += uint8_t(a.raw >> at) * int8_t(b.raw >> at);
#endif
  }
  static HWY_INLINE Vector total(Vector sum, Vector) { return sum; }
};
#endif

// c += a b, for a of [block_rows, chunk_words] and b of [words, block_columns].
template <class Packing>
HWY_NOINLINE void multiply_block(const int32_t* a, const int32_t* b, int64_t words, int32_t* c,
                                 int64_t c_row) {
  const Words d;
  Vector sums[block_rows][block_vectors], others[block_rows][block_vectors];
#pragma GCC unroll 8
  for (int i = 0; i < block_rows; ++i) {
#pragma GCC unroll 8
    for (int j = 0; j < block_vectors; ++j) sums[i][j] = others[i][j] = hn::Zero(d);
  }
  for (; words > 0; --words, ++a, b += block_columns) {
#pragma GCC unroll 8
    for (int i = 0; i < block_rows; ++i) {
      const Vector factor = hn::Set(d, a[i * chunk_words]);
#pragma GCC unroll 8
      for (int j = 0; j < block_vectors; ++j) {
        Packing::add(factor, hn::LoadU(d, b + j * lanes<int32_t>), sums[i][j], others[i][j]);
      }
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < block_rows; ++i) {
#pragma GCC unroll 8
    for (int j = 0; j < block_vectors; ++j) {
      int32_t* to = c + i * c_row + j * lanes<int32_t>;
      hn::StoreU(hn::Add(hn::LoadU(d, to), Packing::total(sums[i][j], others[i][j])), d, to);
    }
  }
}

const int8_t* codes_at(const Matrix& m, int64_t i, int64_t j) {
  return static_cast<const int8_t*>(m.at(i, j).data);
}

// Row i from column p on, plus `offset`, as `words` words. Beyond the matrix the codes are zero.
template <class Code>
void pack_line(const Matrix& m, int64_t i, int64_t p, int64_t words, int offset, int32_t* to) {
  constexpr int64_t per_word = 4 / sizeof(Code);
  const int64_t count = i < m.rows ? std::min(words * per_word, m.columns - p) : 0;
  const int8_t* from = count > 0 ? codes_at(m, i, p) : nullptr;
  const int64_t step = m.column_stride;
  Code codes[chunk_words * per_word];
  if (step == 1) {
#pragma omp simd
    for (int64_t x = 0; x < count; ++x) codes[x] = Code(from[x] + offset);
  } else {
    for (int64_t x = 0; x < count; ++x) codes[x] = Code(from[x * step] + offset);
  }
  std::fill(codes + count, codes + words * per_word, Code(offset));
  memcpy(to, codes, words * sizeof(int32_t));
}

template <class Code>
void pack_panels(const Matrix& b, int64_t p, int64_t words, int64_t width, int32_t* to) {
  const Matrix lines = b.transposed();
  int32_t line[chunk_words];
  for (int64_t j = 0; j < width; ++j) {
    pack_line<Code>(lines, j, p, words, 0, line);
    int32_t* column = to + j / block_columns * block_columns * words + j % block_columns;
#pragma GCC unroll 4
    for (int64_t w = 0; w < words; ++w) column[w * block_columns] = line[w];
  }
}

template <class Packing, class T>
void packed_sums(const Matrix& a, const Matrix& b, T* to, int64_t to_row) {
  using Code = typename Packing::Code;
  constexpr int64_t per_word = 4 / sizeof(Code), chunk = chunk_words * per_word;
  // A row of zeros follows a's. Its sums are what the offset added to every row's.
  const int64_t height = round_up(a.rows + 1, block_rows), k = a.columns;
  const int64_t width = round_up(b.columns, block_columns);
  const Scratch<int32_t> sums(height * width), rows(block_rows * chunk_words);
  const Scratch<int32_t> panels(chunk_words * width);
  const int32_t* offsets = sums + a.rows * width;
  std::vector<int64_t> carried(k > safe_terms ? a.rows * width : 0);

  for (int64_t first = 0; first < k; first += safe_terms) {
    std::fill_n(+sums, height * width, 0);
    for (int64_t p = first; p < std::min(first + safe_terms, k); p += chunk) {
      const int64_t words = ceil_div(std::min(chunk, k - p), per_word);
      pack_panels<Code>(b, p, words, width, panels);
      for (int64_t i = 0; i < height; i += block_rows) {
        for (int64_t r = 0; r < block_rows; ++r) {
          pack_line<Code>(a, i + r, p, words, Packing::a_offset, rows + r * chunk_words);
        }
        for (int64_t j = 0; j < width; j += block_columns) {
          multiply_block<Packing>(rows, panels + j * words, words, sums + i * width + j, width);
        }
      }
    }
    for (size_t at = 0; at < carried.size(); ++at) carried[at] += sums[at] - offsets[at % width];
  }

  for (int64_t i = 0; i < a.rows; ++i, to += to_row) {
    if (carried.empty()) {
      const int32_t* row = sums + i * width;
#pragma omp simd
      for (int64_t j = 0; j < b.columns; ++j) to[j] = T(row[j] - offsets[j]);
    } else {
      for (int64_t j = 0; j < b.columns; ++j) to[j] = T(carried[i * width + j]);
    }
  }
}

int32_t dot_codes(const int8_t* x, const int8_t* y, int64_t count) {
  int32_t sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t p = 0; p < count; ++p) sum += x[p] * y[p];
  return sum;
}

}  // namespace

template <class T>
void integer_sums(const Matrix& a, const Matrix& b, T* to, int64_t to_row) {
  // Decoding uses each weight once, which would not repay packing it.
  if (a.rows <= 2 && a.column_stride == 1 && b.row_stride == 1 && a.columns <= safe_terms) {
    for (int64_t j = 0; j < b.columns; ++j) {
      for (int64_t i = 0; i < a.rows; ++i) {
        to[i * to_row + j] = T(dot_codes(codes_at(a, i, 0), codes_at(b, 0, j), a.columns));
      }
    }
    return;
  }
#if HWY_TARGET == HWY_AVX3
  if (__builtin_cpu_supports("avx512vnni")) return packed_sums<Quads>(a, b, to, to_row);
#elif HWY_TARGET == HWY_AVX2
  if (__builtin_cpu_supports("avxvnni")) return packed_sums<Quads>(a, b, to, to_row);
#endif
#if HWY_TARGET == HWY_SCALAR
  packed_sums<Quads>(a, b, to, to_row);
#else
  packed_sums<Pairs>(a, b, to, to_row);
#endif
}

template void integer_sums(const Matrix&, const Matrix&, float*, int64_t);
template void integer_sums(const Matrix&, const Matrix&, double*, int64_t);

}  // namespace guardbit::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
