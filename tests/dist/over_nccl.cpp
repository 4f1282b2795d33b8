// The NCCL plugin on a simulated GPU, against a stand-in that holds it to NCCL's rules. The bytes
// travel over MPI. A transfer runs as late as its stream allows, so that a missing wait shows.

#include <cuda_runtime_api.h>
#include <nccl.h>

#include <algorithm>
#include <atomic>
#include <catch2/catch.hpp>
#include <cstring>
#include <deque>
#include <future>
#include <map>
#include <mutex>
#include <thread>

#include "ops/cuda/backend.h"
#include "tests/cuda/simulator.h"
#include "tests/dist/ranks.h"

using namespace guardbit;
using testing::hosts;

struct ncclComm {
  Group wire;
  int polls_left = 0;
  bool finalised = false;
};

namespace {

constexpr Format byte{"byte", {0, 7}, Storage::i8};

struct Piece {
  char* data;
  size_t bytes;
  int peer;
};

struct Stream {
  std::deque<std::function<void()>> waiting;
  int64_t queued = 0;
  std::atomic<int64_t> finished = 0;
  // Whether it has waited for the computing stream since its last transfer.
  bool ordered = false;
};

struct StandIn {
  std::deque<Stream> streams;
  std::mutex mutex;
  std::map<cudaEvent_t, std::pair<Stream*, int64_t>> events;

  std::map<ncclComm_t, std::unique_ptr<ncclComm>> comms;
  std::atomic<bool> entered = false;
  int ids = 0, aborts = 0;

  bool grouping = false, aborting = false, abort_hangs = false;
  ncclComm_t group_comm = nullptr;
  cudaStream_t group_stream = nullptr;
  std::vector<Piece> sends, receives;
};

StandIn& state() {
  static auto& forever = *new StandIn;
  return forever;
}

void rule(bool holds, const char* broken) {
  if (!holds) simulator::violation(broken);
}

// One call into the library.
struct Inside {
  Inside() { rule(!state().entered.exchange(true), "two threads are inside NCCL"); }
  ~Inside() { state().entered = false; }
  Inside(const Inside&) = delete;
  Inside& operator=(const Inside&) = delete;
};

Stream* side_stream(cudaStream_t handle) {
  for (Stream& stream : state().streams) {
    if (static_cast<void*>(&stream) == handle) return &stream;
  }
  return nullptr;
}

void require_ready(ncclComm_t comm) {
  rule(state().comms.contains(comm), "a communicator was used after its end");
  rule(comm->polls_left == 0, "a communicator was used while a call was still in progress");
}

ncclResult_t in_progress(ncclComm_t comm) {
  comm->polls_left = 2;
  return ncclInProgress;
}

void release_until(Stream& stream, int64_t count) {
  for (; stream.queued - std::ssize(stream.waiting) < count; stream.waiting.pop_front()) {
    stream.waiting.front()();
  }
}

// Pieces are paired in order, and each pair must agree in its kind of call and its size.
ncclResult_t transfer(ncclComm_t comm, cudaStream_t handle, double kind,
                      const std::vector<Piece>& sends, const std::vector<Piece>& receives) {
  require_ready(comm);
  rule(!comm->finalised, "a communicator was used after ncclCommFinalize");
  Stream* stream = side_stream(handle);
  rule(stream != nullptr && std::exchange(stream->ordered, false),
       "a transfer did not wait for the work that makes its buffers");

  const auto move = [=, wire = comm->wire] {
    std::vector<Message> out, in;
    for (const Piece& piece : sends) {
      out.push_back({piece.peer, Tensor::from({kind, double(piece.bytes)}, {2}, fp64)});
    }
    for (const Piece& piece : receives) in.push_back({piece.peer, Tensor::empty({2}, fp64)});
    wire.exchange(out, in);
    for (size_t i = 0; i < in.size(); ++i) {
      rule(in[i].x.to_vector<double>() == std::vector{kind, double(receives[i].bytes)},
           "the ranks differ in their calls or their counts");
      in[i].x = Tensor::empty({int64_t(receives[i].bytes)}, byte);
    }
    for (size_t i = 0; i < out.size(); ++i) {
      out[i].x = Tensor::empty({int64_t(sends[i].bytes)}, byte);
      std::memcpy(out[i].x.data(), sends[i].data, sends[i].bytes);
    }
    wire.exchange(out, in);
    for (size_t i = 0; i < in.size(); ++i)
      std::memcpy(receives[i].data, in[i].x.data(), receives[i].bytes);
    ++stream->finished;
  };
  ++stream->queued;
  stream->waiting.emplace_back([=] {
    for (const auto& pieces : {sends, receives}) {
      for (const Piece& piece : pieces) {
        rule(simulator::on_device(piece.data, int64_t(piece.bytes)),
             "a buffer is not on the GPU, or was freed before its transfer ended");
      }
    }
    simulator::enqueue(move);
  });
  return in_progress(comm);
}

ncclResult_t add_to_group(std::vector<Piece>& pieces, const Piece& piece, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t stream) {
  const Inside inside;
  rule(state().grouping, "a send or receive outside a group would wait for ever");
  rule(type == ncclUint8 && piece.peer >= 0 && piece.peer < comm->wire.size(), "a bad argument");
  state().group_comm = comm;
  state().group_stream = stream;
  pieces.push_back(piece);
  return ncclSuccess;
}

}  // namespace

// The runtime's calls that a second stream needs. The linker sends the three that the simulated GPU
// already has through here.
extern "C" {
cudaError_t __real_cudaEventRecord(cudaEvent_t, cudaStream_t);
cudaError_t __real_cudaStreamSynchronize(cudaStream_t);

cudaError_t __wrap_cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  Stream* stream = side_stream(handle);
  for (const auto& [comm, owned] : state().comms) {
    rule(stream == nullptr || comm->polls_left == 0, "a stream was used before NCCL had queued");
  }
  const std::lock_guard lock(state().mutex);
  state().events[event] = {stream, stream != nullptr ? stream->queued : 0};
  return __real_cudaEventRecord(event, handle);
}

cudaError_t __wrap_cudaStreamSynchronize(cudaStream_t handle) {
  if (Stream* stream = side_stream(handle)) release_until(*stream, stream->queued);
  return __real_cudaStreamSynchronize(handle);
}

cudaError_t __wrap_cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned) {
  const std::lock_guard lock(state().mutex);
  const auto [source, count] = state().events.at(event);
  if (Stream* stream = side_stream(handle)) {
    stream->ordered = source == nullptr;
  } else if (source != nullptr) {
    release_until(*source, count);
  }
  return cudaSuccess;
}
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  const std::lock_guard lock(state().mutex);
  const auto [source, count] = state().events.at(event);
  return source->finished >= count ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* lowest, int* highest) {
  *lowest = *highest = 0;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  *stream = reinterpret_cast<cudaStream_t>(&state().streams.emplace_back());
  return cudaSuccess;
}

const char* ncclGetErrorString(ncclResult_t) { return "the simulated network failed"; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* uniqueId) {
  *uniqueId = {{char(1 + hosts().rank()), char(++state().ids)}};
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank,
                                    ncclConfig_t* config) {
  const Inside inside;
  rule(config->size == sizeof *config && config->blocking == 0, "a blocking communicator can hang");
  const double id = commId.internal[0] * 256 + commId.internal[1];
  const std::vector<double> ids = hosts().gather({id});
  std::vector<int> members;
  for (int i = 0; i < hosts().size(); ++i) {
    if (ids[i] == id) members.push_back(i);
  }
  rule(id != 0 && std::ssize(members) == nranks && members[rank] == hosts().rank(),
       "the ranks do not agree on an id and their numbers");
  auto made = std::make_unique<ncclComm>(
      hosts().subgroup(members[0], nranks > 1 ? members[1] - members[0] : 1, nranks));
  *comm = made.get();
  state().comms[*comm] = std::move(made);
  return in_progress(*comm);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* asyncError) {
  const Inside inside;
  rule(state().comms.contains(comm), "a communicator was used after its end");
  if (comm->polls_left > 0) --comm->polls_left;
  *asyncError = comm->polls_left > 0 ? ncclInProgress : ncclSuccess;
  return ncclSuccess;
}

ncclResult_t ncclAllGather(const void* sendbuff, void* recvbuff, size_t sendcount,
                           ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream) {
  const Inside inside;
  auto* from = static_cast<char*>(const_cast<void*>(sendbuff));
  auto* to = static_cast<char*>(recvbuff);
  const bool apart = from + sendcount <= to || from >= to + comm->wire.size() * sendcount;
  rule(datatype == ncclUint8 && (apart || from == to + comm->wire.rank() * sendcount),
       "an all-gather's buffers overlap, and not in place");
  std::vector<Piece> sends, receives;
  for (int peer = 0; peer < comm->wire.size(); ++peer) {
    sends.push_back({from, sendcount, peer});
    receives.push_back({to + peer * sendcount, sendcount, peer});
  }
  return transfer(comm, stream, 1, sends, receives);
}

ncclResult_t ncclGroupStart() {
  state().grouping = true;
  return ncclSuccess;
}

ncclResult_t ncclSend(const void* sendbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return add_to_group(state().sends, {static_cast<char*>(const_cast<void*>(sendbuff)), count, peer},
                      datatype, comm, stream);
}

ncclResult_t ncclRecv(void* recvbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return add_to_group(state().receives, {static_cast<char*>(recvbuff), count, peer}, datatype, comm,
                      stream);
}

ncclResult_t ncclGroupEnd() {
  const Inside inside;
  StandIn& s = state();
  rule(std::exchange(s.grouping, false), "a group was ended that had not been started");
  if (std::exchange(s.aborting, false)) {
    rule(s.comms.empty(), "a communicator was left out of the group that aborts");
    if (!s.abort_hangs) return ncclSuccess;
    std::this_thread::sleep_for(std::chrono::seconds(60));
    rule(false, "nothing ended a process whose abort hangs");
  }
  return transfer(s.group_comm, s.group_stream, 2, std::exchange(s.sends, {}),
                  std::exchange(s.receives, {}));
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  const Inside inside;
  require_ready(comm);
  comm->finalised = true;
  return in_progress(comm);
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  const Inside inside;
  require_ready(comm);
  rule(comm->finalised, "a communicator was destroyed before ncclCommFinalize");
  state().comms.erase(comm);
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  const Inside inside;
  rule(state().comms.erase(comm) == 1, "a communicator was aborted after its end");
  rule(state().grouping, "aborted alone, a communicator can wait for ever on another's transfer");
  state().aborting = true;
  ++state().aborts;
  return ncclSuccess;
}

extern "C" detail::Transport* guardbit_open_nccl(const detail::NcclStart&);

namespace {

std::shared_ptr<detail::Transport> connect(double timeout,
                                           std::function<void(const std::string&)> on_failure) {
  const auto share = [](std::span<char> id) {
    const std::vector<double> all = hosts().gather({id.begin(), id.end()});
    for (size_t i = 0; i < id.size(); ++i) id[i] = char(all[i]);
  };
  return std::shared_ptr<detail::Transport>(
      guardbit_open_nccl({hosts().rank(), hosts().size(), 0, &testing::rank_device(), timeout,
                          share, std::move(on_failure)}));
}

}  // namespace

Device& testing::rank_device() { return guardbit_open_cuda(0)->exact(); }

const Group& testing::world() {
  static const Group group(connect(300, simulator::violation), rank_device());
  return group;
}

// These have a process to themselves, since a second watchdog would be a second thread in NCCL.
TEST_CASE("a clean end finalises and destroys every communicator", "[alone]") {
  const auto transport = connect(300, simulator::violation);
  const Mesh mesh({transport, testing::rank_device()}, 2);
  mesh.data.barrier();
  CHECK(state().comms.size() == 3);
  transport->finish();
  CHECK(state().comms.empty());
}

// An abort's timer may end the process before Catch has reported, so these two go by `rule`.
TEST_CASE("a transfer that never ends is reported, and all communicators aborted", "[alone]") {
  std::promise<std::string> failure;
  const auto transport = connect(2, [&](const std::string& why) { failure.set_value(why); });
  const Mesh mesh({transport, testing::rank_device()}, 2);
  const Transfer stuck = mesh.data.all_gather(Tensor::zeros({4}, fp32, testing::rank_device()));
  rule(failure.get_future().get().find("has not answered for 2 s") != std::string::npos,
       "a late transfer was reported as something else");
  transport->abort(0);
  rule(state().aborts == 3, "not every communicator was aborted");
}

TEST_CASE("if aborting hangs, the process ends with the status", "[alone][hangs]") {
  state().abort_hangs = true;
  connect(1, simulator::violation)->abort(0);
  rule(false, "the abort did not hang");
}
