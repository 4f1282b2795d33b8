#pragma once

#include "lab/lessons/classroom.h"

namespace guardbit::lesson {

// Makes one feature `size` times larger as it leaves each block's norms, and the weights that read
// it as much smaller. In exact arithmetic the model is unchanged.
inline Numbers with_outlier(Numbers weights, double size) {
  constexpr int64_t feature = 7;
  Student layout({});
  double* w = weights.data();
  for (const Parameter* p : layout.model.parameters()) {
    if (p->name.ends_with("layernorm.weight")) w[feature] *= size;
    for (const char* reader : {"q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"}) {
      if (p->name.find(reader) == std::string::npos) continue;
      for (int64_t row = 0; row < p->shape[0]; ++row) w[row * p->shape[1] + feature] /= size;
    }
    w += p->count();
  }
  return weights;
}

inline constexpr Lesson::Flag outliers_flags[] = {
    {"size", 256, {8, 1e6}, "The most that the feature is enlarged by"},
    {"threshold", 6, {1, 30000}, "A column with a value this large is split off"},
};

inline void outliers(Board& board) {
  board.paragraph(
      "int8 has 255 levels, and a scale stretches them to reach the largest value of a tensor or "
      "of a row. Large transformers grow a few features that are far larger than the rest. To see "
      "what that does, take a small trained model, enlarge one feature, and shrink the weights "
      "that read it to match. The table has its held-out loss with int8 in the linear layers.");
  const Numbers trained = pretrained(fp32);
  board.table("the feature is enlarged by", {{"fp32"}, {"by tensor"}, {"by row"}, {"split off"}});
  const double most = board.number("size");
  const std::string split_off = fmt::format(
      "fp32,matmul.forward=int8,matmul.forward.input=int8/outliers{}", board.count("threshold"));
  Picture losses{"int8 with one large feature", {"the feature is enlarged by"}, {"held-out loss"}};
  for (const double size : {1.0, most / 4, most / 2, most}) {
    const Numbers start = with_outlier(trained, size);
    const auto loss = [&](const char* name, const std::string& recipe) {
      const double found = Student({.recipe = recipe, .start = start}).held_out_loss();
      losses.add(name, size, found);
      return found;
    };
    board.row(fmt::format("{}x", size),
              {loss("fp32", "fp32"), loss("by tensor", "fp32,matmul.forward=int8/tensor"),
               loss("by row", "fp32,matmul.forward=int8"), loss("split off", split_off)});
  }
  board.draw(losses);
  board.paragraph(
      "In fp32 nothing changes. In int8 the one large feature sets the step for all the others, "
      "which are left with a few levels, or with zero alone. A scale for each token's row helps "
      "only in part, because the same feature is large in nearly every row.");
  board.paragraph(
      "That is also the cure. The outliers lie in a few columns, so those can be split off and "
      "multiplied in 16 bits, while the rest go through int8 with a scale that suits them. The "
      "last run does so for any column that holds a value as large as a threshold, and its small "
      "remaining "
      "error comes from the shrunken weights, which are still int8. It is the method of "
      "Dettmers et al., \"LLM.int8()\" (arXiv:2208.07339).");
  board.try_next(
      "see which ops of a real model they harm most. This downloads GPT-2.",
      "diagnose --model openai-community/gpt2 --data samples/text.txt --seq-len 64 --batch 1 "
      "--precision fp32,matmul.forward=int8/tensor");
  board.ask(
      "At which --size does a scale for each row begin to fail? Compare it with int8's 127 steps.",
      "Raise --threshold. From where on does splitting no longer help?");
}

}  // namespace guardbit::lesson
