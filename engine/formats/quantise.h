#pragma once

// Rounding that needs a scale, a random number or a rotation.

#include "engine/tensor.h"

namespace guardbit {

/// The values that x has in any format, as a tensor of x's shape in `carrier(format)`; for a scaled
/// format, fp64 stays fp64. Rows and blocks run along the last axis. A rotation is undone
/// afterwards. `first` is the index of x's first element, where x is a slice of a larger tensor.
/// Where ranks share that tensor's elements, as `split` says, each draws the numbers of its place.
Tensor rounded(const Tensor& x, const Format& format, Seed seed = {}, int64_t first = 0,
               const Split& split = {});

namespace detail {

/// [..., width] as [rows, width] with consecutive elements in a row. It copies only if it must.
inline Tensor as_rows(const Tensor& x) {
  if (x.rank() == 2 && x.strides()[1] == 1 && x.strides()[0] >= x.size(1)) return x;
  return x.reshaped({element_count({x.shape().begin(), x.shape().end() - 1}), x.size(-1)});
}

/// How a matrix from `as_rows` takes part in a product.
struct Placing {
  /// The summed axis is the first, so a format's rows and blocks run down the columns.
  bool down = false;
  /// Where other ranks hold more of one axis: which, and this rank's part of it.
  int split_axis = -1;
  Split split;
};

/// A floating matrix with the scales that a format gives it.
class Quantiser {
 public:
  /// Magnitudes from `ignored` up do not count toward a scale.
  Quantiser(Tensor matrix, const Format& format, const Placing& placing = {},
            double ignored = math::not_a_number<double>);

  /// code * scale, in the format of `rounded`. `dropped_columns` is int32, and zeroes those
  /// columns.
  Tensor values(Seed seed, int64_t first = 0, const Tensor& dropped_columns = {}) const;
  /// The codes alone: bytes for an integer format, and otherwise fp32.
  Tensor codes(Seed seed, const Tensor& dropped_columns = {}) const;

  /// fp32, one for each block. No tensor if the format has no scale.
  Tensor scales;
  /// Under ScaleRule::e4m3, the largest magnitude of all.
  Tensor overall;
  Blocks blocks;

 private:
  Tensor round(const Format& as, bool codes, Seed seed, int64_t first, const Tensor& dropped) const;

  Tensor matrix_;
  Format format_;
  Split elements_;
};

/// The largest magnitude in each block of `height` x `width`, wide.
Tensor block_maxima(const Tensor& matrix, int64_t height, int64_t width,
                    double ignored = math::not_a_number<double>);

/// A matrix after a Hadamard rotation of each `length` elements along its rows, or down its
/// columns: wide, and padded with zeros to whole blocks.
Tensor rotated(const Tensor& matrix, int64_t length, bool down);

/// `rounded`, for an activation of [tokens, ...] whose features may be split over ranks.
Tensor rounded_features(const Tensor& x, const Format& format, Seed seed, const Split& features);

/// A running sum with one more term, rounded to `format`. `total` may be absent.
Tensor rounded_sum(const Tensor& total, const Tensor& term, const Format& format, Seed seed,
                   int64_t first = 0, const Split& split = {});

}  // namespace detail
}  // namespace guardbit
