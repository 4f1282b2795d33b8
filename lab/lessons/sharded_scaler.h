#pragma once

#include "lab/lessons/classroom.h"

namespace guardbit::lesson {

// The mistake: this rank looks for an overflow in its own shard of the gradient, and nowhere else.
inline Update step_alone(Student& student) {
  student.backward(student.next_batches(), student.optimizer.scaler.scale);
  return student.optimizer.step(/*losses=*/Tensor::zeros({1}, fp64));
}

inline void sharded_scaler(Board& board) {
  constexpr int steps = 30;
  const Numbers start = pretrained(fp32);
  const auto make = [&](const Mesh& mesh) {
    auto student = std::make_unique<Student>(
        Setup{"fp16-mixed,reduce=fp16", /*lr=*/1e-3, Topic::sailors, start, {}, mesh});
    student->optimizer.scaler.growth_interval = 3;  // In place of 2000, to save time.
    return student;
  };
  const Numbers one_rank = make({})->train(steps).weights();

  board.paragraph(fmt::format(
      "A dynamic loss scale keeps doubling until a gradient overflows. Under FSDP, each rank ends "
      "a step with its own shard of the gradient. If gradients travel in fp16, the largest "
      "overflows on the way, and only the rank that owns it sees an infinity. Here are {} steps on "
      "two ranks, first with a scaler on each that minds its own shard, and then with the ranks "
      "deciding together.",
      steps));
  board.table(
      "scalers",
      {{"skipped", "{:.0f}"}, {"scales differ", "{:.0f} steps"}, {"weights off by", "{:.1f}%"}});
  for (const bool together : {false, true}) {
    std::vector<Numbers> rows(2);
    on_ranks({.fsdp = 2}, [&](const Mesh& mesh) {
      const auto student = make(mesh);
      double skipped = 0, differ = 0;
      for (int i = 0; i < steps; ++i) {
        const Update update = together ? student->step().update : step_alone(*student);
        const Numbers scales = mesh.world.gather({update.loss_scale});
        skipped += update.skipped;
        differ += scales[0] != scales[1];
      }
      const double off = relative_error(student->weights(), one_rank);
      rows[mesh.world.rank()] = {skipped, differ, off / relative_error(start, one_rank)};
    });
    for (int rank = 0; rank < 2; ++rank) {
      board.row(fmt::format("{}, rank {}", together ? "together" : "each alone", rank), rows[rank]);
    }
  }
  board.paragraph(
      "The last column is the distance from the same run on one rank, as a share of how far that "
      "run moved. When one rank skips and halves its scale while the other steps, half of the "
      "model is a step behind. Worse, the two now scale their losses differently. Their gradients "
      "are added as if they had one scale, so one rank's data counts for more than the other's, "
      "and each divides the sum by a number that is wrong. No loss is ever NaN.");
  board.paragraph(
      "The cure is one more number in a collective. Guardbit adds up the gradient's squared norm "
      "over all ranks, which clipping needs anyway. An infinity on any rank makes it infinite on "
      "all, so they skip together, and the run is the one-rank run, bit for bit.");
  board.try_next("note the fingerprint, and run it again without --fsdp. Any text file will do.",
                 "train --model tiny --data README.md --steps 10 --micro-batch 4 "
                 "--precision fp16-mixed,reduce=fp16 --fsdp 2");
}

}  // namespace guardbit::lesson
