#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "dist/transport.h"
#include "engine/tensor.h"

namespace guardbit {

/// A collective that has been started. It keeps its buffers alive.
class Transfer {
 public:
  Transfer() = default;
  explicit operator bool() const { return bool(received_); }

  /// What arrived, as [ranks, elements]. Only the first call waits.
  const Tensor& get();

 private:
  friend class Group;
  Tensor sent_, received_;
  detail::Transport::Wait wait_;
};

/// Ranks that work together, over MPI or NCCL. A cheap handle. All of them make the same calls in
/// the same order, on floating or int32 tensors of one size.
class Group : public Peers {
 public:
  /// This process alone.
  Group() = default;
  /// `device` is where the transport's buffers lie.
  Group(std::shared_ptr<detail::Transport> transport, Device& device)
      : transport_(std::move(transport)), device_(&device) {}

  int rank() const { return transport_ ? transport_->rank() : 0; }
  int size() const { return transport_ ? transport_->size() : 1; }

  /// Row r of the result is rank r's x.
  Transfer all_gather(const Tensor& x) const;
  /// x has an equal piece for each rank. Row r of the result is what rank r had for this one.
  Transfer all_to_all(const Tensor& x) const;

  Tensor gathered(const Tensor& x) const override { return all_gather(x).get(); }
  Tensor sum(const Tensor& x, const Format& format) const override;
  void exchange(std::span<const Message> sends, std::span<const Message> receives) const override;
  /// The ranks' numbers, end to end.
  std::vector<double> gather(const std::vector<double>& values) const;
  /// Each rank's text. Their lengths may differ.
  std::vector<std::string> gather_text(const std::string& text) const;
  /// Whether the condition holds on any rank.
  bool any(bool condition) const;
  /// Returns when every rank has called it.
  void barrier() const { gather({0}); }

  /// Runs `work`, which calls no collective. If it throws on any rank, this throws on all: there
  /// the exception itself, and elsewhere one of its kind, with its message.
  void together(const std::function<void()>& work) const;

  /// The ranks first, first + stride, ..., this one among them. Every rank names its own group.
  Group subgroup(int first, int stride, int count) const;

  /// What this process has received from others so far, over all groups.
  static int64_t bytes_received();

 private:
  Transfer start(const Tensor& x, int64_t piece, bool gathering) const;
  void require_own_device(const Tensor& x) const;

  std::shared_ptr<detail::Transport> transport_;
  Device* device_ = &cpu();
};

/// `--fsdp` x `--tp`.
struct MeshShape {
  int fsdp = 1, tp = 1;

  int ranks() const { return fsdp * tp; }
};

/// The ranks as a grid. Tensor-parallel ranks talk the most, so they are neighbours.
struct Mesh {
  /// One rank.
  Mesh() = default;
  Mesh(const Group& all, int tp);

  MeshShape shape() const { return {data.size(), tensor.size()}; }
  /// The rank that writes the run's files and speaks for the job.
  bool leads() const { return world.rank() == 0; }

  Group world;
  /// The ranks that work on different micro-batches, and hold different shards.
  Group data;
  /// The ranks that work on different heads of one micro-batch.
  Group tensor;
};

}  // namespace guardbit
