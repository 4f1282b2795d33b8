// Integers in blocks, and packed weights in decoding, against their definitions.

#include <fmt/format.h>

#include <catch2/catch.hpp>

#include "engine/context.h"
#include "engine/formats/packing.h"
#include "engine/tape.h"
#include "ops/linear.h"
#include "ops/transformer.h"
#include "tests/support/tensors.h"

namespace guardbit {
namespace {

using namespace testing;

// Rows of very different sizes, so that a scale from the wrong place shows.
Tensor drawn(int64_t rows, int64_t columns, Seed seed) {
  Values x = values(normal({rows, columns}, 1, seed));
  for (size_t i = 0; i < x.size(); ++i) x[i] = std::ldexp(x[i], int(seed.bits(i / 24) % 7) - 3);
  return Tensor::from(x, {rows, columns}, fp32);
}

// A matrix with k along its rows, as the codes and the scale of each element.
struct Coded {
  std::vector<float> codes, scales;

  Coded(const Tensor& x, const Format& format) {
    const detail::Quantised q = detail::quantised(x.contiguous(), format, {});
    const Blocks blocks = detail::blocks_for(q.codes, format);
    const std::vector<float> of_blocks = q.scales.of_blocks.to_vector<float>();
    codes = q.codes.to_vector<float>();
    for (int64_t at = 0; at < x.count(); ++at) {
      const int64_t i = at / x.size(1), j = at % x.size(1);
      scales.push_back(of_blocks[i / blocks.height * blocks.across() + j / blocks.width]);
    }
  }
};

// a b', as docs/reference/accumulators.md states it.
Values block_sums(const Tensor& a, const Format& of_a, const Tensor& b, const Format& of_b) {
  const Coded x(a, of_a), y(b, of_b);
  const int64_t k = a.size(1);
  Values all;
  for (int64_t i = 0; i < a.count(); i += k) {
    for (int64_t j = 0; j < b.count(); j += k) {
      float total = 0;
      for (int64_t first = 0; first < k; first += 32) {
        int64_t sum = 0;
        for (int64_t p = first; p < std::min(k, first + 32); ++p)
          sum += int64_t(x.codes[i + p]) * int64_t(y.codes[j + p]);
        total = std::fma(float(sum) * x.scales[i + first], y.scales[j + first], total);
      }
      all.push_back(total);
    }
  }
  return all;
}

Values forward(const std::string& text, const Tensor& x, const LinearWeights& weights) {
  const Recipe recipe(text);
  const Context context(recipe);
  return values(linear(x, weights));
}

TEST_CASE("blocks of integers are summed exactly, and scaled in order, in all three passes") {
  const auto [of_others, of_weight] = GENERATE(table<std::string, std::string>({
      {"int8/block32", "int8/block32/fp16"},
      {"int8/block64/e8m0", "int4/block32x32"},
      {"uint7/block32", "int8"},
      {"int5/tensor", "int8/block128"},
  }));
  const Format a = parse_format(of_others), b = parse_format(of_weight);
  const Recipe recipe(fmt::format("fp32,matmul={},matmul.weight={},matmul.wgrad.input={}",
                                  of_others, of_weight, of_weight));
  for (const auto& [m, n, k] : {std::array{1, 3, 5}, {53, 200, 70}, {7, 65, 600}, {300, 17, 32}}) {
    const Tensor x = drawn(m, k, Seed{1}), w = drawn(n, k, Seed{2}), dy = drawn(m, n, Seed{3});
    const std::array expected{block_sums(x, a, w, b), block_sums(dy, a, w.transposed(), b),
                              block_sums(dy.transposed(), a, x.transposed(), b)};
    for (int threads = 1; const std::string& isa : cpu_isas()) {
      const Machine machine(isa, threads++);
      Tape tape;
      const Context context(recipe);
      tape.watch(x);
      tape.watch(w);
      const Tensor y = linear(x, {w});
      tape.backward(y, dy);
      CAPTURE(of_others, of_weight, m, n, k, isa);
      CHECK(
          (expected == std::array{values(y), values(tape.gradient(x)), values(tape.gradient(w))}));
    }
  }
}

TEST_CASE("a packed weight's own integers are multiplied, for one row as for many") {
  const std::string name = GENERATE("int8/block32/fp16", "int4/block32/fp16/mse", "int6/block64",
                                    "uint4/block96/bf16", "int3/block32/e4m3");
  const Format format = parse_format(name);
  for (const auto& [m, n, k] : {std::array{1, 16, 32}, {1, 75, 608}, {1, 40, 70}, {3, 33, 96}}) {
    const Tensor x = drawn(m, k, Seed{1}), w = drawn(n, k, Seed{2});
    const Values expected = block_sums(x, parse_format("int8/block32"), w, format);
    for (int threads = 1; const std::string& isa : cpu_isas()) {
      const Machine machine(isa, threads++);
      CAPTURE(name, m, n, k, isa);
      CHECK((forward("fp32,matmul=int8/block32,matmul.weight=" + name, x, {w.to(format)}) ==
             expected));
    }
  }
}

TEST_CASE("decoding reads packed weights with the bits of training, on any threads") {
  const std::string recipe = GENERATE("bf16-mixed", "fp16-mixed", "fp32", "w8a8", "w4a8");
  const std::vector<std::string> formats =
      recipe == "w8a8" ? std::vector<std::string>{"int8/block32/fp16"}
      : recipe == "w4a8"
          ? std::vector<std::string>{"int4/block32/fp16/mse"}
          : std::vector<std::string>{
                "nf4", "nvfp4", "mxfp4", "int4", "int8", "int4/block32/fp16/zeropoint", "fp16"};
  for (const std::string& name : formats) {
    for (const auto& [n, k] : {std::pair{32, 64}, {83, 608}}) {
      const Tensor x = drawn(2, k, Seed{1});
      const Format compute = Recipe(recipe).at("").compute;
      LinearWeights layer{drawn(n, k, Seed{2}).to(parse_format(name))};
      if (n > 32) {
        layer.bias = normal({n}, 1, Seed{3}).to(compute);
        layer.lora_a = drawn(3, k, Seed{4}).to(compute),
        layer.lora_b = drawn(n, 3, Seed{5}).to(compute);
        layer.lora_scale = 0.3;
      }
      Values expected = forward(recipe, x, layer);
      expected.resize(n);
      for (const std::string& isa : cpu_isas()) {
        for (const int threads : {1, 7}) {
          const Machine machine(isa, threads);
          CAPTURE(recipe, name, n, k, isa, threads);
          CHECK((forward(recipe, x.sliced(0, 0, 1), layer) == expected));
        }
      }
    }
  }
}

TEST_CASE("a NaN among integers in blocks reaches the outputs that depend on it") {
  Values weights(size_t{32} * 64, 1), inputs(64, 1);
  weights[64 * 5 + 40] = NAN;
  const Tensor w = Tensor::from(weights, {32, 64}, fp32).to(parse_format("int8/block32/fp16"));
  const auto nans = [&] {
    const Values y = forward("w8a8", Tensor::from(inputs, {1, 64}, fp32), {w});
    return std::ranges::count_if(y, [](double value) { return std::isnan(value); });
  };
  CHECK(nans() == 1);
  inputs[3] = INFINITY;
  CHECK(nans() == 32);
}

TEST_CASE("an embedding unpacks only the rows that it is asked for") {
  const Tensor table = drawn(9, 70, Seed{1});
  const std::vector<int32_t> ids{8, 0, 8, 3};
  for (const char* name : {"int8/block32/fp16", "nf4"}) {
    const Format format = parse_format(name);
    CHECK(values(embedding(table.to(format), ids)) ==
          values(embedding(rounded(table, format), ids)));
  }
}

TEST_CASE("one query after a long cache has the bits that it has among the others") {
  const Format format = GENERATE(fp32, bf16, fp16, e4m3);
  const auto [heads, kv_heads, size] = GENERATE(table<int, int, int>({{6, 2, 64}, {7, 1, 20}}));
  constexpr int32_t tokens = 531;
  const Tensor q = normal({tokens, int64_t{heads} * size}, 1, Seed{1}).to(format);
  const Tensor k = normal({tokens, int64_t{kv_heads} * size}, 1, Seed{2}).to(format);
  const Tensor v = normal(k.shape(), 1, Seed{3}).to(format);
  const Tensor all = causal_attention(q, k, v, Rows({tokens}), size);
  for (int threads = 1; const std::string& isa : cpu_isas()) {
    const Machine machine(isa, threads++);
    for (const int32_t past : {0, 14, 15, 255, 256, tokens - 1}) {
      const Tensor one = causal_attention(q.sliced(0, past, past + 1), k.sliced(0, 0, past + 1),
                                          v.sliced(0, 0, past + 1), Rows({1}, cpu(), past), size);
      CAPTURE(format.name, heads, isa, past);
      CHECK(values(one) == values(all.sliced(0, past, past + 1)));
    }
  }
}

}  // namespace
}  // namespace guardbit
