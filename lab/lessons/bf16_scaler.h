#pragma once

#include "lab/lessons/classroom.h"

namespace guardbit::lesson {

inline constexpr Lesson::Flag bf16_scaler_flags[] = {
    {"base", 2, {2, 16}, "The factors on the loss are powers of this"},
    {"steps", 40, {2, 2000}, "Training steps"},
};

inline void bf16_scaler(Board& board) {
  const Numbers exact = Student({.recipe = "fp64"}).gradient();

  board.paragraph(
      "People who move from fp16 to bf16 often bring their loss scaler along, and wonder whether "
      "they should. Here is one gradient in each format, with the loss multiplied by a very small "
      "factor, as in a huge batch, and by a very large one. The table has its error against fp64.");
  board.table("factor on the loss", {{"fp16", "{:.3f}%"}, {"bf16", "{:.3f}%"}});
  Picture errors{"The gradient's error", {"factor on the loss", 2}, {"relative error", 10}};
  for (const int power : {-24, -16, -8, 0, 8, 16, 24}) {
    double factor = 1;
    for (int i = 0; i < std::abs(power); ++i) factor *= board.number("base");
    if (power < 0) factor = 1 / factor;
    const auto error = [&](const char* recipe) {
      const double found = relative_error(Student({.recipe = recipe}).gradient(factor), exact);
      errors.add(recipe, factor, found);
      return found;
    };
    board.row(fmt::format("{}^{}", board.count("base"), power),
              {error("fp16-mixed"), error("bf16-mixed")});
  }
  board.draw(errors);
  board.paragraph(fmt::format(
      "fp16 has {} exponent bits, so it works only in a window, and a scaler's job is to find it. "
      "bf16 has {}, as fp32 does. A power of two changes a number's exponent and none of its "
      "digits, so in bf16 every rounding falls the same way at any of these scales.",
      fp16.grid.exponent_bits, bf16.grid.exponent_bits));

  const int steps = board.count("steps");
  board.paragraph(fmt::format("The same holds for {} steps of training:", steps));
  Student plain({.recipe = "bf16-mixed"}), scaled({.recipe = "bf16-mixed,scale=dynamic"});
  const double same = share_equal(plain.train(steps).weights(), scaled.train(steps).weights());
  board.table("recipe", {{"held-out loss", "{:.6f}"}});
  board.row(plain.recipe.text(), {plain.held_out_loss()});
  board.row(scaled.recipe.text(), {scaled.held_out_loss()});
  board.paragraph(fmt::format(
      "{:.4g}% of the weights are equal, bit for bit. So a scaler does bf16 no harm and no good. "
      "Nor can it win back what bf16 paid for its range: {} fraction bits against fp16's {}, which "
      "is why fp16 is the more accurate of the two inside its window.",
      100 * same, bf16.grid.fraction_bits, fp16.grid.fraction_bits));
  board.try_next("check it on a larger model.",
                 "compare --model tiny --data samples/text.txt --steps 20 --precision bf16-mixed "
                 "--precision bf16-mixed,scale=dynamic");
  board.ask("With --base 3, does the error in bf16 stay the same at every factor? Why?",
            "Can any number of --steps make the two bf16 runs differ?");
}

}  // namespace guardbit::lesson
