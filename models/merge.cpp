#include "models/merge.h"

#include <map>

#include "engine/context.h"
#include "engine/error.h"
#include "engine/formats/quantise.h"
#include "models/stored_tensors.h"
#include "ops/ops.h"

namespace guardbit {
namespace {

// The parameter as its source has it.
Tensor read_whole(const Parameter& parameter) {
  Tensor whole = parameter.source(0, parameter.count()).reshaped(parameter.shape);
  detail::require_finite(whole, parameter.name);
  return whole;
}

std::span<const double> elements(const Tensor& wide) {
  return {static_cast<const double*>(wide.data()), size_t(wide.count())};
}

// How far rounding took the merged layers from their exact values.
struct Tally {
  double error = 0, update = 0;  // Sums of squares.
  int64_t changed = 0, vanished = 0;
};

// The exact sum, which is going to be rounded to `format`.
Tensor fold(const Linear& layer, const Tensor& frozen, const Format& format, Tally& tally) {
  const Tensor base = frozen.to(fp64).contiguous();
  const Tensor update =
      matmul(read_whole(*layer.lora_b).to(fp64), read_whole(*layer.lora_a).to(fp64)) *
      layer.lora_scale;
  Tensor exact = base + update;

  const Seed seed = layer.weight->seed_for("export");
  const Tensor after = rounded(exact, format, seed).to(fp64);
  const Tensor before = rounded(base, format, seed).to(fp64);
  const auto wanted = elements(exact), step = elements(update);
  const auto now = elements(after), was = elements(before);
  for (size_t i = 0; i < wanted.size(); ++i) {
    tally.error += (now[i] - wanted[i]) * (now[i] - wanted[i]);
    tally.update += step[i] * step[i];
    tally.changed += step[i] != 0 ? 1 : 0;
    tally.vanished += step[i] != 0 && now[i] == was[i] ? 1 : 0;
  }
  return exact;
}

}  // namespace

MergeReport merge(Transformer& model, const ModelSpec& spec, const Tokenizer& tokenizer,
                  const Recipe& recipe, const Format& format, const fs::path& out,
                  const std::optional<Format>& quantised) {
  if (!is_floating(format)) {
    refuse(
        "a merged model's embedding and norms cannot be {}. Write fp32, and give that format for "
        "the quantised matrices alone.",
        format.name);
  }
  if (std::error_code ignored; fs::equivalent(out, spec.folder, ignored)) {
    refuse("{} is the base model, which merging would overwrite. Choose another folder.",
           out.string());
  }
  resolve(model, recipe);
  if (Linear& head = model.head(); head.lora_a != nullptr && head.is_tied()) {
    head.untie();
    head.weight->formats = model.embedding().weight->formats;
  }

  std::map<const Parameter*, const Linear*> adapted;
  for (const Module* module : model.modules()) {
    const auto* layer = dynamic_cast<const Linear*>(module);
    if (layer != nullptr && layer->lora_a != nullptr) adapted[layer->weight] = layer;
  }

  const detail::Bare bare;
  MergeReport report{.merged = int64_t(adapted.size()),
                     .untied = spec.config.tied && !model.head().is_tied()};
  Tally tally;
  const auto base_of = [&](const Parameter& parameter) {
    if (parameter.trainable) {
      ++report.replaced;
      return read_whole(parameter);
    }
    // fp64 holds whatever the source gives, so that need not be widened.
    if (parameter.formats.frozen == fp64) return read_whole(parameter);
    Tensor frozen = parameter.read_frozen();
    if (is_floating(frozen.format())) return frozen;
    ++report.dequantised;
    return frozen.to(fp64);
  };
  const Whole merged = [&](const Parameter& parameter) {
    const bool has_codes = quantised && parameter.reach == Reach::always;
    Tensor whole = base_of(parameter);
    if (const auto layer = adapted.find(&parameter);
        layer != adapted.end() && !parameter.trainable) {
      whole = fold(*layer->second, whole, has_codes ? *quantised : format, tally);
    }
    return has_codes ? whole : whole.to(format);
  };
  save_model(model, spec, tokenizer, out, merged, quantised);
  if (tally.changed > 0) {
    report.error = std::sqrt(tally.error / tally.update);
    report.vanished = double(tally.vanished) / double(tally.changed);
  }
  return report;
}

}  // namespace guardbit
