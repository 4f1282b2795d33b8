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

// Makes each MLP's last unit a copy of its first, and has the two add and subtract `size` times
// their value. Under --tp 2 they lie on different ranks.
inline Numbers with_opposite_units(Numbers weights, double size) {
  Student layout({});
  double* w = weights.data();
  for (const Parameter* p : layout.model.parameters()) {
    const int64_t width = p->shape.back();
    if (p->name.ends_with("gate_proj.weight") || p->name.ends_with("up_proj.weight"))
      std::copy_n(w, width, w + p->count() - width);
    for (int64_t at = 0; p->name.ends_with("down_proj.weight") && at < p->count(); at += width)
      w[at] = size, w[at + width - 1] = -size;
    w += p->count();
  }
  return weights;
}

inline constexpr Lesson::Flag fsdp_tp_flags[] = {
    {"size", 8192, {32, 65504}, "The largest weights to give the pair"},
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

  board.paragraph(
      "Short of overflow, large halves that cancel still lose the small sum between them. To see "
      "that, take a small trained model, and give each MLP two equal units that push with opposite "
      "signs, one on each rank. In exact arithmetic they change nothing. Here is its held-out loss "
      "under fp16-mixed, with --fsdp 2 --tp 2, as the pair grows.");
  enum class Way { fp16_halves, fp32_halves, relay };
  const auto loss_on = [](MeshShape shape, Way way, const Numbers& start) {
    double result = 0;
    on_ranks(shape, [&](const Mesh& mesh) {
      Student student({.recipe = "fp16-mixed", .start = start, .mesh = mesh});
      const Halves narrow(mesh.tensor);
      for (Module* module : student.model.modules()) {
        auto* layer = dynamic_cast<Linear*>(module);
        if (layer == nullptr) continue;
        layer->split.keeps_order = way == Way::relay;
        if (way == Way::fp16_halves) layer->split.features.peers = &narrow;
      }
      const double loss = student.held_out_loss();
      if (mesh.leads()) result = loss;
    });
    return result;
  };
  const std::vector<Board::Column> columns{{"one rank", "{:.6f}"},
                                           {"fp16 halves", "{:.6f}"},
                                           {"fp32 halves", "{:.6f}"},
                                           {"relayed", "{:.6f}"}};
  board.table("the pair's weights", columns);
  Picture losses{"Halves that cancel", {"size of the pair's weights", 2}, {"held-out loss"}};
  const Numbers trained = pretrained(fp16);
  const double most = board.number("size");
  for (const double size : {1.0, most / 16, most / 4, most}) {
    const Numbers start = with_opposite_units(trained, size);
    const Numbers found{
        loss_on({1, 1}, Way::relay, start), loss_on({2, 2}, Way::fp16_halves, start),
        loss_on({2, 2}, Way::fp32_halves, start), loss_on({2, 2}, Way::relay, start)};
    board.row(fmt::format("+-{}", size), found);
    for (size_t i = 0; i < found.size(); ++i) losses.add(columns[i].name, size, found[i]);
  }
  board.draw(losses);

  board.paragraph(
      "Each fp16 half keeps 11 bits of a large number, and what the other units add lies below "
      "them. One rank never makes that rounding, so the same weights give a worse model on a mesh. "
      "Sending the halves in fp32 cures it. That still changes the order of a sum, and so the "
      "loss's last digits. FSDP only moves tensors about, and changes no bit.");
  board.paragraph(
      "Guardbit relays the sum instead: the second rank goes on from the first one's running "
      "total, in fp32. The terms are added in one rank's order, so every mesh has the same "
      "result.");
  board.try_next("train on four ranks.",
                 "train --model tiny --data samples/text.txt --steps 10 --micro-batch 4 "
                 "--precision fp16-mixed --fsdp 2 --tp 2");
  board.ask("From which --size on do fp16 halves cost more than 0.01 of loss?",
            "At which --size do they overflow, while one rank is still fine?");
}

}  // namespace guardbit::lesson
