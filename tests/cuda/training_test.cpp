// Whole training steps on the simulated GPU.

#include <catch2/catch.hpp>

#include "models/lora.h"
#include "ops/cuda/backend.h"
#include "tests/cuda/simulator.h"
#include "train/language/token_batch.h"
#include "train/run/step_hashes.h"

using namespace guardbit;

namespace {

using Losses = std::vector<double>;

class Training {
 public:
  Training(std::string_view precision, int64_t lora_rank, Device& device,
           const OptimizerRule& rule = adamw())
      : recipe_(precision), model_(parse_config(config, "config"), Seed{1}) {
    if (lora_rank > 0) add_lora(model_, {.rank = lora_rank, .alpha = 2.0 * lora_rank}, Seed{2});
    shards_.emplace(model_, sharding_plan(model_), recipe_, device);
    // The default eps is zero in fp16, and fp16-true would end at its first step.
    optimizer_.emplace(
        model_, OptimizerOptions{.schedule = {.peak = 3e-3}, .eps = 1e-3, .clip = 1, .rule = rule},
        LossScaler(recipe_.loss_scaling()));
  }

  double step() { return record().loss; }

  StepRecord record() {
    const Seed seed = Seed{3}.with(steps_++);
    TokenBatch batch{.lengths = {9, 4}};
    for (int i = 0; i < 13; ++i) {
      batch.inputs.push_back(int32_t(seed.bits(i) % 37));
      batch.targets.push_back(i == 2 ? -1 : (batch.inputs.back() + 1) % 37);
    }
    return train_step(recipe_, *shards_, *optimizer_, std::array{batch.on(model_)}, seed);
  }

  Losses run() {
    Losses losses(12);
    for (double& loss : losses) loss = step();
    return losses;
  }

 private:
  static constexpr std::string_view config = R"({"model_type": "qwen2", "vocab_size": 37,
      "hidden_size": 16, "intermediate_size": 48, "num_hidden_layers": 1, "head_dim": 64,
      "num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.2,
      "tie_word_embeddings": true})";

  Recipe recipe_;
  Transformer model_;
  std::optional<Shards> shards_;
  std::optional<Optimizer> optimizer_;
  uint64_t steps_ = 0;
};

double distance(const Losses& a, const Losses& b) {
  double squares = 0;
  for (size_t i = 0; i < a.size(); ++i) squares += (a[i] - b[i]) * (a[i] - b[i]);
  return std::sqrt(squares / double(a.size()));
}

}  // namespace

TEST_CASE("the GPU trains at most 4 times as far from fp64 as the CPU does, in every preset") {
  const std::string preset = GENERATE(from_range(Recipe::presets()),
                                      "bf16-true,update=kahan,moments=e4m3/block256/stochastic",
                                      "bf16-true,update=stochastic,grads=bf16/stochastic");
  const int64_t rank =
      preset.ends_with("int8") || preset == "nf4" || preset == "w4a8" || preset == "fp16-mixed" ? 2
                                                                                                : 0;
  CAPTURE(preset);
  const Losses exact = Training("fp64", rank, cpu()).run();
  const double allowed =
      preset == "fp64" ? 1e-10 : 4 * distance(Training(preset, rank, cpu()).run(), exact);
  CHECK(distance(Training(preset, rank, *guardbit_open_cuda(0)).run(), exact) <= allowed);
}

TEST_CASE("the exact GPU has the CPU's loss, weights and gradients at each step, in every preset") {
  const std::string preset =
      GENERATE(from_range(Recipe::presets()), "bf16-true,update=stochastic,scores=bf16/stochastic",
               "bf16-mixed,attention=int8/smooth/stochastic,softmax=flash-shifted,matmul=int4/"
               "block16/mse/zeropoint/reuse");
  const int64_t rank =
      preset.ends_with("int8") || preset == "nf4" || preset == "w4a8" || preset == "fp16-mixed" ? 2
                                                                                                : 0;
  CAPTURE(preset);
  const auto hashes = [&](Device& device) {
    Training training(preset, rank, device);
    std::string lines;
    for (int i = 0; i < 3; ++i)
      lines += StepHashes::of(training.record(), {.micro_batch = 1, .steps = 3}, 1).line();
    return lines;
  };
  CHECK(hashes(guardbit_open_cuda(0)->exact()) == hashes(cpu()));
}

TEST_CASE("the exact GPU has the CPU's bits under Muon and SGD, with packed moments") {
  const OptimizerRule rule = GENERATE(muon(), sgd(0.9));
  CAPTURE(rule.name);
  const auto hashes = [&](Device& device) {
    Training training("bf16-mixed,moments=e4m3/block64/stochastic", 0, device, rule);
    std::string lines;
    for (int i = 0; i < 3; ++i)
      lines += StepHashes::of(training.record(), {.micro_batch = 1, .steps = 3}, 1).line();
    return lines;
  };
  CHECK(hashes(guardbit_open_cuda(0)->exact()) == hashes(cpu()));
}

TEST_CASE("under Muon the GPU is at most 4 times as far from fp64 as the CPU is") {
  const auto run = [](const char* preset, Device& device) {
    Training training(preset, 0, device, muon());
    return Losses{training.step(), training.step(), training.step()};
  };
  const Losses exact = run("fp64", cpu());
  CHECK(distance(run("bf16-mixed", *guardbit_open_cuda(0)), exact) <=
        4 * distance(run("bf16-mixed", cpu()), exact));
}

TEST_CASE("a step waits for the GPU once, and keeps no memory") {
  Training training(GENERATE("fp16-mixed", "fp8", "nvfp4"), GENERATE(0, 2), *guardbit_open_cuda(0));
  training.step();
  const int64_t waits = simulator::waits(), bytes = simulator::live_bytes();
  training.step();
  CHECK(simulator::waits() == waits + 1);
  CHECK(simulator::live_bytes() == bytes);
}

TEST_CASE("the order of the GPU's threads changes no bit of a run") {
  const auto run = [](bool reversed) {
    simulator::options().reversed = reversed;
    Training training("bf16-mixed", 0, *guardbit_open_cuda(0));
    return Losses{training.step(), training.step(), training.step()};
  };
  CHECK(run(false) == run(true));
}
