// Trains or diagnoses the mixture of experts in moe.h. A folder that holds a run is carried on.
//
//     build/examples/moe fp16-mixed runs/moe
//     mpirun -n 6 build/examples/moe fp16-mixed runs/sharded 3 2    (fsdp, then tp)
//     build/examples/moe fp32,blocks.1.mixture.experts.2:compute=e4m3

#include "moe.h"

using namespace guardbit;

int main(int argc, char** argv) try {
  const TrainRequest run{.settings = {.no_shuffle = true,
                                      .batch = 3,
                                      .steps = 20,
                                      .lr = 0.01,
                                      .precision = argc > 1 ? argv[1] : "fp16-mixed",
                                      .fsdp = argc > 3 ? std::stoi(argv[3]) : 1,
                                      .tp = argc > 4 ? std::stoi(argv[4]) : 1,
                                      .save_every = 10},
                         .given = {"fsdp", "tp"},
                         .out = argc > 2 ? argv[2] : "",
                         .resume = argc > 2 && std::filesystem::exists(argv[2]),
                         .open = moe::workload};
  if (run.out.empty()) {
    const Diagnosis found = diagnose({.run = run});
    fmt::print("{}", found.text());
    return found.fix ? 0 : 1;
  }
  const Summary summary = train_observed(run);
  fmt::print("loss {:.4f}, fingerprint {}\n", summary.progress.loss.value_or(NAN),
             summary.fingerprint);
  leave();
} catch (const std::exception& error) {
  abandon(1, error.what());  // Among ranks, this ends them all.
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
