#include <catch2/catch.hpp>
#include <map>

#include "lab/telemetry/measure.h"
#include "tests/lab/planted.h"

namespace guardbit::testing {
namespace {

using namespace detail;
using Catch::Matchers::Contains;
using Catch::Matchers::WithinAbs;
using Catch::Matchers::WithinRel;

// A sketch's norm has a relative deviation of at most 1 / sqrt(2 * 1021). This is five of them.
constexpr double sketch_error = 0.11;

const TensorStats& row(const std::vector<TensorStats>& rows, std::string_view module,
                       std::string_view op, std::string_view kind) {
  for (const TensorStats& stats : rows) {
    if (stats.module == module && stats.op == op && stats.kind == kind) return stats;
  }
  fail("there is no {} of {} in {}", kind, op, module);
}

const OpError& cell(const Diagnosis& d, std::string_view module, std::string_view pass) {
  for (const OpError& e : d.map) {
    if (e.module == module && e.pass == pass) return e;
  }
  fail("the map has no {} pass of {}", pass, module);
}

NonFinite first_bad_value(const TrainRequest& run) {
  try {
    train_observed(run);
  } catch (const DivergedAt& error) {
    CHECK_THAT(error.what(), Contains(error.first.value().module) && Contains("diagnose --from"));
    CHECK(read_first_nonfinite(run.out).value().finding == error.first->finding);
    return *error.first;
  }
  fail("the run did not diverge");
}

std::vector<TensorStats> first_step(TrainRequest run) {
  run.settings.steps = run.settings.observe = 1;
  train_observed(run);
  return read_telemetry(run.out).at(0).tensors;
}

}  // namespace

TEST_CASE("a tensor's statistics are those of a plain loop, whole or in parts") {
  const Format format = GENERATE(fp16, bf16, fp32, fp64, e5m2);
  const int spread = GENERATE(6, 60, 300);
  std::vector<double> values = normal({150'001}, 1, Seed{3}).to_vector<double>();
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] = i % 7 == 0 ? 0 : std::ldexp(values[i], int(Seed{4}.bits(i) % spread) - spread / 2);
  }
  const Tensor x = Tensor::from(values, {std::ssize(values)}, format);
  std::map<int, int64_t> by_exponent;
  double zero = 0, overflowed = 0, subnormal = 0, largest = 0, smallest = INFINITY;
  for (const double value : x.to_vector<double>()) {
    zero += value == 0;
    overflowed += std::isinf(value);
    if (value == 0 || std::isinf(value)) continue;
    ++by_exponent[std::ilogb(value)];
    subnormal += std::abs(value) < smallest_normal(format);
    largest = std::max(largest, std::abs(value));
    smallest = std::min(smallest, std::abs(value));
  }
  TensorStats parts = measure(x.sliced(0, 0, 5), format);
  merge(parts, measure(x.sliced(0, 5, x.count()), format));
  for (const TensorStats& stats : {measure(x, format), parts}) {
    const auto count = double(stats.count);
    CHECK(stats.count == x.count());
    CHECK(stats.zero == zero / count);
    CHECK(stats.overflowed == overflowed / count);
    CHECK(stats.subnormal == subnormal / count);
    CHECK(stats.largest == largest);
    CHECK(stats.smallest == smallest);
    std::map<int, int64_t> found;
    for (size_t i = 0; i < stats.histogram.size(); ++i) {
      if (stats.histogram[i] > 0) found[stats.first_exponent + int(i)] = stats.histogram[i];
    }
    CHECK(found == by_exponent);
  }
  CHECK(peak(x) == (overflowed > 0 ? INFINITY : largest));
}

TEST_CASE("one NaN anywhere makes the peak infinite") {
  for (const size_t place : {0, 17, 2048, 69'999}) {
    std::vector<double> values(70'000, 1);
    values[place] = NAN;
    CHECK(std::isinf(peak(Tensor::from(values, {70'000}, bf16))));
  }
}

TEST_CASE("sketches give the distance between tensors, even with a channel of outliers") {
  std::vector<double> truth = normal({300, 1024}, 1, Seed{5}).to_vector<double>();
  for (size_t i = 7; i < truth.size(); i += 1024) truth[i] = 500 + truth[i];
  const Tensor exact = Tensor::from(truth, {300, 1024}, fp64), narrow = exact.to(bf16);
  const double expected = relative_error(narrow.to_vector<double>(), truth);
  CHECK_THAT(difference(narrow, exact).relative(), WithinRel(expected, 1e-9));
  CHECK_THAT(Sketch(narrow, 1).from(Sketch(exact, 1)).relative(),
             WithinRel(expected, 2 * sketch_error));
}

TEST_CASE("telemetry tells zeros that were flushed from zeros that are true") {
  const Patient patient(ModelType::llama, Seed{6});
  const std::string layer = patient.mlp(1) + ".down_proj";
  TrainRequest run = patient.run("fp16-mixed,scale=0.00001");
  const TensorStats lost = row(first_step(run), layer, "linear", "gradient");
  CHECK(lost.flushed > 1.0 / 64);
  CHECK(lost.flushed == lost.zero);
  CHECK(lost.range.largest_finite == 65504);

  // Nothing flows back through a layer whose weights are zero.
  Patient cut(ModelType::llama, Seed{6});
  cut.scale(layer + ".weight", [](int64_t, int64_t column) { return column % 2; });
  const TensorStats kept =
      row(first_step(cut.run("fp16-mixed,scale=1024")), layer, "linear", "gradient");
  CHECK(kept.zero == 0.5);
  CHECK(kept.flushed == 0);
}

TEST_CASE("telemetry counts the updates that rounding erased") {
  const Patient patient(ModelType::llama, Seed{7});
  const std::string layer = patient.mlp(0) + ".up_proj";
  const auto erased = [&](const std::string& recipe) {
    TrainRequest run = patient.run(recipe);
    run.settings.lr = 0.75 * 0x1p-12;
    return row(first_step(run), layer, "weight", "weight").erased.value();
  };
  // Adam's first step is the learning rate, which is under half a bf16 gap from 2^-4 up. The
  // weights are normal with a deviation of 0.1, and the bound is four deviations of a share of
  // 1536.
  CHECK_THAT(erased("bf16-true"), WithinAbs(std::erfc(0x1p-4 / 0.1 / std::sqrt(2.0)), 0.051));
  CHECK(erased("bf16-mixed") == 0);
  CHECK(erased("bf16-true,update=kahan") == 0);
}

TEST_CASE("telemetry shows what 8-bit operands flush") {
  Patient patient(ModelType::gpt2, Seed{8});
  patient.scale(patient.block(1) + ".ln_2.weight",
                [](int64_t, int64_t column) { return column == 3 ? 1e6 : 1; });
  const auto rows = first_step(patient.run("bf16-mixed,matmul=int8/tensor"));
  CHECK(row(rows, patient.mlp(1) + ".c_fc", "linear", "operand").flushed >= 31.0 / 32);
  CHECK(row(rows, patient.mlp(0) + ".c_fc", "linear", "operand").flushed < 0.1);
}

TEST_CASE("the first bad value has its place, its role and its true size") {
  Patient patient(ModelType::gpt2, Seed{9});
  const std::string layer = patient.mlp(1) + ".c_fc";

  SECTION("an op's result") {
    patient.scale(layer + ".weight", 6e4);
    const NonFinite bad = first_bad_value(patient.run("fp16-mixed"));
    CHECK(std::tie(bad.module, bad.op, bad.pass, bad.role) ==
          std::tuple(layer, "linear", "forward", "compute"));
    // Steps 1 to 16 were skipped while the scale came down.
    CHECK(bad.step == 17);
    CHECK(bad.limit == 65504);
    // Its input carries the roundings of one block, which are far fewer than a hundred.
    const double wide = row(first_step(patient.run("fp64")), layer, "linear", "activation").largest;
    CHECK_THAT(bad.magnitude.value(), WithinRel(wide, 100 * unit_roundoff(fp16)));
  }
  SECTION("a weight") {
    patient.scale(layer + ".weight", 1e6);
    CHECK_THAT(first_bad_value(patient.run("fp16-mixed")).finding,
               Contains(layer + ".weight reached"));
  }
  SECTION("an operand") {
    patient.scale(patient.block(1) + ".ln_2.weight", 1e3);
    const NonFinite bad = first_bad_value(patient.run("bf16-mixed,matmul=e4m3"));
    CHECK(std::tie(bad.module, bad.role, bad.limit) == std::tuple(layer, "matmul", 448));
    CHECK(bad.magnitude > 448);
  }
  SECTION("a logit") {
    patient.scale("transformer.ln_f.weight", 1e5);
    const NonFinite bad = first_bad_value(patient.run("bf16-mixed,logits=fp16"));
    CHECK(std::tie(bad.module, bad.role) == std::tuple("lm_head", "logits"));
    CHECK(bad.magnitude > 65504);
  }
  SECTION("a gradient") {
    const NonFinite bad = first_bad_value(patient.run("fp16-mixed,scale=1e9"));
    CHECK(std::tie(bad.module, bad.pass, bad.step) == std::tuple("lm_head", "backward", 1));
    CHECK(diagnose({patient.run("fp16-mixed,scale=1e9")}).fix ==
          "fp16-mixed,scale=1e9,scale=dynamic");
  }
  SECTION("a sum of gradients") {
    const NonFinite bad = first_bad_value(patient.run("fp32,reduce=fp16,scale=1e9"));
    CHECK(std::tie(bad.op, bad.role) == std::tuple("reduce", "reduce"));
  }
  SECTION("an update") {
    TrainRequest run = patient.run("fp16-true");
    run.settings.lr = 1e5;
    const NonFinite bad = first_bad_value(run);
    CHECK(std::tie(bad.op, bad.pass, bad.step) == std::tuple("adamw", "update", 1));
    CHECK_FALSE(diagnose({{.from = run.out}}).healthy);
  }
}

TEST_CASE("a run that diverged is diagnosed at the step that failed") {
  const Patient patient(ModelType::llama, Seed{10});
  TrainRequest run = patient.run("fp16-mixed,scale=256");
  run.settings.lr = 30;
  const NonFinite bad = first_bad_value(run);
  REQUIRE(bad.step > 1);
  const Diagnosis found = diagnose({{.from = run.out}});
  CHECK(found.step == bad.step);
  CHECK(found.first_nonfinite.value().module == bad.module);
  CHECK(found.first_nonfinite.value().magnitude == bad.magnitude);
  CHECK_THAT(found.finding, Contains("--lr"));
}

TEST_CASE("the gradient's error is that of training, at the scale that training reaches") {
  Patient patient(ModelType::llama, Seed{11});
  patient.scale("model.norm.weight", 30);
  TrainRequest run = patient.run("fp16-mixed");
  run.settings.micro_batch = 1;
  const Diagnosis found = diagnose({run});
  const std::vector<double> narrow = end_to_end(gradients_in_training(run));
  const int64_t skipped = train(run).progress.skipped;
  CHECK(skipped > 0);
  CHECK(found.loss_scale == std::ldexp(65536.0, -int(skipped)));
  CHECK_FALSE(found.first_nonfinite);
  run.settings.precision = "fp64";
  CHECK_THAT(found.gradient_error,
             WithinRel(relative_error(narrow, end_to_end(gradients_in_training(run))), 1e-9));
}

TEST_CASE("error is charged to the op that adds it, and the fix goes no wider than that op") {
  const Patient patient(ModelType::llama, Seed{12});
  const std::string layer = patient.mlp(1) + ".up_proj", later = patient.mlp(2) + ".up_proj";
  const std::string recipe = fmt::format("fp32,{}:matmul=e5m2", layer);
  const Diagnosis found = diagnose({patient.run(recipe)});
  // A product of 32 terms in fp32, against operands with two fraction bits.
  CHECK(cell(found, layer, "forward").added > unit_roundoff(e5m2) / 4);
  CHECK(cell(found, layer, "forward").inherited < 1000 * unit_roundoff(fp32));
  CHECK(cell(found, later, "forward").added < 32 * unit_roundoff(fp32));
  CHECK(cell(found, later, "forward").inherited > 1000 * unit_roundoff(fp32));
  CHECK(cell(found, later, "forward").column == "mlp.up_proj");
  CHECK(found.fix == fmt::format("{},{}:matmul=fp32", recipe, layer));
}

TEST_CASE("two faults get two overrides, and an error that is everywhere gets its role") {
  const Patient patient(ModelType::gpt2, Seed{13});
  const Diagnosis two = diagnose({patient.run(
      fmt::format("fp32,{}:compute=bf16,{}:scores=e5m2", patient.mlp(0), patient.attention(2)))});
  REQUIRE(two.sites.size() == 2);
  CHECK(two.sites[0].overrides == patient.attention(2) + ":scores=fp32");
  CHECK(two.sites[1].overrides == patient.mlp(0) + ":compute=fp32");

  CHECK(diagnose({patient.run("fp32,compute=bf16")}).fix == "fp32,compute=bf16,compute=fp32");
  CHECK(diagnose({patient.run("fp32,residual=bf16")}).fix == "fp32,residual=bf16,residual=fp32");
}

TEST_CASE("the reduction's share of the error is told apart") {
  const Patient patient(ModelType::llama, Seed{14});
  const Diagnosis found = diagnose({patient.run("fp32,reduce=bf16")});
  CHECK_THAT(found.reduction_error, WithinRel(found.gradient_error, 2 * sketch_error));
  CHECK(found.fix == "fp32,reduce=bf16,reduce=fp32");
}

TEST_CASE("stochastic rounding is noise, and rounding toward zero beside it is bias") {
  const Patient patient(ModelType::llama, Seed{15});
  const Diagnosis fair = diagnose({patient.run("fp32,matmul.wgrad.grad=e5m2/tensor/stochastic")});
  CHECK_THAT(fair.noise.value(), WithinRel(fair.gradient_error, 2 * sketch_error));
  // Sixteen draws leave a quarter of the noise in their mean, and that is then taken out.
  CHECK(fair.bias < *fair.noise / 4);
  const Diagnosis skewed = diagnose(
      {patient.run("fp32,matmul.wgrad.grad=bf16/stochastic,matmul.wgrad.input=e5m2/zero")});
  CHECK_THAT(skewed.bias.value(), WithinRel(skewed.gradient_error, 2 * sketch_error));
  CHECK_FALSE(diagnose({patient.run("bf16-mixed")}).bias);
}

TEST_CASE("updates that are made up later are no fault") {
  const Patient patient(ModelType::llama, Seed{16});
  for (const char* rule : {"stochastic", "kahan"}) {
    TrainRequest run = patient.run(fmt::format("bf16-true,update={}", rule));
    run.settings.lr = 1e-5;
    CHECK(diagnose({run}).healthy);
  }
}

TEST_CASE("scores that only eager PyTorch would overflow on are reported") {
  Patient patient(ModelType::gpt2, Seed{17});
  patient.scale(patient.attention(2) + ".c_attn.weight",
                [](int64_t row, int64_t) { return row < 2 * Patient::width ? 400 : 1; });
  const Diagnosis found = diagnose({patient.run("fp16-mixed")});
  CHECK_FALSE(found.first_nonfinite);
  REQUIRE(found.pytorch.size() == 2);
  CHECK(std::tie(found.pytorch[0].verdict, found.pytorch[0].module) ==
        std::tuple("overflows", patient.attention(2)));
  CHECK(found.pytorch[1].verdict == "fine");
  const NonFinite bad = first_bad_value(patient.run("fp16-mixed,scores=fp16"));
  CHECK(bad.role == "scores");
  CHECK_THAT(bad.magnitude.value(), WithinRel(found.pytorch[0].largest, 100 * unit_roundoff(fp16)));
  CHECK(diagnose({patient.run("fp32")}).pytorch.empty());
}

TEST_CASE("a NaN in the model's file is blamed on no format") {
  Patient patient(ModelType::llama, Seed{18});
  const TrainRequest run = patient.run("bf16-mixed");
  // `save_model` refuses a NaN, so it goes straight into the file.
  const fs::path file = patient.scratch / "model/model.safetensors";
  const uint64_t place = Safetensors(file).find(patient.mlp(1) + ".up_proj.weight")->offset;
  write_file(file, read_file(file).replace(place, sizeof(float), sizeof(float), '\xff'));
  const Diagnosis found = diagnose({run});
  CHECK_THAT(found.finding, Contains("up_proj.weight holds a NaN"));
  CHECK_FALSE(found.fix);
  CHECK_FALSE(found.healthy);
}

}  // namespace guardbit::testing
