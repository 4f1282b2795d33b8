#include "train/optimizers/optimizer.h"

#include <catch2/catch.hpp>
#include <numeric>

#include "engine/formats/quantise.h"
#include "ops/ops.h"
#include "tests/support/models.h"
#include "train/language/token_batch.h"
#include "train/step.h"

namespace guardbit {
namespace {

using Catch::WithinAbs;
using Catch::WithinRel;

constexpr double inf = INFINITY;
constexpr LossScaling dynamic_from(double scale) { return {.dynamic = true, .initial = scale}; }

// One matrix of ones, whose true gradients the test dictates.
class Rig {
 public:
  Rig(int64_t count, const OptimizerOptions& options, LossScaling scaling = {},
      std::string_view recipe = "fp32")
      : weight_(model_.add_parameter("w", {1, count}, constant_source(1), Reach::always)),
        optimizer(filled(recipe), options, LossScaler(scaling)) {}

  Update step(std::vector<double> gradient) {
    for (double& g : gradient) g *= optimizer.scaler.scale;
    weight_->accumulate(Tensor::from(gradient, weight_->shape, fp32));
    return optimizer.step(Tensor::zeros({1}, fp64));
  }

  double weight() const { return weight_->master.to_vector<double>()[0]; }
  double working_copy() const { return weight_->value.to_vector<double>()[0]; }
  std::vector<double> weights() const { return weight_->master.to_vector<double>(); }
  std::vector<double> second_moment() const {
    return optimizer.states[0].moments[1].values().to_vector<double>();
  }
  std::vector<double> first_moment() const {
    return optimizer.states[0].moments[0].values().to_vector<double>();
  }

 private:
  Module& filled(std::string_view recipe) {
    fill(model_, Recipe(recipe));
    return model_;
  }

  Module model_;
  Parameter* weight_;

 public:
  Optimizer optimizer;
};

// A handful of fp32 roundings lie between a gradient and what these tests read.
const double few_roundings = 8 * unit_roundoff(fp32);

TEST_CASE("the scale stops at 1, and a NaN that outlasts it is incurable") {
  Rig rig(1, {.schedule = {.peak = 0.5}}, dynamic_from(65536));
  for (int halving = 0; halving < 16; ++halving) {
    const Update update = rig.step({NAN});
    CHECK((update.skipped && !update.incurable));
  }
  CHECK(rig.step({NAN}).incurable);
  CHECK(rig.optimizer.scaler.scale == 1);
  CHECK(rig.weight() == 1);
  CHECK(rig.first_moment()[0] == 0);
}

TEST_CASE("an overflow leaves nothing behind for the next step") {
  Rig rig(1, {.schedule = {.peak = 0.5}}, dynamic_from(65536));
  CHECK(rig.step({inf}).skipped);
  CHECK_FALSE(rig.step({2}).skipped);
  CHECK_THAT(rig.weight(), WithinAbs(0.5, few_roundings));
  CHECK(rig.optimizer.scaler.scale == 32768);
}

TEST_CASE("without a dynamic scale an overflow is incurable at once") {
  CHECK(Rig(1, {}, {.initial = 1024}).step({inf}).incurable);
  CHECK(Rig(1, {}).step({NAN}).incurable);
}

TEST_CASE("clipping applies to the unscaled gradient") {
  // With beta1 = 0 the first moment is the clipped gradient.
  Rig rig(2, {.beta1 = 0, .clip = 1}, {.initial = 1024});
  CHECK(rig.step({3, 4}).gradient_norm == 5);
  CHECK_THAT(rig.first_moment()[0], WithinRel(3 / (5 + 1e-6), few_roundings));
  CHECK_THAT(rig.first_moment()[1], WithinRel(4 / (5 + 1e-6), few_roundings));
}

TEST_CASE("a skipped step moves neither the schedule, nor Adam's clock, nor the decay") {
  Rig rig(1, {.schedule = {.peak = 0.3, .warmup = 3}, .weight_decay = 0.5}, dynamic_from(4));
  rig.optimizer.scaler.growth_interval = 1;
  CHECK(rig.step({inf}).skipped);
  CHECK(rig.weight() == 1);
  CHECK(rig.step({1}).lr == Approx(0.1));
  CHECK(rig.step({1}).lr == Approx(0.2));
  CHECK(rig.optimizer.updates == 2);
  CHECK(rig.optimizer.scaler.scale == 8);
}

TEST_CASE("the scale doubles after 2000 clean steps in a row, and stays finite in fp32") {
  LossScaler scaler(dynamic_from(0x1p126));
  for (int i = 0; i < 1999; ++i) scaler.update(false);
  CHECK(scaler.scale == 0x1p126);
  scaler.update(false);
  CHECK(scaler.scale == 0x1p127);
  for (int i = 0; i < 2000; ++i) scaler.update(false);
  CHECK(scaler.scale == 0x1p127);
}

TEST_CASE("the schedules follow PyTorch's formulas") {
  for (int t = 0; t < 10; ++t) {
    CHECK_THAT((Schedule{"cosine", 3, 1, 5, 15}.rate(5 + t)),
               WithinRel(2 + std::cos(M_PI * t / 10), 8 * unit_roundoff(fp64)));
    CHECK_THAT((Schedule{"linear", 3, 1, 5, 15}.rate(5 + t)),
               WithinRel(3 - 0.2 * t, 8 * unit_roundoff(fp64)));
    CHECK(Schedule{"constant", 3, 1, 5, 15}.rate(5 + t) == 3);
  }
}

TEST_CASE("fp32 masters keep the updates that bf16 weights round away") {
  // A constant gradient makes each of Adam's steps the learning rate.
  Rig mixed(1, {.schedule = {.peak = 0.001}}, {}, "bf16-mixed");
  Rig narrow(1, {.schedule = {.peak = 0.001}}, {}, "bf16-mixed,weights=bf16");
  for (int i = 0; i < 100; ++i) {
    mixed.step({1});
    narrow.step({1});
  }
  CHECK_THAT(mixed.weight(), WithinAbs(0.9, 100 * unit_roundoff(fp32)));
  CHECK(mixed.working_copy() == 0.8984375);
  CHECK(narrow.weight() == 1);
}

double mean_of(const std::vector<double>& x) {
  return std::accumulate(x.begin(), x.end(), 0.0) / double(x.size());
}

TEST_CASE("stochastic and compensated updates keep what bf16 weights round away") {
  // Under a constant gradient, each of Adam's steps is the rate.
  constexpr int count = 2048, steps = 100;
  const auto trained = [&](std::string_view recipe) {
    Rig rig(count, {.schedule = {.peak = 0.001}}, {}, recipe);
    for (int i = 0; i < steps; ++i) rig.step(std::vector(count, 1.0));
    return rig.weights();
  };
  CHECK(trained("fp32,weights=bf16")[0] == 1);
  CHECK(trained("fp32,weights=bf16,update=kahan")[0] == 0.8984375);  // 0.9 in bf16.
  // A rounding's deviation is at most half a step of bf16, which below 1 is its unit roundoff.
  const double deviation = unit_roundoff(bf16) / 2 * std::sqrt(double(steps) / count);
  for (const char* recipe :
       {"fp32,weights=bf16,update=stochastic", "fp32,weights=bf16/stochastic"}) {
    CHECK_THAT(mean_of(trained(recipe)), WithinAbs(0.9, 5 * deviation));
  }
}

TEST_CASE("a bf16 second moment stalls at a quarter of its value unless it rounds stochastically") {
  constexpr int count = 256, steps = 2000;
  const auto moment = [&](std::string_view recipe) {
    Rig rig(count, {}, {}, recipe);
    for (int i = 0; i < steps; ++i) rig.step(std::vector(count, 1.0));
    return mean_of(rig.second_moment());
  };
  CHECK(moment("fp32,moments=bf16") == 0.25);
  // The average remembers about 500 roundings' variance.
  const double deviation = unit_roundoff(bf16) / 2 * std::sqrt(500.0 / count);
  CHECK_THAT(moment("fp32,moments=bf16/stochastic"),
             WithinAbs(1 - std::pow(0.999, steps), 5 * deviation));
}

TEST_CASE("block-scaled moments hold codes times their own block's scale") {
  std::vector<double> gradient(512, 0);
  gradient[0] = 1270, gradient[1] = 14, gradient[256] = 1.27, gradient[257] = 0.026;
  Rig rig(512, {}, {}, "fp32,moments.first=int8");
  rig.step(gradient);
  CHECK_THAT(rig.first_moment()[1], WithinRel(1.0, few_roundings));
  CHECK_THAT(rig.first_moment()[257], WithinRel(0.003, few_roundings));
  const std::vector<double> before = rig.first_moment();
  gradient[5] = inf;
  CHECK(rig.step(gradient).skipped);
  CHECK(rig.first_moment() == before);
}

TEST_CASE("a parameter with no gradient is not moved, and its Adam clock stands still") {
  Rig rig(1, {.schedule = {.peak = 0.1}, .weight_decay = 0.1}, {},
          GENERATE("fp32", "fp32,update=kahan"));
  rig.step({1});
  CHECK_THAT(rig.weight(), WithinRel(0.89, few_roundings));
  const double after_one = rig.weight();
  rig.optimizer.step(Tensor::zeros({1}, fp64));
  CHECK(rig.weight() == after_one);
  // With a steady gradient and the right bias correction, Adam moves by the rate.
  rig.step({1});
  CHECK_THAT(rig.weight(), WithinRel(0.89 * 0.99 - 0.1, few_roundings));
}

TEST_CASE("a zero gradient under fp16-mixed leaves its weight alone") {
  Rig rig(1, {.schedule = {.peak = 0.1}}, dynamic_from(65536), "fp16-mixed");
  CHECK_FALSE(rig.step({0}).skipped);
  CHECK(rig.weight() == 1);
}

TEST_CASE("bf16 gradients are unscaled like any others") {
  Rig scaled(2, {.schedule = {.peak = 0.25}}, dynamic_from(65536), "bf16-true");
  CHECK(scaled.step({3, 4}).gradient_norm == 5);
  CHECK(scaled.weight() == 0.75);
}

TEST_CASE("another rule gets true gradients, and has its state kept in the recipe's format") {
  const auto step = [](const OptimizerRule::Piece& p, const OptimizerRule::Step& now) {
    p.state[0].assign(p.state[0] * 0.5 + p.gradient);
    p.weights.assign(p.weights - p.state[0] * now.lr);
  };
  const OptimizerRule momentum{"sgd", "SGD", {{"velocity", &Formats::first_moment}}, step};
  Rig rig(2, {.schedule = {.peak = 0.25}, .rule = momentum}, dynamic_from(1024),
          "fp32,moments=bf16");
  rig.step({1 + 0x1p-10, -2});
  CHECK(rig.step({inf, 0}).skipped);
  rig.step({1, 1});
  // The first velocity moved its weight whole, and was then stored as 1.
  CHECK(rig.weights() == std::vector{1 - 0.25 * (1 + 0x1p-10) - 0.25 * 1.5, 1.5});
  CHECK(rig.first_moment() == std::vector{1.5, 0.0});
  CHECK(state_bytes(Recipe("fp32,moments=bf16").at(""), momentum) == 2);
}

TEST_CASE("a packed moment has the values of its rounding, and takes any back as they are") {
  const std::string name =
      GENERATE("int8", "mxfp8", "mxfp4/unbiased", "nf4", "int3/zero", "e5m2/block32/stochastic");
  const Format wide = GENERATE(fp32, fp64);
  CAPTURE(name, wide.name);
  const Format format = Recipe("fp32,moments=" + name).at("", Reach::always).first_moment;
  // More than one piece, and a last block that is cut short, of a shard in the middle of a tensor.
  const int64_t count = Moment::piece_length(cpu()) + 1030;
  const Parameter p{.master = Tensor::empty({count}, fp32), .first = 2048, .split = {1, 2, 512}};
  const Tensor exact = normal({count}, 1e-3, Seed{1}).to(wide);
  const auto same = [](const Tensor& a, const Tensor& b) {
    return a.to_vector<float>() == b.to_vector<float>();
  };

  Moment moment(p, format);
  CHECK(same(moment.values(), Tensor::zeros({count}, fp32)));
  moment.write(0, exact, Seed{2});
  const Tensor expected = rounded(exact, format, Seed{2}, p.first, p.split).to(fp32);
  CHECK(same(moment.values(), expected));
  for (const Tensor& saved : {expected, exact.to(fp32)}) {
    moment.restore(saved);
    CHECK(same(moment.values(), saved));
  }
}

TEST_CASE("Muon in fp64 applies its polynomial to each singular value, of a wide or tall matrix") {
  const bool is_tall = GENERATE(false, true);
  const auto shaped = [&](double first, double second) {
    // The rows (3, 4, 0) / 5 and (0, 0, 1) are orthonormal.
    const Tensor x = Tensor::from({0.6 * first, 0.8 * first, 0, 0, 0, second}, {2, 3}, fp64);
    return is_tall ? x.transposed().contiguous() : x;
  };
  const auto iterated = [](double s) {
    for (int i = 0; i < 5; ++i) s = 3.4445 * s - 4.775 * std::pow(s, 3) + 2.0315 * std::pow(s, 5);
    return s;
  };
  Module model;
  Parameter* w = model.add_parameter("w", shaped(0, 0).shape(), constant_source(0), Reach::always);
  fill(model, Recipe("fp64"));
  Optimizer optimizer(model, {.schedule = {.peak = 1}, .rule = muon()});
  w->accumulate(shaped(12, 5));
  optimizer.step(Tensor::zeros({1}, fp64));

  const double size = is_tall ? -std::sqrt(1.5) : -1;
  const Tensor expected = shaped(size * iterated(12.0 / 13), size * iterated(5.0 / 13));
  // On [0, 1.21] the polynomial's slope is below 5, and an iteration rounds a few dozen times.
  CHECK(max(abs(w->value - expected)).item<double>() < std::pow(5, 5) * 50 * unit_roundoff(fp64));
}

TEST_CASE("a rule that is incomplete, or would step nothing, is refused") {
  const auto refusal = [](const std::function<void(OptimizerRule&)>& spoil, const char* words) {
    OptimizerRule rule = sgd(0.9);
    spoil(rule);
    CHECK_THROWS_WITH(Rig(1, {.rule = rule}), Catch::Contains(words));
  };
  refusal([](auto& rule) { rule.step = nullptr; }, "needs a `name` and a `step`");
  refusal([](auto& rule) { rule.state.push_back({"momentum"}); }, "empty or taken");
  refusal([](auto& rule) { rule.flags = {"beta"}; }, "betas, eps, weight-decay");
  refusal([](auto& rule) { rule.covers = [](auto&, auto&) { return false; }; }, "covers none");
}

struct Steps {
  StepRecord take(const std::vector<std::vector<Example>>& groups) {
    std::vector<MicroBatch> batches;
    for (const std::vector<Example>& group : groups) {
      TokenBatch batch;
      for (const Example& row : group) batch.add(row);
      batches.push_back(batch.on(*model));
    }
    return train_step(recipe, shards, optimizer, batches, {});
  }

  Recipe recipe{"fp64"};
  std::unique_ptr<Transformer> model =
      describe(testing::small_spec(testing::ModelType::llama), Seed{1});
  Shards shards{*model, sharding_plan(*model), recipe, cpu()};
  Optimizer optimizer{*model, {.schedule = {.peak = 0.01}}, LossScaler(dynamic_from(8))};
};

const Example one_counted{{5, 6, 7}, {-1, -1, 8}};
const Example three_counted{{9, 10, 11}, {10, 11, 12}};
const Example none_counted{{1, 2}, {-1, -1}};

TEST_CASE("a step is the mean over its tokens, however its rows are grouped") {
  const double a = Steps().take({{one_counted}}).loss;
  const double b = Steps().take({{three_counted}}).loss;
  const StepRecord together = Steps().take({{one_counted, three_counted}});
  const StepRecord apart = Steps().take({{one_counted}, {none_counted}, {three_counted}});
  // The two differ only in the order of sums, none of which has more terms than the model has
  // weights.
  const double bound = 30000 * unit_roundoff(fp64);
  CHECK(apart.tokens == 4);
  CHECK_THAT(apart.loss, WithinRel((a + 3 * b) / 4, bound));
  CHECK_THAT(together.loss, WithinRel((a + 3 * b) / 4, bound));
  CHECK_THAT(apart.update.gradient_norm, WithinRel(together.update.gradient_norm, bound));
}

TEST_CASE("a step with nothing to count changes neither the weights nor the scale") {
  Steps steps;
  const Tensor& weights = steps.optimizer.states[0].parameter->master;
  const std::vector<double> before = weights.to_vector<double>();
  CHECK(steps.take({{none_counted}}).update.skipped);
  CHECK(weights.to_vector<double>() == before);
  CHECK(steps.optimizer.scaler.scale == 8);
  CHECK(steps.optimizer.updates == 0);
}

TEST_CASE("each epoch has every example once, in an order that a place alone decides") {
  const int64_t n = GENERATE(1, 2, 37);
  const std::vector<int64_t> all = Order(n, true, Seed{3}).take(0, 3 * n);
  const std::vector<int64_t> plain = Order(n, false, Seed{3}).take(n, 2 * n);
  CHECK(std::is_sorted(plain.begin(), plain.end()));
  for (int epoch = 0; epoch < 3; ++epoch) {
    CHECK(std::is_permutation(plain.begin(), plain.end(), all.begin() + epoch * n));
  }
  CHECK(Order(n, true, Seed{3}).take(n + 1, 3 * n) == std::vector(all.begin() + n + 1, all.end()));
  if (n > 2) CHECK_FALSE(std::equal(all.begin(), all.begin() + n, all.begin() + n));
}

}  // namespace
}  // namespace guardbit
