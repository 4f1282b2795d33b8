#include "models/tokenizer.h"

#include <algorithm>

#include "engine/error.h"
#include "models/tokenizer_state.h"

namespace guardbit {
namespace detail {

void AddedTokens::add(const std::string& text, Token token) {
  tokens_[text] = token;
  std::vector<size_t>& lengths = lengths_[static_cast<uint8_t>(text[0])];
  const auto place = std::lower_bound(lengths.begin(), lengths.end(), text.size(), std::greater{});
  if (place == lengths.end() || *place != text.size()) lengths.insert(place, text.size());
}

std::optional<int32_t> AddedTokens::find(std::string_view text) const {
  const auto found = tokens_.find(text);
  if (found == tokens_.end()) return std::nullopt;
  return found->second.id;
}

void AddedTokens::split(std::string_view text, const std::function<void(std::string_view)>& on_text,
                        const std::function<void(int32_t)>& on_token) const {
  for (size_t at = 0; at < text.size() && !tokens_.empty();) {
    auto found = tokens_.end();
    for (const size_t length : lengths_[static_cast<uint8_t>(text[at])]) {
      found = tokens_.find(text.substr(at, length));
      if (found != tokens_.end()) break;
    }
    if (found == tokens_.end()) {
      ++at;
      continue;
    }
    const auto& [spelling, token] = *found;
    std::string_view before = text.substr(0, at);
    if (token.takes_space_before) before = trim_back(before);
    if (!before.empty()) on_text(before);
    on_token(token.id);
    text.remove_prefix(at + spelling.size());
    if (token.takes_space_after) text = trim_front(text);
    at = 0;
  }
  if (!text.empty()) on_text(text);
}

std::optional<int32_t> TokenizerState::find_added(std::string_view text) const {
  const auto id = added_before_normalising.find(text);
  return id ? id : added_after_normalising.find(text);
}

std::optional<int32_t> TokenizerState::find(std::string_view text) const {
  const auto id = find_added(text);
  return id ? id : bpe.find(text);
}

}  // namespace detail

namespace {

using Receiver = std::function<void(std::span<const int32_t>)>;

// Carries one text through the steps of encoding. Each step hands its pieces to the next.
class Encoder {
 public:
  Encoder(const detail::TokenizerState& state, const Receiver& receive)
      : state_(state), receive_(receive) {}

  void run(std::string_view text) {
    state_.added_before_normalising.split(
        text, [this](std::string_view piece) { normalise(piece); },
        [this](int32_t id) { add_token(id); });
    receive_(ids_);
  }

 private:
  static constexpr size_t batch = 4096;

  void normalise(std::string_view text) {
    const std::string normal = state_.nfc ? detail::to_nfc(text) : std::string();
    state_.added_after_normalising.split(
        state_.nfc ? normal : text, [this](std::string_view piece) { split(piece, 0); },
        [this](int32_t id) { add_token(id); });
  }

  void split(std::string_view text, size_t step) {
    if (step < state_.splits.size()) {
      state_.splits[step].split(text,
                                [this, step](std::string_view piece) { split(piece, step + 1); });
    } else if (state_.add_prefix_space && !text.starts_with(' ')) {
      split(' ' + std::string(text), step);
    } else if (state_.last_split) {
      state_.last_split->split(text, [this](std::string_view word) { add_word(word); });
    } else {
      add_word(text);
    }
  }

  void add_word(std::string_view word) {
    // To the byte tokenizer a whole file is one word.
    const size_t stride = state_.bpe.joins_bytes() ? word.size() : batch;
    for (size_t at = 0; at < word.size(); at += stride) {
      state_.bpe.encode(word.substr(at, stride), ids_);
      hand_over_if_full();
    }
  }

  void add_token(int32_t id) {
    ids_.push_back(id);
    hand_over_if_full();
  }

  void hand_over_if_full() {
    if (ids_.size() < batch) return;
    receive_(ids_);
    ids_.clear();
  }

  const detail::TokenizerState& state_;
  const Receiver& receive_;
  std::vector<int32_t> ids_;
};

}  // namespace

void Tokenizer::encode(std::string_view text, const Receiver& receive) const {
  if (const auto bad = detail::find_bad_utf8(text)) {
    refuse("the text to tokenize is not UTF-8: it has the byte 0x{:02X} at offset {}.",
           static_cast<uint8_t>(text[*bad]), *bad);
  }
  Encoder(*state_, receive).run(text);
}

std::vector<int32_t> Tokenizer::encode(std::string_view text) const {
  std::vector<int32_t> ids;
  encode(text,
         [&](std::span<const int32_t> more) { ids.insert(ids.end(), more.begin(), more.end()); });
  return ids;
}

std::string Tokenizer::decode(std::span<const int32_t> ids) const {
  std::string text;
  for (const int32_t id : ids) {
    if (id >= 0 && id < size()) text += state_->texts[id];
  }
  return text;
}

int32_t Tokenizer::size() const { return static_cast<int32_t>(state_->texts.size()); }
std::optional<int32_t> Tokenizer::bos() const { return state_->bos; }
std::optional<int32_t> Tokenizer::eos() const { return state_->eos; }
bool Tokenizer::starts_with_bos() const { return state_->starts_with_bos; }
std::optional<int32_t> Tokenizer::find(std::string_view token) const { return state_->find(token); }
const std::string& Tokenizer::chat_template() const { return state_->chat_template; }

}  // namespace guardbit
