#include "models/bpe.h"

#include <algorithm>
#include <queue>

#include "engine/error.h"
#include "models/unicode.h"

namespace guardbit::detail {
namespace {

constexpr int32_t none = -1;
constexpr uint32_t no_rank = UINT32_MAX;

uint64_t pack(uint32_t high, uint32_t low) { return uint64_t{high} << 32 | low; }

}  // namespace

Bpe::Bpe(TextMap<int32_t> vocabulary, bool ignore_merges)
    : vocabulary_(std::move(vocabulary)), ignore_merges_(ignore_merges) {
  int32_t size = 0;
  for (const auto& [token, id] : vocabulary_) size = std::max(size, id + 1);
  merges_whole_ = std::vector<std::atomic<bool>>(size);
  merges_.reserve(2 * vocabulary_.size());
  for (int byte = 0; byte < 256; ++byte) {
    byte_ids_[byte] = find(std::string(1, static_cast<char>(byte))).value_or(none);
  }
}

bool Bpe::add_merge(const std::string& left, const std::string& right) {
  const auto first = find(left), second = find(right), result = find(left + right);
  if (!first || !second || !result) return false;
  merges_[pack(*first, *second)] = {.rank = next_rank_++, .result = *result};
  return true;
}

std::optional<int32_t> Bpe::find(std::string_view token) const {
  const auto found = vocabulary_.find(token);
  if (found == vocabulary_.end()) return std::nullopt;
  return found->second;
}

void Bpe::encode(std::string_view word, std::vector<int32_t>& ids) const {
  if (!joins_bytes()) {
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
  for (const uint8_t byte : word) {
    const auto at = static_cast<int32_t>(symbols.size());
    if (byte_ids_[byte] != none) symbols.push_back({byte_ids_[byte], at - 1, at + 1});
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
