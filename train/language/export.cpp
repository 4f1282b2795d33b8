#include "train/language/export.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "models/adapter.h"
#include "train/run/outputs.h"

namespace guardbit {

void adopt_end_tokens(const std::vector<int32_t>& ids, ModelSpec& spec, Tokenizer& tokenizer) {
  for (auto id = ids.rbegin(); id != ids.rend(); ++id) spec.add_end_token(*id);
  // A tokenizer has room for one, so its own stays if that was trained too.
  if (!ids.empty() && std::count(ids.begin(), ids.end(), tokenizer.eos()) == 0) {
    tokenizer = tokenizer.ending_with(ids.front());
  }
}

fs::path export_trained(const Assembly& a, const Shards& shards, const RunInfo& info,
                        const fs::path& run, bool is_finished) {
  const std::string& dtype = info.settings.dtype;
  const Whole master = [&](const Parameter& p) {
    const Tensor whole = shards.whole(p, p.master);
    return dtype.empty() ? whole : whole.to(export_format(dtype));
  };
  fs::path folder = run / (a.lora ? "adapter" : "model");
  if (!shards.mesh().leads()) {
    for (const Parameter* p : a.model->parameters()) {
      if (p->trainable) master(*p);
    }
    return folder;
  }

  ModelSpec spec = a.spec;
  Tokenizer tokenizer = a.tokenizer;
  adopt_end_tokens(info.end_tokens, spec, tokenizer);
  Provenance provenance = Provenance::of(info);
  provenance.is_unfinished = !is_finished;
  if (!a.lora || a.is_pretrained) provenance.base_seed.reset();
  if (a.lora) provenance.base_hash = info.inputs.at("model");
  Json fields = provenance.json();
  if (a.lora) RelativePaths::add(fields, spec.name, folder);
  OutputFolder draft(folder, export_folder);
  if (a.lora) {
    save_adapter(*a.model, *a.lora, spec, draft.path(), master);
    tokenizer.save(draft.path());
    spec.generation.save(draft.path());
  } else {
    save_model(*a.model, spec, tokenizer, draft.path(), master);
  }
  Provenance::write(draft.path(), fields);
  draft.commit();
  return folder;
}

}  // namespace guardbit
