#include "dist/threads.h"

#include <condition_variable>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <numeric>
#include <set>
#include <thread>

#include "engine/error.h"
#include "engine/parallel.h"

namespace guardbit {
namespace {

// What the threads of one job share.
struct Mailboxes {
  std::mutex mutex;
  std::condition_variable changed;
  // Copies of what has been sent and not yet received, by group, sender and receiver.
  std::map<std::tuple<std::vector<int>, int, int>, std::deque<std::string>> mail;
  // The ranks that have returned or thrown, and so will send no more.
  std::set<int> ended;
  std::exception_ptr failure;
};

class Threads : public detail::Transport {
 public:
  Threads(Mailboxes& job, std::vector<int> members, int rank)
      : job_(job), members_(std::move(members)), rank_(rank) {}

  int rank() const override { return rank_; }
  int size() const override { return int(members_.size()); }

  Wait exchange(std::span<const Piece> sends, std::span<const Piece> receives) override {
    for (const auto& [peer, data, bytes] : sends)
      send(peer, {static_cast<const char*>(data), size_t(bytes)});
    for (const auto& [peer, data, bytes] : receives)
      receive(peer).copy(static_cast<char*>(data), bytes);
    return [] {};
  }

  std::unique_ptr<Transport> subgroup(int first, int stride, int count) override {
    std::vector<int> members(count);
    for (int i = 0; i < count; ++i) members[i] = members_[first + i * stride];
    return std::make_unique<Threads>(job_, members, (rank_ - first) / stride);
  }
  void finish() override {}
  void abort(int /*status*/) noexcept override {}

 private:
  void send(int peer, std::string bytes) {
    const std::lock_guard lock(job_.mutex);
    job_.mail[{members_, rank_, peer}].push_back(std::move(bytes));
    job_.changed.notify_all();
  }

  std::string receive(int peer) {
    std::unique_lock lock(job_.mutex);
    std::deque<std::string>& waiting = job_.mail[{members_, peer, rank_}];
    const int sender = members_[peer];
    job_.changed.wait(
        lock, [&] { return !waiting.empty() || job_.failure || job_.ended.contains(sender); });
    if (waiting.empty())
      fail("rank {} ended while rank {} waited for it.", sender, members_[rank_]);
    std::string bytes = std::move(waiting.front());
    waiting.pop_front();
    return bytes;
  }

  Mailboxes& job_;
  std::vector<int> members_;
  int rank_;
};

}  // namespace

void on_ranks(MeshShape shape, const std::function<void(const Mesh&)>& work) {
  Mailboxes job;
  std::vector<int> everyone(shape.ranks());
  std::iota(everyone.begin(), everyone.end(), 0);
  const auto trying = [&](const auto& part) {
    try {
      part();
    } catch (...) {
      const std::lock_guard lock(job.mutex);
      if (!job.failure) job.failure = std::current_exception();
      job.changed.notify_all();
    }
  };
  const auto be = [&, share = std::max(1, thread_count() / shape.ranks())](int rank) {
    set_thread_count(share);
    trying([&] { work(Mesh({std::make_shared<Threads>(job, everyone, rank), cpu()}, shape.tp)); });
    const std::lock_guard lock(job.mutex);
    job.ended.insert(rank);
    job.changed.notify_all();
  };
  std::vector<std::jthread> threads;
  threads.reserve(everyone.size());
  // If a thread cannot be started, those that have been must not wait for it.
  trying([&] {
    for (const int rank : everyone) threads.emplace_back(be, rank);
  });
  threads.clear();
  if (job.failure) std::rethrow_exception(job.failure);
}

}  // namespace guardbit
