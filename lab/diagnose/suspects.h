#pragma once

// What one examination says about where a fault lies, before any cure has been tried.

#include "lab/diagnose/remedies.h"

namespace guardbit::detail {

/// A remedy, with what led to it.
struct Suspect : Remedy {
  /// The overflow that it cures, if that is why it is here.
  std::optional<NonFinite> overflow;
  /// Else the op that did the most harm at its site, if it has one.
  std::optional<OpError> worst;
  /// If that op does its harm by magnifying an error: the most that an earlier op of the site had.
  std::optional<double> error_before;
};

using Suspects = std::vector<Suspect>;

/// Entries for the whole model.
Suspect role_wide(std::vector<std::string> entries, double error);

/// The site or the role that has to be wider for this value to fit, if there is one.
std::optional<Suspect> overflowing(const NonFinite& bad, const std::vector<const Node*>& sites,
                                   const std::string& recipe);

/// An op may round well and still magnify the error of its inputs, as attention does when its
/// scores are huge. These are the sites that have such an op, in the model's order.
Suspects magnifying(const Examination& seen, const Subject& subject, const std::string& recipe);

/// Every site and role that can be widened, with those that add the most error first.
Suspects by_harm(const Examination& seen, const Subject& subject, const std::string& recipe);

/// With its site narrowed to the deepest module in which the fault arises. Its entries stay as they
/// are, since a cure may have to cover more.
Suspect at_origin(Suspect suspect, const std::vector<OpError>& map);

/// An estimate of the error that the ops inside a module add to the whole gradient.
double harm_in(const std::vector<OpError>& map, std::string_view path);
/// The op that adds the most of that.
std::optional<OpError> worst_in(const std::vector<OpError>& map, std::string_view path);

}  // namespace guardbit::detail
