// The command merge.

#include "models/merge.h"

#include <nlohmann/json.hpp>

#include "cli/console.h"
#include "cli/options.h"
#include "engine/error.h"
#include "engine/formats/packing.h"
#include "models/compressed/schemes.h"

namespace guardbit::cli {
namespace {

// Codes that the checkpoint came with are not the recipe's doing.
bool quantises_base(Module& model, const Recipe& recipe) {
  resolve(model, recipe);
  const std::vector<Parameter*> all = model.parameters();
  return std::any_of(all.begin(), all.end(), [](const Parameter* p) {
    if (p->read_codes && p->value_format() == p->codes_format) return false;
    return is_scaled(p->value_format()) || code_bits(p->value_format()) < 16;
  });
}

// What a signal must remove: the draft, and the folder if it is new.
std::vector<fs::path> litter_of(const fs::path& draft, const fs::path& new_folder) {
  std::vector<fs::path> paths{draft / "guardbit.json"};
  for (const char* name : export_folder.files) paths.push_back(draft / name);
  for (const fs::path& file : std::vector(paths)) paths.push_back(OutputFile::draft_of(file));
  paths.insert(paths.end(), {draft, new_folder});
  return paths;
}

MergeReport write_merged(const Assembly& a, const Recipe& recipe, const Format& format,
                         const std::optional<Format>& quantised, bool was_quantised,
                         const Options& o) {
  const bool is_new = !fs::exists(o.out);
  const LockedFolder folder(o.out, export_folder);
  check_output(o.out, export_folder, {a.inputs, o.overwrite});
  double bytes = 0;
  for (const Parameter* p : a.model->parameters()) {
    const bool has_codes = quantised && p->reach == Reach::always;
    bytes += double(detail::tensor_bytes(p->shape, has_codes ? *quantised : format));
  }
  require_room(o.out, bytes, "A narrower --dtype needs less.");

  OutputFolder draft(o.out, export_folder);
  const RemovedAtSignal litter(litter_of(draft.path(), is_new ? o.out : ""));
  const MergeReport report =
      merge(*a.model, a.spec, a.tokenizer, recipe, format, draft.path(), quantised);
  std::optional<Provenance> merged = a.provenance;
  if (merged) {
    // Quantising the merged weights again would round the update away.
    if (was_quantised || quantised) merged->precision.clear();
    merged->base_seed.reset();
    merged->base_hash.clear();
  }
  Provenance::write(draft.path(), merged ? merged->json() : Json::object());
  // The files are moved one by one, so a signal must wait until all are there.
  const StopRequests postponed(StopRequests::Repeat::is_counted);
  draft.commit();
  return report;
}

}  // namespace

int merge_command(Options& o) {
  if (!run_folder.describes(o.settings.model) && !o.has("quantise") && !o.has("dtype")) {
    require(o, "adapter", "the adapter to fold in");
  }
  require(o, "out", "the folder for the merged model");
  Settings& s = o.settings;
  const Format format = !s.dtype.empty() ? export_format(s.dtype) : o.has("quantise") ? bf16 : fp32;
  std::optional<Format> quantised;
  if (o.has("quantise")) quantised = detail::format_to_write(o.quantise, format);
  set_up(s);
  const Assembly a = assemble(s, Fetch::all);
  // The base that the adapter saw, if that was quantised; else the checkpoint's exact values.
  const bool was_quantised = a.lora && a.provenance && !a.provenance->precision.empty() &&
                             quantises_base(*a.model, Recipe(a.provenance->precision));
  const Recipe recipe(o.has("precision") || was_quantised ? s.precision : "fp64");
  const MergeReport report = write_merged(a, recipe, format, quantised, was_quantised, o);

  if (a.spec.compression && !a.spec.compression->activations.empty()) {
    say("The base quantises activations too, which the new config.json does not ask for.");
  }
  if (report.dequantised > 0 && (was_quantised || !a.spec.compression)) {
    say("The adapter was trained on a quantised base, so it is merged into those weights, "
        "dequantised. --precision fp32 merges it into the original ones.");
  }
  if (report.error > 0.01) {
    say(fmt::format(
        "Rounding to {} changed the update by {:.1f}% of its size, and erased it in {:.1f}% "
        "of the weights. --dtype fp32{} keeps it.",
        quantised.value_or(format).name, 100 * report.error, 100 * report.vanished,
        quantised ? ", without --quantise," : ""));
  }
  o.json ? print_json({{"merged", report.merged},
                       {"replaced", report.replaced},
                       {"dequantised", report.dequantised},
                       {"error", report.error},
                       {"vanished", report.vanished}})
         : fmt::print("{} {}, in {}.\n",
                      a.lora ? fmt::format("Merged {} layers into", report.merged) : "Wrote",
                      o.out.string(), quantised.value_or(format).name);
  return 0;
}

}  // namespace guardbit::cli
