#include "lab/formats.h"

#include <algorithm>

#include "engine/error.h"
#include "engine/formats/packing.h"
#include "engine/formats/quantise.h"

namespace guardbit {
namespace {

std::string specials_of(const Format& f) {
  if (f.grid.specials == Specials::none || is_integer(f)) return "none";
  return f.grid.specials == Specials::ieee ? "inf, NaN" : "NaN";
}

std::string scale_of(const Format& f) {
  if (!is_scaled(f)) return "none";
  if (f.function != nullptr) return "a function's own";
  const Scaling& s = f.scaling;
  const Grid grid = scale_format(f).grid;
  const std::string name(
      parse_format(fmt::format("e{}m{}", grid.exponent_bits, grid.fraction_bits)).name);
  const std::array<std::string, 5> extents{"", "row", "tensor", fmt::to_string(s.length),
                                           fmt::format("{0}x{0}", s.length)};
  return fmt::format("{}{} per {}{}{}{}{}", name, s.rule == ScaleRule::e8m0_ceil ? " (ceil)" : "",
                     extents[size_t(s.extent)],
                     std::array{"", ", 4 or 6", ", searched"}[size_t(s.search)],
                     s.zero_point ? ", zero point" : "", s.history > 0 ? ", delayed" : "",
                     s.headroom ? ", headroom" : "");
}

// The code of a finite magnitude, without its sign bit.
uint64_t magnitude_code(const Format& f, double size) {
  if (size < smallest_normal(f))
    return uint64_t(size / smallest_normal(f) / (2 * unit_roundoff(f)));
  const int64_t rebias = math::bias<double> - exponent_bias(f);
  return (math::to_bits(size) >> (52 - f.grid.fraction_bits)) -
         (uint64_t(rebias) << f.grid.fraction_bits);
}

std::string bits_of(const Format& f, double code) {
  if (std::isnan(code) && specials_of(f) == "none") return "";
  if (const Levels* table = f.grid.levels) {
    const auto place = std::ranges::find(table->values, code) - table->values.begin();
    return fmt::format("{:0{}b}", place, code_bits(f));
  }
  if (is_integer(f)) {
    return fmt::format("{:0{}b}", uint64_t(int64_t(code)) & ((1U << code_bits(f)) - 1),
                       code_bits(f));
  }
  if (f.grid.specials == Specials::positive) {
    return fmt::format("{:08b}", std::isnan(code) ? 255 : std::ilogb(code) + exponent_bias(f));
  }
  const uint64_t one = uint64_t{1} << f.grid.fraction_bits;
  const uint64_t ones = (one << f.grid.exponent_bits) - 1;
  bool negative = std::signbit(code) && !std::isnan(code);
  uint64_t magnitude = 0;
  if (std::isfinite(code)) {
    magnitude = magnitude_code(f, std::fabs(code));
  } else if (f.grid.specials == Specials::unsigned_zero) {
    negative = true;
  } else {
    if (std::isnan(code) && f.grid.specials == Specials::ieee && f.grid.fraction_bits == 0)
      return "";
    magnitude = std::isnan(code) ? ones : ones - (one - 1);
  }
  const std::string head =
      fmt::format("{:d} {:0{}b}", negative, magnitude / one, f.grid.exponent_bits);
  return one == 1 ? head : fmt::format("{} {:0{}b}", head, magnitude % one, f.grid.fraction_bits);
}

struct Tally {
  double change = 0, size = 0, flushed = 0, overflowed = 0;
};

Tally tally_of(const Tensor& exact, const Tensor& rounded) {
  const auto* x = static_cast<const float*>(exact.data());
  const auto* y = static_cast<const float*>(rounded.data());
  Tally t;
  for (int64_t i = 0, count = exact.count(); i < count; ++i) {
    const double change = double(y[i]) - x[i];
    t.change += change * change;
    t.size += double(x[i]) * x[i];
    t.flushed += double((y[i] == 0) & (x[i] != 0));
    t.overflowed += double(!math::is_finite(y[i]));
  }
  return t;
}

}  // namespace

FormatFacts facts_of(const Format& f) {
  const double per_scale =
      f.scaling.extent == Scaling::tile ? f.scaling.length * f.scaling.length : f.scaling.length;
  const int per_block = 8 * scale_bytes(f) + (f.scaling.zero_point ? code_bits(f) : 0);
  const double scale_bits = f.scaling.length == 0 ? 0 : per_block / per_scale;
  const bool stored = f == int8 || (is_floating(f) && !is_simulated(f));
  const Levels* table = f.grid.levels;
  return {.bits = code_bits(f) + scale_bits,
          .largest = largest_finite(f),
          .smallest_normal = smallest_normal(f),
          .smallest = smallest_subnormal(f),
          .spacing = table != nullptr
                         ? table->values[table->count - 1] - table->values[table->count - 2]
                         : (is_integer(f) ? 1 : 2 * unit_roundoff(f)),
          .specials = specials_of(f),
          .scale = scale_of(f),
          .memory = stored ? "stored" : (detail::can_pack(f) ? "packed" : "simulated")};
}

std::vector<RoundedNumber> round_numbers(const std::vector<double>& numbers, const Format& format,
                                         Seed seed) {
  // Scaled formats work in fp32, as they do in training.
  const Tensor row =
      Tensor::from(numbers, {1, std::ssize(numbers)}, is_scaled(format) ? fp32 : fp64);
  const std::vector<double> values = rounded(row, format, seed).to_vector<double>();
  if (format.function != nullptr)
    refuse("{} is a function, and has no codes to show.", format.name);
  const auto [codes, scales] =
      is_scaled(format) ? detail::quantised(row, format, seed) : detail::Quantised{};
  std::vector<RoundedNumber> found;
  for (size_t i = 0; i < numbers.size(); ++i) {
    const double value = std::isnan(values[i]) ? math::not_a_number<double> : values[i];
    RoundedNumber& number = found.emplace_back(RoundedNumber{numbers[i], value, value});
    std::optional<double> stored;
    if (codes) {
      const auto block = int64_t(i) / detail::blocks_for(row, format).width;
      number.code = detail::floats(codes)[i];
      number.scale = detail::floats(scales.of_blocks)[block];
      if (scales.zero_points) stored = number.code + detail::floats(scales.zero_points)[block];
    }
    // After a rotation a value has no code of its own.
    if (format.transform.hadamard == 0 && !std::isnan(number.scale))
      number.bits = bits_of(format, stored.value_or(number.code));
  }
  return found;
}

std::vector<WeightError> weight_errors(Module& model, std::span<const Format> formats, Seed seed) {
  std::vector<WeightError> errors(formats.size());
  std::vector<Tally> totals(formats.size());
  double count = 0;
  for (const Parameter* p : model.parameters()) {
    if (p->reach != Reach::always) continue;
    const Tensor exact = p->read(0, p->count(), fp32, cpu()).reshaped(p->shape);
    count += double(p->count());
    for (size_t i = 0; i < formats.size(); ++i) {
      const Tally t = tally_of(exact, rounded(exact, formats[i], seed.with(p->name)).to(fp32));
      totals[i] = {totals[i].change + t.change, totals[i].size + t.size,
                   totals[i].flushed + t.flushed, totals[i].overflowed + t.overflowed};
      const double error = t.change == 0 ? 0 : std::sqrt(t.change / t.size);
      if (error <= errors[i].worst_error || std::isnan(errors[i].worst_error)) continue;
      errors[i].worst_error = error;
      errors[i].worst = p->name;
    }
  }
  for (size_t i = 0; i < formats.size(); ++i) {
    errors[i].error = totals[i].change == 0 ? 0 : std::sqrt(totals[i].change / totals[i].size);
    errors[i].flushed = totals[i].flushed / count;
    errors[i].overflowed = totals[i].overflowed / count;
  }
  return errors;
}

}  // namespace guardbit
