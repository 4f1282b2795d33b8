// FSDP and tensor parallelism, on layers small enough to work out by hand and on whole models.

#include <catch2/catch.hpp>
#include <numeric>

#include "models/lora.h"
#include "ops/ops.h"
#include "tests/dist/ranks.h"
#include "tests/support/models.h"
#include "train/language/token_batch.h"
#include "train/step.h"

using namespace guardbit;
using namespace guardbit::testing;
using Catch::Contains;
using Style = ShardingPlan::Style;
using Values = std::vector<double>;

namespace {

void set(Parameter* parameter, const Values& values) {
  parameter->source = tensor_source(Tensor::from(values, parameter->shape, fp64));
}

Tensor on_device(const Values& values, const Shape& shape) {
  return Tensor::from(values, shape, fp32, rank_device());
}

// `total` is the loss of one token.
void backward(Shards& shards, const Recipe& recipe, const std::function<Tensor()>& total) {
  shards.backward(1, [&](int64_t) {
    const Context context(recipe);
    const Tensor y = total();
    return Loss{y, y.reshaped({1})};
  });
}

Values gradient_of(const Shards& shards, const Parameter* parameter) {
  return shards.whole(*parameter, parameter->gradient).to_vector<double>();
}

double norm_of(Shards& shards) { return std::sqrt(shards.totals().to_vector<double>()[0]); }

// A layer with its outputs split, and then one with its inputs split.
struct Pair : Module {
  Linear up{*this, "up", 1, 2, false, {}};
  Linear down{*this, "down", 2, 1, true, {}};
  const ShardingPlan plan{.rules = {{"up", Style::outputs}, {"down", Style::inputs}},
                          .divided = {{"features", 2}}};
};

struct Setup {
  ModelType family;
  std::string recipe;
  std::optional<LoraOptions> lora;
  bool recompute = false;
  OptimizerRule rule = adamw();
};

const LoraOptions plain_lora{.rank = 3};
const LoraOptions saving_lora{.rank = 3, .dropout = 0.2, .modules_to_save = {"lm_head"}};

struct Trainer {
  Trainer(const Setup& setup, const Mesh& on)
      : recipe(setup.recipe),
        model(build(setup)),
        shards(*model, sharding_plan(*model), recipe, rank_device(), on),
        optimizer(*model, {.schedule = {"constant", 1e-2}, .clip = 1, .rule = setup.rule},
                  LossScaler(recipe.loss_scaling())) {}

  static std::unique_ptr<Transformer> build(const Setup& setup) {
    auto made = describe(small_spec(setup.family), Seed{1});
    if (setup.lora) add_lora(*made, *setup.lora, Seed{2});
    disturb(*made, Seed{3});
    for (Module* block : made->blocks()) block->recompute = setup.recompute;
    return made;
  }

  // Micro-batches of unequal lengths, with a token in each that does not count.
  static std::vector<TokenBatch> batches(int count, Seed seed) {
    std::vector<TokenBatch> all(count);
    for (int j = 0; j < count; ++j) {
      Example row;
      for (int i = 0; i < 4 + j; ++i) {
        row.inputs.push_back(int32_t(seed.with(j).bits(i) % 256));
        row.targets.push_back(i == 0 ? -1 : int32_t(seed.with(j).bits(i + 1) % 256));
      }
      all[j].add(row);
    }
    return all;
  }

  StepRecord step(std::span<const TokenBatch> some, int number = 0) {
    std::vector<MicroBatch> bound;
    for (const TokenBatch& batch : some) bound.push_back(batch.on(*model));
    return train_step(recipe, shards, optimizer, bound, Seed{5}.with(number));
  }

  Values weights() const {
    Values all;
    for (const Optimizer::State& state : optimizer.states) {
      const Values one =
          shards.whole(*state.parameter, state.parameter->master).to_vector<double>();
      all.insert(all.end(), one.begin(), one.end());
    }
    return all;
  }

  // Each step's loss and norm, and then the weights.
  Values run(int steps, int micro_batches) {
    Values seen;
    for (int i = 0; i < steps; ++i) {
      const StepRecord record = step(batches(micro_batches, Seed{4}.with(i)), i);
      CHECK_FALSE(record.update.skipped);
      seen.insert(seen.end(), {record.loss, record.update.gradient_norm});
    }
    const Values last = weights();
    seen.insert(seen.end(), last.begin(), last.end());
    return seen;
  }

  Recipe recipe;
  std::unique_ptr<Transformer> model;
  Shards shards;
  Optimizer optimizer;
};

double largest_difference(const Values& a, const Values& b) {
  double largest = a.size() == b.size() ? 0 : INFINITY;
  for (size_t i = 0; i < a.size() && i < b.size(); ++i) {
    if (!(std::abs(a[i] - b[i]) <= largest)) largest = std::abs(a[i] - b[i]);
    if (std::isnan(largest)) break;
  }
  return largest;
}

}  // namespace

TEST_CASE("a tied weight has one owner, one gradient and one optimizer state") {
  Module model;
  Embedding table(model, "table", 2, 1, {});
  const Linear head(model, "head", table.weight);
  set(table.weight, {1, 2});
  const Recipe recipe("fp32");
  Shards shards(model, {}, recipe, rank_device(), mesh(GENERATE(1, 2, 3), 1));
  backward(shards, recipe, [&] { return slice(head(table(std::array{0})), 1, 1, 2); });
  CHECK(norm_of(shards) == std::sqrt(5.0));
  CHECK(gradient_of(shards, table.weight) == Values{2, 1});
  CHECK(Optimizer(model, {}).states.size() == 1);
}

TEST_CASE("the norm counts a split gradient's parts, and a replicated one once") {
  Pair model;
  set(model.up.weight, {0, 0});
  set(model.down.weight, {1.0 / 4, 1.0 / 3});
  const Recipe recipe("fp32");
  Shards shards(model, model.plan, recipe, rank_device(), mesh(GENERATE(1, 2), GENERATE(1, 2)));
  backward(shards, recipe, [&] { return model.down(model.up(on_device({1}, {1, 1}))) * 12.0; });
  CHECK(gradient_of(shards, model.up.weight) == Values{3, 4});
  CHECK(gradient_of(shards, model.down.bias) == Values{12});
  CHECK(norm_of(shards) == 13);
}

TEST_CASE("LoRA's replicated factor gets the whole gradient, and a split bias is added once") {
  Pair model;
  add_lora(model, {.rank = 1, .alpha = 1, .targets = {"up"}}, {});
  set(model.up.weight, {0, 0});
  set(model.up.lora_a, {1});
  set(model.up.lora_b, {2, 3});
  set(model.down.weight, {1, 1});
  set(model.down.bias, {100});
  const Recipe recipe("fp32");
  Shards shards(model, model.plan, recipe, rank_device(), mesh(1, 2));
  backward(shards, recipe, [&] { return model.down(model.up(on_device({1}, {1, 1}))); });
  CHECK(model.up.lora_a->gradient.to_vector<double>() == Values{5});
  CHECK(shards.totals().to_vector<double>()[1] == 105);
}

TEST_CASE("fused q, k and v are each cut by heads") {
  Values numbers(12);
  std::iota(numbers.begin(), numbers.end(), 0);
  const Cut cut{.whole = {12}, .parts = 2, .fused = 3};
  const Source whole = tensor_source(Tensor::from(numbers, {12}, fp32));
  const Tensor first = cut.rows(whole, 0, 0, 6, fp32), second = cut.rows(whole, 1, 0, 6, fp32);
  CHECK(first.to_vector<double>() == Values{0, 1, 4, 5, 8, 9});
  CHECK(cut.join({tensor_source(first), tensor_source(second)})(3, 11).to_vector<double>() ==
        Values(numbers.begin() + 3, numbers.begin() + 11));
}

TEST_CASE("an int8 row keeps its scale when its columns are split") {
  Module model;
  const Linear down(model, "down", 4, 1, false, {});
  down.weight->trainable = false;
  set(down.weight, {127, 1, 0.75, -2.25});
  const ShardingPlan plan{.rules = {{"down", Style::inputs}}, .divided = {{"features", 4}}};
  const Shards shards(model, plan, Recipe("int8"), rank_device(), mesh(1, 2));
  CHECK(down.weight->value.to_vector<double>() ==
        (shards.mesh().tensor.rank() == 0 ? Values{127, 1} : Values{1, -2}));
}

TEST_CASE("fresh weights do not depend on the mesh") {
  const Setup setup{ModelType::gpt2, "fp32", plain_lora};
  const Values one = Trainer(setup, {}).weights();
  for (const auto& [fsdp, tp] : {std::pair{1, 2}, {1, 4}, {2, 2}, {3, 1}}) {
    CHECK(largest_difference(Trainer(setup, mesh(fsdp, tp)).weights(), one) == 0);
  }
}

TEST_CASE("a mesh that the model cannot take is refused with the sizes that it can") {
  CHECK_THROWS_WITH(Trainer({ModelType::llama, "fp32"}, mesh(1, 4)),
                    Contains("2 key-value heads") && Contains("work are 1, 2."));
}

TEST_CASE("every token has the same weight, however the rows fall on micro-batches and ranks") {
  const Setup setup{ModelType::llama, "fp64"};
  const std::vector<TokenBatch> apart = Trainer::batches(3, Seed{6});
  TokenBatch together;
  for (const TokenBatch& one : apart) together.add({one.inputs, one.targets});
  const StepRecord expected = Trainer(setup, {}).step({&together, 1});
  const StepRecord found = Trainer(setup, mesh(2, 1)).step(apart);
  CHECK(found.tokens == 3 + 4 + 5);
  CHECK(std::abs(found.loss - expected.loss) < 1e-12);
  CHECK(std::abs(found.update.gradient_norm - expected.update.gradient_norm) < 1e-12);
}

TEST_CASE("an overflow on one rank makes all four skip the step and halve the scale") {
  Trainer trainer({ModelType::llama, "fp16-mixed,frozen=int8", saving_lora}, mesh(2, 2));
  trainer.optimizer.scaler.scale = 1024;
  const Values before = trainer.weights();
  const std::vector<TokenBatch> batches = Trainer::batches(2, Seed{7});
  trainer.shards.backward(2, [&](int64_t j) {
    const Context context(trainer.recipe);
    const Rows rows(batches[j].lengths, rank_device());
    return trainer.model->loss(batches[j].inputs, batches[j].targets, rows);
  });
  // The head is replicated, so ranks 1 and 3 hold copies that the norm does not count.
  if (const int culprit = GENERATE(0, 1, 2, 3); world().rank() == culprit) {
    trainer.model->head().weight->gradient.sliced(0, 0, 1).assign(on_device({INFINITY}, {1}));
  }
  CHECK(trainer.optimizer.step(trainer.shards).skipped);
  CHECK(trainer.optimizer.scaler.scale == 512);
  CHECK(largest_difference(trainer.weights(), before) == 0);
}

TEST_CASE("the mesh changes no bit, whether or not it divides the tensors and micro-batches",
          "[cpu]") {
  const std::string random =
      "bf16-true,update=stochastic,compute=bf16/stochastic,residual=bf16/stochastic,"
      "grads=bf16/stochastic,reduce=bf16/stochastic,moments=bf16/stochastic,scores=fp16/stochastic";
  const Setup setup = GENERATE_COPY(
      Setup{ModelType::llama, "bf16-mixed"}, Setup{ModelType::gpt2, "bf16-true", {}, true},
      Setup{ModelType::qwen3, "fp32"}, Setup{ModelType::qwen3, random},
      Setup{ModelType::gpt2, random, saving_lora}, Setup{ModelType::gpt_neox, random, {}, true},
      Setup{ModelType::qwen3, "fp16-mixed,frozen=int8,scale=64", saving_lora, true},
      Setup{ModelType::gpt2, "int8,*.wte:frozen=int8", plain_lora},
      Setup{ModelType::qwen2, "fp32,*.1.mlp:compute=bf16,*.0:grads=fp16,*.k_proj:reduce=bf16"});
  CAPTURE(int(setup.family), setup.recipe);
  const Values one = Trainer(setup, {}).run(2, 5);
  for (const auto& [fsdp, tp] : {std::pair{2, 1}, {3, 1}, {4, 1}, {1, 2}, {2, 2}}) {
    CAPTURE(fsdp, tp);
    CHECK(largest_difference(Trainer(setup, mesh(fsdp, tp)).run(2, 5), one) == 0);
  }
}

TEST_CASE("the mesh changes no bit under Muon or SGD, or with packed moments", "[cpu]") {
  const Setup setup =
      GENERATE(Setup{ModelType::gpt2,
                     "bf16-true,update=kahan,moments=int8/block8/stochastic",
                     {},
                     false,
                     muon()},
               Setup{ModelType::llama, "fp32", saving_lora, false, muon()},
               Setup{ModelType::gpt_neox, "bf16-true,update=stochastic", {}, false, sgd(0.9)});
  CAPTURE(int(setup.family), setup.recipe);
  const Values one = Trainer(setup, {}).run(2, 2);
  for (const auto& [fsdp, tp] : {std::pair{3, 1}, {1, 2}, {2, 2}}) {
    CAPTURE(fsdp, tp);
    CHECK(largest_difference(Trainer(setup, mesh(fsdp, tp)).run(2, 2), one) == 0);
  }
}

TEST_CASE("Muon's matrices travel to the rank that steps them, and back") {
  const Setup setup{ModelType::llama, "bf16-mixed", {}, false, muon()};
  CHECK(largest_difference(Trainer(setup, mesh(4, 1)).run(1, 1), Trainer(setup, {}).run(1, 1)) ==
        0);
}

TEST_CASE("a rank holds its share between steps, and no gathered weight") {
  Trainer trainer({ModelType::llama, "bf16-mixed"}, mesh(2, 2));
  CHECK(largest_difference(trainer.run(1, 3),
                           Trainer({ModelType::llama, "bf16-mixed"}, {}).run(1, 3)) == 0);
  for (const Parameter* parameter : trainer.model->parameters()) {
    CHECK_THROWS_WITH(parameter->value.data(), Contains("outside the module that gathers it"));
    const Values held = trainer.shards.mesh().data.gather({double(parameter->master.count())});
    CHECK(held[0] + held[1] == double(parameter->value.count()));
  }
}
