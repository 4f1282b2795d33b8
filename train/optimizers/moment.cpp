#include "train/optimizers/moment.h"

#include <cstring>

#include "engine/formats/packing.h"
#include "engine/formats/quantise.h"
#include "engine/parallel.h"
#include "ops/kernels/kernels.h"

namespace guardbit {
namespace {

using detail::unit_size;

bool is_packed(const Format& format) { return is_scaled(format) && detail::can_pack(format); }

// A row for each unit, which no block crosses. The zeros that fill the last change no scale.
Tensor as_units(const Tensor& x) {
  const Shape shape{ceil_div(x.count(), unit_size), unit_size};
  if (x.count() % unit_size == 0) return x.reshaped(shape);
  const Tensor padded = Tensor::zeros({element_count(shape)}, x.format(), x.device());
  padded.sliced(0, 0, x.count()).assign(x);
  return padded.reshaped(shape);
}

Tensor pack(const Tensor& units, const Format& format, Seed seed = {}, int64_t first = 0,
            const Split& split = {}) {
  return detail::pack(detail::quantised(units, format, seed, first, {.split = split}),
                      detail::packed(format));
}

bool have_same_bits(const Tensor& a, const Tensor& b) {
  return std::memcmp(a.to(cpu()).data(), b.to(cpu()).data(), a.bytes()) == 0;
}

}  // namespace

Moment::Moment(const Parameter& parameter, const Format& format)
    : parameter_(&parameter), format_(format) {
  const Tensor& master = parameter.master;
  if (is_packed(format)) {
    pieces_.resize(ceil_div(master.count(), piece_length(master.device())));
  } else {
    unpacked_ = Tensor::zeros(master.shape(), value_format(), master.device());
  }
}

Moment::Moment(const Parameter& parameter, const Format& format, Tensor values)
    : parameter_(&parameter), format_(format), unpacked_(std::move(values)) {}

double Moment::bytes_per_element(const Format& format) {
  const Format stored = is_packed(format) ? detail::packed(format) : carrier(format);
  return double(detail::tensor_bytes({1, unit_size}, stored)) / double(unit_size);
}

// Whole units, so that no scale block is cut. On the CPU, few enough to stay in cache.
int64_t Moment::piece_length(const Device& device) {
  return (&device == &cpu() ? 64 : 16384) * unit_size;
}

Tensor Moment::values() const {
  return unpacked_ ? unpacked_ : read(0, parameter_->master.count(), value_format());
}

Tensor Moment::read(int64_t begin, int64_t end, const Format& as) const {
  Tensor out = Tensor::empty({end - begin}, as, parameter_->master.device());
  if (unpacked_) {
    out.assign(unpacked_.sliced(0, begin, end));
    return out;
  }
  const int64_t length = piece_length(out.device());
  for (int64_t at = 0; at < out.count(); at += length) {
    const Tensor part = out.sliced(0, at, std::min(out.count(), at + length));
    if (const Tensor& piece = pieces_[(begin + at) / length]) {
      // A value is code * scale in fp32, even where the step is in fp64.
      part.assign(piece.to(fp32).reshaped({piece.count()}).sliced(0, 0, part.count()));
    } else {
      part.device().zero(part.data(), part.bytes());
    }
  }
  return out;
}

void Moment::write(int64_t begin, const Tensor& exact, Seed seed) {
  const int64_t first = parameter_->first + begin, length = piece_length(exact.device());
  if (unpacked_) {
    return unpacked_.sliced(0, begin, begin + exact.count())
        .assign(rounded(exact, format_, seed, first, parameter_->split));
  }
  for (int64_t at = 0; at < exact.count(); at += length) {
    const Tensor units = as_units(exact.sliced(0, at, std::min(exact.count(), at + length)));
    pieces_[(begin + at) / length] = pack(units, format_, seed, first + at, parameter_->split);
  }
}

void Moment::restore(const Tensor& values) {
  if (unpacked_) return unpacked_.assign(values);
  Format nearest = detail::packed(format_);
  nearest.rounding.mode = Rounding::nearest;
  const int64_t length = piece_length(values.device());
  for (int64_t at = 0; at < values.count(); at += length) {
    // Packing chooses the scales afresh, and they are usually those that the values had. If any
    // value moves, as one from another recipe does, the piece waits in fp32 for the next step.
    const Tensor units = as_units(values.sliced(0, at, std::min(values.count(), at + length)));
    const Tensor codes = pack(units, nearest);
    pieces_[at / length] = have_same_bits(codes.to(fp32), units) ? codes : units.clone();
  }
}

}  // namespace guardbit
