#pragma once

#include <string>
#include <utility>
#include <vector>

#include "engine/error.h"
#include "tests/support/scratch.h"

namespace guardbit::testing {

/// The parts of a tokenizer.json, each as JSON text.
struct TokenizerParts {
  std::string vocab = R"("a": 0, "b": 1, "ab": 2)";
  std::string merges;
  std::string added_tokens;
  std::string model_options = R"("type": "BPE")";
  std::string normalizer = "null";
  std::string pre_tokenizer = R"({"type": "ByteLevel", "add_prefix_space": false})";
  std::string post_processor = "null";

  /// Returns the folder.
  fs::path write(const Scratch& folder) const {
    folder.write("tokenizer.json",
                 fmt::format(R"({{"added_tokens": [{}], "normalizer": {}, "pre_tokenizer": {},
                     "post_processor": {}, "model": {{{}, "vocab": {{{}}}, "merges": [{}]}}}})",
                             added_tokens, normalizer, pre_tokenizer, post_processor, model_options,
                             vocab, merges));
    return folder.path();
  }
};

/// Vocabulary entries that give each byte its own value as id, spelled as GPT-2 spells them.
inline std::string byte_vocabulary() {
  std::string entries;
  for (int byte = 0; byte < 256; ++byte) {
    const int code = byte <= 32                   ? 256 + byte
                     : byte >= 127 && byte <= 160 ? 162 + byte
                     : byte == 173                ? 323
                                                  : byte;
    entries += fmt::format(R"({}"\u{:04x}": {})", byte == 0 ? "" : ", ", code, byte);
  }
  return entries;
}

/// Entries for `added_tokens`, numbered from `first_id`.
inline std::string added_tokens(int first_id, const std::vector<std::string>& texts) {
  std::string entries;
  for (const std::string& text : texts) {
    entries += fmt::format(R"({}{{"id": {}, "content": "{}"}})", entries.empty() ? "" : ", ",
                           first_id++, text);
  }
  return entries;
}

}  // namespace guardbit::testing
