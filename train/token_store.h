#pragma once

#include <cstdint>
#include <deque>
#include <memory>

#include "engine/files.h"

namespace guardbit::detail {

/// A growing list of ids that takes only the bits that the vocabulary needs. As 32-bit numbers, the
/// ids of a text would take up to four times its size.
class PackedIds {
 public:
  explicit PackedIds(int32_t vocabulary_size);

  void push_back(int32_t id);
  int32_t operator[](int64_t index) const;
  int64_t size() const { return size_; }
  int32_t largest() const { return largest_; }

 private:
  int bits_;
  int64_t size_ = 0;
  int32_t largest_ = 0;
  std::deque<uint32_t> words_;
};

/// A memory-mapped file of little-endian 16-bit ids with no header, as nanoGPT writes it. It is
/// read once from end to end, to find the largest id. A file of another kind is an InputError.
class MappedIds {
 public:
  explicit MappedIds(const fs::path& path);

  int32_t operator[](int64_t index) const { return ids_.get()[index]; }
  int64_t size() const { return size_; }
  int32_t largest() const { return largest_; }

 private:
  int64_t size_ = 0;
  int32_t largest_ = 0;
  std::shared_ptr<const uint16_t> ids_;
};

}  // namespace guardbit::detail
