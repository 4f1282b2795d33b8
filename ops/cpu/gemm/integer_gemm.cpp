// int8 x int8 with exact sums: over all of k, or over each block of it, which is then scaled. A
// 32-bit word holds consecutive codes along k, and one instruction adds a word's products to a
// lane.

#include "ops/cpu/targets.h"

#include <vector>

#include "ops/cpu/gemm/words-inl.h"
#include "ops/kernels/sums.h"

HWY_BEFORE_NAMESPACE();
namespace guardbit::detail::HWY_NAMESPACE {
namespace {

constexpr int block_vectors = HWY_TARGET == HWY_AVX3 ? 4 : 2;
constexpr int64_t block_columns = int64_t{block_vectors} * lanes<int32_t>;
// These rows of A, a panel of B and their sums stay in L1 together.
constexpr int64_t panel_rows = integer_tile_rows, chunk_words = 64;
// So many products of 128 x 128 still fit an int32. Longer sums are carried on in int64.
constexpr int64_t safe_terms = 65536;

// `Width` rows of A or columns of B, for a chunk of k.
template <int64_t Width>
struct Panel {
  static constexpr int64_t most_blocks = chunk_words * 4 / integer_block;
  int32_t words[chunk_words][Width];
  // For each block: what the sums start from, which takes A's offset out again, and the scales.
  int32_t starts[most_blocks][Width];
  float scales[most_blocks][Width];
};

// With `Scaled`, the sums are floats and take each block's sum times its scales. Otherwise they are
// integers, and the whole chunk is one block.
template <class Packing, bool Scaled>
class CodeProduct {
 public:
  using Sum = std::conditional_t<Scaled, float, int32_t>;

  // sums += terms [first, end) of the product. They have room for whole groups and panels.
  static void add(const Product& p, int64_t first, int64_t end, Sum* sums, int64_t pitch) {
    const Matrix columns = p.b.transposed();
    const int64_t panels = ceil_div(columns.rows, block_columns);
    const Scratch<Panel<block_columns>> b(panels);
    const Scratch<Panel<panel_rows>> a(1);
    for (int64_t term = first; term < end; term += chunk_words * per_word) {
      const int64_t terms = std::min(chunk_words * per_word, end - term);
      const int64_t words = round_up(terms, integer_block) / per_word;
      for (int64_t j = 0; j < panels; ++j) {
        load(columns, p.b_scales, {j * block_columns, term, terms, words}, 0, b[j]);
        find_starts(words, b[j]);
      }
      for (int64_t i = 0; i < p.a.rows; i += panel_rows) {
        load(p.a, p.a_scales, {i, term, terms, words}, offset, a[0]);
        for (int64_t j = 0; j < panels; ++j) {
          for (int64_t r = 0; r < std::min(panel_rows, p.a.rows - i); r += tile_rows)
            multiply(a[0], r, b[j], words, sums + (i + r) * pitch + j * block_columns, pitch);
        }
      }
    }
  }

 private:
  using Code = typename Packing::Code;
  static constexpr int64_t per_word = 4 / sizeof(Code), block_words = integer_block / per_word;
  // Where A's codes can have no sign, this is added to them.
  static constexpr int offset = std::is_signed_v<Code> ? 0 : 128;

  // The lines from `line` on, and `terms` of their codes from `term` on, filled up to `words`.
  struct Part {
    int64_t line, term, terms, words;
  };

  template <int64_t Width>
  static void load(const Matrix& lines, const CodeScales& scales, const Part& part, int shift,
                   Panel<Width>& to) {
    const int64_t count = std::min(Width, lines.rows - part.line);
    const auto* const first = static_cast<const int8_t*>(lines.at(part.line, part.term).data);
    lines.column_stride == 1 ? load_along(first, lines.row_stride, count, part, shift, to)
                             : load_across(first, lines.column_stride, count, part, shift, to);
    for (int64_t t = 0; Scaled && t < part.words / block_words; ++t) {
      const CodeScales own = scales_for_term(scales, part.term + t * integer_block);
      for (int64_t i = 0; i < count; ++i) to.scales[t][i] = own.data[(part.line + i) * own.stride];
      std::fill(to.scales[t] + count, to.scales[t] + Width, 0.0F);
    }
  }

  // Each line's codes are consecutive, as a weight's are in x W'.
  template <int64_t Width>
  static void load_along(const int8_t* from, int64_t pitch, int64_t count, const Part& part,
                         int shift, Panel<Width>& to) {
    alignas(64) Code codes[Width][chunk_words * per_word];
    const int64_t terms = part.terms, all = part.words * per_word;
    for (int64_t i = 0; i < Width; ++i, from += pitch) {
      const int64_t given = i < count ? terms : 0;
      Code* const line = codes[i];
#pragma omp simd
      for (int64_t p = 0; p < given; ++p) line[p] = Code(from[p] + shift);
      if (given < all) std::fill(line + given, line + all, Code(shift));
    }
    for (int64_t i = 0; i < Width; i += lanes<int32_t>) {
      for (int64_t w = 0; w < part.words; w += 4) {
        WordVector words[4];
        transpose_words(&codes[i][w * per_word], sizeof codes[0], words);
#pragma GCC unroll 4
        for (int x = 0; x < 4; ++x) hn::StoreU(words[x], Words(), &to.words[w + x][i]);
      }
    }
  }

  // Each term's codes are consecutive.
  template <int64_t Width>
  static void load_across(const int8_t* from, int64_t pitch, int64_t count, const Part& part,
                          int shift, Panel<Width>& to) {
    int8_t padded[per_word][Width] = {};
    for (int64_t w = 0; w < part.words; ++w) {
      const int8_t* rows[per_word];
      for (int64_t r = 0, p = w * per_word; r < per_word; ++r, ++p) {
        const bool is_whole = p < part.terms && count == Width;
        rows[r] = is_whole ? from + p * pitch : padded[r];
        if (is_whole) continue;
        p < part.terms ? memcpy(padded[r], from + p * pitch, count) : memset(padded[r], 0, count);
      }
      int32_t* const words = to.words[w];
#pragma omp simd
      for (int64_t i = 0; i < Width; ++i) {
        uint32_t word = 0;
#pragma GCC unroll 4
        for (int r = 0; r < per_word; ++r)
          word |= uint32_t{std::make_unsigned_t<Code>(rows[r][i] + shift)} << 32 / per_word * r;
        words[i] = int32_t(word);
      }
    }
  }

  static void find_starts(int64_t words, Panel<block_columns>& b) {
    const Words d;
    const int64_t length = Scaled ? block_words : words;
    for (int64_t t = 0; t < words / length; ++t) {
      for (int64_t j = 0; j < block_columns; j += lanes<int32_t>) {
        WordVector added = hn::Zero(d);
        for (int64_t w = t * length; offset != 0 && w < (t + 1) * length; ++w)
          Packing::add(hn::Set(d, int32_t(offset * 0x01010101U)), hn::LoadU(d, &b.words[w][j]),
                       added);
        hn::StoreU(hn::Neg(added), d, &b.starts[t][j]);
      }
    }
  }

  HWY_NOINLINE static void multiply(const Panel<panel_rows>& a, int64_t row,
                                    const Panel<block_columns>& b, int64_t words, Sum* c,
                                    int64_t pitch) {
    const Words d;
    const Floats f;
    const int64_t length = Scaled ? block_words : words;
    const int32_t *of_a = &a.words[0][row], *of_b = b.words[0];
    for (int64_t t = 0; t < words / length; ++t) {
      WordVector sums[tile_rows][block_vectors];
#pragma GCC unroll 8
      for (int j = 0; j < block_vectors; ++j) {
        const WordVector start = hn::LoadU(d, b.starts[t] + j * lanes<int32_t>);
#pragma GCC unroll 8
        for (auto& of_row : sums) of_row[j] = start;
      }
#pragma GCC unroll 8
      for (int64_t w = 0; w < length; ++w, of_a += panel_rows, of_b += block_columns) {
        WordVector columns[block_vectors];
#pragma GCC unroll 8
        for (int j = 0; j < block_vectors; ++j)
          columns[j] = hn::LoadU(d, of_b + j * lanes<int32_t>);
#pragma GCC unroll 8
        for (int i = 0; i < tile_rows; ++i) {
          const WordVector factor = hn::Set(d, of_a[i]);
#pragma GCC unroll 8
          for (int j = 0; j < block_vectors; ++j) {
            Packing::add(factor, columns[j], sums[i][j]);
            pin_vector(sums[i][j]);
          }
        }
      }
      Sum* to = c;
#pragma GCC unroll 8
      for (int i = 0; i < tile_rows; ++i, to += pitch) {
        pin(to);
#pragma GCC unroll 8
        for (int j = 0; j < block_vectors; ++j) {
          Sum* const at = to + j * lanes<Sum>;
          if constexpr (Scaled) {
            const auto term =
                hn::Mul(hn::ConvertTo(f, sums[i][j]), hn::Set(f, a.scales[t][row + i]));
            const auto scale = hn::LoadU(f, b.scales[t] + j * lanes<float>);
            hn::StoreU(fused(f, term, scale, hn::LoadU(f, at)), f, at);
          } else {
            hn::StoreU(hn::Add(hn::LoadU(d, at), sums[i][j]), d, at);
          }
        }
      }
    }
  }
};

int32_t dot_codes(const Array& a, const Array& b, int64_t count) {
  const auto *const x = static_cast<const int8_t*>(a.data), *const y =
                                                                static_cast<const int8_t*>(b.data);
  int32_t sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t p = 0; p < count; ++p) sum += x[p] * y[p];
  return sum;
}

}  // namespace

template <class T>
void integer_sums(const Matrix& a, const Matrix& b, T* to, int64_t to_row) {
  const int64_t k = a.columns;
  // Decoding uses each weight once, which would not repay packing it.
  if (a.rows <= 2 && a.column_stride == 1 && b.row_stride == 1 && k <= safe_terms) {
    for (int64_t j = 0; j < b.columns; ++j) {
      for (int64_t i = 0; i < a.rows; ++i)
        to[i * to_row + j] = T(dot_codes(a.at(i, 0), b.at(0, j), k));
    }
    return;
  }
  const int64_t height = round_up(a.rows, tile_rows), width = round_up(b.columns, block_columns);
  const Scratch<int32_t> sums(height * width);
  std::vector<int64_t> carried(k > safe_terms ? a.rows * width : 0);
  for (int64_t first = 0; first < k; first += safe_terms) {
    std::fill_n(+sums, height * width, 0);
    with_packing([&]<class Packing>(Packing) HWY_ATTR {
      CodeProduct<Packing, false>::add({a, b}, first, std::min(first + safe_terms, k), sums, width);
    });
    for (size_t at = 0; at < carried.size(); ++at) carried[at] += sums[at];
  }
  for (int64_t i = 0; i < a.rows; ++i, to += to_row) {
    if (carried.empty()) {
      const int32_t* row = sums + i * width;
#pragma omp simd
      for (int64_t j = 0; j < b.columns; ++j) to[j] = T(row[j]);
    } else {
      for (int64_t j = 0; j < b.columns; ++j) to[j] = T(carried[i * width + j]);
    }
  }
}

template void integer_sums(const Matrix&, const Matrix&, float*, int64_t);
template void integer_sums(const Matrix&, const Matrix&, double*, int64_t);

void add_block_sums(const Product& p, float* totals, int64_t pitch) {
  with_packing([&]<class Packing>(Packing)
                   HWY_ATTR { CodeProduct<Packing, true>::add(p, 0, p.a.columns, totals, pitch); });
}

}  // namespace guardbit::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
