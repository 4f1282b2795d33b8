#include "train/language/end_token.h"

#include <algorithm>
#include <numeric>

#include "engine/error.h"
#include "io/unicode.h"

namespace guardbit {
namespace {

// As a share of the root-mean-square distance to all rows. The nearest row to SmolLM2-135M's
// <|im_end|> is at 0.016 of it in the base model, and at 0.15 once that token has been trained.
constexpr double twin_distance = 0.06;

// From one row of a matrix to each.
std::vector<double> squared_distances(const Parameter& matrix, int64_t row) {
  const int64_t width = matrix.shape[1];
  const auto read = [&](int64_t first, int64_t last) {
    return matrix.source(first * width, last * width).to(fp32).contiguous();
  };
  const Tensor own = read(row, row + 1);
  const auto* a = static_cast<const float*>(own.data());
  std::vector<double> squares(matrix.shape[0]);
  const int64_t rows_at_once = std::max<int64_t>(1, (1 << 18) / width);
  for (int64_t first = 0; first < std::ssize(squares); first += rows_at_once) {
    const int64_t last = std::min<int64_t>(first + rows_at_once, std::ssize(squares));
    const Tensor piece = read(first, last);
    const auto* b = static_cast<const float*>(piece.data());
    for (int64_t i = first; i < last; ++i, b += width) {
      float sum = 0;
#pragma omp simd reduction(+ : sum)
      for (int64_t j = 0; j < width; ++j) sum += (a[j] - b[j]) * (a[j] - b[j]);
      squares[i] = sum;
    }
  }
  return squares;
}

}  // namespace

void require_learnable_end(const Assembly& a, int32_t end_token) {
  const Linear& head = a.model->head();
  if (!a.is_pretrained || head.weight->trainable || head.lora_a != nullptr) return;
  const std::vector<double> squares = squared_distances(*head.weight, end_token);
  const double mean = std::accumulate(squares.begin(), squares.end(), 0.0) / double(squares.size());
  const auto is_twin = [&](double square) { return square < twin_distance * twin_distance * mean; };
  const auto twins = std::count_if(squares.begin(), squares.end(), is_twin) - 1;
  if (twins < 1) return;
  refuse(
      "the answers end in {}, a token that {} was never trained on: its row in lm_head is nearly "
      "the same as {} other{}. LoRA leaves that row frozen, so the model would never learn to "
      "stop. Add --modules-to-save lm_head to train it, or choose a --template that ends in the "
      "model's own end token, such as alpaca.",
      detail::printable(a.tokenizer.decode({&end_token, 1})), a.spec.name, twins,
      twins == 1 ? "" : "s");
}

}  // namespace guardbit
