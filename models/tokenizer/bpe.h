#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <unordered_set>
#include <vector>

namespace guardbit::detail {

struct TextHash {
  using is_transparent = void;
  size_t operator()(std::string_view text) const { return std::hash<std::string_view>{}(text); }
};

/// A map from strings that a string_view can search.
template <class Value>
using TextMap = std::unordered_map<std::string, Value, TextHash, std::equal_to<>>;

/// Byte-pair encoding of single words.
class Bpe {
 public:
  /// Merging takes about 40 bytes of memory for each byte of a word.
  static constexpr size_t word_limit = size_t{4} << 20;

  /// What a word is cut into before any merge. A character that is no token falls back to the
  /// tokens of its bytes, which are spelled like `<0x0A>`.
  enum class Symbols { bytes, characters };

  Bpe() = default;
  /// With `ignore_merges`, a word in the vocabulary is one token even if no merges lead to it.
  Bpe(TextMap<int32_t> vocabulary, Symbols symbols, bool ignore_merges);

  /// The byte that a token such as `<0x0A>` stands for.
  static std::optional<char> fallback_byte(std::string_view token);

  /// Earlier merges go first. False if either part, or the two joined, is not a token.
  bool add_merge(const std::string& left, const std::string& right);

  /// The length of a start of the word that no token reaches out of, so that it can be encoded by
  /// itself. It may be the whole word.
  size_t separable_start(std::string_view word) const;
  std::optional<int32_t> find(std::string_view token) const;

  /// Appends the word's ids, in O(n log n). A byte that has no token is left out, as the
  /// `tokenizers` library leaves it out. Safe to call from several threads.
  void encode(std::string_view word, std::vector<int32_t>& ids) const;

 private:
  struct Merge {
    uint32_t rank;
    int32_t result;
  };

  bool joins_symbols() const { return ignore_merges_ || !merges_.empty(); }
  void merge(std::string_view word, std::vector<int32_t>& ids) const;

  TextMap<int32_t> vocabulary_;
  Symbols symbols_ = Symbols::bytes;
  bool ignore_merges_ = false;
  // The pairs of characters that some merge joins, and whether one takes a fallback byte.
  std::unordered_set<uint64_t> joints_;
  bool merges_fallback_ = false;
  std::array<int32_t, 256> byte_ids_{};
  std::unordered_map<uint64_t, Merge> merges_;
  uint32_t next_rank_ = 0;
  // By id: the token's own text has been seen to merge into it. Most words then cost one look-up.
  mutable std::vector<std::atomic<bool>> merges_whole_;
};

}  // namespace guardbit::detail
