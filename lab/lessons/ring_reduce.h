#pragma once

#include "lab/lessons/classroom.h"

namespace guardbit::lesson {

// What happens to one shard in a ring: each rank adds its part to what it was sent, and sends the
// sum on in `wire`.
inline Tensor ring_sum(std::span<const Tensor> parts, const Format& wire) {
  Tensor total = parts[0].to(wire);
  for (const Tensor& part : parts.subspan(1)) total = total + part.to(wire);
  return total;
}

// Each rank sends its part straight to the shard's owner, which adds them in fp32.
inline Tensor owner_sum(std::span<const Tensor> parts, const Format& wire) {
  Tensor total = parts[0].to(wire).to(fp32);
  for (const Tensor& part : parts.subspan(1)) total = total + part.to(wire);
  return total;
}

inline constexpr Lesson::Flag ring_reduce_flags[] = {
    {"ranks", 256, {8, 4096}, "The most ranks to try"},
    {"fraction-bits", 7, {1, 22}, "Of the format in which gradients travel"},
};

inline void ring_reduce(Board& board) {
  // A shard of one model's gradient, on as many batches as there will be ranks.
  constexpr int shard = 4096;
  const int most_ranks = board.count("ranks");
  const Format wire = with_fraction_bits(board.count("fraction-bits"));
  Student student({});
  Tensors parts;
  for (int rank = 0; rank < most_ranks; ++rank) {
    const Numbers gradient = student.gradient();
    parts.push_back(Tensor::from({gradient.end() - shard, gradient.end()}, {shard}, fp32));
  }

  board.paragraph(
      "Data-parallel ranks must add up their gradients. The usual way is a ring: each rank adds "
      "its own part to a running sum and passes it on. To halve the traffic, the sum often "
      "travels in bf16, and then it is rounded at every hop. Here are a small model's gradients, "
      "a batch for each rank, with the error of their sum against fp64.");
  const std::vector<Board::Column> columns{{fmt::format("{} ring", wire.name), "{:.3f}%"},
                                           {fmt::format("{} to owner", wire.name), "{:.3f}%"},
                                           {"fp32 ring", "{:.5f}%"}};
  board.table("ranks", columns);
  Picture errors{"The error of the summed gradient", {"ranks", 2}, {"relative error", 10}};
  std::vector counts{2};
  for (int ranks = 4; ranks < most_ranks; ranks *= 4) counts.push_back(ranks);
  counts.push_back(most_ranks);
  for (const int ranks : counts) {
    const std::span<const Tensor> some(parts.data(), ranks);
    const Numbers exact = ring_sum(some, fp64).to_vector<double>();
    const auto error = [&](const Tensor& sum) {
      return relative_error(sum.to_vector<double>(), exact);
    };
    const Numbers found{error(ring_sum(some, wire)), error(owner_sum(some, wire)),
                        error(ring_sum(some, fp32))};
    board.row(fmt::to_string(ranks), found);
    for (const int i : {0, 1}) errors.add(columns[i].name, ranks, found[i]);
  }
  board.draw(errors);
  board.paragraph(
      "The ring's error grows with the ranks. The running sum gets larger while each part stays "
      "as small, until whole parts are rounded away, as in the harmonic lesson. So a run that is "
      "sound on a few GPUs can go wrong on many, with no change to the model.");
  board.paragraph(
      "An fp32 ring cures it with twice the bytes. But the wire was never the trouble; the "
      "additions were. If each rank sends its part straight to the shard's owner, the same bf16 "
      "bytes travel, each is rounded once, and the owner adds in fp32. That error falls as ranks "
      "are added, because the roundings are independent. Guardbit always reduces this way: the "
      "role `reduce` is the wire's format, and `grads` is the owner's.");
  board.try_next(
      "make the owner round after each part, as a ring does.",
      "diagnose --model tiny --data samples/text.txt --seq-len 8 --batch 128 --micro-batch 1 "
      "--batches 2 --precision fp32,reduce=bf16,grads=bf16");
  board.ask("With --ranks 1024, how much larger is the ring's error than with 256?",
            "How many --fraction-bits does a ring of 256 ranks need, to be as accurate as bf16 "
            "sent to the owner?");
}

}  // namespace guardbit::lesson
