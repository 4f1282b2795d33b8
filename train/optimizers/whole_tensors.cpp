#include "train/optimizers/whole_tensors.h"

namespace guardbit::detail {
namespace {

using Piece = OptimizerRule::Piece;

Piece transformed(Piece piece, const std::function<Tensor(const Tensor&)>& change) {
  piece.weights = change(piece.weights);
  piece.gradient = change(piece.gradient);
  for (Tensor& state : piece.state) state = change(state);
  return piece;
}

enum class Way { there, back };

Tensors travelling(const Piece& piece, Way way) {
  Tensors tensors = piece.state;
  tensors.push_back(piece.weights);
  if (way == Way::there) tensors.push_back(piece.gradient);
  return tensors;
}

// Where a rank's shard lies among a parameter's tensor-parallel parts, laid end to end. Ranks that
// hold copies of one shard all need its new values, but only the first of them sends it.
Range place_of(const Shards& shards, const Parameter& p, int rank, Way way) {
  const Placement& member = shards.placement(p);
  const int tp = shards.mesh().tensor.size(), part = rank % tp;
  if (way == Way::there && part >= member.cut.parts) return {};
  const Range own = owned_range(member.offset, member.cut.count(), shards.chunk(p), rank / tp);
  const int64_t start = part % member.cut.parts * member.cut.count();
  return {start + own.begin, start + own.end};
}

// Moves the round's shards to the ranks that step them, or back. `parts` is what this rank steps.
void carry(const Shards& shards, std::span<const Piece> round, const Piece& parts, Way way) {
  const Group& world = shards.mesh().world;
  std::vector<Message> as_owner, as_worker;
  for (int worker = 0; worker < std::ssize(round); ++worker) {
    const Range own = place_of(shards, *round[worker].parameter, world.rank(), way);
    if (worker == world.rank() || own.count() == 0) continue;
    for (const Tensor& shard : travelling(round[worker], way)) as_owner.push_back({worker, shard});
  }
  for (int owner = 0; parts.weights && owner < world.size(); ++owner) {
    const Range place = place_of(shards, *parts.parameter, owner, way);
    const Tensors all = travelling(parts, way), own = travelling(round[world.rank()], way);
    for (size_t i = 0; i < all.size() && place.count() > 0; ++i) {
      const Tensor slot = all[i].sliced(0, place.begin, place.end);
      if (owner != world.rank()) {
        as_worker.push_back({owner, slot});
      } else {
        way == Way::there ? slot.assign(own[i]) : own[i].assign(slot);
      }
    }
  }
  way == Way::there ? world.exchange(as_owner, as_worker) : world.exchange(as_worker, as_owner);
}

// A view of parts that lie end to end, in the order of the whole, where their runs take turns.
Tensor interleaved(const Tensor& parts, const Split& split) {
  if (!split) return parts;
  return parts.reshaped({split.parts, parts.count() / split.parts / split.run, split.run})
      .transposed(0, 1);
}

void step_parts(const Piece& parts, const std::function<void(const Piece&)>& step) {
  const Parameter& p = *parts.parameter;
  const Piece whole = transformed(
      parts, [&](const Tensor& x) { return interleaved(x, p.split).reshaped(p.shape); });
  step(whole);
  if (!p.split) return;  // It has stepped views of `parts`.
  const Tensors stepped = travelling(whole, Way::back), stale = travelling(parts, Way::back);
  for (size_t i = 0; i < stepped.size(); ++i) {
    const Tensor view = interleaved(stale[i], p.split);
    view.assign(stepped[i].reshaped(view.shape()));
  }
}

}  // namespace

void step_whole(const Shards* shards, std::span<const Piece> round,
                const std::function<void(size_t, const Piece&)>& step) {
  const size_t rank = shards != nullptr ? shards->mesh().world.rank() : 0;
  const auto step_own = [&](const Piece& whole) { step(rank, whole); };
  if (shards == nullptr || shards->mesh().world.size() == 1) return step_parts(round[0], step_own);

  Piece parts;
  if (rank < round.size()) {
    parts = transformed(round[rank], [&](const Tensor& shard) {
      return Tensor::empty({round[rank].parameter->count()}, shard.format(), shard.device());
    });
  }
  carry(*shards, round, parts, Way::there);
  shards->mesh().world.together([&] {
    if (parts.weights) step_parts(parts, step_own);
  });
  carry(*shards, round, parts, Way::back);
}

}  // namespace guardbit::detail
