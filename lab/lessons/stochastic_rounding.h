#pragma once

#include "engine/formats/quantise.h"
#include "lab/lessons/classroom.h"

namespace guardbit::lesson {

inline constexpr Lesson::Flag stochastic_rounding_flags[] = {
    {"value", 1.001, {1, 1.0078}, "The number to round"},
    {"lr", 1e-4, {1e-9, 0.1}, "The learning rate"},
    {"steps", 50, {2, 2000}, "Training steps"},
};

inline void stochastic_rounding(Board& board) {
  constexpr int copies = 10000;
  const double x = board.number("value");
  board.paragraph(fmt::format(
      "In bf16, the next number after 1 is {}. Rounding {} to nearest always gives the same one of "
      "the two. Stochastic "
      "rounding sometimes goes up instead: the nearer it is to the upper neighbour, the more "
      "often. Here are {} tries of each.",
      1 + 2 * unit_roundoff(bf16), x, copies));
  board.table("rounding", {{"went up", "{:.1f}%"}, {"mean", "{:.5f}"}});
  const Tensor many = Tensor::from(Numbers(copies, x), {copies}, fp32);
  for (const char* format : {"bf16", "bf16/stochastic"}) {
    const Tensor results = rounded(many, parse_format(format), Seed{1}).to(fp64);
    board.row(format, {1 - share_equal(results.to_vector<double>(), Numbers(copies, 1)),
                       mean(results).item<double>()});
  }

  const int steps = board.count("steps");
  const Numbers start = pretrained(bf16);
  board.paragraph(fmt::format(
      "Each result is worse, but their mean is right. That is what a weight needs, since it is the "
      "sum of many updates, each too small to survive rounding to nearest. Here a small model is "
      "fine-tuned for {} steps. bf16-true keeps its weights and Adam's moments in bf16 alone.",
      steps));
  board.table("recipe", {{"held-out loss"}, {"weights never moved", "{:.1f}%"}});
  const std::pair<const char*, const char*> runs[] = {
      {"fp32", "fp32"},
      {"bf16-true", "bf16-true"},
      {"bf16-true, stochastic", "bf16-true,update=stochastic,moments=bf16/stochastic"},
      {"bf16-true, Kahan", "bf16-true,update=kahan,moments=bf16/stochastic"}};
  Picture losses = losses_by_step("Fine-tuning in bf16 alone");
  for (const auto& [name, recipe] : runs) {
    Student student(
        {.recipe = recipe, .lr = board.number("lr"), .topic = Topic::sailors, .start = start});
    student.train(steps, losses, name);
    board.row(name, {student.held_out_loss(), share_equal(student.weights(), start)});
  }
  board.draw(losses);
  board.paragraph(
      "Rounding at random turns a bias, which grows with the number of steps, into noise, which "
      "grows with its square root. It needs no memory. Kahan's way has no noise: it keeps what "
      "each update dropped in a second bf16 tensor, and adds it to the next. Both runs also round "
      "the moments at random, since those stall as weights do.");
  board.paragraph(
      "Both cures are studied by Zamirai et al., \"Revisiting BFloat16 Training\" "
      "(arXiv:2010.06192).");
  board.try_next(
      "measure the gap over three seeds.",
      "compare --model tiny --data samples/text.txt --steps 30 --lr 3e-5 --precision fp32 "
      "--precision bf16-true --precision bf16-true,update=stochastic");
  board.ask("Which --value goes up half of the time under stochastic rounding?",
            "Lower --lr to 1e-5. Which of the three bf16 runs still follow fp32?");
}

}  // namespace guardbit::lesson
