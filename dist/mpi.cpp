// The MPI plugin.

#include <mpi.h>

#include <algorithm>
#include <chrono>
#include <numeric>
#include <thread>
#include <vector>

#include "dist/transport.h"
#include "engine/error.h"

namespace guardbit::detail {
namespace {

using Clock = std::chrono::steady_clock;

// MPI counts in ints.
constexpr int64_t largest_message = 1 << 30;

void check(int status, const char* doing) {
  if (status == MPI_SUCCESS) return;
  char text[MPI_MAX_ERROR_STRING];
  int length = 0;
  MPI_Error_string(status, text, &length);
  fail("MPI failed to {}: {}.", doing, std::string_view(text, length));
}

// One collective, as a message to and from each peer. Unlike MPI_Iallgather's rounds, these all
// start at once, and the one that is late names its rank.
struct Messages {
  std::vector<MPI_Request> requests;
  std::vector<int> peers;  // As the whole job numbers them.

  void wait(double timeout) {
    const Clock::time_point start = Clock::now();
    for (size_t i = 0; i < requests.size();) {
      int done = 0;
      check(MPI_Test(&requests[i], &done, MPI_STATUS_IGNORE), "finish a transfer");
      if (done != 0) {
        ++i;
        continue;
      }
      const double waited = std::chrono::duration<double>(Clock::now() - start).count();
      if (waited > timeout) {
        fail(
            "rank {} has not answered for {} s, so the job was ended. Carry on with --resume, and "
            "raise --timeout if it was only slow.",
            peers[i], timeout);
      }
      // MPI_Wait spins, and would take the core from the very rank that it waits for.
      waited < 2e-4 ? std::this_thread::yield()
                    : std::this_thread::sleep_for(std::chrono::microseconds(20));
    }
  }
};

class Mpi final : public Transport {
 public:
  Mpi(MPI_Comm comm, std::vector<int> members, double timeout, bool has_started_mpi = false)
      : comm_(comm),
        members_(std::move(members)),
        timeout_(timeout),
        has_started_mpi_(has_started_mpi) {
    check(MPI_Comm_rank(comm_, &rank_), "number the ranks");
  }

  int rank() const override { return rank_; }
  int size() const override { return int(members_.size()); }

  Wait exchange(std::span<const Piece> sends, std::span<const Piece> receives) override {
    Messages messages;
    const auto post = [&](std::span<const Piece> pieces, const auto& start, const char* doing) {
      for (const auto& [peer, data, bytes] : pieces) {
        for (int64_t at = 0; at < bytes; at += largest_message) {
          check(start(static_cast<char*>(data) + at, int(std::min(largest_message, bytes - at)),
                      MPI_BYTE, peer, 0, comm_, &messages.requests.emplace_back()),
                doing);
          messages.peers.push_back(members_[peer]);
        }
      }
    };
    post(receives, MPI_Irecv, "receive");
    post(sends, MPI_Isend, "send");
    return
        [messages = std::move(messages), timeout = timeout_]() mutable { messages.wait(timeout); };
  }

  std::unique_ptr<Transport> subgroup(int first, int stride, int count) override {
    MPI_Comm comm = MPI_COMM_NULL;
    check(MPI_Comm_split(comm_, first, rank_, &comm), "split the ranks");
    std::vector<int> members(count);
    for (int i = 0; i < count; ++i) members[i] = members_[first + i * stride];
    return std::make_unique<Mpi>(comm, std::move(members), timeout_);
  }

  void finish() override {
    if (has_started_mpi_) check(MPI_Finalize(), "finish");
  }
  // Under MPI_THREAD_FUNNELED only the main thread may call MPI_Abort. If NCCL's watchdog comes
  // here, its process exits instead, which ends the job too.
  void abort(int status) noexcept override {
    int is_main = 0;
    MPI_Is_thread_main(&is_main);
    if (is_main != 0) MPI_Abort(MPI_COMM_WORLD, status);
  }

 private:
  MPI_Comm comm_;
  std::vector<int> members_;
  double timeout_;
  bool has_started_mpi_;
  int rank_ = 0;
};

}  // namespace

extern "C" __attribute__((visibility("default"))) Transport* guardbit_open_mpi(double timeout) {
  int is_started = 0, provided = 0, size = 0;
  // An earlier job of this process may have started MPI, or another library such as mpi4py.
  MPI_Initialized(&is_started);
  if (is_started == 0)
    check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &provided), "start");
  MPI_Comm comm = MPI_COMM_NULL;
  check(MPI_Comm_dup(MPI_COMM_WORLD, &comm), "start");
  check(MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN), "start");
  check(MPI_Comm_size(comm, &size), "count the ranks");
  std::vector<int> members(size);
  std::iota(members.begin(), members.end(), 0);
  return new Mpi(comm, std::move(members), timeout, is_started == 0);
}

}  // namespace guardbit::detail
