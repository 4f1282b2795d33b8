#pragma once

// A linear layer's two passes on plain matrices, for the ops that contain one.

#include "ops/product.h"

namespace guardbit::detail {

/// Where a layer's tensors stand among an op's inputs.
enum LinearInput : uint8_t { input_x, input_weight, input_bias, input_a, input_b, linear_inputs };

/// Checks the shapes, and lists x and the layer's tensors in the order above.
std::vector<Input> linear_inputs_for(std::string_view op, const Tensor& x, const LinearWeights& w);

/// What an op remembers of a layer beside its tensors.
struct LinearOptions {
  double lora_scale = 1, lora_dropout = 0;
  LinearSplit split;
};

class LinearMath {
 public:
  /// For the tokens from `first_token` on, which have their own part of the dropout mask.
  LinearMath(const Call& call, const LinearOptions& options, int64_t first_token = 0);

  /// Writes y, and returns round(dropout(x) A') if there is an adapter. Both are from `as_rows`.
  Tensor forward(const Tensor& x, const Tensor& y) const;

  /// Writes each gradient that is present in `out`, which is indexed by LinearInput. With `adding`,
  /// those of the layer's tensors are added to what is there. `low` is what forward returned.
  void backward(const Tensor& x, const Tensor& low, const Tensor& dy, const Tensors& out,
                bool adding = false) const;

 private:
  Tensor dropped(const Tensor& x) const;
  /// A matrix as a factor, given which of its axes has the layer's input features, or its outputs.
  /// Those are the axes that tensor parallelism may split.
  Factor with_inputs(int axis, const Tensor& x, const Format& format,
                     bool transposed = false) const;
  Factor with_outputs(int axis, const Tensor& x, const Format& format,
                      bool transposed = false) const;
  Factor weight(const Format& format, bool transposed) const;
  /// The factor with its history, if it has one.
  Factor delayed(Factor factor, LayerHistories::Operand operand) const;
  Term forward_term(const Tensor& x) const;
  Sum sum_for(std::string_view what, const Term& main, const Term& extra = {},
              const Matrix& addend = {}) const;
  void multiply(std::string_view what, const Tensor& out, const Term& main, const Term& extra = {},
                const Matrix& addend = {}) const;
  bool splits_inputs() const { return options_.split.features && options_.split.by_inputs; }
  bool splits_outputs() const { return options_.split.features && !options_.split.by_inputs; }

  const Call& call_;
  const Formats& formats_;
  LinearOptions options_;
  Seed seed_;
  int64_t first_token_;
  bool is_flipped_;
  Tensor weight_, bias_, a_, b_;
};

}  // namespace guardbit::detail
