#pragma once

#include "lab/lessons/classroom.h"

namespace guardbit::lesson {

// Adam as PyTorch runs it on an fp16 tensor: the divisor is a tensor of its own, and so is fp16
// too.
inline OptimizerRule adam_in_fp16() {
  const auto step = [](const OptimizerRule::Piece& p, const OptimizerRule::Step& now) {
    const OptimizerOptions& o = now.options;
    const Tensor &w = p.weights, &g = p.gradient, &m = p.state[0], &v = p.state[1];
    const auto in_fp16 = [](const Tensor& x) { return x.to(fp16).to(x.format()); };
    double unseen1 = 1, unseen2 = 1;
    for (int64_t t = 0; t < now.t; ++t) unseen1 *= o.beta1, unseen2 *= o.beta2;
    m.assign(in_fp16(m * o.beta1 + g * (1 - o.beta1)));
    v.assign(in_fp16(v * o.beta2 + g * g * (1 - o.beta2)));
    const Tensor divisor = in_fp16(sqrt(v / (1 - unseen2)) + o.eps);
    w.assign(w - m / divisor * (now.lr / (1 - unseen1)));
  };
  return {.name = "adam-in-fp16",
          .title = "Adam in fp16",
          .state = adamw().state,
          .step = step,
          .covers = [](const Module&, const Parameter& p) {
            return p.name.find("embed") != p.name.npos;
          }};
}

inline constexpr Lesson::Flag trainable_half_flags[] = {
    {"eps", 1e-8, {1e-12, 0.1}, "What Adam adds to the divisor"},
    {"lr", 1e-3, {1e-9, 0.1}, "The learning rate"},
    {"steps", 40, {2, 2000}, "Training steps"},
};

inline void trainable_half(Board& board) {
  const int steps = board.count("steps");
  const Numbers start = pretrained(fp16);
  board.paragraph(fmt::format(
      "A common way to tune a model: load it in fp16, turn its linear layers to int8, add LoRA, "
      "and train the embedding too, as a saved module. LoRA's factors are made in fp32. The "
      "embedding is easily left as it was loaded, and then Adam's state for it is fp16 as well. "
      "Here are {} steps of that, and of three repairs.",
      steps));

  const std::string base = "fp16-mixed,frozen=int8", embedding = ",model.embed_tokens:";
  const std::string half = base + embedding + "weights=fp16" + embedding + "moments=fp16";
  const std::tuple<const char*, std::string, OptimizerRule> runs[] = {
      {"embedding left in fp16", half, adam_in_fp16()},
      {"its divisor in fp32", half, adamw()},
      {"its moments in fp32 too", base + embedding + "weights=fp16", adamw()},
      {"all that is trained in fp32", base, adamw()}};
  Picture losses = losses_by_step("LoRA, with the embedding trained too");
  board.table("run",
              {{"loss before"}, {"loss after"}, {"v = 0", "{:.1f}%"}, {"max |w|", "{:.3g}"}});
  for (const auto& [name, recipe, rule] : runs) {
    Student student({.recipe = recipe,
                     .lr = board.number("lr"),
                     .start = start,
                     .lora = LoraOptions{.modules_to_save = {"embed_tokens"}},
                     .eps = board.number("eps"),
                     .rule = rule});
    const double before = student.held_out_loss();
    student.train(steps, losses, name);

    const Optimizer::State& table = student.optimizer.states.front();  // The embedding's.
    const double flushed = share_lost(table.moments[1].values().to_vector<double>(),
                                      table.moments[0].values().to_vector<double>());
    double largest = 0;
    for (const double w : table.parameter->master.to_vector<double>()) {
      largest = math::maximum(largest, std::fabs(w));
    }
    board.row(name, {before, student.held_out_loss(), flushed, largest});
  }
  board.draw(losses);
  board.paragraph(fmt::format(
      "Adam moves a weight by m / (sqrt(v) + eps), where m is a running mean of its gradient and "
      "v one of the gradient's square. Squares of small numbers are very small, and fp16 has "
      "nothing below {:.0e}. The column \"v = 0\" counts the embedding's weights that have an m "
      "but have lost their v. eps is there to keep the divisor from zero, but the usual 1e-8 is "
      "zero in fp16 as well. So the first run divides by zero in its very first step, and every "
      "later loss is NaN.",
      smallest_subnormal(fp16)));
  board.paragraph(
      "Guardbit's own Adam works out the divisor in fp32, so the second run has no NaN. It is "
      "still wrong, and harder to notice: a weight that has lost its v moves by m / eps, which is "
      "huge.");
  board.paragraph(
      "The loss scale is no help, since it is divided out before Adam sees the gradient. Nor is "
      "int8 to blame. The rule is that what is frozen may be narrow, and what is trained needs "
      "fp32 state. Guardbit's mixed recipes follow it, whatever the checkpoint's dtype; this "
      "lesson had to ask for the fault.");
  board.try_next("see the warning that comes before such a run.",
                 "plan --model tiny --lora-rank 8 --modules-to-save embed_tokens "
                 "--precision fp16-mixed,frozen=int8,model.embed_tokens:moments=fp16");
  board.ask(
      "What is the smallest --eps with which the first run has no NaN? Compare it with fp16's "
      "smallest number.",
      "A large --eps also stops the weights from growing. How large must it be, and what does that "
      "cost the runs in fp32?");
}

}  // namespace guardbit::lesson
