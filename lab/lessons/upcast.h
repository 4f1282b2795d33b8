#pragma once

#include "lab/lessons/classroom.h"

namespace guardbit::lesson {

inline constexpr Lesson::Flag upcast_flags[] = {
    {"ranks", 2, {2, 8}, "How many ranks share the model"},
    {"lr", 1e-4, {1e-9, 0.1}, "The learning rate"},
    {"steps", 40, {2, 2000}, "Training steps"},
};

inline void upcast(Board& board) {
  const int steps = board.count("steps"), ranks = board.count("ranks");
  const Numbers checkpoint = pretrained(bf16);
  board.paragraph(fmt::format(
      "Most checkpoints are saved in bf16. FSDP cuts each tensor into a shard for each rank, and "
      "the optimizer updates those shards. Some trainers first upcast them to fp32, and others "
      "leave them as they were loaded, so the same script can learn under one and crawl under "
      "another. Here a bf16 checkpoint is tuned both ways, for {} steps on {} ranks.",
      steps, ranks));
  board.table(
      "shards",
      {{"loss"}, {"never moved", "{:.1f}%"}, {"held", "{:.0f} kB"}, {"received", "{:.0f} kB"}});
  const std::pair<const char*, const char*> runs[] = {
      {"bf16, as loaded", "bf16-mixed,weights=bf16"}, {"upcast to fp32", "bf16-mixed"}};
  Picture losses = losses_by_step("Tuning a bf16 checkpoint under FSDP");
  for (const auto& run : runs) {
    const auto setup = [&](const Mesh& mesh) {
      return Setup{run.second, board.number("lr"), Topic::sailors, checkpoint, {}, mesh};
    };
    const int64_t before = Group::bytes_received();
    on_ranks({.fsdp = ranks}, [&](const Mesh& mesh) { Student(setup(mesh)).step(); });
    const double received = double(Group::bytes_received() - before) / ranks;

    Numbers row;
    on_ranks({.fsdp = ranks}, [&](const Mesh& mesh) {
      Student student(setup(mesh));
      student.train(steps, losses, run.first);
      double held = 0;
      for (const Parameter* p : student.model.parameters()) {
        held += double(p->master.bytes() + (p->value_shard ? p->value_shard.bytes() : 0));
      }
      const Numbers found{student.held_out_loss(), share_equal(student.weights(), checkpoint),
                          held / 1000, received / 1000};
      if (mesh.leads()) row = found;
    });
    board.row(run.first, row);
  }
  board.draw(losses);
  board.paragraph(
      "Upcasting adds no information: the new bits are all zero. It adds room, in which updates "
      "too small for bf16 can build up. Without it, most weights end exactly where they began, "
      "while the few small ones that can still move make the loss fall just enough to look well.");
  board.paragraph(
      "The price is in \"held\", the bytes of weights on one rank, and it shrinks as ranks are "
      "added. A rank receives no more in a step, because the shards are rounded to bf16 before "
      "they are gathered. Guardbit upcasts only what is trained, so a frozen base under LoRA "
      "costs nothing more, and the checkpoint's dtype decides nothing.");
  board.try_next("see what each rank would hold. Then add ,weights=bf16 to the recipe.",
                 "plan --model tiny --fsdp 2 --precision bf16-mixed");
  board.ask("With --ranks 4, which columns change, and which do not?",
            "From which --lr on does it hardly matter whether the shards are upcast?");
}

}  // namespace guardbit::lesson
