#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "engine/files.h"

namespace guardbit {
namespace detail {
struct TokenizerState;
}

/// A byte-level BPE tokenizer, as GPT-2, SmolLM2, Llama 3, Qwen2 and Qwen3 use. A cheap handle, and
/// safe to use from several threads.
class Tokenizer {
 public:
  /// Ids 0 to 255 are the bytes, and 256 is the end token, `<|endoftext|>`.
  static Tokenizer bytes();

  /// Reads a `tokenizer.json`, or the one in a folder, and the settings beside it. Any other kind
  /// of tokenizer is an InputError that names it. `bos` and `eos` serve where the files name none.
  static Tokenizer load(const fs::path& folder_or_file, std::optional<int32_t> bos = {},
                        std::optional<int32_t> eos = {});

  /// Adds no special token, but recognises those that the text spells out. Text that is not UTF-8
  /// is an InputError.
  std::vector<int32_t> encode(std::string_view text) const;

  /// The same ids, handed over a few thousand at a time, for a text whose ids would fill memory.
  void encode(std::string_view text,
              const std::function<void(std::span<const int32_t>)>& receive) const;

  /// The raw bytes, which may start or end inside a character. An id without a token gives nothing.
  std::string decode(std::span<const int32_t> ids) const;

  /// The largest id plus one.
  int32_t size() const;
  std::optional<int32_t> bos() const;
  std::optional<int32_t> eos() const;
  /// Whether the model expects `bos()` before every prompt, as Llama 3 does.
  bool starts_with_bos() const;

  /// The id of the token that decodes to exactly this text.
  std::optional<int32_t> find(std::string_view token) const;

  /// The Jinja source of the model's chat template, or nothing.
  const std::string& chat_template() const;

  /// Writes the files that `load` and transformers' AutoTokenizer read into an existing folder.
  void save(const fs::path& folder) const;

 private:
  using State = detail::TokenizerState;
  explicit Tokenizer(std::shared_ptr<const State> state) : state_(std::move(state)) {}

  std::shared_ptr<const State> state_;
};

}  // namespace guardbit
