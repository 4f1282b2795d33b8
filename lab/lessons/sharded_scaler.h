#pragma once

#include "engine/parallel.h"
#include "lab/lessons/classroom.h"

namespace guardbit::lesson {

// The mistake: this rank looks for an overflow in its own shard of the gradient, and nowhere else.
inline Update step_alone(Student& student) {
  student.backward(student.next_batches(), student.optimizer.scaler.scale);
  return student.optimizer.step(/*losses=*/Tensor::zeros({1}, fp64));
}

inline constexpr Lesson::Flag sharded_scaler_flags[] = {
    {"growth-interval", 3, {1, 2000}, "The scale doubles after this many good steps"},
    {"lr", 1e-3, {1e-9, 0.1}, "The learning rate"},
    {"steps", 120, {2, 2000}, "Training steps"},
};

inline void sharded_scaler(Board& board) {
  const int steps = board.count("steps");
  const Numbers start = pretrained(fp32);
  const auto make = [&](const Mesh& mesh) {
    auto student = std::make_unique<Student>(
        Setup{"fp16-mixed,reduce=fp16", board.number("lr"), Topic::sailors, start, {}, mesh});
    student->optimizer.scaler.growth_interval = board.count("growth-interval");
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
  board.table("scalers", {{"skipped", "{:.0f}"}, {"loss"}, {"weights off by", "{:.1f}%"}});
  Picture scales{"The loss scales", {"step"}, {"loss scale", 2}};
  Picture losses = losses_by_step("The loss");
  for (const bool together : {false, true}) {
    std::vector<Numbers> rows(2);
    on_ranks({.fsdp = 2}, [&](const Mesh& mesh) {
      const auto student = make(mesh);
      double skipped = 0, loss = 0;
      for (int i = 1; i <= steps; ++i) {
        const Update update = together ? student->step().update : step_alone(*student);
        skipped += update.skipped;
        const Numbers both = mesh.world.gather({update.loss_scale});
        const bool is_measured = i % ceil_div(steps, 10) == 0 || i == 1 || i == steps;
        if (is_measured) loss = student->held_out_loss();
        if (!mesh.leads()) continue;
        if (is_measured) losses.add(together ? "together" : "each alone", i, loss);
        scales.add(together ? "together" : "rank 0 alone", i, both[0]);
        if (!together) scales.add("rank 1 alone", i, both[1]);
      }
      const double off = relative_error(student->weights(), one_rank);
      rows[mesh.world.rank()] = {skipped, loss, off / relative_error(start, one_rank)};
    });
    for (int rank = 0; rank < 2; ++rank) {
      board.row(fmt::format("{}, rank {}", together ? "together" : "each alone", rank), rows[rank]);
    }
  }
  board.draw(scales);
  board.draw(losses);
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
  board.try_next("note the fingerprint, and run it again without --fsdp.",
                 "train --model tiny --data samples/text.txt --steps 10 --micro-batch 4 "
                 "--precision fp16-mixed,reduce=fp16 --fsdp 2");
  board.ask("With --growth-interval 10, at which step do the two scales part?",
            "The usual interval is 2000. Would a test of 100 steps find this fault?");
}

}  // namespace guardbit::lesson
