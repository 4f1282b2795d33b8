#pragma once

// The places where a recipe can be widened, and the entries that do it.

#include <string>
#include <vector>

#include "lab/diagnose/subject.h"

namespace guardbit::detail {

/// Entries to add to a recipe, for one site.
struct Remedy {
  /// The site, or null for a role of the whole model.
  const Node* site = nullptr;
  /// What the entries name: the site, or a module inside it.
  const Node* module = nullptr;
  /// Each is "role=value".
  std::vector<std::string> entries;
  /// The error that arises at the site.
  double error = 0;

  std::string role() const { return entries[0].substr(0, entries[0].find('=')); }
  /// The entries with their glob, and commas between.
  std::string text() const;
};

using Remedies = std::vector<Remedy>;

/// Those for the whole model come first, since later entries win.
std::string with_remedies(const std::string& recipe, Remedies remedies);

/// A tensor core's model takes only some narrow operands. This is the recipe with an ordinary sum
/// wherever they have been widened beyond those.
std::string with_possible_sums(const Node& model, std::string recipe);

/// The modules that can be blamed, in the order of the tree. Unless the subject names them, they
/// are the largest subtrees whose root computes something itself, as an attention or an MLP does,
/// and the leaves outside those. A subtree with most of the model's modules is too large for one.
/// Only a PyTorch model's sites may nest. The outer one then answers for the ops outside the inner.
std::vector<const Node*> sites_of(const Subject& subject);

/// What takes every role inside `module` to `target`. For the model itself, that includes the
/// roles that belong to no site.
std::vector<std::string> full_widening(const Node& module, const std::string& recipe,
                                       const Format& target);

/// The roles that decide the gradient.
inline const std::vector<std::string_view> gradient_roles{
    "compute",    "matmul",   "frozen",    "weights",
    "accumulate", "scores",   "attention", "accumulate.attention",
    "logits",     "residual", "reduce",    "grads"};

/// For each of these roles that is narrower than fp32 anywhere: the entry that widens it alone.
std::vector<std::string> each_alone(const Node& model, const std::string& recipe,
                                    const std::vector<std::string_view>& roles);

/// Those of a widening's entries that change something inside `module`.
std::vector<std::string> part_of(const Node& module, const std::string& recipe,
                                 const std::vector<std::string>& entries);

/// Ways to widen `module` short of that, with the fewest entries first.
std::vector<std::vector<std::string>> partial_widenings(const Node& module,
                                                        const std::string& recipe);

}  // namespace guardbit::detail
