#include "ops/ops.h"

#include <catch2/catch.hpp>
#include <cmath>

#include "engine/error.h"
#include "engine/tape.h"
#include "ops/linear.h"
#include "ops/transformer.h"
#include "tests/support/tensors.h"

namespace guardbit {
namespace {

using Catch::Contains;
using Catch::WithinAbs;
using testing::same_bits;
using testing::values;
using testing::Values;

Tensor random(const Shape& shape, const Format& format, uint64_t seed) {
  return uniform(shape, -1, 1, Seed{seed}).to(format);
}

// Attention and an MLP with LoRA, with a key-value cache for a single row.
class Block {
 public:
  static constexpr int64_t width = 264, head_size = 24, kv_width = 48;

  explicit Block(const Formats& f)
      : compute_(f.compute),
        gain_(random({width}, f.compute, 1)),
        qkv_{(normal({4 * kv_width, width}, 0.1, Seed{2})).to(f.frozen),
             {},
             random({3, width}, f.compute, 3),
             random({4 * kv_width, 3}, f.compute, 4),
             0.02},
        out_{normal({width, kv_width}, 0.1, Seed{5}).to(f.frozen), random({width}, f.compute, 6)} {}

  Tensor operator()(const Tensor& x, const Rows& rows, const Tensor& cache = {}) const {
    const Tensor qkv = linear(rms_norm(x, gain_, 1e-5), qkv_);
    const Tensor q = rope(slice(qkv, 1, 0, 2 * kv_width), rotary_, rows);
    Tensor k = rope(slice(qkv, 1, 2 * kv_width, 3 * kv_width), rotary_, rows);
    Tensor v = slice(qkv, 1, 3 * kv_width, 4 * kv_width);
    if (cache) {
      const int64_t end = rows.past() + rows.tokens();
      cache.sliced(0, rows.past(), end).assign(concatenate({k, v}, 1));
      k = cache.sliced(0, 0, end).sliced(1, 0, kv_width);
      v = cache.sliced(0, 0, end).sliced(1, kv_width, 2 * kv_width);
    }
    const Tensor a = causal_attention(q, k, v, rows, head_size);
    const Tensor h = swiglu(slice(a, 1, 0, kv_width), slice(a, 1, kv_width, 2 * kv_width));
    return layer_norm(add_residual(x, linear(h, out_)), gain_, gain_, 1e-5);
  }

  // NaN until it is written, so that reading too far shows.
  Tensor new_cache(int64_t tokens) const {
    return Tensor::scalar(NAN, compute_).broadcast({tokens, 2 * kv_width}).clone();
  }

 private:
  Format compute_;
  Tensor gain_;
  LinearWeights qkv_, out_;
  Rotary rotary_{values(uniform({head_size / 2}, 0, 1, Seed{7}))};
};

TEST_CASE("a row's result and gradient do not depend on its neighbours, even NaN ones") {
  const Recipe recipe(GENERATE("fp64", "fp32", "bf16-mixed", "fp16-mixed", "int8"));
  const int32_t length = GENERATE(1, 2, 53, 131);
  CAPTURE(recipe.text(), length);
  const Formats formats = recipe.at("", Reach::always);
  const Block block(formats);
  const Context context(recipe);
  const Tensor row = random({length, Block::width}, formats.residual, 8);

  const auto run = [&](const std::vector<int32_t>& lengths, int64_t start) {
    const Rows rows(lengths);
    const Shape shape{rows.tokens(), Block::width};
    const Tensor x = Tensor::scalar(NAN, formats.residual).broadcast(shape).clone();
    const Tensor dy = Tensor::scalar(0.5, formats.compute).broadcast(shape).clone();
    x.sliced(0, start, start + length).assign(row);
    Tape tape;
    tape.watch(x);
    const Tensor y = block(x, rows);
    tape.backward(y, dy);
    return Tensors{y.sliced(0, start, start + length),
                   tape.gradient(x).sliced(0, start, start + length)};
  };
  const Tensors alone = run({length}, 0), among = run({1, 36, length, 70}, 37);
  CHECK(std::isfinite(sum(alone[0] * alone[1]).item<double>()));
  CHECK(same_bits(alone[0], among[0]));
  CHECK(same_bits(alone[1], among[1]));
}

TEST_CASE("decoding from a cache gives the bits of the full pass") {
  const Recipe recipe(GENERATE("fp64", "fp32", "bf16-mixed", "fp16-mixed", "int8"));
  const Formats formats = recipe.at("", Reach::always);
  const Block block(formats);
  const Context context(recipe);
  const Tensor x = random({300, Block::width}, formats.residual, 9);
  const Tensor full = block(x, Rows({300})), cache = block.new_cache(300);
  int32_t past = 0;
  for (const int32_t count : {5, 1, 41, 1, 1, 14, 1, 1, 7, 55, 1, 1, 126, 1, 1, 43}) {
    CAPTURE(recipe.text(), past, count);
    const Tensor y = block(x.sliced(0, past, past + count), Rows({count}, cpu(), past), cache);
    CHECK(same_bits(y, full.sliced(0, past, past + count)));
    past += count;
  }
}

// Two tokens of one head of 64. Their values are (1, 0, ...) and (0, 1, ...), so each result
// starts with its two attention weights.
Values attention_weights(const char* text, double q, double first_key, double second_key) {
  const Recipe recipe(text);
  const Context context(recipe);
  const auto rows_of = [](double a, double b) {
    return Tensor::from({a, b}, {2, 1}, fp32).broadcast({2, 64});
  };
  Values v(128);
  v[0] = v[65] = 1;
  const Tensor y = causal_attention(rows_of(q, q), rows_of(first_key, second_key),
                                    Tensor::from(v, {2, 64}, fp32), Rows({2}), 64);
  return values(y.sliced(1, 0, 2));
}

TEST_CASE("the causal mask selects, so no visible score is too low to beat it") {
  // The first token sees only a score of -20000, or one below fp16's range.
  CHECK(attention_weights("fp16-mixed", 50, -50, 0) == Values{1, 0, 0, 1});
  CHECK(attention_weights("fp16-mixed", 60000, -60000, 60000) == Values{1, 0, 0, 1});
}

TEST_CASE("scores stay wide unless the recipe narrows them") {
  CHECK(attention_weights("fp16-mixed", 40, 40, 0) == Values{1, 0, 1, 0});
  CHECK(std::isnan(attention_weights("fp16-mixed,scores=fp16", 40, 40, 0)[2]));

  // Scores of 1000 and 1002, whose bf16 neighbours are 4 apart.
  const Values wide = attention_weights("fp32", 1, 125, 125.25);
  const double bound = 1002 * 2 * unit_roundoff(fp32);
  CHECK_THAT(wide[2], WithinAbs(1 / (1 + std::exp(2)), bound));
  CHECK_THAT(wide[3], WithinAbs(1 / (1 + std::exp(-2)), bound));
  CHECK(attention_weights("fp32,scores=bf16", 1, 125, 125.25) == Values{1, 0, 0.5, 0.5});
  CHECK_THAT(attention_weights("fp16-mixed", 1, 125, 125.25)[3],
             WithinAbs(wide[3], 2 * unit_roundoff(fp16) + bound));
}

TEST_CASE("RoPE keeps positions and frequencies that 16 bits would lose") {
  const Recipe recipe(GENERATE("bf16-mixed", "bf16-true", "fp16-true"));
  const Format format = recipe.at("").compute;
  const Context context(recipe);
  for (const auto& [frequency, position] : {std::pair{1.0, 257}, {0.1, 4000}, {1.0, 2049}}) {
    const Tensor x = Tensor::from({1, 0}, {1, 2}, format);
    const double angle = frequency * position;
    CHECK(values(rope(x, Rotary({frequency}), Rows({1}, cpu(), position))) ==
          values(Tensor::from({std::cos(angle), std::sin(angle)}, {2}, format)));
  }
}

TEST_CASE("RMSNorm holds squares that overflow fp16") {
  const Recipe recipe(GENERATE("fp16-mixed", "fp16-true"));
  const Context context(recipe);
  const Tensor x = Tensor::from({300, -400, 0, 0}, {1, 4}, fp16);
  CHECK(values(rms_norm(x, Tensor::from({1, 1, 1, 1}, {4}, fp16), 1e-6)) ==
        Values{1.2001953125, -1.599609375, 0, 0});
}

TEST_CASE("no cast of a weight outlives a pass without gradients or an update") {
  const Recipe recipe(GENERATE("bf16-mixed", "fp16-mixed", "fp32,matmul=bf16"));
  Module model;
  Parameter* w = model.add_parameter("weight", {1, 1}, constant_source(2));
  fill(model, recipe);
  const Context context(recipe);
  const Tensor x = Tensor::from({3}, {1, 1}, fp32);
  CHECK(linear(x, {w->value}).item<double>() == 6);
  {
    Tape tape;
    tape.backward(linear(x, {w->value}));
  }
  CHECK(values(w->gradient) == Values{3});
  w->value.assign(Tensor::from({1}, {1, 1}, w->value.format()));
  CHECK(linear(x, {w->value}).item<double>() == 3);
}

TEST_CASE("int8 codes are scaled before their sum can overflow fp16") {
  const Recipe recipe("fp16-mixed,frozen=int8");
  const Context context(recipe);
  const Tensor weight = Tensor::from(Values(128, 0.5), {1, 128}, fp32).to(int8);
  CHECK(linear(Tensor::from(Values(128, 5), {1, 128}, fp16), {weight}).item<double>() == 320);
}

TEST_CASE("tf32 rounds a product's operands on the CPU, and nothing else") {
  const Recipe recipe("tf32");
  const Context context(recipe);
  const Tensor x = Tensor::from({1 + 0x1p-11, 0x1p-20 * (1 + 0x3p-11)}, {1, 2}, fp32);
  CHECK(matmul(x, Tensor::from({1, 1}, {2, 1}, fp32)).item<double>() == 1 + 0x1p-20);
  CHECK(values(x * 1.0) == values(x));
}

TEST_CASE("accumulate=fp64 keeps a term that fp32 sums drop") {
  const Tensor x = Tensor::from({0x1p30, 1, -0x1p30}, {1, 3}, fp32);
  const Tensor ones = Tensor::from({1, 1, 1}, {1, 3}, fp32);
  CHECK(linear(x, {ones}).item<double>() == 0);
  const Recipe recipe("fp32,accumulate=fp64");
  const Context context(recipe);
  CHECK(linear(x, {ones}).item<double>() == 1);
}

TEST_CASE("a NaN is never hidden") {
  Values numbers(100, 1);
  numbers[GENERATE(0, 17, 99)] = NAN;
  const Tensor x = Tensor::from(numbers, {1, 100}, GENERATE(fp32, bf16, fp16));
  const std::vector<int32_t> target{5};
  for (const Tensor& y : {max(x), max(transpose(x), 0), sum(relu(x)), sum(tanh(x)), sum(gelu(x)),
                          sum(softmax(x)), cross_entropy(x, target).total}) {
    CHECK(std::isnan(y.item<double>()));
  }
}

TEST_CASE("a token that does not count adds nothing, even when its logits are NaN") {
  const Tensor logits = Tensor::from({NAN, INFINITY, 0, 0}, {2, 2}, fp32);
  const std::vector<int32_t> targets{-1, 1};
  Tape tape;
  tape.watch(logits);
  const Loss loss = cross_entropy(logits, targets);
  tape.backward(loss.total);
  CHECK_THAT(loss.total.item<double>(), WithinAbs(std::log(2), 4 * unit_roundoff(fp32)));
  CHECK(values(loss.per_token)[0] == 0);
  CHECK(values(tape.gradient(logits)) == Values{0, 0, 0.5, -0.5});
}

TEST_CASE("dropout drops its share, differently for each op and seed") {
  constexpr int n = 40000;
  const Recipe recipe("fp32");
  const Tensor ones = Tensor::from(Values(n, 1), {n}, fp32);
  const auto twice = [&](Seed seed) {
    const Context context(recipe, seed);
    return Tensors{dropout(ones, 0.25), dropout(ones, 0.25)};
  };
  const Tensors first = twice(Seed{1});
  // Five deviations of the mean of n draws of 0 or 4/3, whose variance is 1/3.
  CHECK_THAT(mean(first[0]).item<double>(), WithinAbs(1, 5 * std::sqrt(1.0 / 3 / n)));
  CHECK(same_bits(first[1], twice(Seed{1})[1]));
  CHECK_FALSE(same_bits(first[0], first[1]));
  CHECK_FALSE(same_bits(first[0], twice(Seed{2})[0]));
}

TEST_CASE("ops take tensors with no elements") {
  const Tensor none = Tensor::zeros({0, 3}, fp32), weight = random({2, 3}, fp32, 1);
  CHECK(exp(none + none).shape() == Shape{0, 3});
  CHECK(values(sum(none, 0)) == Values{0, 0, 0});
  Tape tape;
  tape.watch(weight);
  tape.backward(sum(linear(none, {weight})));
  CHECK(values(tape.gradient(weight)) == Values(6, 0));
}

TEST_CASE("arguments that do not fit are refused with the op's name or the culprit") {
  const auto t = [](const Shape& shape) { return Tensor::zeros(shape, fp32); };
  const Tensor x = t({4, 6});
  const std::vector<int32_t> past_the_end{0, 1, 2, 6}, negative{-1}, too_few{0};
  const Rows rows({4});
  const Rotary rotary({1, 0.1});
  // clang-format off
  const std::vector<std::pair<std::string, std::function<void()>>> mistakes{
      {"[4, 5]", [&] { x + t({4, 5}); }},
      {"swiglu", [&] { swiglu(x, t({3, 6})); }},
      {"int32", [&] { exp(Tensor::indices(too_few)); }},
      {"dropout", [&] { dropout(x, 1); }},
      {"dropout", [&] { dropout(x, NAN); }},
      {"axis", [&] { sum(x, 2); }},
      {"axis", [&] { transpose(x, 0, -3); }},
      {"max", [&] { max(t({0})); }},
      {"[4, 6]", [&] { reshape(x, {5, -1}); }},
      {"-1", [&] { reshape(x, {-1, -1}); }},
      {"7", [&] { slice(x, 1, 2, 7); }},
      {"[4, 6]", [&] { broadcast_to(x, {6}); }},
      {"concatenate", [&] { concatenate({x, t({3, 5})}, 0); }},
      {"concatenate", [&] { concatenate({}, 0); }},
      {"6", [&] { take_rows(x, past_the_end); }},
      {"-1", [&] { embedding(x, negative); }},
      {"matmul", [&] { matmul(x, x); }},
      {"matmul", [&] { matmul(t({6}), t({6})); }},
      {"matmul", [&] { matmul(t({2, 4, 6}), t({3, 6, 4})); }},
      {"linear", [&] { linear(x, {}); }},
      {"linear", [&] { linear(x, {t({3, 5})}); }},
      {"linear", [&] { linear(x, {t({3, 6}), t({4})}); }},
      {"linear", [&] { linear(x, {t({3, 6}), {}, t({2, 6})}); }},
      {"linear", [&] { linear(x, {t({3, 6}), {}, t({2, 6}), t({3, 1})}); }},
      {"dropout", [&] { linear(x, {t({3, 6}), {}, t({2, 6}), t({3, 2}), 1, 1.5}); }},
      {"cross_entropy", [&] { cross_entropy(x, too_few); }},
      {"6", [&] { cross_entropy(x, past_the_end); }},
      {"head_loss", [&] { head_loss(x, {t({6, 6})}, past_the_end); }},
      {"add_residual", [&] { add_residual(x, t({4, 5})); }},
      {"rms_norm", [&] { rms_norm(x, t({4}), 1e-5); }},
      {"rms_norm", [&] { rms_norm(x, t({0}), 1e-5); }},
      {"layer_norm", [&] { layer_norm(x, t({6}), t({3}), 1e-5); }},
      {"rope", [&] { rope(x, rotary, rows); }},
      {"rope", [&] { rope(t({5, 4}), rotary, rows); }},
      {"attention", [&] { causal_attention(x, x, x, rows, 4); }},
      {"attention", [&] { causal_attention(x, x, x, rows, 0); }},
      {"attention", [&] { causal_attention(x, t({4, 4}), t({4, 4}), rows, 2); }},
      {"attention", [&] { causal_attention(x, x, t({4, 2}), rows, 2); }},
      {"attention", [&] { causal_attention(x, x, x, Rows({4}, cpu(), 1), 2); }},
      {"row", [&] { Rows({2, 0}); }},
      {"row", [&] { Rows({2, 2}, cpu(), 3); }},
  };
  // clang-format on
  for (size_t i = 0; i < mistakes.size(); ++i) {
    CAPTURE(i);
    CHECK_THROWS_AS(mistakes[i].second(), InputError);
    CHECK_THROWS_WITH(mistakes[i].second(), Contains(mistakes[i].first));
  }
}

TEST_CASE("dropout after a cast drops the same elements whether or not the cast had work to do") {
  const auto dropped = [](const std::string& text) {
    const Recipe recipe(text);
    const Context context(recipe, Seed{3});
    const Tensor ones = relu(Tensor::from(Values(200, 1), {200}, fp32));
    return values(dropout(cast(ones, fp32), 0.5));
  };
  CHECK(dropped("bf16-mixed") == dropped("fp32"));
}

}  // namespace
}  // namespace guardbit
