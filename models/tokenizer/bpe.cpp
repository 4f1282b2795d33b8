#include "models/tokenizer/bpe.h"

#include <algorithm>
#include <charconv>
#include <queue>

#include "engine/error.h"
#include "io/unicode.h"

namespace guardbit::detail {
namespace {

constexpr int32_t none = -1;
constexpr uint32_t no_rank = UINT32_MAX;

uint64_t pack(uint32_t high, uint32_t low) { return uint64_t{high} << 32 | low; }

bool continues_character(char byte) { return (static_cast<uint8_t>(byte) & 0xC0) == 0x80; }

std::string_view first_character(std::string_view text) {
  return {text.begin(), std::find_if_not(text.begin() + 1, text.end(), continues_character)};
}

std::string_view last_character(std::string_view text) {
  size_t start = text.size() - 1;
  while (start > 0 && continues_character(text[start])) --start;
  return text.substr(start);
}

uint64_t pack(std::string_view left_character, std::string_view right_character) {
  const auto number = [](std::string_view character) {
    uint32_t bytes = 0;
    for (const uint8_t byte : character) bytes = bytes << 8 | byte;
    return bytes;
  };
  return pack(number(left_character), number(right_character));
}

std::string fallback_token(int byte) { return fmt::format("<0x{:02X}>", byte); }

}  // namespace

Bpe::Bpe(TextMap<int32_t> vocabulary, Symbols symbols, bool ignore_merges)
    : vocabulary_(std::move(vocabulary)), symbols_(symbols), ignore_merges_(ignore_merges) {
  int32_t size = 0;
  for (const auto& [token, id] : vocabulary_) size = std::max(size, id + 1);
  merges_whole_ = std::vector<std::atomic<bool>>(size);
  merges_.reserve(2 * vocabulary_.size());
  for (int byte = 0; byte < 256; ++byte) {
    const std::string token =
        symbols == Symbols::bytes ? std::string(1, static_cast<char>(byte)) : fallback_token(byte);
    byte_ids_[byte] = find(token).value_or(none);
  }
}

std::optional<char> Bpe::fallback_byte(std::string_view token) {
  if (token.size() != 6 || !token.starts_with("<0x")) return std::nullopt;
  uint8_t byte = 0;
  std::from_chars(token.data() + 3, token.data() + 5, byte, 16);
  return token == fallback_token(byte) ? std::optional(static_cast<char>(byte)) : std::nullopt;
}

bool Bpe::add_merge(const std::string& left, const std::string& right) {
  const auto first = find(left), second = find(right), result = find(left + right);
  if (!first || !second || !result) return false;
  merges_[pack(*first, *second)] = {.rank = next_rank_++, .result = *result};
  if (symbols_ == Symbols::characters && !left.empty() && !right.empty()) {
    joints_.insert(pack(last_character(left), first_character(right)));
    merges_fallback_ |= fallback_byte(left) || fallback_byte(right);
  }
  return true;
}

size_t Bpe::separable_start(std::string_view word) const {
  constexpr size_t some = 4096;
  if (symbols_ == Symbols::bytes)
    return joins_symbols() ? word.size() : std::min(word.size(), some);
  if (ignore_merges_ || merges_fallback_) return word.size();
  std::string_view last = first_character(word);
  for (size_t at = last.size(); at < word.size(); at += last.size()) {
    const std::string_view next = first_character(word.substr(at));
    if (!joints_.contains(pack(last, next))) return at;
    last = next;
  }
  return word.size();
}

std::optional<int32_t> Bpe::find(std::string_view token) const {
  const auto found = vocabulary_.find(token);
  if (found == vocabulary_.end()) return std::nullopt;
  return found->second;
}

void Bpe::encode(std::string_view word, std::vector<int32_t>& ids) const {
  if (symbols_ == Symbols::bytes && !joins_symbols()) {
    for (const uint8_t byte : word) {
      if (byte_ids_[byte] != none) ids.push_back(byte_ids_[byte]);
    }
    return;
  }
  const auto whole = find(word);
  if (whole && (ignore_merges_ || merges_whole_[*whole].load(std::memory_order_relaxed))) {
    ids.push_back(*whole);
    return;
  }
  const size_t before = ids.size();
  merge(word, ids);
  if (whole && ids.size() == before + 1 && ids.back() == *whole) {
    merges_whole_[*whole].store(true, std::memory_order_relaxed);
  }
}

void Bpe::merge(std::string_view word, std::vector<int32_t>& ids) const {
  if (word.size() > word_limit) {
    refuse("the text \"{}\" runs for {} bytes without a break, and the limit for one word is {}.",
           excerpt(word), word.size(), word_limit);
  }
  struct Symbol {
    int32_t id;
    int32_t previous;
    int32_t next;
    Merge with_next{no_rank, none};
  };
  std::vector<Symbol> symbols;
  symbols.reserve(word.size());
  const auto add = [&](int32_t id) {
    const auto at = static_cast<int32_t>(symbols.size());
    if (id != none) symbols.push_back({id, at - 1, at + 1});
  };
  while (!word.empty()) {
    const std::string_view piece = symbols_ == Symbols::bytes ? word : first_character(word);
    word.remove_prefix(piece.size());
    if (const auto id = symbols_ == Symbols::bytes ? std::nullopt : find(piece)) {
      add(*id);
    } else {
      for (const uint8_t byte : piece) add(byte_ids_[byte]);
    }
  }
  if (symbols.empty()) return;
  symbols.back().next = none;

  // Lowest rank first, then leftmost. An entry is stale once its symbol's pair has another rank.
  std::vector<uint64_t> storage;
  storage.reserve(symbols.size());
  std::priority_queue queue(std::greater<>{}, std::move(storage));
  const auto offer = [&](int32_t at) {
    Symbol& symbol = symbols[at];
    symbol.with_next.rank = no_rank;
    if (symbol.next == none) return;
    const auto found = merges_.find(pack(symbol.id, symbols[symbol.next].id));
    if (found == merges_.end()) return;
    symbol.with_next = found->second;
    queue.push(pack(symbol.with_next.rank, at));
  };
  for (int32_t at = 0; at < std::ssize(symbols); ++at) offer(at);

  while (!queue.empty()) {
    const uint64_t entry = queue.top();
    queue.pop();
    const auto at = static_cast<int32_t>(entry & UINT32_MAX);
    Symbol& left = symbols[at];
    if (left.with_next.rank != entry >> 32) continue;
    Symbol& right = symbols[left.next];
    right.with_next.rank = no_rank;
    left.id = left.with_next.result;
    left.next = right.next;
    if (left.next != none) symbols[left.next].previous = at;
    offer(at);
    if (left.previous != none) offer(left.previous);
  }
  for (int32_t at = 0; at != none; at = symbols[at].next) ids.push_back(symbols[at].id);
}

}  // namespace guardbit::detail
