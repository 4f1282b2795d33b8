#pragma once

// What the MPI and NCCL plugins implement. They are loaded only when a job has several ranks, and
// see nothing of the library but its headers.

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "engine/device.h"

namespace guardbit::detail {

/// Moves bytes between ranks, and never adds: a library's sums come in an order of its own.
/// Two ranks make the calls that concern both in the same order, with the same sizes.
class Transport {
 public:
  /// Call it once. The buffers must live, untouched, until then.
  using Wait = std::function<void()>;

  /// Bytes that go to one rank, or come from it.
  struct Piece {
    int peer;
    void* data;
    int64_t bytes;
  };

  virtual ~Transport() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  /// Between two ranks, or a rank and itself, the pieces are paired in the order of the lists.
  virtual Wait exchange(std::span<const Piece> sends, std::span<const Piece> receives) = 0;
  /// Piece r of `receive` becomes rank r's `send`. A piece has `bytes` bytes.
  virtual Wait all_gather(void* send, void* receive, int64_t bytes) {
    return exchange(to_all(send, 0, bytes), to_all(receive, bytes, bytes));
  }

  /// A piece for each rank, `stride` bytes apart. The list starts at the next rank, so that the
  /// ranks do not all call on one at the same moment.
  std::vector<Piece> to_all(void* data, int64_t stride, int64_t bytes) const {
    std::vector<Piece> pieces;
    for (int distance = 1; distance <= size(); ++distance) {
      const int peer = (rank() + distance) % size();
      pieces.push_back({peer, static_cast<char*>(data) + peer * stride, bytes});
    }
    return pieces;
  }

  /// The ranks first, first + stride, ..., this one among them. Every rank names its own group.
  virtual std::unique_ptr<Transport> subgroup(int first, int stride, int count) = 0;

  /// Both end the whole job's use of the library: with every rank, or alone after a failure.
  /// After `abort` the process must end, and may be ended with that status.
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
