// Linear layers whose operands have scales, rotations or random numbers.

#include <catch2/catch.hpp>

#include "engine/context.h"
#include "engine/formats/quantise.h"
#include "engine/tape.h"
#include "ops/linear.h"
#include "tests/support/tensors.h"

namespace guardbit {
namespace {

using namespace testing;

struct Passes {
  Tensor y, dx, dw;
};

Passes run(std::string_view text, const Tensor& x, const Tensor& w, const Tensor& dy,
           uint64_t seed = 0) {
  const Recipe recipe(text);
  Tape tape;
  const Context context(recipe, Seed{seed});
  tape.watch(x);
  tape.watch(w);
  const Tensor y = linear(x, {w});
  tape.backward(y, dy);
  return {y, tape.gradient(x), tape.gradient(w)};
}

Values scaled_forward(std::string_view text, const Tensor& x, const LinearWeights& weights) {
  const Recipe recipe(text);
  const Context context(recipe);
  return values(linear(x, weights));
}

// Whether `found` is a b' as an fp32 sum could give it. Both have k as their last axis.
bool is_product(const Tensor& found, const Tensor& a, const Tensor& b) {
  const Values x = values(a), y = values(b), z = values(found);
  const int64_t k = a.size(1), n = b.size(0);
  bool all = true;
  for (int64_t at = 0; at < found.count(); ++at) {
    double exact = 0, size = 0;
    for (int64_t p = 0; p < k; ++p) {
      exact += x[at / n * k + p] * y[at % n * k + p];
      size += std::fabs(x[at / n * k + p] * y[at % n * k + p]);
    }
    // Four more roundings, for scales that come after the sum and not before.
    all &= std::fabs(z[at] - exact) <= double(k + 4) * unit_roundoff(fp32) * size;
  }
  return all;
}

const Tensor& sample(int which) {
  static const Tensors all{normal({45, 70}, 1, Seed{1}).to(fp32),
                           normal({37, 70}, 1, Seed{2}).to(fp32),
                           normal({45, 37}, 1, Seed{3}).to(fp32)};
  return all[which];
}

TEST_CASE("each product rounds its own operands, with blocks along its own k") {
  const Tensor &x = sample(0), &w = sample(1), &dy = sample(2);
  for (const std::string name :
       {"mxfp4", "int8", "int4/tensor", "e4m3/row", "nvfp4/block16x16", "nf4", "e3m2/zero",
        "int4/zeropoint", "uint4", "int12", "int3/block32/mse", "levels:-1:0:2"}) {
    const auto q = [&](const Tensor& t) { return rounded(t, parse_format(name)); };
    const Passes found = run("fp32,matmul=" + name, x, w, dy);
    CAPTURE(name);
    CHECK(is_product(found.y, q(x), q(w)));
    CHECK(is_product(found.dx, q(dy), q(w.transposed())));
    CHECK(is_product(found.dw, q(dy.transposed()), q(x.transposed())));
  }
  const Passes one = run("fp32,matmul.dgrad.weight=int3", x, w, dy);
  CHECK(is_product(one.y, x, w));
  CHECK(is_product(one.dx, dy, rounded(w.transposed(), parse_format("int3"))));
  CHECK(is_product(one.dw, dy.transposed(), x.transposed()));
}

TEST_CASE("a rotation cancels between the two operands, whatever k is") {
  const Tensor &x = sample(0), &w = sample(1), &dy = sample(2);
  const Passes found = run("fp64,matmul=fp64/hadamard32", x, w, dy);
  CHECK(is_product(found.y, x, w));
  CHECK(is_product(found.dx, dy, w.transposed()));
  CHECK(is_product(found.dw, dy.transposed(), x.transposed()));
}

TEST_CASE("stochastic operands and results give unbiased passes") {
  const Tensor &x = sample(0), &w = sample(1), &dy = sample(2);
  const Passes exact = run("fp64", x, w, dy);
  constexpr int draws = 32;
  for (const char* recipe :
       {"fp32,matmul=mxfp4/ceil/stochastic/hadamard", "fp32,compute=e5m2/stochastic"}) {
    std::vector<Passes> all;
    all.reserve(draws);
    for (int seed = 0; seed < draws; ++seed) all.push_back(run(recipe, x, w, dy, seed));
    for (const auto pass : {&Passes::y, &Passes::dx, &Passes::dw}) {
      const Values truth = values(exact.*pass);
      Values total(truth.size());
      double squares = 0, of_totals = 0;
      for (const Passes& passes : all) {
        const Values found = values(passes.*pass);
        for (size_t i = 0; i < truth.size(); ++i) {
          total[i] += found[i] - truth[i];
          squares += (found[i] - truth[i]) * (found[i] - truth[i]);
        }
      }
      for (const double sum : total) of_totals += sum * sum;
      // Independent errors of mean zero add in squares, for a ratio of 1. A fixed error gives 32.
      CAPTURE(recipe);
      CHECK(of_totals / squares < 1.5);
    }
  }
}

TEST_CASE("one large feature erases the others in int8, unless its column is kept apart") {
  const Tensor x = Tensor::from({127, 0.25, -0.25, 0.375}, {1, 4}, fp32);
  const Tensor w = Tensor::from({0, 1, 1, 1}, {1, 4}, fp32);
  CHECK(scaled_forward("fp16-mixed,matmul=int8", x, {w}) == Values{0});
  CHECK(scaled_forward("llm-int8", x, {w.to(int8)}) == Values{0.375});
  CHECK(scaled_forward("llm-int8", x, {w}) == Values{0.375});
  const Tensor ones = Tensor::from({1, 1, 1, 1}, {1, 4}, int8),
               bias = Tensor::from({-100}, {1}, fp16);
  CHECK(scaled_forward("llm-int8", x, {ones, bias}) == Values{27.375});
}

TEST_CASE("a packed weight is its values, rounded to the operands' format") {
  for (const char* name : {"nf4", "mxfp4", "int4"}) {
    const Format format = parse_format(name);
    CHECK(scaled_forward("bf16-mixed", sample(0), {sample(1).to(format)}) ==
          scaled_forward("bf16-mixed", sample(0), {rounded(sample(1), format)}));
  }
}

TEST_CASE("scaled formats leave LoRA's products alone") {
  const Tensor zero = Tensor::zeros({37, 70}, fp32);
  const LinearWeights layer{zero, {}, sample(1).sliced(0, 0, 4), sample(1).sliced(1, 0, 4)};
  CHECK(scaled_forward("mxfp4", sample(0), layer) == forward("bf16-mixed", sample(0), layer));
}

TEST_CASE("backward can start from the operands as forward rounded them") {
  const Tensor &x = sample(0), &w = sample(1), &dy = sample(2);
  const Format int4 = parse_format("int4/block16");
  const Passes kept = run(
      "fp32,matmul.forward=int4/block16,matmul.dgrad=fp32/reuse,matmul.wgrad=fp32/reuse", x, w, dy);
  CHECK(is_product(kept.dx, dy, rounded(w, int4).transposed()));
  CHECK(is_product(kept.dw, dy.transposed(), rounded(x, int4).transposed()));
  const Passes again = run("fp32,matmul=int4/block16/reuse", x, w, dy);
  CHECK(is_product(again.dx, rounded(dy, int4), rounded(rounded(w, int4).transposed(), int4)));

  // With identities for x and dy, y is the weight as forward drew it, and dx as backward saw it.
  Values diagonal(size_t{37} * 37);
  for (size_t i = 0; i < 37; ++i) diagonal[i * 38] = 1;
  const Tensor one = Tensor::from(diagonal, {37, 37}, fp32);
  const Passes drawn =
      run("fp32,matmul.forward.weight=int4/stochastic,matmul.dgrad.weight=fp32/reuse", one,
          w.sliced(1, 0, 37), one);
  CHECK(values(drawn.y.transposed()) == values(drawn.dx));
}

TEST_CASE("a tensor core scales each promoted sum by the two blocks that it came from") {
  const Tensor x = sample(0).sliced(0, 0, 5), &w = sample(1);
  const detail::Quantiser of_x(x, parse_format("e4m3/block32")),
      of_w(w, parse_format("e4m3/block32x32"));
  const Values x_scales = values(of_x.scales.of_blocks), w_scales = values(of_w.scales.of_blocks);
  const Tensor x_codes = of_x.codes(fp32, {}), w_codes = of_w.codes(fp32, {});
  std::vector<float> expected(size_t{5} * 37);
  for (int64_t block = 0; block < 3; ++block) {
    const auto part = [&](const Tensor& codes) {
      return codes.sliced(1, 32 * block, std::min<int64_t>(70, 32 * block + 32));
    };
    const Values sums =
        scaled_forward("fp32,matmul=e4m3,accumulate=h100", part(x_codes), {part(w_codes)});
    for (size_t at = 0; at < expected.size(); ++at) {
      expected[at] += float(sums[at]) * float(x_scales[at / 37 * 3 + block]) *
                      float(w_scales[at % 37 / 32 * 3 + block]);
    }
  }
  CHECK(scaled_forward(
            "fp32,matmul=e4m3/block32,matmul.weight=e4m3/block32x32,accumulate=h100/promote32", x,
            {w}) == Values(expected.begin(), expected.end()));
}

}  // namespace
}  // namespace guardbit
