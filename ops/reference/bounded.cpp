#include "ops/reference/bounded.h"

// The reference must not start threads of its own.
#define EIGEN_DONT_PARALLELIZE
#include <Eigen/Core>
#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "engine/error.h"

namespace guardbit::reference {
namespace {

using Dense = Eigen::Matrix<double, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

Eigen::Map<const Dense> values(const Bounded& x) { return {x.value.data(), x.rows, x.columns}; }
Eigen::Map<const Dense> errors(const Bounded& x) { return {x.error.data(), x.rows, x.columns}; }

Bounded from_dense(const Dense& value, const Dense& error, const Roundoff& roundoff) {
  Bounded x;
  x.rows = value.rows();
  x.columns = value.cols();
  x.value.assign(value.data(), value.data() + value.size());
  x.error.assign(error.data(), error.data() + error.size());
  x.roundoff = roundoff;
  return x;
}

// The one place that instantiates Eigen's product, which is slow to compile.
Dense times(const Dense& a, const Dense& b) {
  Dense result(a.rows(), b.cols());
  result.noalias() = a * b;
  return result;
}

bool is_exact(const Bounded& x) {
  return std::all_of(x.error.begin(), x.error.end(), [](double e) { return e == 0; });
}

bool is_whole(const Bounded& x) {
  const auto whole = [](double v) { return v == std::rint(v); };
  return std::all_of(x.value.begin(), x.value.end(), whole) && is_exact(x);
}

struct Number {
  double value, error;
};

Number element(const Bounded& x, int64_t i, int64_t j, const Roundoff& roundoff) {
  const int64_t at = (x.rows == 1 ? 0 : i) * x.columns + (x.columns == 1 ? 0 : j);
  const double value = x.value[at];
  const bool inexact_constant = x.roundoff.relative == 0 && double(float(value)) != value;
  return {value, inexact_constant ? roundoff.relative * std::fabs(value) : x.error[at]};
}

// `exact` gives the result, and the error that it inherits. The operation's own is added here.
template <class Operation>
Bounded combine(const Bounded& a, const Bounded& b, Operation exact) {
  const auto fits = [](int64_t m, int64_t n) { return m == n || m == 1 || n == 1; };
  if (!fits(a.rows, b.rows) || !fits(a.columns, b.columns)) {
    fail("reference: [{}, {}] does not fit [{}, {}].", a.rows, a.columns, b.rows, b.columns);
  }
  Bounded y = (a.roundoff.relative > b.roundoff.relative ? a : b)
                  .zeros(std::max(a.rows, b.rows), std::max(a.columns, b.columns));
  const Roundoff roundoff = y.roundoff;
  for (int64_t i = 0; i < y.rows; ++i) {
    for (int64_t j = 0; j < y.columns; ++j) {
      const Number z = exact(element(a, i, j, roundoff), element(b, i, j, roundoff));
      y.value[i * y.columns + j] = z.value;
      y.error[i * y.columns + j] =
          z.error + roundoff.relative * (std::fabs(z.value) + z.error) + roundoff.absolute;
    }
  }
  return y;
}

// An increasing function, which a kernel computes as well as `operations` roundings would.
Bounded increasing(Bounded x, double (*f)(double), int operations) {
  for (int64_t i = 0; i < x.count(); ++i) {
    const double at = x.value[i], y = f(at);
    // The ends are themselves rounded to double, so they are moved outward first.
    const double reach = x.error[i] + std::fabs(at) * 0x1p-53;
    const double moved = x.error[i] == 0 ? 0 : std::max(f(at + reach) - y, y - f(at - reach));
    x.value[i] = y;
    x.error[i] =
        moved + operations * x.roundoff.relative * (std::fabs(y) + moved) + x.roundoff.absolute;
  }
  return x;
}

// What n operations in a row may lose, relative to the sum of the terms' sizes.
double growth(int64_t n, const Roundoff& roundoff) {
  return double(n) * roundoff.relative / (1 - double(n) * roundoff.relative);
}

class Spacing {
 public:
  explicit Spacing(const Format& format)
      : smallest_normal_(smallest_normal(format)),
        spacing_(2 * unit_roundoff(format)),
        largest_(largest_finite(format)) {}

  double nearest(double x) const {
    if (!std::isfinite(x)) return x;
    const auto binade = std::bit_cast<double>(std::bit_cast<uint64_t>(x) & (uint64_t{0x7ff} << 52));
    const double step = std::max(binade, smallest_normal_) * spacing_;
    const double y = std::rint(x / step) * step;
    return std::fabs(y) > largest_ ? x * std::numeric_limits<double>::infinity() : y;
  }

 private:
  double smallest_normal_, spacing_, largest_;
};

bool holds_wide(const Format& format, const Bounded& x) {
  return 2 * unit_roundoff(format) <= x.roundoff.relative;
}

}  // namespace

Bounded::Bounded(std::vector<double> values, int64_t columns, const Format& wide)
    : rows(int64_t(values.size()) / columns),
      columns(columns),
      value(std::move(values)),
      error(value.size()),
      // Errors are multiplied together, and subnormal doubles would make that slow.
      roundoff{2 * unit_roundoff(wide), std::max(smallest_normal(wide), 0x1p-400)} {}

Bounded Bounded::zeros(int64_t new_rows, int64_t new_columns) const {
  Bounded x;
  x.rows = new_rows;
  x.columns = new_columns;
  x.value.resize(x.count());
  x.error.resize(x.count());
  x.roundoff = roundoff;
  return x;
}

Bounded operator+(const Bounded& a, const Bounded& b) {
  return combine(a, b,
                 [](Number x, Number y) { return Number{x.value + y.value, x.error + y.error}; });
}

Bounded operator-(const Bounded& a, const Bounded& b) { return a + -b; }

Bounded operator*(const Bounded& a, const Bounded& b) {
  return combine(a, b, [](Number x, Number y) {
    return Number{x.value * y.value,
                  std::fabs(x.value) * y.error + x.error * (std::fabs(y.value) + y.error)};
  });
}

Bounded operator/(const Bounded& a, const Bounded& b) {
  return combine(a, b, [](Number x, Number y) {
    const double quotient = x.value / y.value;
    const double least = std::max(std::fabs(y.value) - y.error, 0.0);
    return Number{quotient, (x.error + std::fabs(quotient) * y.error) / least};
  });
}

Bounded operator-(Bounded x) {
  for (double& value : x.value) value = -value;
  return x;
}

// tests/engine/numbers_test.cpp holds engine/math.h to these counts.
Bounded exp(const Bounded& x) { return increasing(x, std::exp, 2); }
Bounded log(const Bounded& x) { return increasing(x, std::log, 3); }
Bounded tanh(const Bounded& x) { return increasing(x, std::tanh, 4); }
Bounded sqrt(const Bounded& x) {
  const auto root = [](double v) { return std::sqrt(std::max(v, 0.0)); };
  return increasing(x, root, 1);
}
Bounded sigmoid(const Bounded& x) {
  const auto logistic = [](double v) { return 1 / (1 + std::exp(-v)); };
  return increasing(x, logistic, 4);
}

Bounded normal_cdf(const Bounded& x) {
  // In long double, since erfc magnifies the rounding of its argument.
  const auto cdf = [](double v) { return double(std::erfc(-v / std::sqrt(2.0L)) / 2); };
  return increasing(x, cdf, 6);
}

Bounded is_equal(const Bounded& a, const Bounded& b) {
  Bounded y =
      combine(a, b, [](Number p, Number q) { return Number{p.value == q.value ? 1.0 : 0.0, 0}; });
  y.error.assign(y.count(), 0);
  return y;
}

Bounded is_positive(Bounded x) {
  for (double& value : x.value) value = value > 0 ? 1 : 0;
  return x;
}

Bounded product(const Bounded& a, const Bounded& b, const Bounded& addend) {
  if (a.columns != b.rows) fail("reference: {} columns meet {} rows.", a.columns, b.rows);
  const Dense size_a = values(a).cwiseAbs() + errors(a), size_b = values(b).cwiseAbs() + errors(b);
  // Small integers add exactly in any order, so that no dropped term can hide in the bound.
  const bool whole = !addend && is_whole(a) && is_whole(b) &&
                     size_a.maxCoeff() * size_b.maxCoeff() * a.columns * a.roundoff.relative < 1;
  // One more operation for the addend, and one for a scale.
  const double adding = growth(a.columns + 2, a.roundoff);

  Bounded y = from_dense(times(values(a), values(b)), Dense::Zero(a.rows, b.columns), a.roundoff);
  if (whole) return y;
  Eigen::Map<Dense> error(y.error.data(), y.rows, y.columns);
  error = times(size_a, errors(b) + adding * size_b);
  if (!is_exact(a)) error += times(errors(a), size_b);
  error.array() += a.columns * a.roundoff.absolute;
  if (!addend) return y;
  // The addend may be where the chain of additions starts.
  return combine(y, addend, [&](Number p, Number q) {
    return Number{p.value + q.value, p.error + q.error + adding * (std::fabs(q.value) + q.error)};
  });
}

Bounded row_sums(const Bounded& x) {
  const Dense size = values(x).cwiseAbs() + errors(x);
  const Dense error = errors(x) + growth(x.columns - 1, x.roundoff) * size;
  return from_dense(values(x).rowwise().sum(), error.rowwise().sum(), x.roundoff);
}

Bounded column_sums(const Bounded& x) { return transposed(row_sums(transposed(x))); }

Bounded row_maxima(const Bounded& x) {
  return from_dense(values(x).rowwise().maxCoeff(), Dense::Zero(x.rows, 1), x.roundoff);
}

Bounded reshaped(Bounded x, int64_t columns) {
  x.rows = x.count() / columns;
  x.columns = columns;
  return x;
}

Bounded transposed(const Bounded& x) {
  return from_dense(values(x).transpose(), errors(x).transpose(), x.roundoff);
}

Bounded gather(const Bounded& x, const Indices& from, int64_t columns) {
  Bounded y = x.zeros(int64_t(from.size()) / columns, columns);
  for (size_t i = 0; i < from.size(); ++i) {
    y.value[i] = x.value.at(from[i]);
    y.error[i] = x.error[from[i]];
  }
  return y;
}

void place(Bounded& into, const Indices& to, const Bounded& x) {
  for (size_t i = 0; i < to.size(); ++i) {
    into.value.at(to[i]) = x.value.at(i);
    into.error[to[i]] = x.error[i];
  }
}

Bounded scatter_sums(const Bounded& x, const Indices& to, int64_t count) {
  Bounded y = x.zeros(count, 1);
  std::vector<double> size(count);
  std::vector<int64_t> terms(count);
  for (size_t i = 0; i < to.size(); ++i) {
    y.value.at(to[i]) += x.value.at(i);
    y.error[to[i]] += x.error[i];
    size[to[i]] += std::fabs(x.value[i]) + x.error[i];
    ++terms[to[i]];
  }
  for (int64_t i = 0; i < count; ++i) {
    if (terms[i] > 1) y.error[i] += growth(terms[i] - 1, x.roundoff) * size[i];
  }
  return y;
}

double nearest(double x, const Format& format) { return Spacing(format).nearest(x); }

Bounded rounded(Bounded x, const Format& format) {
  if (holds_wide(format, x) && !is_exact(x)) return x;
  const Spacing grid(format);
  for (int64_t i = 0; i < x.count(); ++i) {
    const double low = grid.nearest(x.value[i] - x.error[i]);
    const double high = x.error[i] == 0 ? low : grid.nearest(x.value[i] + x.error[i]);
    if (x.error[i] != 0) x.error[i] = low == high ? 0 : (high - low) / 2;
    x.value[i] = x.error[i] == 0 ? low : low + x.error[i];
  }
  return x;
}

Bounded perhaps_rounded(Bounded x, const Format& format) {
  if (holds_wide(format, x)) return x;
  const double relative = unit_roundoff(format), absolute = smallest_subnormal(format) / 2;
  for (int64_t i = 0; i < x.count(); ++i) {
    x.error[i] += relative * (std::fabs(x.value[i]) + x.error[i]) + absolute;
  }
  return x;
}

}  // namespace guardbit::reference
