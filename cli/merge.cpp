// The command merge.

#include "models/merge.h"

#include <nlohmann/json.hpp>

#include "cli/console.h"
#include "cli/options.h"
#include "engine/error.h"

namespace guardbit::cli {
namespace {

bool quantises_base(Module& model, const Recipe& recipe) {
  resolve(model, recipe);
  const std::vector<Parameter*> all = model.parameters();
  return std::any_of(all.begin(), all.end(), [](const Parameter* p) {
    return is_scaled(p->value_format()) || code_bits(p->value_format()) < 16;
  });
}

}  // namespace

int merge_command(Options& o) {
  require(o, "adapter", "the adapter to fold in");
  require(o, "out", "the folder for the merged model");
  Settings& s = o.settings;
  const Format format = export_format(s.dtype.empty() ? "fp32" : s.dtype);
  if (!o.overwrite && fs::exists(o.out) && !fs::is_empty(o.out)) {
    refuse("{} is not empty. Add --overwrite, or choose another --out.", o.out.string());
  }
  set_up(s);
  const Assembly a = assemble(s, Fetch::all);
  // The base that the adapter saw, if that was quantised; else the checkpoint's exact values.
  const bool was_quantised = a.provenance && !a.provenance->precision.empty() &&
                             quantises_base(*a.model, Recipe(a.provenance->precision));
  const Recipe recipe(o.has("precision") || was_quantised ? s.precision : "fp64");
  const MergeReport report = merge(*a.model, a.spec, a.tokenizer, recipe, format, o.out);
  if (std::optional<Provenance> merged = a.provenance) {
    // Quantising the merged weights again would round the update away.
    if (was_quantised) merged->precision.clear();
    merged->base_seed.reset();
    merged->write(o.out);
  }

  if (report.dequantised > 0) {
    say("The adapter was trained on a quantised base, so it is merged into those weights, "
        "dequantised. --precision fp32 merges it into the original ones.");
  }
  if (report.error > 0.01) {
    say(fmt::format(
        "Rounding to {} changed the update by {:.1f}% of its size, and erased it in {:.1f}% "
        "of the weights. --dtype fp32 keeps it.",
        format.name, 100 * report.error, 100 * report.vanished));
  }
  o.json ? print_json({{"merged", report.merged},
                       {"replaced", report.replaced},
                       {"dequantised", report.dequantised},
                       {"error", report.error},
                       {"vanished", report.vanished}})
         : fmt::print("Merged {} layers into {}, in {}.\n", report.merged, o.out.string(),
                      format.name);
  return 0;
}

}  // namespace guardbit::cli
