#pragma once

#include "lab/lessons/classroom.h"

namespace guardbit::lesson {

// The mistake: each rank rounds its part of a sum to fp16 before it sends it.
struct Halves : Group {
  explicit Halves(const Group& ranks) : Group(ranks) {}

  Tensor sum(const Tensor& part, const Format& result) const override {
    return Group::sum(part.to(fp16).to(fp32), result);
  }
};

inline void fsdp_tp(Board& board) {
  board.paragraph(
      "Tensor parallelism cuts a dot product in two. Each rank adds up its half, and the halves "
      "are added across ranks. If they travel in fp16, each is rounded on its own, and may "
      "overflow though their sum would not. Take (300, 300) . (250, -249):");
  const Tensor x = Tensor::from({300, 300}, {1, 2}, fp16);
  const Tensor w = Tensor::from({250, -249}, {2, 1}, fp16);
  Numbers results{matmul(x, w).item<double>()};
  on_ranks({.tp = 2}, [&](const Mesh& mesh) {
    const int r = mesh.tensor.rank();
    const Tensor half = matmul(x.sliced(1, r, r + 1).to(fp32), w.sliced(0, r, r + 1).to(fp32));
    for (const Tensor& all : {Halves(mesh.tensor).sum(half, fp16), mesh.tensor.sum(half, fp16)}) {
      if (mesh.leads()) results.push_back(all.item<double>());
    }
  });
  board.table("", {{"one rank", "{:g}"}, {"fp16 halves", "{:g}"}, {"fp32 halves", "{:g}"}});
  board.row("dot product", results);

  constexpr int steps = 20;
  board.paragraph(fmt::format(
      "Short of overflow, it is still a rounding that one rank never makes. Here is a small model "
      "under fp16-mixed on each mesh, --fsdp by --tp. The table has the share of its last hidden "
      "states that differ from one rank's before training, and its loss after {} steps.",
      steps));
  const Numbers one_rank = Student({.recipe = "fp16-mixed"}).features();
  board.table("mesh", {{"states that differ", "{:.1f}%"}, {"held-out loss", "{:.7f}"}});
  enum class Way { fp16_halves, fp32_halves, relay };
  const auto run = [&](std::string_view name, MeshShape shape, Way way) {
    Numbers row;
    on_ranks(shape, [&](const Mesh& mesh) {
      Student student({.recipe = "fp16-mixed", .mesh = mesh});
      const Halves narrow(mesh.tensor);
      for (Module* module : student.model.modules()) {
        auto* layer = dynamic_cast<Linear*>(module);
        if (layer == nullptr) continue;
        layer->split.keeps_order = way == Way::relay;
        if (way == Way::fp16_halves) layer->split.features.peers = &narrow;
      }
      const double differ = 1 - share_equal(student.features(), one_rank);
      const double loss = student.train(steps).held_out_loss();
      if (mesh.leads()) row = {differ, loss};
    });
    board.row(name, row);
  };
  run("1x1", {1, 1}, Way::relay);
  run("2x1", {2, 1}, Way::relay);
  run("2x2, fp16 halves", {2, 2}, Way::fp16_halves);
  run("2x2, fp32 halves", {2, 2}, Way::fp32_halves);
  run("2x2, relayed", {2, 2}, Way::relay);

  board.paragraph(
      "FSDP only moves tensors about, so it need change no bit. Adding up halves changes the order "
      "of a sum. With fp32 halves, that shows only where a sum lies very near a tie between two "
      "fp16 numbers, and in what is computed from those. Training then makes the difference grow.");
  board.paragraph(
      "Guardbit relays the sum instead: the second rank goes on from the first one's running "
      "total, in fp32. The terms are added in one rank's order, so every mesh has the same bits.");
  board.try_next("train on four real processes. Any text file will do as --data.",
                 "train --model tiny --data README.md --steps 10 --micro-batch 4 "
                 "--precision fp16-mixed --fsdp 2 --tp 2");
}

}  // namespace guardbit::lesson
