#include "ops/cuda/stream.h"

#include <algorithm>
#include <cstring>
#include <limits>

#include "engine/error.h"

namespace guardbit::detail::cuda {
namespace {

double gibibytes(int64_t bytes) { return double(bytes) / (1 << 30); }

int64_t pool_bytes(cudaMemPool_t pool, cudaMemPoolAttr attribute) {
  uint64_t bytes = 0;
  check(cudaMemPoolGetAttribute(pool, attribute, &bytes), "read the memory pool's size");
  return int64_t(bytes);
}

}  // namespace

void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next launch would report it again.
  fail("CUDA failed to {}: {}.", doing, cudaGetErrorString(status));
}

Stream::Stream(int gpu) : gpu_(gpu) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, gpu), "describe the GPU");
  gpu_name_ = properties.name;
  capability_ = 10 * properties.major + properties.minor;
  if (capability_ < 75) {
    refuse("cuda:{} is a {} of compute capability {}.{}, but 7.5 is needed. Use --device cpu.", gpu,
           gpu_name_, properties.major, properties.minor);
  }
  check(cudaSetDevice(gpu), "select the GPU");
  check(cudaStreamCreateWithFlags(&handle_, cudaStreamNonBlocking), "create a stream");

  cudaMemPoolProps pool{};
  pool.allocType = cudaMemAllocationTypePinned;
  pool.location.type = cudaMemLocationTypeDevice;
  pool.location.id = gpu;
  check(cudaMemPoolCreate(&pool_, &pool), "create a memory pool");
  // By default the pool gives its memory back at every wait, so at the end of every step.
  uint64_t keep = std::numeric_limits<uint64_t>::max();
  check(cudaMemPoolSetAttribute(pool_, cudaMemPoolAttrReleaseThreshold, &keep), "set up the pool");

  void* staging = nullptr;
  check(cudaMallocHost(&staging, segment_sent_.size() * segment_bytes), "pin host memory");
  staging_ = static_cast<char*>(staging);
  for (cudaEvent_t& event : segment_sent_) {
    check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event");
  }
  check(cudaEventCreateWithFlags(&reached_, cudaEventDisableTiming), "create an event");

  size_t free = 0, total = 0;
  check(cudaMemGetInfo(&free, &total), "read the GPU's free memory");
  memory_limit_ = int64_t(free);
}

Stream::~Stream() {
  cudaStreamSynchronize(handle_);
  for (cudaEvent_t event : segment_sent_) cudaEventDestroy(event);
  cudaEventDestroy(reached_);
  cudaFreeHost(staging_);
  cudaMemPoolDestroy(pool_);
  cudaStreamDestroy(handle_);
}

void* Stream::allocate(int64_t bytes) {
  void* data = nullptr;
  // An empty tensor still needs an address, since null means absent.
  const cudaError_t status =
      cudaMallocFromPoolAsync(&data, std::max<int64_t>(bytes, 1), pool_, handle_);
  if (status == cudaErrorMemoryAllocation) {
    cudaGetLastError();
    fail(
        "cuda:{} ({}) is out of memory: {:.2f} GiB more is needed, with {:.2f} of {:.2f} GiB in "
        "use. Lower --micro-batch, add --recompute, or spread the model over GPUs with --fsdp.",
        gpu_, gpu_name_, gibibytes(bytes),
        gibibytes(pool_bytes(pool_, cudaMemPoolAttrUsedMemCurrent)), gibibytes(memory_limit_));
  }
  check(status, "allocate memory");
  return data;
}

void Stream::release(void* data) noexcept {
  // This fails only after a fault of the GPU, which the next checked call reports.
  if (data != nullptr) cudaFreeAsync(data, handle_);
}

int64_t Stream::peak_memory() const { return pool_bytes(pool_, cudaMemPoolAttrReservedMemHigh); }

void Stream::upload(void* to, const void* from, int64_t bytes) {
  for (int64_t done = 0; done < bytes;) {
    if (segment_used_ == segment_bytes) {
      check(cudaEventRecord(segment_sent_[segment_], handle_), "record an event");
      segment_ = (segment_ + 1) % segment_sent_.size();
      segment_used_ = 0;
      check(cudaEventSynchronize(segment_sent_[segment_]), "finish an upload");
    }
    const int64_t piece = std::min(bytes - done, segment_bytes - segment_used_);
    char* staged = staging_ + segment_ * segment_bytes + segment_used_;
    std::memcpy(staged, static_cast<const char*>(from) + done, piece);
    check(cudaMemcpyAsync(static_cast<char*>(to) + done, staged, piece, cudaMemcpyHostToDevice,
                          handle_),
          "copy to the GPU");
    segment_used_ += divide_up(piece, 256) * 256;
    done += piece;
  }
}

void Stream::download(void* to, const void* from, int64_t bytes) {
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, handle_), "copy from the GPU");
  synchronize();
}

void Stream::synchronize() { check(cudaStreamSynchronize(handle_), "finish its work"); }

// A wait is for the event as it was last recorded before the call, so one event serves all.
void Stream::order(void* earlier, void* later) {
  check(cudaEventRecord(reached_, static_cast<cudaStream_t>(earlier)), "record an event");
  check(cudaStreamWaitEvent(static_cast<cudaStream_t>(later), reached_, 0), "order two streams");
}

}  // namespace guardbit::detail::cuda
