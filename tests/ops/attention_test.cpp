// Attention under the roles that the fused kernels do not serve, and the cache.

#include <catch2/catch.hpp>

#include "engine/context.h"
#include "engine/formats/quantise.h"
#include "engine/tape.h"
#include "ops/ops.h"
#include "ops/transformer.h"
#include "tests/support/refusal.h"
#include "tests/support/tensors.h"

namespace guardbit {
namespace {

using namespace testing;
using Catch::Contains;

constexpr int64_t head_size = 16;

struct Inputs {
  std::vector<int32_t> lengths;
  Tensor q, k, v, dy;
};

// Four heads of queries, and two of keys.
Inputs draw(const std::vector<int32_t>& lengths) {
  const int64_t tokens = Rows(lengths).tokens();
  const auto heads = [&](int64_t count, uint64_t seed) {
    return normal({tokens, count * head_size}, 1, Seed{seed}).to(bf16).to(fp64);
  };
  return {lengths, heads(4, 1), heads(2, 2), heads(2, 3), heads(4, 4)};
}

// The result, and the gradients of q, k and v.
Tensors attend(std::string_view text, const Inputs& in) {
  const Recipe recipe(text);
  Tape tape;
  const Context context(recipe, Seed{3});
  for (const Tensor& x : {in.q, in.k, in.v}) tape.watch(x);
  const Tensor y = causal_attention(in.q, in.k, in.v, Rows(in.lengths), head_size);
  tape.backward(y, in.dy);
  return {y, tape.gradient(in.q), tape.gradient(in.k), tape.gradient(in.v)};
}

double distance(const Tensor& a, const Tensor& exact) {
  const Tensor difference = a.to(fp64) - exact;
  return std::sqrt((sum(difference * difference) / sum(exact * exact)).item<double>());
}

TEST_CASE("in fp64, every order of attention is the fused kernel's function") {
  const Inputs in = draw({300, 1, 128});
  const Tensors exact = attend("fp64", in);
  for (const char* entry : {"softmax=flash", "softmax=flash-shifted", "attention.key=fp64/smooth",
                            "attention=fp64/hadamard", "attention.query=fp32"}) {
    const Tensors found = attend(std::string("fp64,") + entry, in);
    CAPTURE(entry);
    for (size_t i = 0; i < exact.size(); ++i)
      CHECK(distance(found[i], exact[i]) < 300 * unit_roundoff(fp64));
  }
}

TEST_CASE("each of attention's roles reaches the results that depend on its operand") {
  const Inputs in = draw({40});
  const Tensors exact = attend("fp64", in);
  for (const auto& [role, changed] : {std::pair{"attention.query", "yqkv"},
                                      {"attention.key", "yqkv"},
                                      {"attention.value", "yqk"},
                                      {"attention.probabilities", "yv"},
                                      {"attention.grad", "qkv"}}) {
    const Tensors found = attend(fmt::format("fp64,{}=e4m3/row", role), in);
    std::string seen;
    for (size_t i = 0; i < exact.size(); ++i) {
      if (distance(found[i], exact[i]) > 1e-6) seen += "yqkv"[i];
    }
    CAPTURE(role);
    CHECK(seen == changed);
  }
  CHECK(same_bits(attend("fp32,accumulate=bf16", in)[0], attend("fp32", in)[0]));
}

TEST_CASE("attention's narrow sum stalls over a long row, unless it is promoted") {
  // All scores are equal and all values 1, so the result is a sum of 1024 times 2^-10.
  const Tensor q = Tensor::zeros({1, head_size}, fp32),
               v = Tensor::zeros({1024, head_size}, fp32) + 1;
  const auto result = [&](std::string_view text) {
    const Recipe recipe(text);
    const Context context(recipe);
    return values(causal_attention(q, v, v, Rows({1}, cpu(), 1023), head_size))[0];
  };
  CHECK(result("fp32,accumulate.attention=bf16") == 0.25);
  CHECK(result("fp32,accumulate.attention=bf16/promote128") == 1);
}

TEST_CASE("smoothing takes an offset that all keys share out of their rounding") {
  Inputs in = draw({100});
  const Tensor exact = attend("fp64", in)[0];
  const double usual = distance(attend("fp64,attention.key=int8", in)[0], exact);
  in.k = in.k + normal({in.k.size(1)}, 50, Seed{9});
  CHECK(distance(attend("fp64,attention.key=int8", in)[0], exact) > 10 * usual);
  CHECK(distance(attend("fp64,attention.key=int8/smooth", in)[0], exact) < 1.2 * usual);
}

TEST_CASE("a score that the mask hides may overflow") {
  Inputs in = draw({2});
  in.q.sliced(0, 0, 1).assign(Tensor::scalar(100, fp64).broadcast({1, in.q.size(1)}));
  in.k.sliced(0, 1, 2).assign(Tensor::scalar(100, fp64).broadcast({1, in.k.size(1)}));
  for (const Tensor& x : attend("fp32,scores=fp16,softmax=flash", in))
    CHECK(std::isfinite(sum(x).item<double>()));
}

TEST_CASE("rounded attention has the same bits on every machine") {
  const Inputs in = draw({150, 9});
  for (const char* recipe : {"bf16-mixed,attention=nvfp4/smooth/stochastic,softmax=flash-shifted",
                             "bf16-mixed,attention=e4m3/tensor,accumulate.attention=h100"}) {
    const Tensors expected = attend(recipe, in);
    for (const std::string& isa : cpu_isas()) {
      const Machine machine(isa, 3);
      const Tensors found = attend(recipe, in);
      for (size_t i = 0; i < found.size(); ++i) CHECK(same_bits(found[i], expected[i]));
    }
  }
}

TEST_CASE("a cache is packed, with scales for each token and head, and is absent from training") {
  const Tensor x = normal({10, 2 * 64}, 1, Seed{1}).to(fp32);
  for (const auto& [name, bytes] :
       {std::pair{"int8", 68}, {"e4m3", 68}, {"nvfp4", 40}, {"fp16", 128}}) {
    const Recipe recipe(fmt::format("fp32,cache.key={}", name));
    const Context context(recipe);
    const Tensor held = to_cache(x, &Formats::cached_key, 64);
    CAPTURE(name);
    CHECK(held.bytes() == 20 * bytes);
    const Tensor found = from_cache(held, 10).reshaped({20, 64}), heads = x.reshaped({20, 64});
    for (int64_t i = 0; i < 20; ++i)
      CHECK(values(found.sliced(0, i, i + 1)) ==
            values(rounded(heads.sliced(0, i, i + 1), parse_format(name))));
    CHECK(same_bits(to_cache(x, &Formats::cached_value, 64), x));
    const Tape tape;
    CHECK(same_bits(to_cache(x, &Formats::cached_key, 64), x));
  }
}

TEST_CASE("what attention and its cache cannot take is refused with a recipe that works") {
  for (const auto& [entries, fix] : {std::pair{"cache=e4m3/tensor", "cache=e4m3/row"},
                                     {"cache=int12", "attention=int12"},
                                     {"attention=e4m3/history4", "matmul="},
                                     {"attention.value=int8/smooth", "attention.key="},
                                     {"attention.key=int8/hadamard", "attention=int8/hadamard"},
                                     {"softmax=flush", "flash"},
                                     {"accumulate.attention=v100", "attention=fp16"},
                                     {"attention=levels:-1:1/row", "level of 0"}}) {
    const std::string text = std::string("bf16-mixed,") + entries;
    CHECK_THAT(refusal([&] { Recipe(text).check(std::vector<std::string>{""}); }), Contains(fix));
  }
}

}  // namespace
}  // namespace guardbit
