#include "train/data/token_store.h"

#include <algorithm>
#include <array>
#include <bit>

#include "engine/error.h"
#include "engine/text.h"

namespace guardbit::detail {

static_assert(std::endian::native == std::endian::little);

PackedIds::PackedIds(int32_t vocabulary_size)
    : bits_(std::bit_width(static_cast<uint32_t>(std::max(vocabulary_size - 1, 1)))) {}

void PackedIds::push_back(int32_t id) {
  const int64_t bit = size_++ * bits_;
  while (std::ssize(words_) < bit / 32 + 2) words_.push_back(0);
  const uint64_t shifted = static_cast<uint64_t>(id) << bit % 32;
  words_[bit / 32] |= static_cast<uint32_t>(shifted);
  words_[bit / 32 + 1] |= static_cast<uint32_t>(shifted >> 32);
  largest_ = std::max(largest_, id);
}

std::vector<int32_t> PackedIds::read(int64_t first, int64_t count) const {
  std::vector<int32_t> ids;
  for (int64_t bit = first * bits_; std::ssize(ids) < count; bit += bits_) {
    const uint64_t pair = uint64_t{words_[bit / 32 + 1]} << 32 | words_[bit / 32];
    ids.push_back(static_cast<int32_t>(pair >> bit % 32 & ((uint64_t{1} << bits_) - 1)));
  }
  return ids;
}

StoredIds::StoredIds(const fs::path& path) : file_(std::make_unique<InputFile>(path)) {
  const InputFile& file = *file_;
  const auto reject = [&](std::string_view fault) {
    refuse(
        "{} {}. A .bin file must hold 16-bit token ids and nothing else, as NumPy's "
        "astype('uint16').tofile() writes them.",
        path.string(), fault);
  };
  const uint64_t bytes = file.size();
  if (bytes % 2 != 0 || bytes < 4) reject(fmt::format("has {} bytes", bytes));
  uint32_t magic = 0;
  file.read(0, &magic, sizeof magic);
  if (magic == 20240520 || magic == 20240801) reject("starts with llm.c's header");
  std::string opening(std::min<uint64_t>(bytes, 6), '\0');
  file.read(0, opening.data(), opening.size());
  if (opening == "\x93NUMPY") reject("starts with the header that numpy.save writes");
  if (opening.starts_with("PK\3\4")) reject("is a zip archive, as torch.save writes");
  if (lower_case(path.extension().string()) != ".bin") reject("is compressed");

  std::array<uint16_t, 2> largest_by_parity{};
  std::vector<uint16_t> piece;
  for (int64_t at = 0; at < size(); at += std::ssize(piece)) {
    piece.resize(std::min<int64_t>(1 << 18, size() - at));
    file.read(2 * at, piece.data(), 2 * piece.size());
    for (size_t i = 0; i < piece.size(); ++i) {
      largest_by_parity[i % 2] = std::max(largest_by_parity[i % 2], piece[i]);
    }
  }
  largest_ = std::max(largest_by_parity[0], largest_by_parity[1]);
  // Every second id is then the upper half of a wider one.
  const bool are_halves = largest_by_parity[1] <= (largest_ > 64 ? 3 : 0) && largest_ > 0;
  if (size() >= 64 && are_halves) reject("seems to hold wider ids");
}

std::vector<int32_t> StoredIds::read(int64_t first, int64_t count) const {
  std::vector<uint16_t> ids(count);
  file_->read(2 * first, ids.data(), 2 * count);
  return {ids.begin(), ids.end()};
}

}  // namespace guardbit::detail
