#pragma once

// The sentences of a diagnosis. Every number in them was measured.

#include "lab/diagnose/search.h"

namespace guardbit::detail {

Site site_for(const Suspect& suspect, const Diagnosis& diagnosis);
Site update_site_for(const Remedy& remedy, const Node& model, const Diagnosis& diagnosis,
                     std::span<const OptimizerRule> rules, double lr);

/// For a role that training again has shown to ruin the weights.
Site ruinous_site_for(const Remedy& remedy, const Node& model, const Diagnosis& diagnosis,
                      std::span<const OptimizerRule> rules);
/// For the place that those weights then overflowed.
Site wreck_site_for(const NonFinite& bad, const Subject& subject);

std::string verdict(const Diagnosis& diagnosis, const std::optional<NonFinite>& in_reference);

}  // namespace guardbit::detail
