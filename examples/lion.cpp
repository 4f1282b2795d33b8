// Trains the mixture of experts in moe.h with the rule in lion.h, or with no folder diagnoses it.
//
//     build/examples/lion bf16-mixed,moments=int8 runs/lion

#include "lion.h"

#include "moe.h"

using namespace guardbit;

int main(int argc, char** argv) try {
  const TrainRequest run{.settings = {.batch = 3,
                                      .steps = 20,
                                      .lr = 0.003,
                                      .own_rule = lion(),
                                      .weight_decay = 0.1,
                                      .precision = argc > 1 ? argv[1] : "fp32,moments=int8"},
                         .out = argc > 2 ? argv[2] : "",
                         .open = moe::workload};
  if (run.out.empty()) {
    const Diagnosis found = diagnose({.run = run});
    fmt::print("{}", found.text());
    return found.fix ? 0 : 1;
  }
  const Progress progress = train_observed(run).progress;
  fmt::print("loss {:.4f} -> {:.4f}\n", progress.first_loss.value_or(NAN),
             progress.loss.value_or(NAN));
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
