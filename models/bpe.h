#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace guardbit::detail {

struct TextHash {
  using is_transparent = void;
  size_t operator()(std::string_view text) const { return std::hash<std::string_view>{}(text); }
};

/// A map from strings that a string_view can search.
template <class Value>
using TextMap = std::unordered_map<std::string, Value, TextHash, std::equal_to<>>;

/// Byte-pair encoding of single words. Tokens are raw bytes.
class Bpe {
 public:
  /// Merging takes about 40 bytes of memory for each byte of a word.
  static constexpr size_t word_limit = size_t{4} << 20;

  Bpe() = default;
  /// With `ignore_merges`, a word in the vocabulary is one token even if no merges lead to it.
  Bpe(TextMap<int32_t> vocabulary, bool ignore_merges);

  /// Earlier merges go first. False if either part, or the two joined, is not a token.
  bool add_merge(const std::string& left, const std::string& right);

  /// Whether a word's tokens can depend on more than its single bytes.
  bool joins_bytes() const { return ignore_merges_ || !merges_.empty(); }
  std::optional<int32_t> find(std::string_view token) const;

  /// Appends the word's ids, in O(n log n). A byte that has no token is left out, as the
  /// `tokenizers` library leaves it out. Safe to call from several threads.
  void encode(std::string_view word, std::vector<int32_t>& ids) const;

 private:
  struct Merge {
    uint32_t rank;
    int32_t result;
  };

  void merge(std::string_view word, std::vector<int32_t>& ids) const;

  TextMap<int32_t> vocabulary_;
  bool ignore_merges_ = false;
  std::array<int32_t, 256> byte_ids_{};
  std::unordered_map<uint64_t, Merge> merges_;
  uint32_t next_rank_ = 0;
  // By id: the token's own text has been seen to merge into it. Most words then cost one look-up.
  mutable std::vector<std::atomic<bool>> merges_whole_;
};

}  // namespace guardbit::detail
