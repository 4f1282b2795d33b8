#include "engine/formats/quantise.h"

#include "engine/error.h"
#include "engine/formats/packing.h"
#include "engine/formats/scale_math.h"

namespace guardbit {
namespace detail {
namespace {

Blocks blocks_of(const Tensor& x, int64_t height, int64_t width) {
  return {x.array(), x.size(0), x.size(1), x.strides()[0], height, width};
}

Blocks blocks_for(const Tensor& x, const Format& f, bool down) {
  switch (f.scaling.extent) {
    case Scaling::row: return down ? blocks_of(x, x.size(0), 1) : blocks_of(x, 1, x.size(1));
    case Scaling::block:
      return down ? blocks_of(x, f.scaling.length, 1) : blocks_of(x, 1, f.scaling.length);
    case Scaling::tile: return blocks_of(x, f.scaling.length, f.scaling.length);
    default: return blocks_of(x, x.size(0), x.size(1));
  }
}

Tensor largest_over_ranks(const Tensor& own, const Split& split) {
  return block_maxima(split.peers->gathered(own), split.parts, 1).reshaped(own.shape());
}

// In two steps, so that the rows can be shared out.
Tensor overall_maximum(const Tensor& x, double ignored, const Placing& placing) {
  const Tensor of_rows = block_maxima(x, 1, x.size(1), ignored);
  const Tensor own = block_maxima(of_rows.reshaped({1, x.size(0)}), 1, x.size(0));
  return placing.split_axis < 0 ? own : largest_over_ranks(own, placing.split);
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

Tensor block_maxima(const Tensor& matrix, int64_t height, int64_t width, double ignored) {
  const Blocks blocks = blocks_of(matrix, height, width);
  Tensor maxima =
      Tensor::empty({blocks.down(), blocks.across()}, wide_for(matrix.format()), matrix.device());
  matrix.device().block_maxima(blocks, ignored, maxima.array());
  return maxima;
}

Quantiser::Quantiser(Tensor matrix, const Format& format, const Placing& placing, double ignored)
    : blocks(blocks_for(matrix, format, placing.down)),
      matrix_(std::move(matrix)),
      format_(format),
      elements_(placing.split.with_run(placing.split.run *
                                       (placing.split_axis == 0 ? blocks.columns : 1))) {
  if (!is_scaled(format)) return;
  Tensor maxima = format.scaling.extent == Scaling::tensor
                      ? overall_maximum(matrix_, ignored, placing)
                      : block_maxima(matrix_, blocks.height, blocks.width, ignored);
  if (format.scaling.extent == Scaling::row && placing.split_axis == (placing.down ? 0 : 1)) {
    maxima = largest_over_ranks(maxima, placing.split);
  }
  if (format.scaling.rule == ScaleRule::e4m3) overall = overall_maximum(maxima, ignored, placing);
  scales = Tensor::empty(maxima.shape(), fp32, maxima.device());
  maxima.device().block_scales(blocks, format, maxima.array(), overall.array(),
                               static_cast<float*>(scales.data()));
}

Tensor Quantiser::round(const Format& as, bool codes, Seed seed, int64_t first,
                        const Tensor& dropped) const {
  Tensor out = Tensor::empty(matrix_.shape(), as, matrix_.device());
  out.device().round_blocks({blocks, format_, static_cast<const float*>(scales.array().data), seed,
                             first, out.array(), codes,
                             static_cast<const int32_t*>(dropped.array().data), elements_});
  return out;
}

Tensor Quantiser::values(Seed seed, int64_t first, const Tensor& dropped_columns) const {
  return round(scales ? wide_for(matrix_.format()) : format_, false, seed, first, dropped_columns);
}

Tensor Quantiser::codes(Seed seed, const Tensor& dropped_columns) const {
  return round(is_integer(format_) ? byte : fp32, true, seed, 0, dropped_columns);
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
  if (format.accumulator != Accumulator{} || format.transform.outliers > 0) {
    refuse("{} says how a matrix product is done, and cannot round a tensor alone.", format.name);
  }
  if (x.format() == format && is_floating(format)) return x;
  if (!is_floating(x.format())) return rounded(x.to(wide_for(format)), format, seed, first, split);
  if (!rounds_apart(format) || x.count() == 0) return x.to(carrier(format));

  const Tensor rows = x.rank() == 0 ? x.reshaped({1, 1}) : as_rows(x);
  if (format.transform.hadamard == 0)
    return Quantiser(rows, format, {.split = split}).values(seed, first).reshaped(x.shape());
  const Tensor turned =
      Quantiser(rotated(rows, format.transform.hadamard, false), format).values(seed, first);
  return unrotated(turned, format.transform.hadamard)
      .sliced(1, 0, rows.size(1))
      .reshaped(x.shape());
}

}  // namespace guardbit
