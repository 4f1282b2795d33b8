#pragma once

#include <array>
#include <functional>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "io/json.h"
#include "io/unicode.h"
#include "models/tokenizer/bpe.h"
#include "models/tokenizer/tokenizer.h"

namespace guardbit::detail {

/// Tokens such as `<|im_end|>`, which are cut out of the text before it is split into words.
class AddedTokens {
 public:
  struct Token {
    int32_t id;
    bool takes_space_before;
    bool takes_space_after;
  };

  void add(const std::string& text, Token token);

  /// Visits the tokens, leftmost and longest first, and the stretches between them, in order.
  void split(std::string_view text, const std::function<void(std::string_view)>& on_text,
             const std::function<void(int32_t)>& on_token) const;

 private:
  TextMap<Token> tokens_;
  std::array<std::vector<size_t>, 256> lengths_;  // by first byte, longest first
};

/// One normaliser. It composes accents, or else replaces each `from` and puts `prefix` in front.
struct Normaliser {
  bool nfc = false;
  std::string prefix, from, to;
};

/// One pre-tokenizer: it writes each space as `space`, sees that a piece of text starts with that,
/// and then cuts it at the matches of `pattern`.
struct Splitter {
  enum class Prefix { never, first_piece, always };

  std::optional<Pattern> pattern;
  Prefix prefix = Prefix::never;
  std::string space = " ";
};

/// What tokenizer.json says: the steps of encoding, in their order.
struct TokenizerSteps {
  AddedTokens added_before_normalising;
  std::vector<Normaliser> normalisers;
  AddedTokens added_after_normalising;
  std::vector<Splitter> splitters;
  Bpe bpe;

  std::vector<std::string> texts;  // by id
  int32_t ordinary_size = 0;
  TextMap<int32_t> added;
  std::set<int32_t> special;
  /// The token that the post-processor puts before a text.
  std::optional<int32_t> opening;
  bool adds_space_in_front = false;
  std::string json;

  /// `file` is what `json` parses to. Messages start with `where`.
  static TokenizerSteps read(std::string json, const Json& file, const std::string& where);
  std::string normalised(std::string_view text) const;
  std::optional<int32_t> find(std::string_view text) const;
};

struct TokenizerState {
  std::shared_ptr<const TokenizerSteps> steps = std::make_shared<TokenizerSteps>();
  std::optional<int32_t> bos, eos;
  std::string chat_template;
  /// A tokenizer_config.json with all that was gathered from the files beside tokenizer.json.
  std::string settings;
  fs::path folder;
  /// Why there is no tokenizer, if there is none.
  std::string absence;
};

/// Null where there is no such member.
const Json& member(const Json& object, const char* key);
/// Empty for a value that is no string.
std::string_view text_of(const Json& value);

/// The tokenizer.json of `Tokenizer::bytes`.
Json byte_tokenizer_file();

}  // namespace guardbit::detail
