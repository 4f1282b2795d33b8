#pragma once

#include "lab/lessons/classroom.h"

namespace guardbit::lesson {

inline void trainable_half(Board& board) {
  constexpr int steps = 40;
  const Numbers start = pretrained(fp16);
  board.paragraph(fmt::format(
      "A common way to tune a model: load it in fp16, turn its linear layers to int8, add LoRA, "
      "and train the embedding too, as a saved module. LoRA's factors are made in fp32. The "
      "embedding is easily left as it was loaded, and then Adam's state for it is fp16 as well. "
      "Here are {} steps of that, and of two repairs.",
      steps));

  const std::string base = "fp16-mixed,frozen=int8", embedding = ",model.embed_tokens:";
  const std::pair<const char*, std::string> runs[] = {
      {"embedding left in fp16", base + embedding + "weights=fp16" + embedding + "moments=fp16"},
      {"its moments in fp32", base + embedding + "weights=fp16"},
      {"all that is trained in fp32", base}};
  board.table("run",
              {{"loss before"}, {"loss after"}, {"v = 0", "{:.1f}%"}, {"max |w|", "{:.3g}"}});
  for (const auto& [name, recipe] : runs) {
    Student student({.recipe = recipe,
                     .lr = 1e-3,
                     .start = start,
                     .lora = LoraOptions{.modules_to_save = {"embed_tokens"}}});
    const double before = student.held_out_loss();
    student.train(steps);

    const Optimizer::State& table = student.optimizer.states.front();  // The embedding's.
    const double flushed = share_lost(table.moments[1].values().to_vector<double>(),
                                      table.moments[0].values().to_vector<double>());
    double largest = 0;
    for (const double w : table.parameter->master.to_vector<double>()) {
      largest = std::max(largest, std::fabs(w));
    }
    board.row(name, {before, student.held_out_loss(), flushed, largest});
  }
  board.paragraph(fmt::format(
      "Adam moves a weight by m / (sqrt(v) + eps), where m is a running mean of its gradient and "
      "v one of the gradient's square. Squares of small numbers are very small, and fp16 has "
      "nothing below {:.0e}. The column \"v = 0\" counts the embedding's weights that have an m "
      "but have lost their v. When such a weight's token is missing from a batch, its step is "
      "m / eps, which is huge. An optimizer that also holds eps in fp16 has lost that too, and "
      "gets "
      "NaN.",
      smallest_subnormal(fp16)));
  board.paragraph(
      "The loss scale is no help, since it is divided out before Adam sees the gradient. Nor is "
      "int8 to blame. The rule is that what is frozen may be narrow, and what is trained needs "
      "fp32 state. Guardbit's mixed recipes follow it, whatever the checkpoint's dtype; this "
      "lesson had to ask for the fault.");
  board.try_next("see the warning that comes before such a run.",
                 "plan --model tiny --lora-rank 8 --modules-to-save embed_tokens "
                 "--precision fp16-mixed,frozen=int8,model.embed_tokens:moments=fp16");
}

}  // namespace guardbit::lesson
