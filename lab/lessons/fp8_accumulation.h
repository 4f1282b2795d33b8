#pragma once

#include "engine/formats/quantise.h"
#include "lab/lessons/classroom.h"

namespace guardbit::lesson {

inline constexpr Lesson::Flag fp8_accumulation_flags[] = {
    {"length", 16384, {4096, 131072}, "Terms in the longest sum"},
    {"interval", 128, {32, 4096}, "Terms between promotions, a multiple of 32"},
};

inline void fp8_accumulation(Board& board) {
  const int longest = board.count("length"), interval = board.count("interval");
  if (interval % 32 != 0) refuse("--interval is {}, and must be a multiple of 32.", interval);
  const std::array lengths{128, longest / 16, longest / 4, longest};
  const std::array<std::string, 3> sums{"h100", fmt::format("h100/promote{}", interval), "fp32"};
  // The operands are e4m3 values already, so any error comes from the sum alone.
  const auto errors = [&](int64_t k, double lowest) {
    const Format e4m3 = parse_format("e4m3");
    const Tensor a = rounded(uniform({16, k}, lowest, 1, Seed{1}), e4m3, {}).to(fp64);
    const Tensor b = rounded(uniform({k, 16}, lowest, 1, Seed{2}), e4m3, {}).to(fp64);
    const Numbers exact = matmul(a, b).to_vector<double>();
    Numbers found;
    for (const std::string& sum : sums) {
      const Recipe recipe(fmt::format("fp32,matmul=e4m3,accumulate={}", sum));
      const Context context(recipe);
      found.push_back(relative_error(matmul(a, b).to_vector<double>(), exact));
    }
    return found;
  };
  const std::vector<Board::Column> columns{
      {"tensor core", "{:.4f}%"}, {"promoted", "{:.4f}%"}, {"fp32 sum", "{:.4f}%"}};

  board.paragraph(
      "An H100 multiplies fp8 matrices into an fp32 result, but it does not add in fp32. It lines "
      "up 32 products with the total so far, keeps 13 bits below the leading bit of the largest, "
      "and cuts off the rest. Guardbit models that bit for bit. Here is the error of a product of "
      "random e4m3 matrices, as the length k of its sums grows.");
  board.table("terms of either sign", columns);
  for (const int k : lengths) board.row(fmt::format("k = {}", k), errors(k, -1));
  board.table("positive terms", columns);
  Picture growth{"Sums of positive terms", {"terms in the sum", 2}, {"relative error", 10}};
  for (const int k : lengths) {
    const Numbers found = errors(k, 0);
    board.row(fmt::format("k = {}, positive", k), found);
    for (const int i : {0, 1}) growth.add(columns[i].name, k, found[i]);
  }
  board.draw(growth);
  board.paragraph(
      "The larger the total, the more of each new product falls below the cut. Cutting always "
      "goes toward zero, so when the terms agree in sign the errors do too, and they add up. A "
      "weight's gradient is a sum over all the tokens of a batch, so k is often this large.");
  board.paragraph(
      "The cure is to keep the total small. After every few terms, the promoted run adds the "
      "tensor core's total to a true fp32 one and starts again from zero, so its error no longer "
      "grows with k. DeepSeek-V3 was trained this way, with 128 terms at a time (arXiv:2412.19437, "
      "section 3.3.2).");
  board.try_next("cut every sum of a model to 13 bits. Then add /promote128.",
                 "diagnose --model tiny --data samples/text.txt --batch 2 --batches 2 "
                 "--precision fp32,accumulate=e8m13/zero");
  board.ask(
      "Double --length. By what factor does the tensor core's error grow, for each kind of terms?",
      "What is the longest --interval that keeps the error of positive terms under 0.5%?");
}

}  // namespace guardbit::lesson
