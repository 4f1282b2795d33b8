#pragma once

// Running error analysis. A formula written on `Bounded` gives its value in fp64, and with it how
// far from that value a correct kernel may land. No tolerance is chosen by hand.

#include <cstdint>
#include <vector>

#include "engine/formats/format.h"

namespace guardbit::reference {

/// What one operation in a wide format may lose.
struct Roundoff {
  /// Twice the unit roundoff. In fp32 that admits sums that truncate, as tensor cores' do. In fp64
  /// it is one rounding in the kernel and one here.
  double relative = 0;
  /// For underflow.
  double absolute = 0;
};

/// A row-major matrix. Each element of a kernel's result lies within `error` of `value`.
struct Bounded {
  /// No matrix, for an optional argument.
  Bounded() = default;
  /// A constant, which a kernel rounds to the wide format of whatever it meets.
  Bounded(double constant) : rows(1), columns(1), value{constant}, error{0} {}
  /// Exactly known values, on which arithmetic is done in `wide`.
  Bounded(std::vector<double> values, int64_t columns, const Format& wide);

  explicit operator bool() const { return !value.empty(); }
  int64_t count() const { return rows * columns; }
  /// Exact zeros, with this matrix's arithmetic.
  Bounded zeros(int64_t new_rows, int64_t new_columns) const;

  int64_t rows = 0, columns = 0;
  std::vector<double> value, error;
  Roundoff roundoff;
};

/// Element by element. A single row or column is repeated to fit.
Bounded operator+(const Bounded& a, const Bounded& b);
Bounded operator-(const Bounded& a, const Bounded& b);
Bounded operator*(const Bounded& a, const Bounded& b);
Bounded operator/(const Bounded& a, const Bounded& b);
Bounded operator-(Bounded x);
Bounded exp(const Bounded& x);
Bounded log(const Bounded& x);
Bounded sqrt(const Bounded& x);
Bounded tanh(const Bounded& x);
Bounded sigmoid(const Bounded& x);
Bounded normal_cdf(const Bounded& x);
/// 1 or 0, for exactly known values.
Bounded is_equal(const Bounded& a, const Bounded& b);
Bounded is_positive(Bounded x);

/// Sums may be taken in any order.
Bounded product(const Bounded& a, const Bounded& b, const Bounded& addend = {});
Bounded row_sums(const Bounded& x);
Bounded column_sums(const Bounded& x);
/// Of the values, taken as exact.
Bounded row_maxima(const Bounded& x);

/// Places in a matrix's row-major order.
using Indices = std::vector<int64_t>;

Bounded reshaped(Bounded x, int64_t columns);
Bounded transposed(const Bounded& x);
Bounded gather(const Bounded& x, const Indices& from, int64_t columns = 1);
void place(Bounded& into, const Indices& to, const Bounded& x);
/// The adjoint of `gather`: element i of x is added to element to[i] of a column of `count`.
Bounded scatter_sums(const Bounded& x, const Indices& to, int64_t count);

/// To nearest, ties to even. It shares no code with the engine's rounding.
double nearest(double x, const Format& format);
/// Rounding keeps order, so the result lies between the two rounded ends. Mostly they agree and no
/// error is left, which is why a missing or a second rounding shows.
Bounded rounded(Bounded x, const Format& format);
/// For a value that a back end may round at another scale, or not at all.
Bounded perhaps_rounded(Bounded x, const Format& format);

}  // namespace guardbit::reference
