#pragma once

#include "lab/lessons/classroom.h"

namespace guardbit::lesson {

inline constexpr Lesson::Flag harmonic_flags[] = {
    {"terms", 10000, {2, 1e6}, "How many terms to add"},
    {"fraction-bits", 12, {1, 23}, "Of a third format to try"},
};

inline void harmonic(Board& board) {
  const int count = board.count("terms");
  Numbers terms;
  for (int n = 1; n <= count; ++n) terms.push_back(1.0 / n);

  board.paragraph(fmt::format(
      "The sum 1 + 1/2 + 1/3 + ... grows without limit. Here are its first {} terms, added one "
      "at a time, with the total rounded to a format after each.",
      count));
  board.table("running total", {{"sum"}, {"stalls at term", "{:.0f}"}});
  Picture totals{"The running total", {"terms added", 10}, {"sum"}};
  for (const Format& format :
       {fp64, with_fraction_bits(board.count("fraction-bits")), fp16, bf16}) {
    Tensor total = Tensor::scalar(0, format);
    int stall = 0;
    for (int n = 1, drawn = 0; n <= count; ++n) {
      const Tensor next = total + Tensor::scalar(1.0 / n, format);
      if (stall == 0 && next.item<double>() == total.item<double>()) stall = n;
      total = next;
      if (n > 1.2 * drawn || n == count) totals.add(format.name, drawn = n, total.item<double>());
    }
    board.row(format.name, {total.item<double>(), stall > 0 ? double(stall) : INFINITY});
  }
  board.draw(totals);
  board.paragraph(
      "A format's numbers lie further apart as they grow. Once a term is no more than half the "
      "gap beside the total, adding it rounds back to the same total, and so does adding every "
      "later term. Nothing overflows, and nothing warns you. Nick Higham gives this example to "
      "compare the two formats.");

  board.paragraph(
      "There are two cures. Keep the total in fp32, and round once at the end. Or stay narrow, "
      "and carry what each addition dropped into the next one, as Kahan did.");
  board.table("method", {{"sum"}});
  board.row("fp64, for reference", {sum(Tensor::from(terms, {count}, fp64)).item<double>()});
  for (const Format& format : {fp16, bf16}) {
    // Every op in Guardbit works this way: it widens its inputs, and rounds its result once.
    const Tensor wide = sum(Tensor::from(terms, {count}, format));
    board.row(fmt::format("{} terms, fp32 total", format.name), {wide.item<double>()});

    Tensor total = Tensor::scalar(0, format), dropped = total;
    for (const double term : terms) {
      const Tensor wanted = Tensor::scalar(term, format) + dropped;
      const Tensor next = total + wanted;
      dropped = wanted - (next - total);
      total = next;
    }
    board.row(fmt::format("{} with Kahan's carry", format.name), {total.item<double>()});
  }
  board.paragraph(
      "Kahan's carry is narrow too, so over this many terms bf16 still falls a little short.");
  board.paragraph(
      "Training is full of long sums: a dot product, a gradient over micro-batches, a weight over "
      "its updates. Most of the other lessons are this one in disguise.");
  board.try_next("see it happen to a weight.", "lesson master-weights");
  board.ask("Each time that --fraction-bits goes up by one, how much later does the sum stall?",
            "With --terms 100000, which cure stays nearer to fp64?");
}

}  // namespace guardbit::lesson
