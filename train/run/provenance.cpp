#include "train/run/provenance.h"

#include <nlohmann/json.hpp>

#include "io/json_object.h"

namespace guardbit {
namespace {

constexpr std::string_view provenance_file = "guardbit.json";

// That version recorded less, but the run that the export lies in has the rest.
void complete_version_1(Provenance& p, const fs::path& folder) {
  p.layout_version = 1;
  p.precision = recipe_of_version_1(p.precision);
  p.continues_text = p.template_name == "none";
  const fs::path own = fs::weakly_canonical(folder), run = own.parent_path() / "run.json";
  if ((own.filename() != "adapter" && own.filename() != "model") || !fs::exists(run)) {
    // It may be a merged model, whose weights the recipe must not quantise again.
    if (!fs::exists(folder / "adapter_config.json")) p.precision.clear();
    return;
  }
  RunInfo info = read_run_info(run);
  const Settings& s = info.settings;
  if (own.filename() == "adapter") p.base_hash = info.inputs["model"];
  // "none" also stood for a run on text, which had no use for a template.
  if (p.continues_text && s.template_name != "none") p.template_name.clear();
  p.seq_len = s.seq_len;
}

}  // namespace

Provenance Provenance::of(const RunInfo& run) {
  const Settings& s = run.settings;
  return {s.template_name, s.template_date, !run.has_chats,  s.precision,      s.columns,
          s.seq_len,       s.fits_rows,     run.pass_tokens, s.layout_version, run.base_seed};
}

std::optional<Provenance> Provenance::read(const fs::path& folder) {
  if (folder.empty() || !fs::exists(folder / provenance_file)) return {};
  const Json json = read_json(folder / provenance_file);
  const detail::JsonObject file(json, (folder / provenance_file).string());
  const int64_t version = file.integer("format_version", 1, INT32_MAX, 1);
  if (version > format_version) file.reject("format_version", "Use a newer Guardbit.");
  if (!json.contains("template") && version > 1) return {};
  Provenance p{.template_name = file.text("template", ""),
               .template_date = file.text("template_date", ""),
               .continues_text = file.flag("continues_text", false),
               .precision = file.text("precision", ""),
               .columns = file.texts("columns"),
               .fits_rows = file.flag("fits_rows", false),
               .pass_tokens = file.integer("pass_tokens", 0, int64_t{1} << 50, 0),
               .layout_version = file.integer("layout_version", 1, format_version, version),
               .tokenizer = file.text("tokenizer", ""),
               .base_hash = file.text("base_hash", ""),
               .is_unfinished = file.flag("unfinished", false)};
  try {
    p.moved = RelativePaths(json, folder);
  } catch (const Json::exception&) {
    file.reject("relative_paths", "Each must be a path.");
  }
  if (file.find("seq_len") != nullptr) p.seq_len = file.integer("seq_len", 1, 1 << 24);
  if (file.find("base_seed") != nullptr)
    p.base_seed = file.integer("base_seed", INT64_MIN, INT64_MAX);
  if (version == 1) complete_version_1(p, folder);
  return p;
}

Json Provenance::json() const {
  Json json{{"template", template_name.empty() ? Json() : Json(template_name)},
            {"continues_text", continues_text},
            {"precision", precision.empty() ? Json() : Json(precision)},
            {"columns", columns},
            {"seq_len", seq_len ? Json(*seq_len) : Json()},
            {"fits_rows", fits_rows},
            {"pass_tokens", pass_tokens},
            {"layout_version", layout_version}};
  if (!template_date.empty()) json["template_date"] = template_date;
  if (base_seed) json["base_seed"] = *base_seed;
  if (!base_hash.empty()) json["base_hash"] = base_hash;
  if (is_unfinished) json["unfinished"] = true;
  return json;
}

void Provenance::write(const fs::path& folder, const Json& fields) {
  Json json{{"format_version", format_version}, {"version", GUARDBIT_VERSION}};
  json.update(fields);
  write_json(folder / provenance_file, json);
}

}  // namespace guardbit
