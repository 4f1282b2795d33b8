// What `diagnose` and `compare` conclude, and what they refuse to.

#include <catch2/catch.hpp>

#include "lab/compare/compare.h"
#include "tests/lab/planted.h"

namespace guardbit::testing {
namespace {

using Catch::Contains;
using Catch::WithinAbs;

// `loss(recipe, seed)` gives each run's loss.
Comparison compared(int recipes, int seeds, const std::function<double(int, int)>& loss,
                    std::optional<double> margin = {}) {
  std::vector<ComparedRun> runs;
  for (int seed = 0; seed < seeds; ++seed) {
    for (int r = 0; r < recipes; ++r)
      runs.push_back({.recipe = fmt::to_string(r), .loss = loss(r, seed)});
  }
  return summarise(runs, recipes, false, margin);
}

// A part that all keys share changes no softmax, but it takes the digits of the part that does.
TEST_CASE("an op that rounds well but magnifies an error is named") {
  const int layer = GENERATE(range(0, Patient::layers));
  Patient patient(ModelType::gpt2, Seed{5}.with(layer));
  patient.edit(patient.attention(layer) + ".c_attn.bias", [](int64_t, int64_t column, double bias) {
    return column / Patient::width == 1 ? 1000 : bias;
  });
  const Diagnosis found = diagnose({patient.run("bf16-mixed")});
  INFO(found.text());
  REQUIRE(found.sites.size() == 1);
  CHECK(found.sites[0].module == patient.attention(layer));
  CHECK_THAT(found.sites[0].finding, Contains("attention magnifies"));
  const auto gradient = [&](const std::string& recipe) {
    return end_to_end(gradients_in_training(patient.run(recipe)));
  };
  CHECK(relative_error(gradient("bf16-mixed"), gradient("fp64")) > found.tolerance);
  CHECK(relative_error(gradient(*found.fix), gradient("fp64")) <= found.tolerance);
}

TEST_CASE("of ten equal recipes, any is called different in at most 6% of sweeps") {
  const int seeds = GENERATE(2, 3, 5), sweeps = 2000;
  int alarms = 0;
  for (int sweep = 0; sweep < sweeps; ++sweep) {
    const Seed draws = Seed{uint64_t(seeds)}.with(sweep);
    const Comparison c = compared(10, seeds, [&](int r, int seed) {
      return 3 + 0.1 * draws.normal(seed) + 0.001 * draws.with(r).normal(seed);
    });
    bool cried = false, disagrees = false;
    for (const ComparedRecipe& row : c.recipes) {
      const bool differs = row.verdict == "better" || row.verdict == "worse";
      cried |= differs;
      disagrees |= row.margin && differs != (std::fabs(*row.difference) > *row.margin);
    }
    alarms += cried;
    if (disagrees) FAIL("an interval and its verdict disagree in sweep " << sweep);
  }
  CHECK(alarms <= sweeps * 6 / 100);
  CHECK(alarms >= sweeps / 100);
}

TEST_CASE("Holm's method steps down, and a margin can show equivalence") {
  // With differences of m - 1, m and m + 1, t is m sqrt(3) on two degrees of freedom, where the
  // two-sided p-value is 1 - t / sqrt(2 + t^2).
  const std::vector<double> means{0, 10, 4, 2.6, -2.55};
  const auto p = [&](int r) {
    return 1 - std::sqrt(3 * means[r] * means[r] / (2 + 3 * means[r] * means[r]));
  };
  const auto loss = [&](int r, int seed) { return r == 0 ? 0 : means[r] + seed - 1; };
  const Comparison c = compared(5, 3, loss);
  REQUIRE(std::max(p(3), p(4)) < 0.05);
  CHECK_THAT(*c.recipes[1].p_value, WithinAbs(4 * p(1), 1e-12));
  CHECK_THAT(*c.recipes[2].p_value, WithinAbs(3 * p(2), 1e-12));
  CHECK(c.recipes[4].p_value == c.recipes[3].p_value);
  CHECK(c.recipes[1].verdict == "worse");
  CHECK(c.recipes[4].verdict == "within seed noise");

  const Comparison near = compared(5, 3, loss, 8);
  CHECK(near.recipes[1].verdict == "worse");
  CHECK(near.recipes[2].verdict == "within seed noise");
  CHECK(near.recipes[4].verdict == "equivalent");
}

// Two recipes at the rates 1, 2, ..., with three seeds. A loss that is NaN is a run that diverged.
Comparison swept(int rates, const std::function<double(int, int, int)>& loss) {
  std::vector<ComparedRun> runs;
  for (int i = 0; i < 3 * rates * 2; ++i) {
    const int recipe = i % 2, rate = i / 2 % rates + 1;
    ComparedRun& run =
        runs.emplace_back(ComparedRun{.recipe = recipe ? "b" : "a", .lr = 1. * rate});
    if (const double value = loss(recipe, rate, i / 2 / rates); !std::isnan(value))
      run.loss = value;
  }
  return summarise(runs, 2, false);
}

TEST_CASE("a sweep pairs runs of one rate, and allows for its tests at all rates") {
  // As above, differences of m - 1, m and m + 1 have a p-value of 1 - m sqrt(3 / (2 + 3 m^2)).
  const auto p = [](double m) { return 1 - m * std::sqrt(3 / (2 + 3 * m * m)); };
  const std::vector<double> baseline{0, 50, 30, 31, 70}, gap{0, 20, 3, -1, NAN};
  const Comparison c = swept(4, [&](int recipe, int rate, int seed) {
    return baseline[rate] + 5 * seed + (recipe == 1 ? gap[rate] + seed - 1 : 0);
  });
  REQUIRE(c.recipes.size() == 8);
  CHECK_THAT(*c.recipes[1].p_value, WithinAbs(3 * p(20), 1e-12));
  CHECK_THAT(*c.recipes[3].p_value, WithinAbs(2 * p(3), 1e-12));
  REQUIRE(p(3) < 0.05);
  const std::vector<std::string> finding{
      "The rate with the lowest training loss is 2 for a; 3 for b.",
      "b diverged at rate 4 with 3 of 3 seeds.",
      // Student's t on two degrees of freedom at 5% / 3 is 7.65, and 7.65 / sqrt(3) is 4.4.
      "b trails a by 20 ± 4.4 in training loss at rate 1.",
      "b is within seed noise of a at rates 2 and 3.",
      "For scale, the seed alone moves the loss of a at its best rate by 5 (standard deviation)."};
  CHECK(std::vector(c.finding.begin(), c.finding.end() - 1) == finding);
}

TEST_CASE("a rate at which one seed diverged is not the best, and a best at the end is flagged") {
  const Comparison c = swept(3, [](int recipe, int rate, int seed) {
    return recipe == 1 && rate == 3 && seed == 1 ? NAN : 10.0 - rate;
  });
  CHECK(c.finding[0] == "The rate with the lowest training loss is 3 for a; 2 for b.");
  CHECK(c.finding[1] == "A higher rate than any in this sweep may be better still for a.");
}

TEST_CASE("in runs.csv no text can become a formula, and a negative number stays one") {
  const std::string start = GENERATE("=", "+", "-", "@", "\t", "\r");
  const ComparedRun run{.recipe = start + "f(\"x\",1)", .seed = -2, .loss = -1.5, .lr = 0.5};
  CHECK_THAT(Comparison{.runs = {run}}.csv(),
             Contains("\n\"'" + start + R"csv(f(""x"",1)",0.5,-2,"finished",-1.5,,)csv"));
}

TEST_CASE("a fix for an overflow also covers what comes within a factor of two of the limit") {
  Patient patient(ModelType::gpt2, Seed{21});
  // A unit of the MLP grows by this factor, and what it adds to the stream stays as it was.
  const auto enlarge = [&](int layer, double factor) {
    patient.scale(patient.mlp(layer) + ".c_fc.weight",
                  [=](int64_t row, int64_t) { return row == 0 ? factor : 1; });
    patient.scale(patient.mlp(layer) + ".c_proj.weight",
                  [=](int64_t, int64_t column) { return column == 0 ? 1 / factor : 1; });
    fs::remove_all(patient.scratch / "model");
  };
  const auto largest_in = [&](int layer) {
    for (const TensorStats& t : diagnose({patient.run("fp32")}).tensors) {
      if (t.module == patient.mlp(layer) + ".c_fc" && t.kind == "activation") return t.largest;
    }
    return 0.0;
  };
  enlarge(0, 1e6);
  enlarge(2, 1e3);
  enlarge(2, 50000 / largest_in(2));
  const Diagnosis found = diagnose({patient.run("fp16-mixed")});
  INFO(found.text());
  REQUIRE(found.sites.size() == 2);
  CHECK(found.sites[0].name == patient.mlp(0));
  CHECK(found.sites[1].name == patient.mlp(2));
  CHECK_THAT(found.sites[1].finding, Contains("over half"));
  CHECK_THAT(found.finding, Contains("unconfirmed"));
}

TEST_CASE("a fault that spares the first batch is found on the batch that has it") {
  Patient patient(ModelType::llama, Seed{22});
  patient.scale("model.embed_tokens.weight",
                [](int64_t row, int64_t) { return row == '#' ? 1e7 : 1; });
  TrainRequest run = patient.run("fp16-mixed");
  run.settings.data = {patient.scratch.write("late.txt", patient.letters(129).replace(70, 1, "#"))};
  CHECK(diagnose({.run = run, .batches = 2}).healthy);
  const Diagnosis found = diagnose({run});
  CHECK_FALSE(found.healthy);
  CHECK(found.step == 3);
  CHECK(found.sites.at(0).name == "model.embed_tokens");
}

TEST_CASE("a rate is advised only if training under it has been tried") {
  const Patient patient(ModelType::llama, Seed{23});
  TrainRequest run = patient.run("fp16-mixed,scale=256");
  run.settings.lr = 30;
  CHECK_THROWS_AS(train_observed(run), Diverged);
  const Diagnosis found = diagnose({{.from = run.out}});
  REQUIRE(found.retraining.value().lower_lr);
  CHECK_THAT(found.finding, Contains("under fp32 too"));
  run.settings.lr = found.retraining->lower_lr;
  run.settings.steps = found.retraining->failing_step + 4;
  const Progress end = train(run).progress;
  CHECK(*end.loss < 2 * *end.first_loss + 1);
}

TEST_CASE("a search that is stopped gives what it has found") {
  const Patient patient(ModelType::llama, Seed{24});
  const TrainRequest run = patient.run(fmt::format("fp32,{}:matmul=e5m2", patient.mlp(1)));
  const int64_t all = diagnose({run}).passes;
  bool had_a_fix = false;
  for (int64_t last = 2; last < all; ++last) {
    int64_t passes = 0;
    const Diagnosis found = diagnose({.run = run,
                                      .should_stop = [&] { return passes > last; },
                                      .on_progress = [&](const std::string&) { ++passes; }});
    CHECK((found.is_stopped && !found.healthy && found.gradient_error > found.tolerance));
    CHECK_THAT(found.text(), Contains("stopped"));
    had_a_fix |= found.cure && found.cure->gradient_error <= found.tolerance;
  }
  CHECK(had_a_fix);
}

}  // namespace
}  // namespace guardbit::testing
