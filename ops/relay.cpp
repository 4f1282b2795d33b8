// A product whose k is split over ranks, summed in the order of a single rank.
//
// Each rank goes on from the running total that the rank before it hands over. The result is cut
// into tiles, so that all ranks work at once: while one sums a tile, the rank before it sums the
// next. A total can be handed over only between two chunks of k. Where the split falls inside one,
// the ranks first pass the few operands that bring it to the nearest end of a chunk.

#include <algorithm>
#include <optional>

#include "engine/parallel.h"
#include "engine/profile.h"
#include "ops/kernels/sums.h"
#include "ops/product.h"

namespace guardbit::detail {
namespace {

// The terms that the ranks sum in turn. Stretch s belongs to rank s % parts, and is its run of k
// with both ends moved to where the sum can be cut. Only the last is sure not to be empty.
struct Stretches {
  Split k;
  int64_t terms, unit;

  int64_t count() const { return terms / k.run; }
  int64_t begin(int64_t s) const {
    if (s == count()) return terms;
    return std::min((s * k.run + unit / 2) / unit, (terms - 1) / unit) * unit;
  }
};

struct Messages {
  std::vector<Message> sends, receives;

  void exchange(const Split& k) const {
    const Section section("waiting for ranks");
    k.peers->exchange(sends, receives);
  }
};

// This rank's stretches of an operand, whose k is `axis`. They are whole once `messages` have been
// exchanged.
Tensors own_stretches(const Tensor& x, int axis, const Stretches& all, Messages& messages) {
  const Split& k = all.k;
  Tensors own;
  for (int64_t s = 0; s < all.count(); ++s) {
    const int64_t begin = all.begin(s), end = all.begin(s + 1);
    const auto summer = int(s % k.parts);
    if (summer == k.part) own.emplace_back();
    // Each pass takes the terms that one rank holds.
    for (int64_t from = begin, to = 0; from < end; from = to) {
      const int64_t run = from / k.run, local = run / k.parts * k.run + from % k.run;
      const auto holder = int(run % k.parts);
      to = std::min(end, (run + 1) * k.run);
      const Tensor held = holder == k.part ? x.sliced(axis, local, local + to - from) : Tensor();
      if (summer != k.part) {
        if (held) messages.sends.push_back({summer, held});
      } else if (held && to - from == end - begin) {
        own.back() = held;
      } else {
        Shape shape = x.shape();
        shape[axis] = end - begin;
        if (!own.back()) own.back() = Tensor::empty(shape, x.format(), x.device());
        const Tensor room = own.back().sliced(axis, from - begin, to - begin);
        held ? room.assign(held) : messages.receives.push_back({holder, room});
      }
    }
  }
  return own;
}

// The result's tiles. More of them shorten the wait while the relay fills and empties. Narrow ones
// read A more often, which costs less than packing B again for each of many short ones.
struct Tiling {
  int64_t m, n, height, width;

  Tiling(const Tensor& out, const Split& k) : m(out.size(0)), n(out.size(1)) {
    constexpr int64_t per_rank = 8, narrowest = 64, shortest = 128;
    // A tile must outweigh its message, and on a GPU have enough elements to fill it.
    const int64_t most = &out.device() == &cpu() ? m * n * k.run >> 18 : m * n >> 21;
    const int64_t wanted = std::clamp<int64_t>(most, 1, per_rank * k.parts);
    width = round_up(ceil_div(n, wanted), narrowest);
    height = std::max(shortest, ceil_div(m, wanted / ceil_div(n, width)));
  }

  int64_t count() const { return ceil_div(m, height) * ceil_div(n, width); }
  Gemm tile(const Gemm& g, int64_t t) const {
    const int64_t row = t / ceil_div(n, width) * height, column = t % ceil_div(n, width) * width;
    return tile_of(g, row, std::min(height, m - row), column, std::min(width, n - column));
  }
};

// The last rank has the result. Those that have it double in each round.
void broadcast(const Tensor& out, const Split& k) {
  const auto rank_at = [&](int place) { return k.parts - 1 - place; };
  const int place = rank_at(k.part);
  for (int reach = 1; reach < k.parts; reach *= 2) {
    Messages messages;
    if (place < reach && place + reach < k.parts) messages.sends = {{rank_at(place + reach), out}};
    if (place >= reach && place < 2 * reach) messages.receives = {{rank_at(place - reach), out}};
    messages.exchange(k);
  }
}

}  // namespace

void relay(const Gemm& gemm, const KernelOperand& a, const KernelOperand& b, const Split& k,
           const Tensor& out) {
  const Stretches stretches{k, gemm.main.a.columns * k.parts, cut_unit(gemm)};
  Messages operands;
  const Tensors as = own_stretches(a.x, a.transposed ? 0 : 1, stretches, operands);
  const Tensors bs = own_stretches(b.x, b.transposed ? 1 : 0, stretches, operands);
  operands.exchange(k);

  Device& device = out.device();
  const Tensor one = has_integer_sums(gemm.main) ? Tensor::scalar(1, fp32, device) : Tensor();
  const Tiling tiling(out, k);
  const auto new_total = [&](int64_t t) {
    const Matrix place = tiling.tile(gemm, t).out;
    return Tensor::empty({place.rows, place.columns}, total_format(gemm), device);
  };
  Tensors totals(tiling.count());
  const auto add_terms = [&](int64_t s, int64_t t) {
    Gemm g = gemm;
    g.main.a = KernelOperand{as[s / k.parts], a.format, a.transposed, a.scales}.elements();
    g.main.b = KernelOperand{bs[s / k.parts], b.format, b.transposed, b.scales}.elements();
    // A split cuts no block, so a stretch of blocks is just one of this rank's runs.
    for (CodeScales* by : {&g.main.a_scales, &g.main.b_scales})
      by->data = scales_for_term(*by, s / k.parts * k.run).data;
    g.origin.term = stretches.begin(s);
    const Matrix before = totals[t] ? matrix(totals[t]) : Matrix{};
    const bool is_last = s + 1 == stretches.count();
    if (!before && !is_last) totals[t] = new_total(t);
    kernels(device).gemm(stretch_of(tiling.tile(g, t), before,
                                    is_last ? Matrix{} : matrix(totals[t]),
                                    static_cast<const float*>(one.array().data)));
  };

  // The ranks move in step, each one turn behind the rank before it. With several stretches each,
  // the totals go round again, and a lap is long enough for the first of them to be back.
  struct Turn {
    int64_t stretch, tile;
  };
  const int64_t lap = std::max<int64_t>(tiling.count(), k.parts), laps = std::ssize(as);
  const auto turn_of = [&](int rank, int64_t time) -> std::optional<Turn> {
    time -= rank;
    if (time < 0 || time >= laps * lap || time % lap >= tiling.count()) return {};
    return Turn{time / lap * k.parts + rank, time % lap};
  };
  const auto hands_over = [&](const Turn& turn) {
    return turn.stretch + 1 < stretches.count() && stretches.begin(turn.stretch + 1) > 0;
  };
  const int previous = (k.part + k.parts - 1) % k.parts, next = (k.part + 1) % k.parts;
  for (int64_t time = 0; time < laps * lap + k.parts - 1; ++time) {
    Messages messages;
    if (const auto own = turn_of(k.part, time)) {
      if (as[own->stretch / k.parts]) add_terms(own->stretch, own->tile);
      if (hands_over(*own)) messages.sends = {{next, totals[own->tile]}};
      totals[own->tile] = {};
    }
    if (const auto theirs = turn_of(previous, time); theirs && hands_over(*theirs)) {
      messages.receives = {{previous, totals[theirs->tile] = new_total(theirs->tile)}};
    }
    messages.exchange(k);
  }
  broadcast(out, k);
}

}  // namespace guardbit::detail
