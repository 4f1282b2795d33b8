#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "engine/module.h"

namespace guardbit {

struct LoraOptions {
  int64_t rank = 8;
  /// The update is scaled by alpha / rank.
  double alpha = 8;
  double dropout = 0;
  /// Paths of linear layers, or their ends from a dot on. `all-linear` is every one but the head.
  std::vector<std::string> targets{"all-linear"};
  /// Modules that are trained whole, and get no factors. As in PEFT, these match any end of a
  /// path, so `norm` takes in `input_layernorm`.
  std::vector<std::string> modules_to_save;
  /// Scale by alpha / sqrt(rank) instead.
  bool rank_stabilised = false;
  /// By path, the layers that have a rank or an alpha of their own.
  std::map<std::string, int64_t> ranks;
  std::map<std::string, double> alphas;
  /// By their names in an adapter's file, the frozen tables that it brings in place of the base's.
  std::map<std::string, const Parameter*> tables;
};

/// Before `fill`: freezes the model, and gives each target the trainable factors `lora_A.weight`,
/// uniform within 1 / sqrt(in), and `lora_B.weight`, zero.
///
/// As in PEFT, saving a tied head or embedding unties them: the one not named keeps the base's
/// weight. A name that matches nothing is refused with the choices.
void add_lora(Module& model, const LoraOptions& options, Seed seed);

namespace detail {

inline constexpr int64_t max_lora_rank = 1 << 16;

// Whether `name` is the path, or its end from a dot on.
bool names_module(std::string_view name, std::string_view path);

// Whether the path is, or lies inside, a module that one of `names` names in that way.
bool is_inside_named(const std::vector<std::string>& names, std::string_view path);

}  // namespace detail
}  // namespace guardbit
