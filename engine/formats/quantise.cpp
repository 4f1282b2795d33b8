#include "engine/formats/quantise.h"

#include "engine/error.h"
#include "engine/formats/defined.h"
#include "engine/formats/history.h"
#include "engine/formats/scale_math.h"

namespace guardbit {
namespace detail {
namespace {

Blocks blocks_of(const Tensor& x, int64_t height, int64_t width) {
  return {x.array(), x.size(0), x.size(1), x.strides()[0], height, width};
}

Tensor largest_over_ranks(const Tensor& own, const Split& split) {
  return block_maxima(split.peers->gathered(own), split.parts, 1).reshaped(own.shape());
}

// In two steps, so that the rows can be shared out.
Tensor overall_maximum(const Tensor& x, Counted counted, const Placing& placing) {
  const Tensor of_rows = block_maxima(x, 1, x.size(1), counted);
  const Tensor own = block_maxima(of_rows.reshaped({1, x.size(0)}), 1, x.size(0));
  return placing.split_axis < 0 ? own : largest_over_ranks(own, placing.split);
}

bool spans_ranks(const Format& f, const Placing& placing) {
  return f.scaling.extent == Scaling::tensor
             ? placing.split_axis >= 0
             : f.scaling.extent == Scaling::row && placing.split_axis == (placing.down ? 0 : 1);
}

// A rank's elements of the whole matrix lie in runs. This is its shape with the runs set apart.
Shape in_runs(Shape shape, int axis, int64_t run, int64_t parts) {
  shape[axis] /= run * parts;
  shape.insert(shape.begin() + axis + 1, {parts, run});
  return shape;
}

// A rotation multiplies by D and then by H, and is undone by H and then D: both are symmetric.
Tensor unrotated(const Tensor& matrix, int64_t length) {
  const Tensor host = matrix.to(cpu()).to(fp64).clone();
  auto* x = static_cast<double*>(host.data());
  for (int64_t distance = 1; distance < length; distance *= 2) {
    for (int64_t i = 0; i < host.count(); ++i) {
      if ((i & distance) != 0) continue;
      std::tie(x[i], x[i + distance]) = std::pair(x[i] + x[i + distance], x[i] - x[i + distance]);
    }
  }
  for (int64_t i = 0; i < host.count(); ++i) {
    x[i] *= element::hadamard_factor<double>(length, i % length);
  }
  return host.to(wide_for(matrix.format())).to(matrix.device());
}

}  // namespace

Blocks blocks_for(const Tensor& x, const Format& f, bool down) {
  switch (f.scaling.extent) {
    case Scaling::row: return down ? blocks_of(x, x.size(0), 1) : blocks_of(x, 1, x.size(1));
    case Scaling::block:
      return down ? blocks_of(x, f.scaling.length, 1) : blocks_of(x, 1, f.scaling.length);
    case Scaling::tile: return blocks_of(x, f.scaling.length, f.scaling.length);
    default: return blocks_of(x, x.size(0), x.size(1));
  }
}

Tensor block_maxima(const Tensor& matrix, int64_t height, int64_t width, Counted counted) {
  const Blocks blocks = blocks_of(matrix, height, width);
  Tensor maxima =
      Tensor::empty({blocks.down(), blocks.across()}, wide_for(matrix.format()), matrix.device());
  matrix.device().block_maxima(blocks, counted, maxima.array());
  return maxima;
}

Tensor joined(const Tensor& matrix, int axis, const Split& split) {
  Shape shape = matrix.shape();
  shape[axis] *= split.parts;
  const Tensor parts = split.peers->gathered(matrix.contiguous());
  const Tensor whole =
      Tensor::empty(in_runs(shape, axis, split.run, split.parts), matrix.format(), matrix.device());
  for (int part = 0; part < split.parts; ++part) {
    const Tensor place = whole.sliced(axis + 1, part, part + 1);
    place.assign(parts.sliced(0, part, part + 1).reshaped(place.shape()));
  }
  return whole.reshaped(shape);
}

Tensor own_part(const Tensor& whole, int axis, const Split& split) {
  Shape shape = whole.shape();
  shape[axis] /= split.parts;
  return whole.reshaped(in_runs(whole.shape(), axis, split.run, split.parts))
      .sliced(axis + 1, split.part, split.part + 1)
      .reshaped(shape);
}

Quantiser::Quantiser(Tensor matrix, const Format& format, const Placing& placing)
    : blocks(blocks_for(matrix, format, placing.down)),
      matrix_(std::move(matrix)),
      format_(format),
      elements_(placing.split.with_run(placing.split.run *
                                       (placing.split_axis == 0 ? blocks.columns : 1))) {
  if (!is_scaled(format)) return;
  const Scaling& scaling = format.scaling;
  Device& device = matrix_.device();
  const Tensor largest = maxima(placing, scaling.zero_point ? 1 : 0);
  const Tensor depths = scaling.zero_point ? maxima(placing, -1) : Tensor();
  Tensor overall;
  if (scaling.rule == ScaleRule::nested) {
    overall = placing.rows_alone ? block_maxima(largest, 1, largest.size(1))
                                 : overall_maximum(largest, {}, placing);
  }
  double remembered = 0;
  if (scaling.history > 0 && placing.history != nullptr) {
    remembered = placing.history->remembered(format);
    placing.history->see(std::make_shared<Maxima>(largest));
  }
  // A search adds up a block's errors in one rank's order, so every rank takes the whole block.
  const Tensor searched = scaling.search != Search::none && spans_ranks(format, placing)
                              ? joined(matrix_, placing.split_axis, placing.split)
                              : matrix_;

  scales = {Tensor::empty(largest.shape(), fp32, device),
            depths ? Tensor::empty(largest.shape(), fp32, device) : Tensor(),
            Tensor::empty({overall ? overall.count() : 1}, fp32, device)};
  device.block_scales({blocks_for(searched, format, placing.down), format, largest.array(),
                       depths.array(), overall.array(), scales.outer.count() > 1, remembered,
                       floats(scales.of_blocks), floats(scales.zero_points), floats(scales.outer)});
}

Tensor Quantiser::maxima(const Placing& placing, int sign) const {
  Counted counted{.sign = sign};
  if (format_.transform.outliers > 0) counted.below = format_.transform.outliers;
  if (format_.scaling.extent == Scaling::tensor) return overall_maximum(matrix_, counted, placing);
  const Tensor own = block_maxima(matrix_, blocks.height, blocks.width, counted);
  return spans_ranks(format_, placing) ? largest_over_ranks(own, placing.split) : own;
}

Tensor Quantiser::round(const Format& as, bool codes, Seed seed, int64_t first,
                        const Tensor& dropped, const Tensor& outer) const {
  Tensor out = Tensor::empty(matrix_.shape(), as, matrix_.device());
  out.device().round_blocks({blocks, format_, floats(scales.of_blocks), floats(scales.zero_points),
                             seed, first, out.array(), codes,
                             static_cast<const int32_t*>(dropped.array().data), elements_,
                             floats(outer)});
  return out;
}

Tensor Quantiser::values(Seed seed, int64_t first, const Tensor& dropped_columns) const {
  // A GPU has no tensors of a table's own format.
  const bool is_wide = is_scaled(format_) || (is_table(format_) && &matrix_.device() != &cpu());
  return round(is_wide ? wide_for(matrix_.format()) : format_, false, seed, first, dropped_columns);
}

Tensor Quantiser::inner_values(const Format& as, Seed seed) const {
  return round(as, false, seed, 0, {}, scales.outer);
}

Tensor Quantiser::codes(const Format& as, Seed seed, int64_t first,
                        const Tensor& dropped_columns) const {
  return round(as, true, seed, first, dropped_columns);
}

Tensor rotated(const Tensor& matrix, int64_t length, bool down) {
  const Blocks in = down ? blocks_of(matrix, length, 1) : blocks_of(matrix, 1, length);
  Tensor out = Tensor::empty({in.down() * in.height, in.across() * in.width},
                             wide_for(matrix.format()), matrix.device());
  matrix.device().hadamard(in, out.array());
  return out;
}

Tensor rounded_features(const Tensor& x, const Format& format, Seed seed, const Split& features) {
  if (!features || x.rank() == 0 || x.count() == 0) return rounded(x, format, seed);
  // The run is that of the layer that split the features. A tensor that has been narrowed since, as
  // by taking a part of each head, is one run.
  const int64_t width = x.count() / x.size(0);
  return rounded(x, format, seed, 0,
                 width % features.run == 0 ? features : features.with_run(width));
}

Tensor rounded_sum(const Tensor& total, const Tensor& term, const Format& format, Seed seed,
                   int64_t first, const Split& split) {
  if (!total) return rounded(term, format, seed, first, split).to(carrier(format));
  const Format wide = wide_for(total.format()) == fp64 ? fp64 : wide_for(term.format());
  // Not in place: the total may be a tensor that the caller still holds.
  Tensor sum = Tensor::empty(term.shape(), rounds_apart(format) ? wide : format, term.device());
  if (sum.count() > 0) {
    term.device().add(std::array{total.array(), term.array()}, sum.array(), sum.count());
  }
  return rounded_sum({}, sum, format, seed, first, split);
}

}  // namespace detail

Tensor rounded(const Tensor& x, const Format& format, Seed seed, int64_t first,
               const Split& split) {
  using namespace detail;
  if (format.accumulator != Accumulator{} ||
      format.transform != Transform{.hadamard = format.transform.hadamard}) {
    refuse("{} says how a matrix product is done, and cannot round a tensor alone.", format.name);
  }
  if (x.format() == format && is_floating(format)) return x;
  if (!is_floating(x.format())) return rounded(x.to(wide_for(format)), format, seed, first, split);
  if (!rounds_apart(format) || x.count() == 0) return x.to(carrier(format));

  if (format.function != nullptr && format.transform.hadamard == 0)
    return rounded_by_function(x, format);

  const Tensor rows = x.rank() == 0 ? x.reshaped({1, 1}) : as_rows(x);
  const auto round = [&](const Tensor& matrix) {
    return format.function != nullptr
               ? rounded_by_function(matrix, format)
               : Quantiser(matrix, format, {.split = split}).values(seed, first);
  };
  if (format.transform.hadamard == 0) return round(rows).reshaped(x.shape());
  const Tensor turned = round(rotated(rows, format.transform.hadamard, false));
  return unrotated(turned, format.transform.hadamard)
      .sliced(1, 0, rows.size(1))
      .reshaped(x.shape());
}

}  // namespace guardbit
