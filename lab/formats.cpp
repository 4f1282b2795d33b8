#include "lab/formats.h"

#include "engine/error.h"
#include "engine/formats/packing.h"
#include "engine/formats/quantise.h"

namespace guardbit {
namespace {

std::string specials_of(const Format& f) {
  if (f.grid.specials == Specials::none) return "none";
  return f.grid.specials == Specials::ieee ? "inf, NaN" : "NaN";
}

std::string scale_of(const Format& f) {
  if (!is_scaled(f)) return "none";
  const std::array rules{"fp32", "e8m0", "e8m0 (ceil)", "e4m3"};
  const std::array<std::string, 5> extents{"", "row", "tensor", fmt::to_string(f.scaling.length),
                                           fmt::format("{0}x{0}", f.scaling.length)};
  return fmt::format("{} per {}{}{}", rules[size_t(f.scaling.rule)],
                     extents[size_t(f.scaling.extent)], f.scaling.four_over_six ? ", 4 or 6" : "",
                     f.scaling.headroom ? ", headroom" : "");
}

std::string bits_of(const Format& f, double code) {
  if (std::isnan(code) && (f.grid.specials == Specials::none)) return "";
  if (f.grid.levels != nullptr)
    return fmt::format("{:0{}b}", detail::magnitude_code(f, code), code_bits(f));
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
    magnitude = detail::magnitude_code(f, code);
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
  const double scale_bits =
      f.scaling.length == 0 ? 0 : (f.scaling.rule == ScaleRule::fp32 ? 32 : 8) / per_scale;
  const bool stored = f == int8 || (is_floating(f) && !is_simulated(f));
  const Levels* table = f.grid.levels;
  return {.bits = code_bits(f) + scale_bits,
          .largest = largest_finite(f),
          .smallest_normal = smallest_normal(f),
          .smallest = smallest_subnormal(f),
          .spacing = table != nullptr ? 1 - table->values[table->count - 2]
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
  const detail::Quantiser quantiser(row, format);
  const Tensor codes = is_scaled(format) ? quantiser.codes(seed) : Tensor();
  std::vector<RoundedNumber> found;
  for (size_t i = 0; i < numbers.size(); ++i) {
    const double value = std::isnan(values[i]) ? math::not_a_number<double> : values[i];
    RoundedNumber& number = found.emplace_back(RoundedNumber{numbers[i], value, value});
    if (codes) {
      number.code = is_integer(format) ? float(static_cast<const int8_t*>(codes.data())[i])
                                       : static_cast<const float*>(codes.data())[i];
      number.scale = static_cast<const float*>(quantiser.scales.data())[i / quantiser.blocks.width];
    }
    // After a rotation a value has no code of its own.
    if (format.transform.hadamard == 0 && !std::isnan(number.scale))
      number.bits = bits_of(format, number.code);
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
