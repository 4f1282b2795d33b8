#pragma once

// Rounding that needs a scale, a random number or a rotation.

#include "engine/tensor.h"

namespace guardbit {

class ScaleHistory;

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
  /// No scale may span rows, since they do not all exist at once.
  bool rows_alone = false;
  /// For delayed scaling. Without one, the scale comes from the matrix itself.
  ScaleHistory* history = nullptr;
};

/// A matrix's scales, all fp32. Each is no tensor where the format has none.
struct Scales {
  /// [rows of blocks, blocks in a row]
  Tensor of_blocks, zero_points;
  /// The factor that is part of all of them, or of those in each row.
  Tensor outer;
};

/// A floating matrix with the scales that a format gives it.
class Quantiser {
 public:
  /// The format's outliers do not count toward a scale.
  Quantiser(Tensor matrix, const Format& format, const Placing& placing = {});

  /// code * scale, in the format of `rounded`. `dropped_columns` is int32, and zeroes those
  /// columns.
  Tensor values(Seed seed, int64_t first = 0, const Tensor& dropped_columns = {}) const;
  /// For tensor cores: those values over `scales.outer`, in a format that holds them.
  Tensor inner_values(const Format& as, Seed seed) const;
  /// The codes alone, less their zero points, in `as`: fp32, or bytes if they fit.
  Tensor codes(const Format& as, Seed seed, int64_t first = 0,
               const Tensor& dropped_columns = {}) const;

  Scales scales;
  Blocks blocks;

 private:
  Tensor maxima(const Placing& placing, int sign) const;
  Tensor round(const Format& as, bool codes, Seed seed, int64_t first, const Tensor& dropped,
               const Tensor& outer = {}) const;

  Tensor matrix_;
  Format format_;
  Split elements_;
};

/// The blocks of a matrix from `as_rows` that share a scale.
Blocks blocks_for(const Tensor& matrix, const Format& format, bool down = false);

/// The largest magnitude in each block of `height` x `width`, wide.
Tensor block_maxima(const Tensor& matrix, int64_t height, int64_t width, Counted counted = {});

/// The whole of a matrix whose `axis` is split over ranks, and the reverse.
Tensor joined(const Tensor& matrix, int axis, const Split& split);
Tensor own_part(const Tensor& whole, int axis, const Split& split);

/// The first element of an fp32 tensor, or null for no tensor.
inline float* floats(const Tensor& x) { return static_cast<float*>(x.array().data); }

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
