#pragma once

#include <optional>
#include <string>
#include <vector>

#include "train/run/checkpoint.h"
#include "train/run/paths.h"

namespace guardbit {

/// What an export remembers of its training, in a guardbit.json that PEFT and transformers ignore.
/// The commands that open the export take their defaults from it.
struct Provenance {
  std::string template_name, template_date;
  /// Whether it was trained on text alone, so that a prompt is continued as it is.
  bool continues_text = false;
  std::string precision;
  /// As in `Settings` and `RunInfo`.
  std::vector<std::string> columns;
  std::optional<int64_t> seq_len;
  bool fits_rows = false;
  int64_t pass_tokens = 0;
  int64_t layout_version = format_version;
  /// For an adapter: the seed of its base, should that be drawn. Format version 1 saved no
  /// tokenizer with an adapter, and named it instead.
  std::optional<int64_t> base_seed;
  std::string tokenizer;
  /// For an adapter: the hash of its base's files, and the way from the adapter to a local base.
  std::string base_hash;
  RelativePaths moved;
  /// Whether a run that could write no more left it before the last step.
  bool is_unfinished = false;

  static Provenance of(const RunInfo& run);
  /// Nothing for weights that Guardbit did not train.
  static std::optional<Provenance> read(const fs::path& folder);
  Json json() const;
  /// Writes guardbit.json with these fields, which may be none, and the format's and Guardbit's
  /// versions.
  static void write(const fs::path& folder, const Json& fields);
};

}  // namespace guardbit
