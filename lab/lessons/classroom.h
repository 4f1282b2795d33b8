#pragma once

// What the lessons share: a model small enough to train in a second, and its text.

#include <functional>
#include <optional>

#include "dist/threads.h"
#include "engine/context.h"
#include "lab/lessons/lesson.h"
#include "models/lora.h"
#include "ops/ops.h"
#include "train/language/token_batch.h"
#include "train/step.h"

namespace guardbit::lesson {

using Numbers = std::vector<double>;

/// |x - exact| / |exact|, in the 2-norm.
double relative_error(const Numbers& x, const Numbers& exact);
/// The share of places at which the two are equal.
double share_equal(const Numbers& a, const Numbers& b);
/// Of the places at which `exact` is not zero, the share at which `x` is.
double share_lost(const Numbers& x, const Numbers& exact);

/// Made-up sentences, a letter a token. The second topic is for fine-tuning on after the first.
enum class Topic { animals, sailors };

struct Setup {
  std::string recipe = "fp32";
  /// AdamW's, and constant.
  double lr = 3e-3;
  Topic topic = Topic::animals;
  /// Starting weights, as `Student::weights` gives them. By default they are drawn from a seed.
  Numbers start;
  std::optional<LoraOptions> lora;
  Mesh mesh;
  double eps = 1e-8;
  OptimizerRule rule = adamw();
};

/// A Llama of two blocks with its optimizer. Any two students have the same fresh weights and
/// read the same batches. On a mesh, every rank makes the same calls.
class Student {
 public:
  explicit Student(const Setup& setup);

  /// The next two micro-batches, one step's worth.
  std::vector<TokenBatch> next_batches();
  /// Sets the parameters' gradients to those of `factor` times the batches' mean loss.
  void backward(const std::vector<TokenBatch>& batches, double factor);
  /// One step as `guardbit train` takes it.
  StepRecord step();
  Student& train(int steps);
  /// The same, with a curve of the held-out loss on the way.
  Student& train(int steps, Picture& picture, std::string_view curve);

  double held_out_loss();
  /// The last hidden states on some held-out text.
  Numbers features();
  /// All that is trained, end to end.
  Numbers weights();
  /// Of `factor` times the mean loss on the next batches, divided by `factor` again in fp64.
  Numbers gradient(double factor = 1);

  Recipe recipe;
  Transformer model;
  Shards shards;
  Optimizer optimizer;

 private:
  Numbers gathered(Tensor Parameter::* member);

  Topic topic_;
  uint64_t steps_ = 0;
};

/// The weights of a student that has learned the first topic in fp32, rounded to `format`.
Numbers pretrained(const Format& format);

/// With bf16's range.
Format with_fraction_bits(int bits);

inline Picture losses_by_step(std::string title) {
  return {std::move(title), {"step"}, {"held-out loss"}};
}

}  // namespace guardbit::lesson
