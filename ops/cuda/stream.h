#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <cstdint>
#include <string>
#include <utility>

#include "engine/device.h"

namespace guardbit::detail::cuda {

/// Throws unless `status` is success. `doing` completes "CUDA failed to ...".
void check(cudaError_t status, const char* doing);

constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

/// One GPU's only queue of work, and the memory that is handed out in that queue's order.
class Stream {
 public:
  explicit Stream(int gpu);
  ~Stream();
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;

  cudaStream_t handle() const { return handle_; }
  int gpu() const { return gpu_; }
  const std::string& gpu_name() const { return gpu_name_; }
  /// 75, 80, 90, ...
  int capability() const { return capability_; }

  /// Work that is already queued may go on using memory that is released.
  void* allocate(int64_t bytes);
  void release(void* data) noexcept;
  int64_t memory_limit() const { return memory_limit_; }
  int64_t peak_memory() const;

  /// Waits only when every staging segment is still on its way to the GPU.
  void upload(void* to, const void* from, int64_t bytes);
  void download(void* to, const void* from, int64_t bytes);
  void synchronize();
  /// As Device::order.
  void order(void* earlier, void* later);

 private:
  static constexpr int64_t segment_bytes = 4 << 20;

  int gpu_, capability_ = 0;
  std::string gpu_name_;
  int64_t memory_limit_ = 0;
  cudaStream_t handle_ = nullptr;
  cudaMemPool_t pool_ = nullptr;
  cudaEvent_t reached_ = nullptr;

  // A ring of pinned segments. A copy from pageable memory may wait for all the work before it.
  char* staging_ = nullptr;
  std::array<cudaEvent_t, 4> segment_sent_{};
  size_t segment_ = 0;
  int64_t segment_used_ = 0;
};

/// Device memory for the length of one op.
class Scratch {
 public:
  Scratch(Stream& stream, int64_t bytes) : stream_(stream), data_(stream.allocate(bytes)) {}
  Scratch(Scratch&& other) noexcept
      : stream_(other.stream_), data_(std::exchange(other.data_, nullptr)) {}
  ~Scratch() { stream_.release(data_); }

  template <class T = void>
  T* data() const {
    return static_cast<T*>(data_);
  }

 private:
  Stream& stream_;
  void* data_;
};

}  // namespace guardbit::detail::cuda
