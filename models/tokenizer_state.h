#pragma once

#include <array>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "models/bpe.h"
#include "models/tokenizer.h"
#include "models/unicode.h"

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
  std::optional<int32_t> find(std::string_view text) const;

  /// Visits the tokens, leftmost and longest first, and the stretches between them, in order.
  void split(std::string_view text, const std::function<void(std::string_view)>& on_text,
             const std::function<void(int32_t)>& on_token) const;

 private:
  TextMap<Token> tokens_;
  std::array<std::vector<size_t>, 256> lengths_;  // by first byte, longest first
};

/// The steps of encoding, in their order, and what else the tokenizer's files say.
struct TokenizerState {
  AddedTokens added_before_normalising;
  bool nfc = false;
  AddedTokens added_after_normalising;
  std::vector<Pattern> splits;
  bool add_prefix_space = false;
  std::optional<Pattern> last_split;
  Bpe bpe;

  std::vector<std::string> texts;  // by id
  std::optional<int32_t> bos;
  std::optional<int32_t> eos;
  bool starts_with_bos = false;
  std::string chat_template;

  std::string tokenizer_json;
  std::string tokenizer_config_json;

  std::optional<int32_t> find_added(std::string_view text) const;
  std::optional<int32_t> find(std::string_view text) const;
};

}  // namespace guardbit::detail
