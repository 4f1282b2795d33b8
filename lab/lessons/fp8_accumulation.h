#pragma once

#include "engine/formats/quantise.h"
#include "lab/lessons/classroom.h"

namespace guardbit::lesson {

inline void fp8_accumulation(Board& board) {
  // The operands are e4m3 values already, so any error comes from the sum alone.
  const auto errors = [](int64_t k, double lowest) {
    const Format e4m3 = parse_format("e4m3");
    const Tensor a = rounded(uniform({16, k}, lowest, 1, Seed{1}), e4m3, {}).to(fp64);
    const Tensor b = rounded(uniform({k, 16}, lowest, 1, Seed{2}), e4m3, {}).to(fp64);
    const Numbers exact = matmul(a, b).to_vector<double>();
    Numbers found;
    for (const char* sum : {"h100", "h100/promote128", "fp32"}) {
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
  for (const int k : {128, 1024, 4096, 16384}) board.row(fmt::format("k = {}", k), errors(k, -1));
  board.table("positive terms", columns);
  for (const int k : {128, 1024, 4096, 16384}) {
    board.row(fmt::format("k = {}, positive", k), errors(k, 0));
  }
  board.paragraph(
      "The larger the total, the more of each new product falls below the cut. Cutting always "
      "goes toward zero, so when the terms agree in sign the errors do too, and they add up. A "
      "weight's gradient is a sum over all the tokens of a batch, so k is often this large.");
  board.paragraph(
      "The cure is to keep the total small. After every 128 terms, the promoted run adds the "
      "tensor core's total to a true fp32 one and starts again from zero, so its error no longer "
      "grows with k. DeepSeek-V3 was trained this way (arXiv:2412.19437, section 3.3.2).");
  board.try_next(
      "cut every sum of a model to 13 bits. Then add /promote128. Any text file will do.",
      "diagnose --model tiny --data README.md --batch 2 --batches 2 "
      "--precision fp32,accumulate=e8m13/zero");
}

}  // namespace guardbit::lesson
