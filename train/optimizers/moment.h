#pragma once

#include "engine/module.h"

namespace guardbit {

/// One tensor of an optimizer's state, with an element for each of a parameter's `master`. In a
/// scaled format of up to 8 bits it is packed, as codes and scales.
class Moment {
 public:
  /// Zeros.
  Moment(const Parameter& parameter, const Format& format);
  /// Unpacked, in memory that the caller keeps.
  Moment(const Parameter& parameter, const Format& format, Tensor values);

  /// With the scales, if it is packed.
  static double bytes_per_element(const Format& format);
  /// How many elements a step widens at a time. `read` and `write` begin at its multiples.
  static int64_t piece_length(const Device& device);

  /// That of `values`.
  Format value_format() const { return carrier(format_); }
  /// Its own memory, unless it is packed.
  Tensor values() const;
  /// A copy of elements [begin, end).
  Tensor read(int64_t begin, int64_t end, const Format& as) const;
  /// Rounds `exact` once, to be the elements from `begin` on.
  void write(int64_t begin, const Tensor& exact, Seed seed);
  /// Takes `values` as they are, such as those of a checkpoint.
  void restore(const Tensor& values);

 private:
  const Parameter* parameter_;
  Format format_;
  // One of these is in use. A piece is absent while it is all zeros, and may be in fp32 between
  // `restore` and the next `write`.
  Tensor unpacked_;
  Tensors pieces_;
};

}  // namespace guardbit
