// Runs on four ranks, which each rank then replays alone.

#include "train/replay.h"

#include <catch2/catch.hpp>

#include "tests/dist/ranks.h"
#include "tests/support/models.h"
#include "tests/support/scratch.h"

using namespace guardbit;
using namespace guardbit::testing;

namespace {

struct Flip {
  int64_t step = 0;
  int rank = 0;
  std::string tensor;
};

// Flips the lowest bit of one element, after the gradients have been summed.
StepProbe flipping(const Flip& flip, const StepView& step) {
  if (step.step != flip.step || world().rank() != flip.rank) return {};
  const std::vector<Parameter*> all = step.model.parameters();
  const Parameter* p = *std::ranges::find(all, flip.tensor, &Parameter::name);
  return {.before_update = [p] {
    REQUIRE(p->gradient.count() > 0);
    static_cast<uint32_t*>(p->gradient.data())[p->gradient.count() / 2] ^= 1;
  }};
}

Replay replayed(const Flip& flip) {
  const Scratch own;
  own.write("config.json", small_config(ModelType::llama));
  own.write("text.txt", "the quick brown fox jumps over the lazy dog, and then over it again");
  const fs::path folder = world().gather_text(own.path())[0];
  const TrainRequest request{.settings = {.model = folder / "config.json",
                                          .data = {folder / "text.txt"},
                                          .seq_len = 8,
                                          .batch = 4,
                                          .micro_batch = 1,
                                          .steps = 5,
                                          .fsdp = 2,
                                          .tp = 2,
                                          .save_every = 2,
                                          .keep = 0},
                             .out = folder / "run"};
  train(request, {.probe = [&](const StepView& step) { return flipping(flip, step); }},
        {mesh(2, 2)});
  Replay found = replay({.run = {.out = request.out}, .step = 4}, {});
  world().barrier();
  return found;
}

}  // namespace

TEST_CASE("one rank confirms the steps of a 2x2 run") {
  const Replay found = replayed({});
  CHECK(found.text() == "Steps 3 to 4 match the record bit for bit.");
}

TEST_CASE("replay finds one bit that was flipped in one rank's gradient") {
  // Each half of a split tensor, and each copy of a whole one.
  const Flip flip = GENERATE(Flip{3, 0, "model.layers.0.self_attn.o_proj.weight"},
                             Flip{4, 3, "model.layers.1.mlp.up_proj.weight"},
                             Flip{4, 0, "model.layers.0.input_layernorm.weight"},
                             Flip{3, 1, "model.layers.1.input_layernorm.weight"});
  const Replay found = replayed(flip);
  REQUIRE(found.difference);
  CHECK(found.last_step == flip.step);
  CHECK(found.difference->what == "gradient");
  CHECK(found.difference->tensor == flip.tensor);
  CHECK(found.difference->tensors == 1);
}
