#pragma once

#include <array>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "engine/formats/format.h"

namespace guardbit {

/// The operands of a linear layer's three products.
struct MatmulFormats {
  Format forward_input, forward_weight;  // y = x W'
  Format dgrad_grad, dgrad_weight;       // dx = dy W
  Format wgrad_grad, wgrad_input;        // dW = dy' x

  bool operator==(const MatmulFormats&) const = default;
};

/// The order in which attention rounds around its softmax. See docs/reference/attention.md.
enum class SoftmaxOrder : uint8_t { whole, flash, flash_shifted };

/// The operands of attention's products, and their sums.
struct AttentionFormats {
  /// `grad` is the gradient of the result, and that of the scores.
  Format query, key, value, probabilities, grad;
  Format accumulate;
  SoftmaxOrder softmax = SoftmaxOrder::whole;

  /// As they are unless a recipe sets them.
  static AttentionFormats following(const Format& compute);
  bool operator==(const AttentionFormats&) const = default;
};

/// How an optimizer step reaches the stored weight.
enum class UpdateRule : uint8_t { nearest, stochastic, kahan };

/// What a recipe decides for one module. docs/reference/recipes.md says what each role governs.
struct Formats {
  Format weights, frozen, compute, residual, scores, logits;
  MatmulFormats matmul;
  Format accumulate, grads, reduce, first_moment, second_moment;
  /// `matmul` where no scaled format reaches: LoRA's products.
  MatmulFormats unscaled_matmul;
  UpdateRule update = UpdateRule::nearest;
  AttentionFormats attention;
  Format cached_key, cached_value;
  /// Muon's Newton-Schulz iterations.
  Format muon;

  /// Everything stored in `format`, with wide scores, logits and sums.
  static Formats all(const Format& format);
  /// Those that a role names: one for "compute", and six for "matmul".
  std::vector<Format> of(std::string_view role) const;
  /// fp32, or fp64 where `compute` is.
  Format wide() const { return wide_for(compute); }
  bool operator==(const Formats&) const = default;
};

/// Which scaled formats, such as int8, reach a tensor.
enum class Reach {
  none,    ///< Vectors and LoRA's factors.
  named,   ///< An embedding or the head: only an entry with a glob.
  always,  ///< The base weight of a linear layer in a block.
};

struct LossScaling {
  bool dynamic = false;
  /// The fixed scale, or the first of a dynamic one. 1 for `scale=none`.
  double initial = 1;
};

/// Every format of a run: `PRESET{,[GLOB:]role=value}`, later entries winning.
class Recipe {
 public:
  /// Refuses a mistake with its place and the likely fix.
  explicit Recipe(std::string_view text = "bf16-mixed");

  static std::vector<std::string> presets();

  /// As it was given.
  const std::string& text() const { return text_; }
  /// The same recipe with its preset written out as entries.
  std::string spelled_out() const;

  /// The formats inside the module at `path`; "" is the model as a whole.
  Formats at(std::string_view path, Reach reach = Reach::none) const;
  const LossScaling& loss_scaling() const { return scaling_; }

  /// Whether any rounding draws random numbers.
  bool is_stochastic() const;
  /// Whether any scale comes from a history.
  bool has_history() const;

  /// Refuses a glob that matches none of a model's module paths, and roles that conflict there.
  void check(std::span<const std::string> paths) const;
  /// Its two halves, for a caller that knows which products each module has.
  void check_globs(std::span<const std::string> paths) const;
  void check_products(std::string_view path, Reach reach, bool has_adapter) const;

 private:
  struct Entry {
    std::string glob, role, value;
    std::optional<Format> format;
    std::vector<size_t> slots;
    std::optional<UpdateRule> update;
    std::optional<SoftmaxOrder> softmax;
  };
  struct Resolved;
  void add(std::string_view entry);
  Formats resolve(std::string_view path, Reach reach) const;
  Formats assigned(std::string_view path, Reach reach) const;

  std::string text_;
  std::vector<Entry> entries_;
  LossScaling scaling_;
  std::shared_ptr<Resolved> resolved_;
};

}  // namespace guardbit
