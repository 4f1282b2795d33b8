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

Values forward(std::string_view text, const Tensor& x, const LinearWeights& weights) {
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
       {"mxfp4", "int8", "int4/tensor", "e4m3/row", "nvfp4/block16x16", "nf4", "e3m2/zero"}) {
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
  CHECK(forward("fp16-mixed,matmul=int8", x, {w}) == Values{0});
  CHECK(forward("llm-int8", x, {w.to(int8)}) == Values{0.375});
  CHECK(forward("llm-int8", x, {w}) == Values{0.375});
  const Tensor ones = Tensor::from({1, 1, 1, 1}, {1, 4}, int8),
               bias = Tensor::from({-100}, {1}, fp16);
  CHECK(forward("llm-int8", x, {ones, bias}) == Values{27.375});
}

TEST_CASE("a packed weight is its values, rounded to the operands' format") {
  for (const char* name : {"nf4", "mxfp4", "int4"}) {
    const Format format = parse_format(name);
    CHECK(forward("bf16-mixed", sample(0), {sample(1).to(format)}) ==
          forward("bf16-mixed", sample(0), {rounded(sample(1), format)}));
  }
}

TEST_CASE("scaled formats leave LoRA's products alone") {
  const Tensor zero = Tensor::zeros({37, 70}, fp32);
  const LinearWeights layer{zero, {}, sample(1).sliced(0, 0, 4), sample(1).sliced(1, 0, 4)};
  CHECK(forward("mxfp4", sample(0), layer) == forward("bf16-mixed", sample(0), layer));
}

}  // namespace
}  // namespace guardbit
