#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "engine/format.h"

namespace guardbit {

inline constexpr int max_rank = 6;

/// Consecutive elements in a device's memory, aligned only to their own size. Null means absent.
struct Array {
  void* data = nullptr;
  Format format;

  constexpr explicit operator bool() const { return data != nullptr; }
  constexpr Array operator+(int64_t elements) const {
    return {static_cast<char*>(data) + elements * element_bytes(format), format};
  }
};

/// Elements at any strides, counted in elements. A stride of zero repeats them.
struct View {
  Array array;
  int rank = 0;
  std::array<int64_t, max_rank> shape{}, strides{};
};

/// Memory, and the two kernels that tensors and the tape need. The rest are in ops/kernels.h.
///
/// Work runs in the order of the calls. Only `download` and `synchronize` wait for it. Every kernel
/// widens what it reads to float, or to double if any of its arrays is fp64, and rounds once when
/// it writes.
class Device {
 public:
  virtual ~Device() = default;

  /// "cpu" or "cuda".
  virtual std::string_view name() const = 0;
  /// The processor and instruction set, for people.
  virtual std::string description() const = 0;

  /// Aligned to 256 bytes. Out of memory is an exception that says how to use less.
  virtual void* allocate(int64_t bytes) = 0;
  virtual void release(void* data, int64_t bytes) noexcept = 0;
  /// The bytes that a run may use in all, and the most that this process has held.
  virtual int64_t memory_limit() const = 0;
  virtual int64_t peak_memory() const = 0;

  /// The host's bytes may be reused as soon as this returns.
  virtual void upload(void* to, const void* from, int64_t bytes) = 0;
  virtual void download(void* to, const void* from, int64_t bytes) = 0;
  virtual void zero(void* data, int64_t bytes) = 0;
  virtual void synchronize() = 0;
  /// The cudaStream_t that a card's work is queued on, for libraries that work beside it.
  virtual void* queue() const { return nullptr; }

  /// Copies between views of one shape. Equal formats, integers included, are copied bit for bit;
  /// otherwise both are floating. Axes that could be merged already are.
  virtual void convert(const View& from, const View& to) = 0;

  static constexpr size_t max_terms = 4;
  /// out = ((terms[0] + terms[1]) + ...), for up to `max_terms`. `out` may be one of the terms.
  virtual void add(std::span<const Array> terms, Array out, int64_t count) = 0;
};

Device& cpu();

/// "cpu", "cuda" or "cuda:N". Refuses a device that this machine lacks, and says what is missing.
Device& open_device(std::string_view name);

}  // namespace guardbit
