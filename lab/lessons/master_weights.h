#pragma once

#include "lab/lessons/classroom.h"

namespace guardbit::lesson {

inline constexpr Lesson::Flag master_weights_flags[] = {
    {"update", 1e-4, {1e-9, 1}, "What is subtracted from the weight of 1"},
    {"lr", 2e-5, {1e-9, 0.1}, "The learning rate"},
    {"steps", 50, {2, 2000}, "Training steps"},
};

inline void master_weights(Board& board) {
  constexpr int updates = 1000;
  const double update = board.number("update");
  board.paragraph(
      fmt::format("Start a weight at 1, and subtract {:g} from it {} times.", update, updates));
  board.table("the weight is kept", {{"result"}});
  for (const Format& format : {fp16, fp32}) {
    Tensor weight = Tensor::scalar(1, format);
    for (int i = 0; i < updates; ++i) weight = weight - update;
    board.row(fmt::format("in {}", format.name), {weight.item<double>()});
  }

  const int steps = board.count("steps");
  const double lr = board.number("lr");
  const Numbers start = pretrained(fp16);
  board.paragraph(fmt::format(
      "An update under half the gap to the weight's neighbour is rounded away, each time, however "
      "many there are. Adam's updates are at most about the size of the learning rate. Here a "
      "small model is fine-tuned for {} steps at a rate of {:g}.",
      steps, lr));
  board.table("recipe", {{"loss before"}, {"loss after"}, {"updates erased", "{:.1f}%"}});
  Picture losses = losses_by_step("Fine-tuning with and without master weights");
  for (const char* recipe : {"fp32", "fp16-mixed,weights=fp16", "fp16-mixed"}) {
    Student student({.recipe = recipe, .lr = lr, .topic = Topic::sailors, .start = start});
    const double before = student.held_out_loss();
    const Numbers last_but_one = student.train(steps - 1, losses, recipe).weights();
    const double erased = share_equal(student.train(1).weights(), last_but_one);
    board.row(recipe, {before, student.held_out_loss(), erased});
  }
  board.draw(losses);
  board.paragraph(
      "The last column is the share of weights that the last step left as they were. The two fp16 "
      "runs do all their arithmetic alike. But fp16-mixed keeps a master copy of each weight in "
      "fp32, where small updates add up, and rounds a fresh fp16 copy from it for each step. The "
      "forward pass can bear that rounding, since it is never added to the next one.");
  board.paragraph(
      "Master weights are from Micikevicius et al., \"Mixed Precision Training\" "
      "(arXiv:1710.03740).");
  board.try_next("do without the master copy.", "lesson stochastic-rounding");
  board.ask(
      "What is the smallest --update that moves the fp16 weight from 1? Work it out from fp16's 10 "
      "fraction bits.",
      "From which --lr on do fp16 weights learn nearly as well as fp32 ones?");
}

}  // namespace guardbit::lesson
