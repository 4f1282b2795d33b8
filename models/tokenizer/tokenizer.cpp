#include "models/tokenizer/tokenizer.h"

#include <algorithm>

#include "engine/error.h"
#include "models/tokenizer/state.h"

namespace guardbit {
namespace detail {

void AddedTokens::add(const std::string& text, Token token) {
  tokens_[text] = token;
  std::vector<size_t>& lengths = lengths_[static_cast<uint8_t>(text[0])];
  const auto place = std::lower_bound(lengths.begin(), lengths.end(), text.size(), std::greater{});
  if (place == lengths.end() || *place != text.size()) lengths.insert(place, text.size());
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

namespace {

std::string replaced(std::string prefix, std::string_view text, std::string_view from,
                     std::string_view to) {
  std::string result = std::move(prefix);
  // A string that grows by doubling would hold a large file's text three times over.
  const size_t most = from.empty() ? 0 : std::count(text.begin(), text.end(), from[0]);
  result.reserve(result.size() + text.size() + most * to.size());
  for (size_t at = 0; !from.empty() && (at = text.find(from)) != text.npos;) {
    result.append(text.substr(0, at)).append(to);
    text.remove_prefix(at + from.size());
  }
  result.append(text);
  return result;
}

}  // namespace

std::string TokenizerSteps::normalised(std::string_view text) const {
  std::string result(normalisers.empty() ? text : "");
  for (const Normaliser& step : normalisers) {
    if (text.empty()) break;
    result = step.nfc ? to_nfc(text) : replaced(step.prefix, text, step.from, step.to);
    text = result;
  }
  return result;
}

std::optional<int32_t> TokenizerSteps::find(std::string_view text) const {
  const auto found = added.find(text);
  return found != added.end() ? found->second : bpe.find(text);
}

}  // namespace detail

namespace {

using Receiver = std::function<void(std::span<const int32_t>)>;

// Carries one text through the steps of encoding. Each step hands its pieces to the next.
class Encoder {
 public:
  Encoder(const detail::TokenizerSteps& steps, const Receiver& receive)
      : steps_(steps), receive_(receive) {}

  void run(std::string_view text) {
    steps_.added_before_normalising.split(
        text, [this](std::string_view piece) { normalise(piece); },
        [this](int32_t id) { add_token(id); });
    receive_(ids_);
  }

 private:
  static constexpr size_t batch = 4096;

  void normalise(std::string_view text) {
    const std::string normal = steps_.normalisers.empty() ? "" : steps_.normalised(text);
    steps_.added_after_normalising.split(
        steps_.normalisers.empty() ? text : normal,
        [this](std::string_view piece) { split(piece, 0); }, [this](int32_t id) { add_token(id); });
  }

  void split(std::string_view text, size_t step) {
    using Prefix = detail::Splitter::Prefix;
    if (step == steps_.splitters.size()) return add_word(text);
    const auto& [pattern, prefix, space] = steps_.splitters[step];
    const bool lacks_prefix =
        (prefix == Prefix::always || (prefix == Prefix::first_piece && is_first_piece_)) &&
        !text.starts_with(' ') && !text.starts_with(space);
    std::string respelled;
    if (lacks_prefix || space != " ") {
      text = respelled = detail::replaced(lacks_prefix ? space : "", text, " ", space);
    }
    if (!pattern) return split(text, step + 1);
    pattern->split(text, [this, step](std::string_view piece) { split(piece, step + 1); });
  }

  void add_word(std::string_view word) {
    is_first_piece_ = false;
    // To some tokenizers a whole file is one word.
    while (!word.empty()) {
      const size_t length = steps_.bpe.separable_start(word);
      steps_.bpe.encode(word.substr(0, length), ids_);
      word.remove_prefix(length);
      hand_over_if_full();
    }
  }

  void add_token(int32_t id) {
    is_first_piece_ = false;
    ids_.push_back(id);
    hand_over_if_full();
  }

  void hand_over_if_full() {
    if (ids_.size() < batch) return;
    receive_(ids_);
    ids_.clear();
  }

  const detail::TokenizerSteps& steps_;
  const Receiver& receive_;
  bool is_first_piece_ = true;
  std::vector<int32_t> ids_;
};

}  // namespace

void Tokenizer::encode(std::string_view text, const Receiver& receive) const {
  if (is_missing()) throw InputError(state_->absence);
  if (const auto bad = detail::find_bad_utf8(text)) {
    refuse("the text to tokenize is not UTF-8: it has the byte 0x{:02X} at offset {}.",
           static_cast<uint8_t>(text[*bad]), *bad);
  }
  Encoder(*state_->steps, receive).run(text);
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
    if (id >= 0 && id < size()) text += state_->steps->texts[id];
  }
  return text;
}

bool Tokenizer::is_missing() const { return !state_->absence.empty(); }
int32_t Tokenizer::size() const { return static_cast<int32_t>(state_->steps->texts.size()); }
int32_t Tokenizer::ordinary_size() const { return state_->steps->ordinary_size; }
std::optional<int32_t> Tokenizer::bos() const { return state_->bos; }
std::optional<int32_t> Tokenizer::eos() const { return state_->eos; }
bool Tokenizer::starts_with_bos() const { return state_->steps->opening.has_value(); }
bool Tokenizer::adds_space_in_front() const { return state_->steps->adds_space_in_front; }
bool Tokenizer::is_special(int32_t id) const { return state_->steps->special.contains(id); }
const std::string& Tokenizer::chat_template() const { return state_->chat_template; }
const fs::path& Tokenizer::folder() const { return state_->folder; }

std::optional<int32_t> Tokenizer::find(std::string_view token) const {
  return state_->steps->find(token);
}

}  // namespace guardbit
