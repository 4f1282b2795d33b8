// The CPU's fast paths must give the very bits that their definition does.

#include <catch2/catch.hpp>
#include <numeric>

#include "engine/formats/rounding.h"
#include "engine/parallel.h"
#include "engine/profile.h"
#include "engine/tape.h"
#include "ops/cpu/isa.h"
#include "ops/linear.h"
#include "ops/operands.h"
#include "ops/ops.h"
#include "ops/transformer.h"
#include "tests/support/tensors.h"

namespace guardbit {
namespace {

using detail::Matrix;

// A [rows, columns] operand with a gap after each stored run.
struct Factor {
  Tensor stored;
  bool transposed;
  std::vector<float> values;  // Row-major, as the product sees them.

  Factor(int64_t rows, int64_t columns, bool transposed, int64_t gap, const Format& format,
         const Format& rounded_to, Seed seed, double size = 1)
      : transposed(transposed), values(rows * columns) {
    const int64_t run = transposed ? rows : columns, runs = rows * columns / run;
    stored = uniform({runs, run + gap}, -size, size, seed).to(format);
    if (gap > 0) stored = stored.sliced(1, 0, run);
    const std::vector<float> all = stored.to(fp32).to(rounded_to).to_vector<float>();
    for (int64_t i = 0; i < rows * columns; ++i) {
      values[i] = all[transposed ? i % columns * rows + i / columns : i];
    }
  }

  Matrix matrix() const {
    return transposed ? detail::matrix(stored).transposed() : detail::matrix(stored);
  }
};

// Chains of FMAs over 256 terms, added to the total in order.
void add_chains(const Factor& a, const Factor& b, int64_t n, float scale, std::vector<float>& out) {
  const int64_t k = std::ssize(b.values) / n;
  for (int64_t at = 0; at < std::ssize(out); ++at) {
    const float *row = &a.values[at / n * k], *column = &b.values[at % n];
    for (int64_t chunk = 0; chunk < k; chunk += 256) {
      float sum = 0;
      for (int64_t p = chunk; p < k && p < chunk + 256; ++p) {
        sum = fmaf(row[p], column[p * n], sum);
      }
      out[at] = std::fma(scale, sum, out[at]);
    }
  }
}

TEST_CASE("a product of any shape, layout and format is its defined chain of FMAs") {
  struct Size {
    int64_t m, n, k;
  };
  // Decoding, LoRA's four thin products, and general ones with ragged edges.
  const Size sizes[] = {{1, 75, 528}, {1, 16, 7},     {1, 9, 32},   {45, 8, 304},
                        {19, 5, 261}, {8, 96, 275},   {96, 8, 275}, {3, 32, 9},
                        {48, 16, 40}, {103, 16, 400}, {7, 309, 64}, {14, 33, 600}};
  const std::pair<Format, Format> formats[] = {{fp32, fp32}, {bf16, bf16}, {fp16, fp16},
                                               {int8, bf16}, {int8, fp16}, {int8, fp32},
                                               {fp32, bf16}};
  const std::vector<std::string> isas = cpu_isas();
  uint64_t trial = 0;
  for (const auto& [m, n, k] : sizes) {
    for (const auto& [stored, compute] : formats) {
      for (int layout = 0; layout < 4; ++layout) {
        const Seed seed{++trial};
        const int64_t gap = stored != int8 && seed.bits(0) % 2 == 0 ? 3 : 0;
        const bool has_extra = seed.bits(1) % 3 == 0, adds_to_itself = seed.bits(2) % 3 == 0;
        const Factor a(m, k, layout / 2 == 1, gap, compute, compute, seed.with(0));
        const Factor b(k, n, layout % 2 == 1, gap, stored, compute, seed.with(1));
        const Factor low(m, 8, false, 0, compute, compute, seed.with(2));
        const Factor up(8, n, layout % 2 == 1, 0, compute, compute, seed.with(3));
        const Tensor addend = uniform({m, n}, -1, 1, seed).to(compute);

        std::vector<float> expected(m * n), before = addend.to_vector<float>();
        if (has_extra) add_chains(low, up, n, 0.3F, expected);
        add_chains(a, b, n, 1.7F, expected);
        const Rounder<float> round(compute);
        for (int64_t i = 0; i < m * n; ++i) {
          expected[i] = round(expected[i] + (adds_to_itself ? before[i] : 0));
        }
        // The scalar kernels are slow, and have none of the fast paths.
        for (size_t isa = 0; isa < isas.size() - (trial % 7 != 0 && isas.size() > 1); ++isa) {
          const testing::Machine machine(isas[isa], int(1 + trial % 3));
          const Tensor out = addend.clone();
          detail::Gemm g{.main = {a.matrix(), b.matrix(), compute, compute, 1.7F},
                         .addend = adds_to_itself ? detail::matrix(out) : Matrix{},
                         .out = detail::matrix(out)};
          if (has_extra) g.extra = {low.matrix(), up.matrix(), compute, compute, 0.3F};
          detail::kernels(out).gemm(g);
          CAPTURE(m, n, k, stored.name, compute.name, layout, isas[isa], trial);
          const bool same = out.to_vector<float>() == expected;
          REQUIRE(same);
        }
      }
    }
  }
}

// a b in fp32, with both rounded to `compute`.
bool is_defined_sum(const Factor& a, const Factor& b, const Format& compute) {
  const Tensor out = Tensor::empty({a.matrix().rows, b.matrix().columns}, fp32);
  detail::kernels(out).gemm(
      {.main = {a.matrix(), b.matrix(), compute, compute}, .out = detail::matrix(out)});
  std::vector<float> expected(out.count());
  add_chains(a, b, out.size(1), 1, expected);
  return out.to_vector<float>() == expected;
}

TEST_CASE("bf16 products keep the subnormals that a dot instruction would flush") {
  // Ordinary values, subnormal ones in either factor, and products on both sides of the limit.
  const std::pair<int, int> exponents[] = {{0, 0},     {-124, 100}, {100, -124},
                                           {-45, -45}, {-56, -56},  {-62, -62}};
  for (const std::string& isa : cpu_isas()) {
    const testing::Machine machine(isa, 1);
    for (const auto& [of_a, of_b] : exponents) {
      for (const int64_t k : {2, 40, 301}) {
        for (const bool transposed : {false, true}) {
          const Factor a(20, k, transposed, 0, bf16, bf16, Seed{1}, std::ldexp(1, of_a));
          const Factor b(k, 37, !transposed, 0, bf16, bf16, Seed{2}, std::ldexp(1, of_b));
          CAPTURE(isa, of_a, of_b, k, transposed);
          CHECK(is_defined_sum(a, b, bf16));
        }
      }
    }
  }
}

TEST_CASE("decoding rounds int8 weights to nearest even, at any scale") {
  for (const int exponent : {0, -92, -110, -125, 105, 120}) {
    const Factor x(1, 512, false, 0, bf16, bf16, Seed{1});
    Factor w(512, 48, true, 0, int8, bf16, Seed{2}, std::ldexp(1, exponent));
    CAPTURE(exponent);
    CHECK(is_defined_sum(x, w, bf16));

    // With these scales, many values are ties.
    const double scale = std::ldexp(5, exponent - 9);
    w.stored.scales().assign(Tensor::from(std::vector(48, scale), {48}, fp32));
    w.values = w.stored.to(fp32).to(bf16).transposed().to_vector<float>();
    CHECK(is_defined_sum(x, w, bf16));
  }
}

TEST_CASE("threads that join each other's tiles leave the same sums") {
  // Three tiles of several slabs, so that threads run out of their own. Ragged, the sums wait in
  // the host's memory.
  for (const auto& [n, transposed] : {std::pair{640, false}, {601, false}, {601, true}}) {
    const Factor a(200, 800, transposed, 0, fp32, fp32, Seed{1});
    const Factor b(800, n, true, 0, fp32, fp32, Seed{2});
    const testing::Machine machine(cpu_isas().front(), 2);
    CHECK(is_defined_sum(a, b, fp32));
  }
}

// The result, and then the three gradients.
std::vector<std::vector<float>> attend(const std::vector<int32_t>& lengths, int64_t heads) {
  const int64_t tokens = std::accumulate(lengths.begin(), lengths.end(), 0), size = 16;
  const auto draw = [&](int64_t count, uint64_t seed) {
    return uniform({tokens, count * size}, -2, 2, Seed{seed}).to(fp32);
  };
  const Tensors x{draw(heads, 1), draw(1, 2), draw(1, 3)};
  Tape tape;
  for (const Tensor& input : x) tape.watch(input);
  const Tensor y = causal_attention(x[0], x[1], x[2], Rows(lengths), size);
  tape.backward(y, draw(heads, 4));
  std::vector<std::vector<float>> all{y.to_vector<float>()};
  for (const Tensor& input : x) all.push_back(tape.gradient(input).to_vector<float>());
  return all;
}

TEST_CASE("attention gives the same bits when threads share the queries of one head") {
  const auto on = [](int threads) {
    const testing::Machine machine(cpu_isas().front(), threads);
    return attend({450, 1, 70}, 2);
  };
  const auto alone = on(1);
  for (const int threads : {2, 5, 16}) {
    const bool same = on(threads) == alone;
    CHECK(same);
  }
}

TEST_CASE("a profile counts each op's arithmetic, and finds a task for each of 64 threads") {
  const testing::Machine machine(cpu_isas().front(), 64);
  const Tensor x = Tensor::zeros({1024, 576}, fp32), w = Tensor::zeros({192, 576}, fp32);
  const detail::Profile profile;
  linear(x, {.weight = w});
  attend({1024}, 3);
  linear(Tensor::zeros({1, 1536}, fp32), {.weight = Tensor::zeros({576, 1536}, fp32)});

  std::map<std::string, detail::Profile::Row> rows;
  for (const detail::Profile::Row& row : profile.rows()) rows[row.name] = row;
  CHECK(rows.at("linear forward, products").flops == 2.0 * 1024 * 192 * 576);
  // Two products over the 1024 * 1025 / 2 scores of each of three heads.
  CHECK(rows.at("attention forward").flops == 2.0 * 1024 * 1025 * 3 * 16);
  for (const char* name : {"linear forward, products", "linear forward, thin products",
                           "attention forward", "attention backward"}) {
    CAPTURE(name);
    CHECK(rows.at(name).tasks >= 64);
  }
}

}  // namespace
}  // namespace guardbit
