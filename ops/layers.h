#pragma once

// The generic layers. Each describes its parameters when it is made, and can be called once `fill`
// has loaded them. A call runs in the layer's own scope.

#include <optional>
#include <span>
#include <string_view>

#include "engine/module.h"
#include "ops/linear.h"

namespace guardbit {

/// Fresh weights are normal with this deviation, and depend on the seed and their own path only.
struct Init {
  Seed seed;
  double deviation = 0.02;
};

/// y = x W' + b, plus LoRA's term once it has factors. The bias starts at zero.
class Linear : public Module {
 public:
  Linear(Module& parent, std::string_view name, int64_t in, int64_t out, bool has_bias,
         const Init& init, Reach reach = Reach::always);
  /// Tied to another module's [out, in] matrix, and without a bias.
  Linear(Module& parent, std::string_view name, Parameter* shared);

  Tensor operator()(const Tensor& x, Role output = Role::compute) const;
  /// `head_loss` with this layer as the head.
  Loss loss(const Tensor& x, std::span<const int32_t> targets, double loss_weight) const;

  /// LoRA's dropout is on only while a tape is recording, so evaluation needs no switch.
  LinearWeights weights() const;

  bool has_adapter() const override { return lora_a != nullptr; }
  bool is_tied() const;
  /// Before `fill`: gives a tied layer its own weight, with the same source.
  void untie();

  Parameter* weight = nullptr;  ///< [out, in]
  Parameter* bias = nullptr;    ///< [out], or null
  Parameter* lora_a = nullptr;  ///< [rank, in], or null
  Parameter* lora_b = nullptr;  ///< [out, rank], or null
  double lora_scale = 1;
  double lora_dropout = 0;
  /// Under tensor parallelism, the part that this rank's values are.
  LinearSplit split;
};

/// A row of a table for each id, in `residual`.
class Embedding : public Module {
 public:
  /// As in PyTorch, the row `padding` starts at zero, and looking it up gives it no gradient.
  Embedding(Module& parent, std::string_view name, int64_t count, int64_t width, const Init& init,
            std::optional<int32_t> padding = {});

  Tensor operator()(std::span<const int32_t> ids) const;

  Parameter* weight = nullptr;  ///< [count, width]

 private:
  std::optional<int32_t> padding_;
};

/// Normalises each run of `width` elements of the last axis. The gain starts at one.
class Norm : public Module {
 public:
  enum class Kind { rms, layer };

  Norm(Module& parent, std::string_view name, Kind kind, int64_t width, double eps);

  Tensor operator()(const Tensor& x) const;

  Parameter* weight = nullptr;  ///< [width]
  Parameter* bias = nullptr;    ///< [width] for a layer norm, else null

 private:
  double eps_;
};

}  // namespace guardbit
