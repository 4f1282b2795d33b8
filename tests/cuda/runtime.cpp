// The part of the CUDA runtime that the back end calls, with its rules enforced.

#include <cuda_runtime_api.h>
#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <utility>
#include <vector>

#include "tests/cuda/simulator.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(data, bytes) ((void)(data), (void)(bytes))
#define ASAN_UNPOISON_MEMORY_REGION(data, bytes) ((void)(data), (void)(bytes))
#endif

struct CUevent_st {
  int64_t after = 0;  // This much work comes before it.
  cudaStream_t stream = nullptr;
};

namespace guardbit::simulator {
namespace {

constexpr size_t arena_bytes = size_t{1} << 30;
constexpr size_t guard_bytes = 256;
constexpr char unwritten = char(0xff);  // NaN in every floating format.
// Each page that is touched makes every later mprotect slower.
constexpr size_t most_marked = 256 << 10;

struct Gpu {
  char* arena = static_cast<char*>(
      mmap(nullptr, arena_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  size_t arena_used = 0;
  std::map<const char*, size_t> live, pinned;
  std::map<size_t, std::vector<char*>> spare;
  std::deque<std::function<void()>> queue;
  int64_t finished = 0, waits = 0, live_bytes = 0;
  int current = 0;
  // Under `only_counts`: the next address, which looks like no real one and no small number.
  uintptr_t unused_address = uintptr_t{0x5a3c} << 48;
  // Each wait between our stream and another library's, such as "7>gpu ".
  std::string orders;
};

// Never destroyed, since tensors may outlive main.
Gpu& gpu() {
  static Gpu* const only = new Gpu;
  return *only;
}

size_t block_bytes(size_t bytes) { return std::bit_ceil(bytes + guard_bytes); }

bool holds_range(const std::map<const char*, size_t>& blocks, const void* data, size_t bytes) {
  const auto* first = static_cast<const char*>(data);
  auto block = blocks.upper_bound(first);
  if (block == blocks.begin()) return false;
  --block;
  return first + bytes <= block->first + block->second;
}

// To plant a write past the end, every allocation loses its last byte.
size_t usable(size_t bytes) {
  static const bool short_by_one = planted("overrun");
  return bytes - short_by_one;
}

int64_t submitted() { return gpu().finished + std::ssize(gpu().queue); }

cudaError_t wait_for(int64_t work) {
  Gpu& c = gpu();
  if (c.finished >= work) return cudaSuccess;
  ++c.waits;
  mprotect(c.arena, c.arena_used, PROT_READ | PROT_WRITE);
  for (; c.finished < work; ++c.finished) {
    c.queue.front()();
    c.queue.pop_front();
  }
  mprotect(c.arena, c.arena_used, PROT_NONE);
  return cudaSuccess;
}

void count_copy(size_t bytes) {
  Tally& tally = tallies()["copies and fills"];
  ++tally.launches, tally.bytes += int64_t(bytes);
}

void require_device(const void* data, size_t bytes) {
  if (!on_device(data, int64_t(bytes))) violation("a copy or fill is outside the GPU's memory");
}

}  // namespace

Options& options() {
  static Options only;
  return only;
}

bool planted(std::string_view fault) {
  const char* name = std::getenv("GUARDBIT_PLANT");
  return name != nullptr && name == fault;
}

int64_t waits() { return gpu().waits; }
int64_t live_bytes() { return gpu().live_bytes; }
int capability() { return gpu().current == 0 ? 90 : 75; }

void enqueue(std::function<void()> work) {
  if (!options().only_counts) gpu().queue.push_back(std::move(work));
}

// Once another library's stream has been named, the host's memory stands in for that library's.
bool on_device(const void* data, int64_t bytes) {
  const bool is_foreign = data < gpu().arena || data >= gpu().arena + arena_bytes;
  return holds_range(gpu().live, data, bytes) || (is_foreign && !gpu().orders.empty());
}

int64_t bytes_from(const void* data) {
  if (!holds_range(gpu().live, data, 1)) return 0;
  const auto& [first, bytes] = *std::prev(gpu().live.upper_bound(static_cast<const char*>(data)));
  return first + bytes - static_cast<const char*>(data);
}

void violation(const std::string& rule) {
  std::fprintf(stderr, "The simulated GPU stopped: %s.\n", rule.c_str());
  std::_Exit(1);
}

}  // namespace guardbit::simulator

using namespace guardbit::simulator;

cudaError_t cudaGetLastError() { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t) { return "the simulated runtime refused"; }

cudaError_t cudaGetDeviceCount(int* count) {
  *count = options().gpus;
  return *count > 0 ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaSetDevice(int device) {
  gpu().current = device;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {.name = "simulated GPU"};
  properties->major = device == 0 ? 9 : 7;
  properties->minor = device == 0 ? 0 : 5;
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *total = *free = arena_bytes;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  *stream = reinterpret_cast<cudaStream_t>(&gpu());
  return cudaSuccess;
}
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return wait_for(submitted()); }

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  *event = new CUevent_st;
  return cudaSuccess;
}
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return cudaEventCreate(event);
}
cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  *event = {submitted(), stream};
  return cudaSuccess;
}

// The other library's work is the host's, and so it sees ours only if it has waited for it.
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  const auto name = [](const void* s) {
    return s == &gpu() ? "gpu" : std::to_string(uintptr_t(s));
  };
  gpu().orders += name(event->stream) + ">" + name(stream) + " ";
  return name(stream) == "gpu" ? cudaSuccess : wait_for(event->after);
}
extern "C" const char* guardbit_simulated_orders() { return gpu().orders.c_str(); }

cudaError_t cudaEventSynchronize(cudaEvent_t event) { return wait_for(event->after); }

// The clock ticks once for each piece of work.
cudaError_t cudaEventElapsedTime(float* elapsed, cudaEvent_t begin, cudaEvent_t end) {
  *elapsed = float(end->after - begin->after);
  return end->after <= gpu().finished ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaMemPoolCreate(cudaMemPool_t* pool, const cudaMemPoolProps*) {
  *pool = reinterpret_cast<cudaMemPool_t>(&gpu());
  return cudaSuccess;
}
cudaError_t cudaMemPoolDestroy(cudaMemPool_t) { return cudaSuccess; }
cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t, cudaMemPoolAttr, void*) { return cudaSuccess; }
cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t, cudaMemPoolAttr attribute, void* value) {
  *static_cast<uint64_t*>(value) =
      attribute == cudaMemPoolAttrUsedMemCurrent ? gpu().live_bytes : gpu().arena_used;
  return cudaSuccess;
}

cudaError_t cudaMallocFromPoolAsync(void** data, size_t bytes, cudaMemPool_t, cudaStream_t) {
  Gpu& c = gpu();
  const size_t size = block_bytes(bytes);
  if (options().only_counts) {
    *data = std::bit_cast<void*>(std::exchange(c.unused_address, c.unused_address + size + 256));
    c.unused_address -= c.unused_address % 256;
    c.live[static_cast<char*>(*data)] = bytes;
    return cudaSuccess;
  }
  std::vector<char*>& spare = c.spare[size];
  if (spare.empty()) {
    if (size > arena_bytes - c.arena_used) return cudaErrorMemoryAllocation;
    spare.push_back(c.arena + c.arena_used);
    c.arena_used += size;
  }
  char* block = spare.back();
  spare.pop_back();
  c.live[block] = bytes;
  c.live_bytes += int64_t(bytes);
  enqueue([=] {
    ASAN_UNPOISON_MEMORY_REGION(block, size);
    std::memset(block, unwritten, std::min(bytes, most_marked));
    std::memset(block + usable(bytes), unwritten, guard_bytes);
    ASAN_POISON_MEMORY_REGION(block + usable(bytes), size - usable(bytes));
  });
  *data = block;
  return cudaSuccess;
}

cudaError_t cudaFreeAsync(void* data, cudaStream_t) {
  Gpu& c = gpu();
  auto* block = static_cast<char*>(data);
  const auto entry = c.live.extract(block);
  if (!entry) violation("memory was freed that is not allocated");
  if (options().only_counts) return cudaSuccess;
  const size_t bytes = entry.mapped();
  c.live_bytes -= int64_t(bytes);
  c.spare[block_bytes(bytes)].push_back(block);
  enqueue([=] {
    ASAN_UNPOISON_MEMORY_REGION(block, bytes + guard_bytes);
    if (!std::all_of(block + usable(bytes), block + usable(bytes) + guard_bytes,
                     [](char byte) { return byte == unwritten; })) {
      violation("a kernel wrote past the end of an allocation");
    }
    std::memset(block, unwritten, std::min(bytes, most_marked));
    ASAN_POISON_MEMORY_REGION(block, bytes + guard_bytes);
  });
  return cudaSuccess;
}

cudaError_t cudaMallocHost(void** data, size_t bytes) {
  *data = std::malloc(bytes);
  gpu().pinned[static_cast<char*>(*data)] = bytes;
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* data) {
  gpu().pinned.erase(static_cast<char*>(data));
  std::free(data);
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* data, int value, size_t bytes, cudaStream_t) {
  if (bytes == 0) return cudaSuccess;
  require_device(data, bytes);
  count_copy(bytes);
  enqueue([=] { std::memset(data, value, bytes); });
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t) {
  if (bytes == 0) return cudaSuccess;
  if (kind != cudaMemcpyDeviceToHost) require_device(to, bytes);
  if (kind != cudaMemcpyHostToDevice) require_device(from, bytes);
  count_copy(kind == cudaMemcpyDeviceToDevice ? 2 * bytes : bytes);
  if (options().only_counts && kind == cudaMemcpyDeviceToHost) std::memset(to, 0, bytes);
  if (options().only_counts && kind == cudaMemcpyHostToDevice) note_upload(to, from, bytes);
  enqueue([=] { std::memmove(to, from, bytes); });
  const void* host = kind == cudaMemcpyDeviceToHost ? to : from;
  const bool pageable = kind != cudaMemcpyDeviceToDevice && !holds_range(gpu().pinned, host, bytes);
  return pageable ? wait_for(submitted()) : cudaSuccess;
}
