// Twenty faults of each kind in each family. `diagnose` must name the place, and `train` itself,
// not the diagnosis, is the judge of whether the fault was there and the fix cured it, on text that
// the diagnosis never saw.

#include <algorithm>
#include <catch2/catch.hpp>

#include "tests/lab/planted.h"

namespace guardbit::testing {
namespace {

#ifdef __SANITIZE_ADDRESS__
constexpr int faults = 1, required = 1;  // The same code runs, at a tenth of the speed.
#else
constexpr int faults = 20, required = 19;
#endif

class Dice {
 public:
  explicit Dice(Seed seed) : seed_(seed) {}
  int below(int count) { return int(seed_.bits(rolls_++) % count); }
  /// Evenly in the logarithm.
  double between(double low, double high) {
    return low * std::pow(high / low, seed_.uniform(rolls_++));
  }

 private:
  Seed seed_;
  uint64_t rolls_ = 0;
};

struct Fault {
  TrainRequest run;
  std::string site;
  /// Whether it is trained first, and then diagnosed from its folder.
  bool is_trained = false;
};

using Plant = Fault (*)(Patient&, Dice&);
/// What `train` gives under fp64. The first judge to need it fills it in.
using Truth = std::vector<std::vector<double>>;
/// Whether training shows no fault under a recipe.
using Judge = bool (*)(const Patient&, const TrainRequest&, double tolerance, Truth&);

TrainRequest under(TrainRequest run, const std::string& recipe) {
  run.settings.precision = recipe;
  return run;
}

// With this many rows of 16 letters, which differ for each count.
TrainRequest on_rows(TrainRequest run, const Patient& patient, int rows) {
  const std::string name = fmt::format("{}.txt", rows);
  run.settings.data = {patient.scratch.write(name, patient.letters(16 * rows + 1))};
  return run;
}

Diagnosis diagnose_run(const TrainRequest& run) {
  try {
    train_observed(run);
  } catch (const Diverged& error) {
    UNSCOPED_INFO(error.what());
  }
  return diagnose({{.from = run.out}});
}

bool has_good_gradients(const Patient&, const TrainRequest& run, double tolerance, Truth& truth) {
  try {
    const auto found = gradients_in_training(run);
    if (truth.empty()) truth = gradients_in_training(under(run, "fp64"));
    size_t far_off = 0;
    for (size_t i = 0; i < truth.size(); ++i) {
      far_off += !(relative_error(found[i], truth[i]) <= std::max(0.25, 1.5 * tolerance));
    }
    return relative_error(end_to_end(found), end_to_end(truth)) <= tolerance &&
           2 * far_off < truth.size();
  } catch (const Diverged&) {
    return false;
  }
}

// It gets through a dozen new rows, and has good gradients on the batch that showed the overflow.
// Values this large make the odd batch inaccurate in fp16, wherever they are widened.
bool stays_finite(const Patient& patient, const TrainRequest& run, double tolerance, Truth& truth) {
  TrainRequest first = run;
  first.settings.data = patient.run(run.settings.precision).settings.data;
  if (!has_good_gradients(patient, first, tolerance, truth)) return false;
  const TrainRequest longer = on_rows(run, patient, 12);
  try {
    return train(longer).progress.skipped < *longer.settings.steps;
  } catch (const Diverged&) {
    return false;
  }
}

std::vector<double> movement(TrainRequest run) {
  run.settings.steps = 12;
  std::vector<double> moved;
  const auto probe = [&](const StepView& step) {
    std::vector<std::vector<double>> weights;
    if (step.step != 1 && step.step != *run.settings.steps) return StepProbe{};
    for (const Parameter* p : step.model.parameters())
      weights.push_back(p->master.to_vector<double>());
    const std::vector<double> now = end_to_end(weights);
    moved.resize(now.size());
    for (size_t i = 0; i < now.size(); ++i) moved[i] = now[i] - moved[i];
    return StepProbe{};
  };
  train(run, {.probe = probe});
  return moved;
}

// A gradient error of e flips the sign of about e / pi of Adam's first steps, which is an error of
// 2 sqrt(e / pi) in the movement: under a half for any healthy gradient.
bool moves_its_weights(const Patient&, const TrainRequest& run, double, Truth& truth) {
  if (truth.empty()) truth = {movement(under(run, "fp64"))};
  try {
    return relative_error(movement(run), truth[0]) < 0.5;
  } catch (const Diverged&) {
    return false;
  }
}

void check_faults(std::string_view kind, Plant plant, Judge is_well) {
  const ModelType family = GENERATE(ModelType::llama, ModelType::gpt2);
  int right = 0;
  std::string misses;
  for (int i = 0; i < faults; ++i) {
    const Seed seed = Seed{uint64_t(family)}.with(kind).with(i);
    Patient patient(family, seed);
    Dice dice(seed.with("dice"));
    const Fault fault = plant(patient, dice);
    const int rows = 4 * int(fault.run.settings.batch);
    TrainRequest seen = on_rows(fault.run, patient, rows);
    seen.settings.data.insert(seen.settings.data.begin(), fault.run.settings.data[0]);
    const TrainRequest unseen = on_rows(fault.run, patient, rows + 1);
    const Diagnosis found = fault.is_trained ? diagnose_run(seen) : diagnose({seen});
    INFO("fault " << i << " at " << fault.site << "\n" << found.text());
    Truth truth;
    CHECK_FALSE(is_well(patient, seen, found.tolerance, truth));
    truth.clear();
    const bool named = !found.sites.empty() && found.sites[0].name == fault.site;
    const bool cured = found.cure && found.cure->confirmed_on > 0 &&
                       is_well(patient, under(unseen, *found.fix), found.tolerance, truth);
    right += named && cured;
    if (!(named && cured))
      misses += fmt::format("{}, cured: {}\n{}\n", fault.site, cured, found.text());
  }
  INFO(misses);
  CHECK(right >= required);
}

Fault mlp_overflow(Patient& p, Dice& dice) {
  const std::string mlp = p.mlp(dice.below(Patient::layers));
  const std::string up = mlp + (p.gpt2 ? ".c_fc.weight" : ".up_proj.weight");
  const std::string down = mlp + (p.gpt2 ? ".c_proj.weight" : ".down_proj.weight");
  if (dice.below(2) == 0) {
    // The last layer's result overflows.
    p.scale(up, 1000);
    p.scale(down, dice.between(400, 2000));
  } else {
    // One hidden unit does, though what the block adds to the stream stays as it was.
    const int unit = dice.below(Patient::mlp_width);
    const double factor = dice.between(1e6, 4e6), first = p.gpt2 ? factor : std::sqrt(factor);
    p.scale(up, [&](int64_t row, int64_t) { return row == unit ? first : 1; });
    if (!p.gpt2) {
      p.scale(mlp + ".gate_proj.weight",
              [&](int64_t row, int64_t) { return row == unit ? first : 1; });
    }
    p.scale(down, [&](int64_t, int64_t column) { return column == unit ? 1 / factor : 1; });
  }
  return {p.run("fp16-mixed"), mlp};
}

Fault score_overflow(Patient& p, Dice& dice) {
  const std::string attention = p.attention(dice.below(Patient::layers));
  const double factor = dice.between(250, 1000);
  if (p.gpt2) {
    p.scale(attention + ".c_attn.weight",
            [&](int64_t row, int64_t) { return row < 2 * Patient::width ? factor : 1; });
  } else {
    for (const char* part : {".q_proj.weight", ".k_proj.weight"}) p.scale(attention + part, factor);
  }
  return {p.run("fp16-mixed,scores=fp16"), attention};
}

// A norm makes one channel huge, and the layers that read it undo that, as in real models.
Fault outlier(Patient& p, Dice& dice) {
  const std::array operands{"int8", "int8/tensor", "e4m3/tensor", "mxfp8"};
  const int layer = dice.below(Patient::layers), channel = dice.below(Patient::width);
  const int format = dice.below(operands.size());
  const bool in_mlp = dice.below(2) == 0;
  // A floating format has the range for any outlier that is short of this.
  const double factor = format < 2 ? dice.between(1e3, 1e4) : dice.between(3e6, 3e7);
  const std::string site = in_mlp ? p.mlp(layer) : p.attention(layer);
  const char* norm = p.gpt2 ? (in_mlp ? "ln_2" : "ln_1")
                            : (in_mlp ? "post_attention_layernorm" : "input_layernorm");
  using Names = std::vector<std::string>;
  const Names readers = p.gpt2   ? Names{in_mlp ? "c_fc" : "c_attn"}
                        : in_mlp ? Names{"gate_proj", "up_proj"}
                                 : Names{"q_proj", "k_proj", "v_proj"};
  p.scale(fmt::format("{}.{}.weight", p.block(layer), norm),
          [&](int64_t, int64_t column) { return column == channel ? factor : 1; });
  for (const std::string& reader : readers) {
    p.scale(fmt::format("{}.{}.weight", site, reader),
            [&](int64_t, int64_t column) { return column == channel ? 1 / factor : 1; });
  }
  return {p.run(format == 3 ? "mxfp8" : fmt::format("bf16-mixed,matmul={}", operands[format])),
          site};
}

Fault underflow(Patient& p, Dice& dice) {
  if (dice.below(2) == 0) {
    return {p.run(fmt::format("fp16-mixed,scale={}", std::ldexp(1.0, -15 - dice.below(8)))),
            "scale"};
  }
  // The final norm's own gradient stays large, and hides the others from the norm of the whole.
  p.scale(p.gpt2 ? "transformer.ln_f.weight" : "model.norm.weight",
          std::ldexp(1.0, -17 - dice.below(3)));
  return {p.run("fp16-mixed,scale=none"), "scale"};
}

Fault erased_updates(Patient& p, Dice& dice) {
  const std::array recipes{"bf16-true", "bf16-mixed,weights=bf16",
                           "fp16-mixed,weights=fp16,scale=256"};
  const int choice = dice.below(recipes.size());
  TrainRequest run = p.run(recipes[choice]);
  run.settings.lr = choice < 2 ? dice.between(1e-6, 3e-5) : dice.between(2e-7, 4e-6);
  return {run, "weights"};
}

Fault narrow_moments(Patient& p, Dice& dice) {
  const std::array recipes{"fp16-true", "fp16-mixed,moments=fp16,scale=256",
                           "bf16-mixed,moments.second=fp16", "fp32,moments.second=e5m2"};
  TrainRequest run = p.run(recipes[dice.below(recipes.size())]);
  run.settings.lr = dice.between(1e-3, 4e-3);
  return {run, "moments", true};
}

// The other role is narrow too, but far less so.
Fault narrow_reduction(Patient& p, Dice& dice, const std::string& role, const std::string& other) {
  const std::array formats{"bf16", "e8m4", "e8m2"};
  TrainRequest run =
      p.run(fmt::format("fp32,{}={},{}={}", role, formats[dice.below(formats.size())], other,
                        dice.below(2) == 0 ? "fp32" : "e8m12"));
  run.settings.batch = 4;
  run.settings.micro_batch = 1;
  run.settings.steps = 1;
  return {run, role, true};
}

}  // namespace

TEST_CASE("moments that ruin a run are named from its folder, and cured") {
  check_faults("moments", narrow_moments, moves_its_weights);
}

TEST_CASE("narrow grads are told from a narrow reduce, from a run's folder, and cured") {
  check_faults(
      "grads", [](Patient& p, Dice& dice) { return narrow_reduction(p, dice, "grads", "reduce"); },
      has_good_gradients);
}

TEST_CASE("a narrow reduce is told from narrow grads, from a run's folder, and cured") {
  check_faults(
      "reduce", [](Patient& p, Dice& dice) { return narrow_reduction(p, dice, "reduce", "grads"); },
      has_good_gradients);
}

TEST_CASE("an error that is spread evenly is blamed on no module, with or without other batches") {
  const int rows = GENERATE(2, 8);
  const std::array recipes{"fp8", "mxfp8", "bf16-mixed", "bf16-mixed,matmul=int8", "fp16-mixed"};
  int blamed = 0;
  std::string mistakes;
  for (int i = 0; i < faults; ++i) {
    const Patient patient(i % 2 == 0 ? ModelType::llama : ModelType::gpt2, Seed{3}.with(i));
    const TrainRequest run = on_rows(patient.run(recipes[i % recipes.size()]), patient, rows);
    const double error = diagnose({.run = run, .batches = 1}).gradient_error;
    const Diagnosis found = diagnose({.run = run, .tolerance = 0.98 * error});
    REQUIRE(found.fix);
    const auto is_module = [](const Site& site) { return !site.module.empty(); };
    if (std::any_of(found.sites.begin(), found.sites.end(), is_module)) {
      ++blamed;
      mistakes += found.text();
      continue;
    }
    INFO(found.text());
    CHECK(found.sites.at(0).role == found.roles.at(0).role);
    CHECK(found.luck > 0);
  }
  INFO(mistakes);
  CHECK(blamed <= faults - required);
}

TEST_CASE("an overflow in an MLP is named by its module, and cured") {
  check_faults("mlp", mlp_overflow, stays_finite);
}

TEST_CASE("an overflow of fp16 scores is named by its module, and cured") {
  check_faults("scores", score_overflow, stays_finite);
}

TEST_CASE("an outlier under 8-bit operands is named by its module, and cured") {
  check_faults("outlier", outlier, has_good_gradients);
}

TEST_CASE("gradient underflow is named by its role, and cured") {
  check_faults("underflow", underflow, has_good_gradients);
}

TEST_CASE("erased updates are named by their role, and cured") {
  check_faults("erased", erased_updates, moves_its_weights);
}

TEST_CASE("healthy runs raise no alarm") {
  const ModelType family = GENERATE(ModelType::llama, ModelType::gpt2);
  std::vector<std::string> recipes = Recipe::presets();
  std::erase(recipes, "fp16-true");  // Its moments do underflow.
  recipes.insert(recipes.end(), {"fp16-mixed,scores=fp16", "bf16-mixed,matmul=int8",
                                 "bf16-mixed,matmul=int8/tensor", "bf16-mixed,matmul=e4m3/tensor"});
  for (const std::string& recipe : recipes) {
    for (const int64_t lora_rank : {0, 4}) {
      // A quantised base cannot be trained, and the sanitizers need only one of the two.
      if (lora_rank == 0 && (faults == 1 || is_scaled(Recipe(recipe).at("", Reach::always).frozen)))
        continue;
      const Patient patient(family, Seed{uint64_t(lora_rank)}.with(recipe));
      TrainRequest run = patient.run(recipe);
      run.settings.lr = 3e-3;
      run.settings.lora_rank = lora_rank;
      const Diagnosis found = diagnose({run});
      INFO(found.text());
      CHECK(found.healthy);
      CHECK(found.sites.empty());
      CHECK(found.fix == recipe);
      CHECK_FALSE(found.first_nonfinite);
    }
  }
}

}  // namespace guardbit::testing
