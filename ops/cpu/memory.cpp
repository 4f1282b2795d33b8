#include "ops/cpu/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <vector>

#include "engine/error.h"
#include "engine/parallel.h"
#include "engine/text.h"

namespace guardbit::detail {
namespace {

constexpr int64_t alignment = 256;

// AddressSanitizer sees an overrun only if every buffer is an allocation of its own.
#ifdef __SANITIZE_ADDRESS__
constexpr bool reuse = false;
#else
constexpr bool reuse = true;
#endif

[[noreturn]] void out_of_memory(int64_t bytes) {
  throw OutOfMemory(fmt::format(
      "out of memory: {} more were needed. Lower --micro-batch or --seq-len, or add --recompute.",
      byte_size(double(bytes))));
}

void* allocate_alone(int64_t bytes) {
  void* data = nullptr;
  if (posix_memalign(&data, alignment, std::max<int64_t>(bytes, 1)) != 0) out_of_memory(bytes);
  return data;
}

// Best fit over large mappings. Pages count as memory only once they are touched.
class Pool {
 public:
  void* allocate(int64_t bytes) {
    const std::lock_guard lock(mutex_);
    const auto same = std::ranges::find(recent_.rbegin(), recent_.rend(), bytes, &Block::bytes);
    if (same != recent_.rend()) {
      char* const start = same->start;
      recent_.erase(std::next(same).base());
      return start;
    }
    if (bytes > small) join_recent(0);
    if (by_size_.lower_bound({bytes, nullptr}) == by_size_.end()) grow(bytes);
    const auto [size, start] = *by_size_.lower_bound({bytes, nullptr});
    remove(start);
    if (size > bytes) insert(start + bytes, size - bytes);
    return start;
  }

  void release(char* start, int64_t bytes) {
    const std::lock_guard lock(mutex_);
    if (bytes > small) return join(start, bytes);
    recent_.push_back({start, bytes});
    join_recent(most_recent);
  }

  void drop_idle_pages() {
    const std::lock_guard lock(mutex_);
    join_recent(0);
    for (const auto& [start, bytes] : by_start_) drop_pages(start, bytes);
  }

 private:
  // A small block that was just freed is kept whole for the next op, which often wants the same
  // size. Cutting and joining it would cost more than a small op's arithmetic.
  static constexpr int64_t small = 32 << 10;
  static constexpr size_t most_recent = 32;
  struct Block {
    char* start;
    int64_t bytes;
  };

  void join_recent(size_t keep) {
    for (; recent_.size() > keep; recent_.erase(recent_.begin()))
      join(recent_[0].start, recent_[0].bytes);
  }

  void join(char* start, int64_t bytes) {
    if (by_start_.contains(start + bytes) && !mappings_.contains(start + bytes)) {
      bytes += remove(start + bytes);
    }
    auto before = by_start_.lower_bound(start);
    if (before != by_start_.begin() && !mappings_.contains(start)) {
      --before;
      if (before->first + before->second == start) {
        start = before->first;
        bytes += remove(start);
      }
    }
    insert(start, bytes);
  }

  void grow(int64_t bytes) {
    // Mappings that lie wholly idle were too small for this request: give them back first.
    std::erase_if(mappings_, [&](const auto& mapping) {
      const auto block = by_start_.find(mapping.first);
      if (block == by_start_.end() || block->second != mapping.second) return false;
      munmap(mapping.first, remove(mapping.first));
      return true;
    });
    // The system would promise any amount, and kill the process once that was touched.
    int64_t in_use = 0;
    for (const auto& [start, size] : mappings_) in_use += size;
    for (const auto& [start, size] : by_start_) in_use -= size;
    if (bytes > host_memory_limit() - in_use) out_of_memory(bytes);
    // Large, so that the untouched end is the worst fit, and is taken only when no hole will do.
    const int64_t size = round_up(std::max(bytes, host_memory_limit() / 4), 2 << 20);
    void* start = reserve_pages(size);
    if (start == nullptr) out_of_memory(bytes);
    mappings_[static_cast<char*>(start)] = size;
    insert(static_cast<char*>(start), size);
  }

  void insert(char* start, int64_t bytes) {
    by_start_[start] = bytes;
    by_size_.emplace(bytes, start);
  }

  int64_t remove(char* start) {
    const int64_t bytes = by_start_.extract(start).mapped();
    by_size_.erase({bytes, start});
    return bytes;
  }

  std::mutex mutex_;
  std::vector<Block> recent_;
  std::map<char*, int64_t> mappings_, by_start_;
  std::set<std::pair<int64_t, char*>> by_size_;
};

Pool& pool() {
  static Pool& forever = *new Pool;  // A static tensor may be released after any other static.
  return forever;
}

// From the pool, for its huge pages: scattered small ones would crowd some of L2's sets.
struct ScratchStack {
  struct Release {
    int64_t bytes;
    void operator()(void* data) const { pool_release(data, bytes); }
  };
  using Slot = std::unique_ptr<void, Release>;
  std::vector<Slot> slots;
  size_t depth = 0;
};

thread_local ScratchStack scratch;

}  // namespace

void* pool_allocate(int64_t bytes) {
  return reuse ? pool().allocate(round_up(bytes, alignment)) : allocate_alone(bytes);
}

void pool_release(void* data, int64_t bytes) noexcept {
  reuse ? pool().release(static_cast<char*>(data), round_up(bytes, alignment)) : free(data);
}

void* push_scratch(int64_t bytes) {
  if (scratch.depth == scratch.slots.size()) scratch.slots.emplace_back();
  ScratchStack::Slot& slot = scratch.slots[scratch.depth];
  if (!slot || slot.get_deleter().bytes < bytes || !reuse) {
    slot.reset();
    bytes = std::max<int64_t>(bytes, 1);
    slot = {pool_allocate(bytes), {bytes}};
  }
  ++scratch.depth;
  return slot.get();
}

void pop_scratch() noexcept { --scratch.depth; }

bool restart_peak_resident_bytes() {
  pool().drop_idle_pages();
  return forget_peak_resident_bytes();
}

}  // namespace guardbit::detail
