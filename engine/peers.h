#pragma once

// What ops know of tensor parallelism: which part of an axis a rank holds, and how to reach the
// ranks that hold the rest.

#include <cstdint>
#include <span>

#include "engine/formats/format.h"

namespace guardbit {

class Tensor;
struct Message;

/// The ranks that share an axis. dist/group.h implements it.
class Peers {
 public:
  virtual ~Peers() = default;

  /// Row r of the result has the elements of rank r's x.
  virtual Tensor gathered(const Tensor& x) const = 0;
  /// The sum of the ranks' fp32 or fp64 tensors, in rank order, rounded once to `format`.
  virtual Tensor sum(const Tensor& x, const Format& format) const = 0;
  /// Sends and receives all at once. Only the ranks that are named take part, and messages between
  /// two ranks are paired in the order of the lists.
  virtual void exchange(std::span<const Message> sends,
                        std::span<const Message> receives) const = 0;
};

/// One rank's part of an axis. The axis is cut into runs of `run` elements, which go to the ranks
/// in turn. A rank usually has one run; of GPT-2's q, k and v, which lie end to end, it has three.
struct Split {
  int part = 0, parts = 1;
  int64_t run = 1;
  const Peers* peers = nullptr;

  constexpr explicit operator bool() const { return parts > 1; }

  /// The place on the whole axis of this rank's i-th element.
  constexpr int64_t whole(int64_t i) const {
    return parts == 1 ? i : (i / run * parts + part) * run + i % run;
  }
  /// How many of `count` elements, from this rank's i-th on, are neighbours on the whole axis too.
  constexpr int64_t adjoining(int64_t i, int64_t count) const {
    return parts == 1 || count < run - i % run ? count : run - i % run;
  }
  constexpr Split with_run(int64_t length) const { return {part, parts, length, peers}; }
};

}  // namespace guardbit
