// What a step of a real model asks of a GPU. The simulated one counts it, and computes nothing.

#include <fmt/format.h>

#include <catch2/catch.hpp>

#include "io/files.h"
#include "models/lora.h"
#include "ops/cuda/backend.h"
#include "tests/cuda/simulator.h"
#include "train/language/token_batch.h"
#include "train/step.h"

using namespace guardbit;

namespace {

constexpr std::string_view qwen = R"({"model_type": "qwen2", "vocab_size": 151936,
    "hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24,
    "num_attention_heads": 14, "num_key_value_heads": 2, "tie_word_embeddings": true})";

struct Counting {
  Counting() { simulator::options().only_counts = true; }
  ~Counting() { simulator::options().only_counts = false; }
  Counting(const Counting&) = delete;
  Counting& operator=(const Counting&) = delete;
};

std::map<std::string, simulator::Tally> step_of(const std::string& precision, int64_t rank) {
  Device& gpu = *guardbit_open_cuda(0);
  gpu.synchronize();
  const Counting counting;
  const Recipe recipe(precision);
  Transformer model(parse_config(qwen, "config"), Seed{1});
  if (rank > 0) add_lora(model, {.rank = rank, .alpha = 2.0 * double(rank)}, Seed{2});
  for (Parameter* p : model.parameters())
    p->source = [&](int64_t begin, int64_t end) { return Tensor::empty({end - begin}, fp32, gpu); };
  Shards shards(model, sharding_plan(model), recipe, gpu);
  for (const Parameter* p : model.parameters()) {
    simulator::count_as_array(p->value.data(), p->value.bytes());
    if (p->master) simulator::count_as_array(p->master.data(), p->master.bytes());
  }
  Optimizer optimizer(model, {}, LossScaler(recipe.loss_scaling()));

  constexpr int32_t rows = 16, length = 1024;
  const std::vector<int32_t> ids(size_t{rows} * length);
  const TokenBatch batch{ids, ids, std::vector(rows, length)};
  for (int step = 0; step < 2; ++step) {
    for (auto& [name, tally] : simulator::tallies()) tally = {};
    train_step(recipe, shards, optimizer, std::array{batch.on(model)}, {});
  }
  return simulator::tallies();
}

simulator::Tally total(const std::map<std::string, simulator::Tally>& all, std::string_view part) {
  simulator::Tally sum;
  for (const auto& [name, tally] : all) {
    if (name.find(part) == name.npos) continue;
    sum.launches += tally.launches;
    sum.bytes += tally.bytes;
  }
  return sum;
}

}  // namespace

// It runs alone: after other work, an upload may straddle two staging buffers and take two copies.
TEST_CASE("the manual has each recipe's launches and bytes", "[.traffic]") {
  const std::string manual = read_file(GUARDBIT_CUDA_MANUAL);
  for (const auto& [precision, rank] :
       {std::pair{"bf16-mixed", 0}, {"bf16-mixed", 16}, {"fp8", 0}, {"mxfp8", 0}, {"nvfp4", 0}}) {
    const auto step = step_of(precision, rank);
    const simulator::Tally all = total(step, ""), products = total(step, "cuBLASLt");
    const std::string row =
        fmt::format("| `{}`{} | {} | {} | {:.0f} | {:.0f} |", precision,
                    rank > 0 ? ", LoRA 16" : "", all.launches, products.launches,
                    double(all.bytes) / 1e9, double(all.bytes - products.bytes) / 1e9);
    std::string parts;
    for (const auto& [name, tally] : step) {
      if (tally.launches > 0)
        parts +=
            fmt::format("{:6} {:6.1f} GB {}\n", tally.launches, double(tally.bytes) / 1e9, name);
    }
    INFO(row << '\n' << parts);
    CHECK(manual.find(row) != manual.npos);
  }
}

TEST_CASE("fp8 takes under twice bf16's launches, and no pass follows its products") {
  const auto fp8 = step_of(GENERATE("fp8", "fp8-delayed"), 0), bf16 = step_of("bf16-mixed", 0);
  CHECK(total(fp8, "").launches < 2 * total(bf16, "").launches);
  CHECK(total(fp8, "cuBLASLt in fp8").launches == 3 * 7 * 24);
  CHECK(total(fp8, "finish_sums").launches == 0);
}

TEST_CASE("block-scaled formats multiply on tensor cores") {
  const auto step = step_of(GENERATE("mxfp8", "mxfp4", "nvfp4"), 0);
  CHECK(total(step, "cuBLASLt in fp32").launches == 0);
  CHECK(total(step, "cuBLASLt in bf16").launches >= 3 * 7 * 24);
}

TEST_CASE("a GPU runs no norm or activation a second time") {
  const auto step = step_of("bf16-mixed", 0);
  CHECK(total(step, "normalise<").launches == 2 * 24 + 1);
  // Two residual sums and one SwiGLU a block. Then the loss, and the head's two gradients.
  CHECK(total(step, "map_values").launches <= 3 * 24 + 3);
}
