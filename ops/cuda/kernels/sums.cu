// The modelled accumulators, and what comes before and after a product of codes. A thread owns one
// element of the result: these kernels are for fidelity, not for speed.

#include "ops/cuda/kernels/elements.h"
#include "ops/kernels/sum_math.h"
#include "ops/kernels/sums.h"

namespace guardbit::detail::cuda {
namespace {

// What a kernel needs of a Matrix.
struct Cells {
  Slot slot;
  int64_t rows, columns, row_stride, column_stride;

  Cells(const Matrix& m)
      : slot(m.array),
        rows(m.rows),
        columns(m.columns),
        row_stride(m.row_stride),
        column_stride(m.column_stride) {}

  __device__ __forceinline__ int64_t index(int64_t i, int64_t j) const {
    return i * row_stride + j * column_stride;
  }
  // Zero beyond the matrix, and so everywhere in an absent one.
  template <class T>
  __device__ __forceinline__ T at(int64_t i, int64_t j) const {
    if (i >= rows || j >= columns) return 0;
    if (slot.storage == Storage::i8) return *slot.at<int8_t>(index(i, j));
    if (slot.storage == Storage::i32) return T(*slot.at<int32_t>(index(i, j)));
    return load<T>(slot, index(i, j))[0];
  }
  template <class T>
  __device__ __forceinline__ void set(int64_t i, int64_t j, T x) const {
    if (i < rows && j < columns) store(slot, index(i, j), Pack<T, 1>{x});
  }
};

struct NarrowLinks {
  Rounder<double> round;
  Draws draws;
  bool stochastic;

  // The sum from `start` over terms [begin, end). Without promotion, the start is rounded too.
  __device__ __forceinline__ double add(const Cells& a, const Cells& b, int64_t i, int64_t j,
                                        int64_t begin, int64_t end, double start) const {
    const Seed seed = draws.of_row(i);
    const auto rounded = [&](double x, int64_t term) {
      return stochastic ? round(x, seed.noise(draws.index(term, j))) : round(x);
    };
    double sum = rounded(start, 0);
#pragma unroll 1
    for (int64_t p = begin; p < end; ++p) {
      sum =
          rounded(element::add_product_to_odd(sum, a.at<double>(i, p), b.at<double>(p, j)), p + 1);
    }
    return sum;
  }
};

struct CoreLinks {
  element::BlockSum unit;
  int block, a_least, b_least;
  bool in_halves;

  // `sum` and the terms of one block, or of one half, that starts at `first`.
  __device__ __forceinline__ float add_terms(const Cells& a, const Cells& b, int64_t i, int64_t j,
                                             int64_t first, float sum) const {
    using element::aligning_exponent;
    const int terms = in_halves ? block / 2 : block;
    const auto place = [&](int p) { return first + (in_halves ? CoreModel::place_in_half(p) : p); };
    int32_t top = unit.first_top(sum);
#pragma unroll 1
    for (int p = 0; p < terms; ++p) {
      top = unit.raised(top, aligning_exponent(float(a.at<double>(i, place(p))), a_least) +
                                 aligning_exponent(float(b.at<double>(place(p), j)), b_least));
    }
    const double scale = unit.scale(top);
    double steps = unit.steps(sum, scale);
#pragma unroll 1
    for (int p = 0; p < terms; ++p) {
      steps += unit.steps(a.at<double>(i, place(p)) * b.at<double>(place(p), j), scale);
    }
    return unit.result(steps, top);
  }

  __device__ __forceinline__ double add(const Cells& a, const Cells& b, int64_t i, int64_t j,
                                        int64_t begin, int64_t end, double start) const {
    auto sum = float(start);
    for (int64_t first = begin; first < end; first += block) {
      sum = in_halves ? sum + add_terms(a, b, i, j, first + 2, add_terms(a, b, i, j, first, 0))
                      : add_terms(a, b, i, j, first, sum);
    }
    return sum;
  }
};

template <class Links>
__global__ void run_chains(Links links, int64_t promote, Cells a, Cells b, Cells start, Cells out) {
  const int64_t i = thread_number() / out.columns, j = thread_number() % out.columns;
  if (i >= out.rows) return;
  const int64_t k = a.columns, length = promote > 0 ? promote : k;
  double total = start.at<double>(i, j);
  for (int64_t p = 0; p < k; p += length) {
    const double sum = links.add(a, b, i, j, p, std::min(p + length, k), promote > 0 ? 0 : total);
    total = promote > 0 ? float(total) + float(sum) : sum;
  }
  out.set(i, j, total);
}

__global__ void run_blocks(Cells a, Cells b, CodeScales of_rows, CodeScales of_columns, Cells start,
                           Cells out) {
  const int64_t i = thread_number() / out.columns, j = thread_number() % out.columns;
  if (i >= out.rows) return;
  auto total = start.at<float>(i, j);
  for (int64_t first = 0; first < a.columns; first += integer_block) {
    float sum = 0;  // So few products of bytes add up exactly.
#pragma unroll 1
    for (int64_t p = first; p < first + integer_block; ++p)
      sum += a.at<float>(i, p) * b.at<float>(p, j);
    total = std::fma(sum * scale_at(scales_for_term(of_rows, first), i),
                     scale_at(scales_for_term(of_columns, first), j), total);
  }
  out.set(i, j, total);
}

// A warp takes 16 x 8 sums, in the layout that hardware.h gives for multiply_add.
__global__ void run_instructions(Cells a, Cells b, Cells start, Cells out) {
  if constexpr (has_tensor_instructions) {
    const int64_t warp = thread_number() / warp_size, across = divide_up(out.columns, 8);
    const int64_t top = warp / across * 16, left = warp % across * 8;
    if (top >= out.rows) return;
    const int r = threadIdx.x % warp_size / 4, t = threadIdx.x % 4 * 2;
    float c[4];
#pragma unroll
    for (int e = 0; e < 4; ++e) c[e] = start.at<float>(top + r + e / 2 * 8, left + t + e % 2);
    for (int64_t p = t; p - t < a.columns; p += 16) {
      const auto of_a = [&](int64_t i, int64_t q) {
        return encode_pair<Storage::bf16>(a.at<float>(i, q), a.at<float>(i, q + 1));
      };
      const auto of_b = [&](int64_t q) {
        return encode_pair<Storage::bf16>(b.at<float>(q, left + r), b.at<float>(q + 1, left + r));
      };
      const uint32_t words[4] = {of_a(top + r, p), of_a(top + r + 8, p), of_a(top + r, p + 8),
                                 of_a(top + r + 8, p + 8)};
      multiply_add<Storage::bf16>(c, words, of_b(p), of_b(p + 8));
    }
#pragma unroll
    for (int e = 0; e < 4; ++e) out.set(top + r + e / 2 * 8, left + t + e % 2, c[e]);
  }
}

__global__ void encode_bytes(Cells from, int8_t exponent_bits, Cells to) {
  const int64_t i = thread_number() / to.columns, j = thread_number() % to.columns;
  if (i >= to.rows) return;
  const float x = from.at<float>(i, j);
  // e5m2 is the upper half of fp16. Times 2^-8, e4m3 has fp16's bias, and its subnormals too.
  const uint32_t half = encode_pair<Storage::f16>(exponent_bits == 4 ? x * 0x1p-8F : x, 0);
  const uint32_t code = exponent_bits == 4 ? (half >> 8 & 0x80) | (half >> 7 & 0x7f) : half >> 8;
  *to.slot.at<uint8_t>(to.index(i, j)) = uint8_t(exponent_bits == 0 ? int32_t(x) : code);
}

struct Factors {
  CodeScales rows, columns;
  double main, extra;
};

template <class T>
__global__ void finish_sums(Cells main, Cells before, Cells extra, Cells addend, Factors by,
                            Cells out) {
  const int64_t i = thread_number() / out.columns, j = thread_number() % out.columns;
  if (i >= out.rows) return;
  // An integer sum is exact, with any earlier ranks' part, until it is rounded here.
  const bool is_exact = before.slot || main.slot.storage == Storage::f64;
  T sum = is_exact ? T(before.at<double>(i, j) + main.at<double>(i, j)) : main.at<T>(i, j);
  sum = sum * T(scale_at(by.rows, i)) * T(scale_at(by.columns, j)) * T(by.main);
  if (extra.slot) sum += T(by.extra) * extra.at<T>(i, j);
  if (addend.slot) sum += addend.at<T>(i, j);
  out.set(i, j, sum);
}

}  // namespace

void chain_sums(Stream& stream, const Product& p, const Format& accumulate, const Draws& draws,
                const Matrix& start, const Matrix& out) {
  const auto run = [&]<class Links>(const Links& links) {
    launch_threads<run_chains<Links>>(stream, out.rows * out.columns, links,
                                      accumulate.accumulator.promote, p.a, p.b, start, out);
  };
  if (accumulate.accumulator.core == Core::none) {
    return run(NarrowLinks{Rounder<double>(accumulate), draws, is_stochastic(accumulate)});
  }
  const CoreModel& model = model_for(accumulate, p);
  run(CoreLinks{element::BlockSum(model), model.block, model.least_exponent(p.a_format),
                model.least_exponent(p.b_format), model.in_halves});
}

void block_sums(Stream& stream, const Product& p, const Matrix& start, const Matrix& out) {
  launch_threads<run_blocks>(stream, out.rows * out.columns, p.a, p.b, p.a_scales, p.b_scales,
                             start, out);
}

void instruction_sums(Stream& stream, const Product& p, const Matrix& start, const Matrix& out) {
  const int64_t warps = divide_up(out.rows, 16) * divide_up(out.columns, 8);
  launch_threads<run_instructions>(stream, warps * warp_size, p.a, p.b, start, out);
}

void encode_codes(Stream& stream, const Matrix& from, const Format& format, const Matrix& to) {
  launch_threads<encode_bytes>(stream, to.rows * to.columns, from, format.grid.exponent_bits, to);
}

void finish_gemm(Stream& stream, const Gemm& g, const Matrix& main, const Matrix& extra) {
  const Product last = with_last_scales(g.main);
  const Factors by{last.a_scales, last.b_scales, g.main.scale, g.extra.scale};
  const Matrix addend = starts_from_addend(g) ? Matrix{} : g.addend;
  const Matrix before = has_integer_sums(g.main) ? g.start : Matrix{};
  const auto run = [&]<class T>(T) {
    launch_threads<finish_sums<T>>(stream, g.out.rows * g.out.columns, main, before, extra, addend,
                                   by, g.out);
  };
  wide_format(g) == fp64 ? run(0.0) : run(0.0F);
}

}  // namespace guardbit::detail::cuda
