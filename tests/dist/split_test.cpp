// Split layers of random shapes, against whole ones on the CPU. Both transports run this file.

#include <catch2/catch.hpp>

#include "dist/shards.h"
#include "engine/formats/defined.h"
#include "models/lora.h"
#include "ops/ops.h"
#include "tests/dist/ranks.h"
#include "tests/support/models.h"

using namespace guardbit;
using namespace guardbit::testing;
using Style = ShardingPlan::Style;
using Values = std::vector<double>;

namespace {

struct Sizes {
  int64_t tokens, width, inner;
  int fused;
  int64_t lora_rank;
};

// The hidden features are split, and between the layers all but the first run of them are added to
// it, as GPT-2's q, k and v meet in attention.
struct Sandwich : Module {
  explicit Sandwich(const Sizes& s)
      : up(*this, "up", s.width, s.fused * s.inner, true, {Seed{1}, 0.3}),
        down(*this, "down", s.inner, s.width, true, {Seed{2}, 0.3}),
        plan{.rules = {{"up", Style::outputs, s.fused}, {"down", Style::inputs}},
             .divided = {{"features", s.inner}}} {}

  Tensor operator()(const Tensor& x) const {
    const Scope scope(*this);
    const Tensor all = up(x);
    const int64_t run = all.size(1) / plan.rules[0].fused;
    Tensor hidden = slice(all, 1, 0, run);
    for (int64_t at = run; at < all.size(1); at += run)
      hidden = hidden + slice(all, 1, at, at + run);
    return down(dropout(gelu(hidden), 0.1));
  }

  Linear up, down;
  ShardingPlan plan;
};

// The result, the input's gradient, and then the norm and the hashes of all the other gradients.
Values outcome(const Sizes& s, const Recipe& recipe, Device& device, const Mesh& on) {
  Sandwich model(s);
  if (s.lora_rank > 0) {
    add_lora(model,
             {.rank = s.lora_rank,
              .alpha = 5,
              .dropout = s.lora_rank % 2 * 0.2,
              .targets = {"up", "down"}},
             Seed{3});
  }
  const Parameter* x = model.add_parameter("x", {s.tokens, s.width}, normal_source(1, Seed{4}));
  disturb(model, Seed{5});
  Shards shards(model, model.plan, recipe, device, on);
  Values all;
  shards.backward(
      1,
      [&](int64_t) {
        const Context context(recipe, Seed{6});
        const Tensor y = model(x->value * 2.0);
        all = y.to_vector<double>();
        return as_loss(y * y, 0x1p-8);
      },
      Seed{7});
  const Values totals = shards.totals().to_vector<double>();
  REQUIRE(std::isfinite(totals[0]));
  for (size_t i = 0; i < totals.size(); ++i)
    all.push_back(i < 2 ? totals[i] : std::fmod(totals[i], 0x1p32));
  return all;
}

}  // namespace

TEST_CASE("a split layer has a whole one's bits, under every sum and wherever the cut falls") {
  // Each value depends on its place, and on the whole row along the sum.
  define_format("less-the-first", [](const Tensor& x) { return x - x.sliced(1, 0, 1) * 0.25; });
  const auto [text, multiple] = GENERATE(table<std::string, int>({
      {"fp32", 1},
      {"fp64", 1},
      {"bf16-mixed", 1},
      {"fp16-mixed,accumulate=fp64", 1},
      {"bf16-mixed,frozen=int8", 1},
      {"fp32,matmul=int8", 1},
      {"fp32,frozen=int8,matmul=int8", 1},
      {"fp32,frozen=int8,matmul.forward=int8/outliers2", 1},
      {"fp16-mixed,accumulate=fp16", 1},
      {"bf16-mixed,accumulate=bf16/stochastic/promote24", 1},
      {"fp32,matmul=int6/stochastic,accumulate=e6m20/stochastic", 1},
      {"bf16-mixed,accumulate=a100", 1},
      {"fp8,accumulate=h100/promote64", 1},
      {"fp8,accumulate=b200", 1},
      {"fp32,compute=bf16/stochastic,reduce=bf16/stochastic,grads=bf16/stochastic", 1},
      {"nvfp4", 16},
      {"w8a8", 32},
      {"fp32,frozen=int4/block32/mse,matmul=int8/block32,matmul.forward.weight=int4/block32/mse",
       32},
      {"bf16-mixed,matmul=nvfp4/4over6,matmul.grad=nvfp4/unbiased", 16},
      {"fp32,matmul=uint4/zeropoint/mse/stochastic/reuse", 1},
      {"fp32,matmul=less-the-first", 1},
      {"bf16-mixed,matmul=e4m3/block32,matmul.weight=e4m3/block32x32,accumulate=ada/promote32", 32},
  }));
  const Recipe recipe(text);
  const bool on_cpu = &rank_device() == &cpu();
  for (int trial = 0; trial < (on_cpu ? 9 : 1); ++trial) {
    const Seed seed = Seed{8}.with(text).with(trial);
    const auto draw = [&](int i, int64_t most) { return 1 + int64_t(seed.bits(i) % most); };
    const int tp = on_cpu ? 2 + trial % 3 : 2;
    // Runs that are shorter than a chunk or longer, and results of one tile or of several.
    const bool is_large = trial >= 6;
    const int64_t run = trial == 2 ? 1 : draw(0, (trial < 3 && on_cpu ? 40 : 300) / multiple);
    const bool has_lora = trial % 2 == 1 || text.find("frozen") != std::string::npos;
    const Sizes sizes{is_large ? 130 + draw(1, 30) : draw(1, on_cpu ? 40 : 4),
                      is_large ? 64 + draw(2, 20) : draw(2, 20), run * multiple * tp,
                      draw(3, 3) == 3 ? 3 : 1, has_lora ? draw(4, 9) : 0};
    CAPTURE(text, trial, tp, sizes.tokens, sizes.width, sizes.inner, sizes.fused, sizes.lora_rank);
    const Values split = outcome(sizes, recipe, rank_device(), mesh(1, tp));
    CHECK((split == outcome(sizes, recipe, cpu(), {})));
  }
}

TEST_CASE("a whole tensor that is used on split features gets its gradient from every rank") {
  Module model;
  const Linear up(model, "up", 1, 4, false, {}), down(model, "down", 4, 1, false, {});
  up.weight->source = down.weight->source = tensor_source(Tensor::from({1, 2, 3, 4}, {4}, fp32));
  const Parameter* gain = model.add_parameter("gain", {1}, constant_source(1));
  const Recipe recipe("fp32");
  const ShardingPlan plan{.rules = {{"up", Style::outputs}, {"down", Style::inputs}},
                          .divided = {{"features", 4}}};
  Shards shards(model, plan, recipe, rank_device(), mesh(1, GENERATE(1, 2, 4)));
  shards.backward(1, [&](int64_t) {
    const Context context(recipe);
    const Tensor hidden = up(Tensor::from({1}, {1, 1}, fp32, rank_device()));
    return as_loss(down(hidden * gain->value));
  });
  CHECK(gain->gradient.item<double>() == 1 + 4 + 9 + 16);
}
