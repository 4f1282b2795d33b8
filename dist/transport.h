#pragma once

// What the MPI and NCCL plugins implement. They are loaded only when a job has several ranks, and
// see nothing of the library but its headers.

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "engine/device.h"

namespace guardbit::detail {

/// Moves bytes between ranks, and never adds: a library's sums come in an order of its own.
/// Every rank makes the same calls in the same order, with the same sizes.
class Transport {
 public:
  /// Call it once. The buffers must live, untouched, until then.
  using Wait = std::function<void()>;

  virtual ~Transport() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  /// Piece r of `receive` becomes rank r's `send`. A piece has `bytes` bytes.
  virtual Wait all_gather(const void* send, void* receive, int64_t bytes) = 0;
  /// Piece r of `receive` becomes the piece of rank r's `send` that has this rank's number.
  virtual Wait all_to_all(const void* send, void* receive, int64_t bytes) = 0;

  /// The ranks first, first + stride, ..., this one among them. Every rank names its own group.
  virtual std::unique_ptr<Transport> subgroup(int first, int stride, int count) = 0;

  /// Both end the whole job's use of the library: with every rank, or alone after a failure.
  virtual void finish() = 0;
  virtual void abort(int status) noexcept = 0;
};

/// `guardbit_open_mpi`. A transfer that takes more than `timeout` seconds is an exception.
using OpenMpi = Transport*(double timeout);

struct NcclStart {
  int rank = 0, size = 1, gpu = 0;
  Device* device = nullptr;
  double timeout = 0;
  /// Gives every rank the bytes that rank 0 passes.
  std::function<void(std::span<char>)> share;
  /// Called from another thread when a transfer fails or is late, since the rank itself is then
  /// stuck waiting for its GPU. It should end the process.
  std::function<void(const std::string&)> on_failure;
};

/// `guardbit_open_nccl`.
using OpenNccl = Transport*(const NcclStart&);

}  // namespace guardbit::detail
