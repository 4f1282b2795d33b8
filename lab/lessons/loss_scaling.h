#pragma once

#include "lab/lessons/classroom.h"

namespace guardbit::lesson {

inline constexpr Lesson::Flag loss_scaling_flags[] = {
    {"micro-batches", 65536, {1, 1e12}, "Equal parts of one step"},
    {"first-power", 40, {0, 100}, "The dynamic scale starts at 2 to this power"},
};

inline void loss_scaling(Board& board) {
  // The loss is a mean over the whole step, so a large step gives each token a small weight.
  const double micro_batches = board.number("micro-batches");
  const Numbers start = pretrained(fp32);
  const Numbers exact = Student({.recipe = "fp64", .start = start}).gradient();
  const auto in_fp16 = [&](double scale) {
    return Student({.recipe = "fp16-mixed", .start = start}).gradient(scale / micro_batches);
  };

  board.paragraph(fmt::format(
      "fp16 rounds anything below {:.0e} to zero, and the gradients of a large batch are small: "
      "the loss is a mean, so each token has a tiny part in it. Take one of a step's {:.0f} equal "
      "parts, run it backward in fp16, and compare with fp64. Then multiply the loss by a scale "
      "first, and divide the gradient by it afterwards, in a wide format.",
      smallest_subnormal(fp16) / 2, micro_batches));
  board.table("loss scale", {{"became zero", "{:.1f}%"}, {"gradient error", "{:.2f}%"}});
  Picture errors{"The window of scales that work", {"loss scale", 2}, {"relative error", 10}};
  for (const int power : {0, 4, 8, 16, 24, 32, 40}) {
    const Numbers found = in_fp16(std::ldexp(1.0, power));
    board.row(power == 0 ? "none" : fmt::format("2^{}", power),
              {share_lost(found, exact), relative_error(found, exact)});
    errors.add("the gradient in fp16", std::ldexp(1.0, power), relative_error(found, exact));
  }
  board.draw(errors);
  board.paragraph(
      "With no scale, much of the gradient is gone, and the run would go on without a word. By "
      "the chain rule, a factor on the loss is a factor on every gradient, so it slides them all "
      "up into fp16's range. Too large a factor slides them out at the top.");

  board.paragraph(
      "Nobody need find the window by hand. A dynamic scaler starts high, and after each overflow "
      "it skips the step and halves the scale:");
  const int first_power = board.count("first-power");
  LossScaler scaler({.dynamic = true, .initial = std::ldexp(1.0, first_power)});
  int skipped = 0;
  double error = 0;
  for (; !std::isfinite(error = relative_error(in_fp16(scaler.scale), exact)); ++skipped) {
    scaler.update(/*overflowed=*/true);
  }
  board.table("",
              {{"skipped", "{:.0f}"}, {"settles at", "2^{:.0f}"}, {"gradient error", "{:.2f}%"}});
  board.row(fmt::format("dynamic, from 2^{}", first_power),
            {double(skipped), std::log2(scaler.scale), error});
  board.paragraph(
      "Loss scaling is from Micikevicius et al., \"Mixed Precision Training\" (arXiv:1710.03740).");
  board.try_next("see where the gradients lie in fp16's range, in the run's report.html.",
                 "train --model tiny --data samples/text.txt --steps 20 --observe 10 "
                 "--precision fp16-mixed,scale=none");
  board.ask(
      "How large can --micro-batches be before a tenth of the unscaled gradient becomes zero?",
      "Make --micro-batches 16 times larger. Where does the dynamic scale settle then?");
}

}  // namespace guardbit::lesson
