// The NCCL plugin.

#include <cuda_runtime_api.h>
#include <nccl.h>

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <deque>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "dist/transport.h"
#include "engine/error.h"

namespace guardbit::detail {
namespace {

using Clock = std::chrono::steady_clock;
using Event = std::shared_ptr<CUevent_st>;
using namespace std::chrono_literals;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

void check(cudaError_t status, const char* doing) {
  if (status != cudaSuccess) fail("CUDA failed to {}: {}.", doing, cudaGetErrorString(status));
}

void check(ncclResult_t status, const char* doing) {
  if (status == ncclSuccess || status == ncclInProgress) return;
  fail("NCCL failed to {}: {}. NCCL_DEBUG=WARN says more.", doing, ncclGetErrorString(status));
}

Event record(cudaStream_t stream) {
  cudaEvent_t made = nullptr;
  check(cudaEventCreateWithFlags(&made, cudaEventDisableTiming), "create an event");
  Event event(made, cudaEventDestroy);
  check(cudaEventRecord(made, stream), "record an event");
  return event;
}

// What a rank's communicators share. Their transfers go on one stream, beside the one that
// computes: that lets a prefetch overlap, and keeps the single order that NCCL needs.
class Gpu {
 public:
  explicit Gpu(NcclStart start)
      : start_(std::move(start)), computing_(static_cast<cudaStream_t>(start_.device->queue())) {
    check(cudaSetDevice(start_.gpu), "select the GPU");
    int lowest = 0, highest = 0;
    check(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "read the stream priorities");
    check(cudaStreamCreateWithPriority(&moving_, cudaStreamNonBlocking, highest),
          "create a stream");
    watchdog_ = std::thread([this] { watch(); });
  }

  ~Gpu() { stop_watching(); }
  Gpu(const Gpu&) = delete;
  Gpu& operator=(const Gpu&) = delete;

  Device& device() const { return *start_.device; }

  ncclComm_t connect(const ncclUniqueId& id, int rank, int size) {
    const std::lock_guard lock(mutex_);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;  // A blocking call waits for ever on a dead peer.
    ncclComm_t comm = nullptr;
    check(ncclCommInitRankConfig(&comm, size, id, rank, &config), "connect the ranks");
    comms_.push_back(comm);
    settle(comm, "connect the ranks");
    return comm;
  }

  Transport::Wait transfer(ncclComm_t comm, const std::function<ncclResult_t(cudaStream_t)>& call) {
    // The buffers were allocated and written in the computing stream's order.
    check(cudaStreamWaitEvent(moving_, record(computing_).get(), 0), "order two streams");
    const std::lock_guard lock(mutex_);
    check(call(moving_), "start a transfer");
    settle(comm, "start a transfer");
    const Event done = record(moving_);
    const std::lock_guard queue(pending_mutex_);
    pending_.push_back(done);
    return [done, stream = computing_] {
      check(cudaStreamWaitEvent(stream, done.get(), 0), "order two streams");
    };
  }

  void finish() {
    check(cudaStreamSynchronize(moving_), "finish its transfers");
    stop_watching();
    for (; !comms_.empty(); comms_.pop_back()) {
      check(ncclCommFinalize(comms_.back()), "finish");
      settle(comms_.back(), "finish");
      check(ncclCommDestroy(comms_.back()), "finish");
    }
    check(cudaStreamDestroy(moving_), "finish");
  }

  void abort(int status) noexcept {
    // Aborting can itself hang, when a peer is gone. The process's end then has to do.
    std::thread([status, limit = std::min(start_.timeout, 10.0)] {
      std::this_thread::sleep_for(std::chrono::duration<double>(1 + limit));
      std::_Exit(status);
    }).detach();
    // No other thread may be inside NCCL.
    const std::unique_lock lock(mutex_, 1s);
    if (!lock || comms_.empty()) return;
    // Alone, each would wait for the whole GPU, and so for another's transfer that never ends.
    ncclGroupStart();
    for (ncclComm_t comm : std::exchange(comms_, {})) ncclCommAbort(comm);
    ncclGroupEnd();
  }

 private:
  std::string late() const {
    return fmt::format(
        "another rank has not answered for {} s, so the job was ended. Carry on with --resume, "
        "and raise --timeout if it was only slow.",
        start_.timeout);
  }

  // A call has put its work on the stream only once the communicator is no longer in progress.
  void settle(ncclComm_t comm, const char* doing) const {
    const Clock::time_point start = Clock::now();
    for (ncclResult_t state = ncclInProgress;; std::this_thread::yield()) {
      check(ncclCommGetAsyncError(comm, &state), doing);
      if (state != ncclInProgress) return check(state, doing);
      if (seconds_since(start) > start_.timeout) fail("{}", late());
    }
  }

  // NCCL has no timeout, and the rank's own thread may be waiting in any CUDA call.
  void watch() {
    try {
      check(cudaSetDevice(start_.gpu), "select the GPU");
      for (Clock::time_point moved = Clock::now(); watching_; std::this_thread::sleep_for(20ms)) {
        if (makes_progress()) moved = Clock::now();
        if (seconds_since(moved) > start_.timeout) fail("{}", late());
        const std::unique_lock lock(mutex_, std::try_to_lock);
        for (size_t i = 0; lock && i < comms_.size(); ++i) {
          ncclResult_t state = ncclSuccess;
          check(ncclCommGetAsyncError(comms_[i], &state), "finish a transfer");
          check(state, "finish a transfer");
        }
      }
    } catch (const std::exception& error) {
      start_.on_failure(error.what());
    }
  }

  bool makes_progress() {
    const std::lock_guard queue(pending_mutex_);
    const size_t before = pending_.size();
    for (; !pending_.empty(); pending_.pop_front()) {
      const cudaError_t status = cudaEventQuery(pending_.front().get());
      if (status == cudaErrorNotReady) return pending_.size() < before;
      check(status, "finish a transfer");
    }
    return true;
  }

  void stop_watching() {
    watching_ = false;
    if (watchdog_.joinable()) watchdog_.join();
  }

  NcclStart start_;
  cudaStream_t computing_, moving_ = nullptr;
  std::timed_mutex mutex_;  // Held inside NCCL.
  std::vector<ncclComm_t> comms_;
  std::mutex pending_mutex_;
  std::deque<Event> pending_;
  std::atomic<bool> watching_ = true;
  std::thread watchdog_;
};

class Nccl final : public Transport {
 public:
  Nccl(std::shared_ptr<Gpu> gpu, const ncclUniqueId& id, int rank, int size)
      : gpu_(std::move(gpu)), comm_(gpu_->connect(id, rank, size)), rank_(rank), size_(size) {}

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  Wait all_gather(void* send, void* receive, int64_t bytes) override {
    return gpu_->transfer(comm_, [&](cudaStream_t stream) {
      return ncclAllGather(send, receive, bytes, ncclUint8, comm_, stream);
    });
  }

  Wait exchange(std::span<const Piece> sends, std::span<const Piece> receives) override {
    return gpu_->transfer(comm_, [&](cudaStream_t stream) {
      check(ncclGroupStart(), "start a transfer");
      for (const auto& [peer, data, bytes] : sends) {
        check(ncclSend(data, bytes, ncclUint8, peer, comm_, stream), "send");
      }
      for (const auto& [peer, data, bytes] : receives) {
        check(ncclRecv(data, bytes, ncclUint8, peer, comm_, stream), "receive");
      }
      return ncclGroupEnd();
    });
  }

  // Each group's first rank makes an id, and everyone picks theirs from the list of all.
  std::unique_ptr<Transport> subgroup(int first, int stride, int count) override {
    ncclUniqueId id{};
    if (rank_ == first) check(ncclGetUniqueId(&id), "make an id");
    constexpr int64_t bytes = sizeof id;
    Device& device = gpu_->device();
    auto* ids = static_cast<char*>(device.allocate(bytes * size_));
    device.upload(ids + rank_ * bytes, &id, bytes);
    all_gather(ids + rank_ * bytes, ids, bytes)();
    device.download(&id, ids + first * bytes, bytes);
    device.release(ids, bytes * size_);
    return std::make_unique<Nccl>(gpu_, id, (rank_ - first) / stride, count);
  }

  void finish() override { gpu_->finish(); }
  void abort(int status) noexcept override { gpu_->abort(status); }

 private:
  std::shared_ptr<Gpu> gpu_;
  ncclComm_t comm_;
  int rank_, size_;
};

}  // namespace

extern "C" __attribute__((visibility("default"))) Transport* guardbit_open_nccl(
    const NcclStart& start) {
  auto gpu = std::make_shared<Gpu>(start);
  ncclUniqueId id{};
  if (start.rank == 0) check(ncclGetUniqueId(&id), "make an id");
  start.share(id.internal);
  return new Nccl(std::move(gpu), id, start.rank, start.size);
}

}  // namespace guardbit::detail
