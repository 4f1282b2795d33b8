#pragma once

// Passes over a tensor of any format, on any device. No result depends on the thread count.

#include <vector>

#include "lab/telemetry/telemetry.h"

namespace guardbit::detail {

/// The greatest magnitude. Infinite if any value is not finite, and 0 for no tensor.
double peak(const Tensor& x);

/// How the values of x lie in `format`, which they have been rounded to. The names, `flushed` and
/// `erased` are left for the caller.
TensorStats measure(const Tensor& x, const Format& format);
void merge(TensorStats& into, const TensorStats& more);
/// To within a factor of two, leaving out zeros.
double median_magnitude(const TensorStats& stats);

/// The squared norms of a difference and of the truth.
struct Difference {
  double error = 0, truth = 0;

  void operator+=(const Difference& more) {
    error += more.error;
    truth += more.truth;
  }
  /// 0 where the two agree, even on zero; infinite where a value is not finite.
  double relative() const;
};

/// Of `factor` * x from `truth`. Elements that a mask has made -infinity in both do not count, here
/// or in a sketch.
Difference difference(const Tensor& x, const Tensor& truth, double factor = 1);
/// The same for each run of the last axis.
std::vector<Difference> row_differences(const Tensor& x, const Tensor& truth);

/// A random projection onto about a thousand numbers (Charikar, Chen and Farach-Colton's count
/// sketch). It is linear, and keeps a norm to within a few percent, so two runs can be compared
/// tensor by tensor without either being stored.
class Sketch {
 public:
  Sketch() = default;
  Sketch(const Tensor& x, double factor);

  void add(const Sketch& more, double factor = 1);
  /// Makes this the sketch of its tensor and another, end to end.
  void append(const Sketch& more) {
    sums_.insert(sums_.end(), more.sums_.begin(), more.sums_.end());
  }
  double squared_norm() const;
  Difference from(const Sketch& truth) const;

 private:
  std::vector<double> sums_;
};

/// At most `units` evenly spread runs of 1024 elements, copied to the CPU as fp64. `read` gives the
/// part `held` of a tensor of `count` elements, and which runs are taken depends on `count` alone.
std::vector<double> sample(const Source& read, Range held, int64_t count, int64_t units);
/// Reads a tensor with one axis, which stays on its device.
Source slices_of(const Tensor& x);
/// The same for a trained parameter's master, with what Kahan updates have set aside for it.
Source weights_of(const Parameter& parameter);

/// An event's call with every tensor and every role in `wide`.
Call widened(const Event& event, Call call, const Format& wide);

/// The event's pass on another call. Under tensor parallelism all of the group must do the same.
inline Tensors rerun(const Event& event, const Call& call) {
  return run(event.op, event.pass, call, nullptr);
}

}  // namespace guardbit::detail
