#pragma once

#include <cstdint>

#include "engine/system.h"

namespace guardbit::detail {

/// Tensor memory. Freed blocks are joined and reused, so a steady step makes no system call and
/// takes no page fault, even when the lengths of its rows change.
void* pool_allocate(int64_t bytes);
void pool_release(void* data, int64_t bytes) noexcept;

void* push_scratch(int64_t bytes);
void pop_scratch() noexcept;

/// A kernel's uninitialised working memory, aligned to 64 bytes. Each thread reuses its own, which
/// is therefore likely to be in that core's cache.
template <class T>
class Scratch {
 public:
  explicit Scratch(int64_t count) : data_(static_cast<T*>(push_scratch(count * sizeof(T)))) {}
  ~Scratch() { pop_scratch(); }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  operator T*() const { return data_; }

 private:
  T* data_;
};

/// Gives idle memory back to the system, and has `cpu().peak_memory()` measure afresh from here.
/// False if the system does not allow that.
bool restart_peak_resident_bytes();

}  // namespace guardbit::detail
