#include <nlohmann/json.hpp>

#include "lab/diagnose/diagnose.h"
#include "train/run/machine.h"

namespace guardbit {

std::string Diagnosis::json() const {
  const std::string error_key = std::string(judged()) + "_error";
  Json all{{"finding", finding},
           {"healthy", healthy},
           {"first_nonfinite", first_nonfinite ? Json(*first_nonfinite) : Json()},
           {error_key, gradient_error},
           {"tolerance", tolerance},
           {"batch_errors", batch_errors},
           {"luck", luck.value_or(NAN)},
           {"flipped", flipped.value_or(NAN)},
           {"figure", figure},
           {"stopped", is_stopped},
           {"sites", Json::array()},
           {"roles", Json::array()},
           {"retraining", nullptr},
           {"fix", fix ? Json(*fix) : Json()},
           {"cure", nullptr},
           {"typical_error", typical_error},
           {"typical_tolerance", typical_tolerance},
           {"bias", bias.value_or(NAN)},
           {"noise", noise.value_or(NAN)},
           {"reduction_error", reduction_error},
           {"update",
            {{"error", update.error}, {"tolerance", update.tolerance}, {"erased", update.erased}}},
           {"pytorch", Json::array()},
           {"not_modelled", not_modelled},
           {"model", model},
           {"recipe", recipe},
           {"reference", reference},
           {"step", step},
           {"rows", rows},
           {"tokens", tokens},
           {"loss", loss},
           {"reference_loss", reference_loss},
           {"loss_scale", loss_scale},
           {"passes", passes},
           {"seconds", seconds},
           {"map", Json::array()},
           {"tensors", tensors}};
  add_version_and_machine(all, device);
  if (is_external) all.update({{"code", code ? Json(*code) : Json()}, {"notes", notes}});
  for (const Site& s : sites) {
    all["sites"].push_back({{"name", s.name},
                            {"module", s.module.empty() ? Json() : Json(s.module)},
                            {"role", s.role},
                            {"error", s.error},
                            {"finding", s.finding},
                            {"overrides", s.overrides}});
    if (is_external) all["sites"].back()["source"] = s.source.empty() ? Json() : Json(s.source);
  }
  if (cure) {
    all["cure"] = {
        {error_key, cure->gradient_error},          {"typical_error", cure->typical_error},
        {"update_error", cure->update_error},       {"loss_scale", cure->loss_scale},
        {"bytes_before", cure->bytes_before},       {"bytes_after", cure->bytes_after},
        {"parameter_share", cure->parameter_share}, {"minimal", cure->minimal},
        {"batch_errors", cure->batch_errors},       {"confirmed_on", cure->confirmed_on}};
  }
  for (const RoleCost& r : roles) {
    all["roles"].push_back({{"role", r.role},
                            {"overrides", r.overrides},
                            {error_key, r.gradient_error},
                            {"bytes", r.bytes}});
  }
  if (const auto& r = retraining) {
    all["retraining"] = {{"from_step", r->from_step},
                         {"failing_step", r->failing_step},
                         {"losses", r->losses},
                         {"fix_losses", r->fix_losses},
                         {"blows_up_in_fp32", r->blows_up_in_fp32},
                         {"lower_lr", r->lower_lr.value_or(NAN)}};
  }
  for (const EagerCheck& c : pytorch) {
    all["pytorch"].push_back({{"role", c.role},
                              {"format", c.format},
                              {"largest", c.largest},
                              {"module", c.module},
                              {"limit", c.limit},
                              {error_key, c.gradient_error},
                              {"remedied_error", c.remedied_error},
                              {"verdict", c.verdict},
                              {"finding", c.finding}});
  }
  for (const OpError& e : map) {
    all["map"].push_back({{"module", e.module},
                          {"op", e.op},
                          {"pass", e.pass},
                          {"layer", e.layer},
                          {"column", e.column},
                          {"added", e.added},
                          {"inherited", e.inherited}});
  }
  return all.dump(-1, ' ', false, Json::error_handler_t::replace) + '\n';
}

}  // namespace guardbit
