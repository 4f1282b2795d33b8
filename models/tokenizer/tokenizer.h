#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "io/files.h"

namespace guardbit {
namespace detail {
struct TokenizerState;
}

/// A BPE tokenizer: on bytes, as GPT-2, SmolLM2, Llama 3 and Qwen have, or on characters with a
/// fallback to bytes, as Llama 2 and TinyLlama have. A cheap handle, and safe to use from several
/// threads.
class Tokenizer {
 public:
  /// Where added tokens are read from. Runs of format version 1 knew only those of tokenizer.json.
  enum class Declared { anywhere, in_tokenizer_json };

  struct Options {
    /// These serve where the files name none.
    std::optional<int32_t> bos, eos;
    Declared declared;
  };

  /// Ids 0 to 255 are the bytes, and 256 is the end token, `<|endoftext|>`.
  static Tokenizer bytes();

  /// Reads a `tokenizer.json`, or the one in a folder, and the settings beside it. Any other kind
  /// of tokenizer is an InputError that names it.
  static Tokenizer load(const fs::path& folder_or_file, const Options& options = {});

  /// Stands for a tokenizer that is not there: it refuses every text with `message`, and saves
  /// nothing. Work on token ids needs none.
  static Tokenizer missing(std::string message);
  bool is_missing() const;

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
  /// The same without the added tokens.
  int32_t ordinary_size() const;
  std::optional<int32_t> bos() const;
  std::optional<int32_t> eos() const;
  /// Whether the model expects `bos()` before every prompt, as Llama 3 does.
  bool starts_with_bos() const;

  /// Whether a text gets a space in front, which is no part of it, as in Llama 2.
  bool adds_space_in_front() const;
  /// Whether the id is a control token, such as `<|im_end|>`.
  bool is_special(int32_t id) const;

  /// The id of the token that decodes to exactly this text.
  std::optional<int32_t> find(std::string_view token) const;

  /// The Jinja source of the model's chat template, or nothing.
  const std::string& chat_template() const;

  /// Where it was read from. Empty for `bytes`.
  const fs::path& folder() const;
  /// 32 hex digits that change with anything that could change a text's ids or a row's layout.
  std::string hash() const;

  /// Writes the files that `load` and transformers' AutoTokenizer read into an existing folder.
  void save(const fs::path& folder) const;
  /// The same tokenizer with another end token, which is an added one.
  Tokenizer ending_with(int32_t eos) const;

 private:
  using State = detail::TokenizerState;
  explicit Tokenizer(std::shared_ptr<const State> state) : state_(std::move(state)) {}

  std::shared_ptr<const State> state_;
};

}  // namespace guardbit
