#pragma once

// Formats of a user's own.

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "engine/tensor.h"

namespace guardbit {

struct RoundingFunction {
  std::string name;
  /// Gets a copy of its own: fp32 or fp64, on the CPU. Returns floating values of the same shape.
  std::function<Tensor(const Tensor&)> round;
};

/// From now on `name` is a format in this process, whose values are `levels`: 2 to 256 different
/// fp32 numbers, in any order. It takes options as `e2m1` does. Defining a name again replaces it.
void define_format(std::string_view name, const std::vector<double>& levels);

/// The same for a format that a function rounds to, which serves for the operands of products. The
/// function sees an operand whole, with the summed axis last.
void define_format(std::string_view name, std::function<Tensor(const Tensor&)> round);

/// A recipe or a format, with each defined table spelt out as `NAME:LEVEL:LEVEL...`, which any
/// process can read.
std::string with_tables_spelt_out(std::string_view text);

namespace detail {

/// The format for a defined name, or for a table that is spelt out.
std::optional<Format> own_format(std::string_view name);

/// What a format's function makes of x, wide and on x's device. Refuses a result that does not fit.
Tensor rounded_by_function(const Tensor& x, const Format& format);

}  // namespace detail
}  // namespace guardbit
