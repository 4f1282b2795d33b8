#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <vector>

#include "io/files.h"

namespace guardbit::detail {

/// A growing list of ids that takes only the bits that the vocabulary needs. As 32-bit numbers, the
/// ids of a text would take up to four times its size.
class PackedIds {
 public:
  explicit PackedIds(int32_t vocabulary_size);

  void push_back(int32_t id);
  std::vector<int32_t> read(int64_t first, int64_t count) const;
  int64_t size() const { return size_; }
  int32_t largest() const { return largest_; }

 private:
  int bits_;
  int64_t size_ = 0;
  int32_t largest_ = 0;
  std::deque<uint32_t> words_;
};

/// A file of little-endian 16-bit ids with no header, as nanoGPT writes it, which may be larger
/// than memory. It is read once from end to end, to find the largest id. A file of another kind is
/// an InputError.
class StoredIds {
 public:
  explicit StoredIds(const fs::path& path);

  /// Fails if the file has been written to since it was opened.
  std::vector<int32_t> read(int64_t first, int64_t count) const;
  int64_t size() const { return int64_t(file_->size() / 2); }
  int32_t largest() const { return largest_; }

 private:
  std::unique_ptr<const InputFile> file_;
  int32_t largest_ = 0;
};

}  // namespace guardbit::detail
