#pragma once

// Elementary functions that give equal results on every machine, which libm's do not. They are
// branch-free, so that one source serves scalar code, vectorised loops and CUDA.

#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#ifdef __CUDACC__
#define GUARDBIT_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define GUARDBIT_HOST_DEVICE inline __attribute__((always_inline))
#endif

namespace guardbit::math {

template <class T>
using Bits = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;

template <class T>
inline constexpr int fraction_bits = std::numeric_limits<T>::digits - 1;
template <class T>
inline constexpr int bias = std::numeric_limits<T>::max_exponent - 1;
template <class T>
inline constexpr T infinity = std::numeric_limits<T>::infinity();
template <class T>
inline constexpr T not_a_number = std::numeric_limits<T>::quiet_NaN();

template <class T>
GUARDBIT_HOST_DEVICE Bits<T> to_bits(T x) {
  Bits<T> bits;
  memcpy(&bits, &x, sizeof bits);
  return bits;
}

template <class T>
GUARDBIT_HOST_DEVICE T from_bits(Bits<T> bits) {
  T x;
  memcpy(&x, &bits, sizeof x);
  return x;
}

/// 2^n for n in T's normal range. A negative n arrives wrapped, and wraps back.
template <class T>
GUARDBIT_HOST_DEVICE T power_of_two(Bits<T> n) {
  return from_bits<T>((n + bias<T>) << fraction_bits<T>);
}

/// Adding this to a small number leaves its nearest integer, ties to even, in the low bits.
template <class T>
inline constexpr T integer_shifter = T(Bits<T>{3} << (fraction_bits<T> - 1));

template <class T>
GUARDBIT_HOST_DEVICE bool is_finite(T x) {
  return std::fabs(x) < infinity<T>;
}

/// The larger of two numbers, or NaN if either is one.
template <class T>
GUARDBIT_HOST_DEVICE T maximum(T a, T b) {
  return (a > b) | (a != a) ? a : b;  // NOLINT(misc-redundant-expression): a NaN test.
}

namespace detail {

template <int K>
inline constexpr double factorial = K * factorial<K - 1>;
template <>
inline constexpr double factorial<0> = 1;

// The sum over j >= K of r^(j-K) / j!, cut where it is below roundoff for |r| <= ln(2) / 2.
template <int K, class T>
GUARDBIT_HOST_DEVICE T exp_series(T r) {
  constexpr T coefficient = T(1 / factorial<K>);
  if constexpr (K == (sizeof(T) == 8 ? 13 : 7)) {
    return coefficient;
  } else {
    return std::fma(exp_series<K + 1>(r), r, coefficient);
  }
}

// 1/K + z/(K+2) + z^2/(K+4) + ..., for z <= 0.03.
template <int K, class T>
GUARDBIT_HOST_DEVICE T atanh_series(T z) {
  if constexpr (K == (sizeof(T) == 8 ? 23 : 11)) {
    return T(1.0 / K);
  } else {
    return atanh_series<K + 2>(z) * z + T(1.0 / K);
  }
}

// 1/K! - z/(K+2)! + z^2/(K+4)! - ..., for z <= (pi/4)^2.
template <int K>
GUARDBIT_HOST_DEVICE double alternating_series(double z) {
  constexpr double coefficient = 1 / factorial<K>;
  if constexpr (K >= 17) {
    return coefficient;
  } else {
    return coefficient - z * alternating_series<K + 2>(z);
  }
}

// The normal distribution's tail beyond a, times (1 + a) exp(a^2 / 2), is nearly flat. These are
// its Chebyshev fits in q = (a - 4) / (a + 4), as powers of q, up to the a where the tail
// underflows.
template <class T>
GUARDBIT_HOST_DEVICE T flattened_tail(T q) {
  const auto horner = [q](auto... highest_first) {
    T sum = 0;
    ((sum = std::fma(sum, q, T(highest_first))), ...);
    return sum;
  };
  if constexpr (sizeof(T) == 8) {
    return horner(1.9844072305621602e-10, 4.347202324981508e-09, 1.134064999612679e-08,
                  -1.888137725703163e-08, -1.0111129755671242e-07, 2.8055596826956697e-09,
                  5.432100827612577e-07, 4.02096637961752e-07, -2.608039199565658e-06,
                  -3.430553944494517e-06, 1.362512870208532e-05, 2.1249416709821007e-05,
                  -8.785278100423642e-05, -9.443010932300517e-05, 0.0006948970458933204,
                  -0.0002856231172674321, -0.005002378585987421, 0.017936097481063274,
                  -0.03219783742831323, 0.028600364053505536, 0.013999634724429484,
                  -0.09670347732652537, 0.47205320650984467);
  } else {
    return horner(9.1524745e-05, 0.000726245818, -0.000411906581, -0.00505424649, 0.0179660544,
                  -0.0321839078, 0.0285975606, 0.0139985378, -0.0967033957, 0.472053219);
  }
}

inline constexpr double log2_e = 1.4426950408889634074;
// ln 2 in two parts. The first is short enough that its product with an exponent is exact.
inline constexpr double ln2_high = 0.693359375;
inline constexpr double ln2_low = -2.121944400546905827679e-4;

// Past it exp is 0 or infinite.
template <class T>
inline constexpr T exp_limit = sizeof(T) == 8 ? 750 : 105;

// exp(x) = (1 + tail) * 2^n. `exponent` ends in the bits of n + Offset, for an even Offset.
template <class T>
struct ExpParts {
  T tail;
  Bits<T> exponent;
};

template <int Offset, class T>
GUARDBIT_HOST_DEVICE ExpParts<T> exp_parts(T x) {
  constexpr T shifter = integer_shifter<T> + Offset;
  const T shifted = std::fma(x, T(log2_e), +shifter);
  const T n = shifted - shifter;
  const T r = std::fma(n, T(-ln2_low), std::fma(n, T(-ln2_high), x));
  return {r * exp_series<1>(r), to_bits(shifted)};
}

// For x <= 0, 2^(n + 65) is a normal number, and `exponent` is its field.
inline constexpr double unlift = 0x1p-65;
template <class T>
inline constexpr int lifted_bias = bias<T> + 65;

template <class T>
GUARDBIT_HOST_DEVICE ExpParts<T> nonpositive_parts(T x) {
  return exp_parts<lifted_bias<T>>(x < -exp_limit<T> ? -exp_limit<T> : x);
}

}  // namespace detail

template <class T>
GUARDBIT_HOST_DEVICE T exp(T x) {
  constexpr T limit = detail::exp_limit<T>;
  x = x > limit ? limit : x;
  x = x < -limit ? -limit : x;
  // The offset keeps the exponent positive, so that a logical shift halves it.
  const auto parts = detail::exp_parts<2048>(x);
  const Bits<T> exponent = parts.exponent - to_bits(+integer_shifter<T>);
  // Two powers of two, because one cannot reach the subnormals.
  return (T(1) + parts.tail) * power_of_two<T>((exponent >> 1) - 1024) *
         power_of_two<T>(exponent - (exponent >> 1) - 1024);
}

/// The bits of exp(x) for x <= 0, in fewer instructions.
template <class T>
GUARDBIT_HOST_DEVICE T exp_nonpositive(T x) {
  const auto parts = detail::nonpositive_parts(x);
  return (T(1) + parts.tail) * from_bits<T>(parts.exponent << fraction_bits<T>) * T(detail::unlift);
}

/// exp(x) - 1 without the cancellation near zero, for x <= 0.
template <class T>
GUARDBIT_HOST_DEVICE T expm1(T x) {
  const auto parts = detail::nonpositive_parts(x);
  const T scale = from_bits<T>(parts.exponent << fraction_bits<T>) * T(detail::unlift);
  return std::fma(parts.tail, scale, scale - T(1));
}

template <class T>
GUARDBIT_HOST_DEVICE T log(T x) {
  constexpr int shift = fraction_bits<T>;
  constexpr T smallest_normal = std::numeric_limits<T>::min();
  const bool subnormal = x < smallest_normal;
  const Bits<T> bits = to_bits(subnormal ? x * T(Bits<T>{1} << shift) : x);
  // x = 2^e m, with m in [sqrt(1/2), sqrt(2)).
  const Bits<T> biased = (bits + (to_bits(T(1)) - to_bits(T(0.70710678118654752)))) >> shift;
  const T m = from_bits<T>(bits - ((biased - bias<T>) << shift));
  const T e = (from_bits<T>(to_bits(+integer_shifter<T>) + biased) -
               integer_shifter<T>)-T(subnormal ? bias<T> + shift : bias<T>);
  const T s = (m - T(1)) / (m + T(1));
  const T y =
      e * T(detail::ln2_high) + (e * T(detail::ln2_low) + 2 * s * detail::atanh_series<1>(s * s));
  const T at_edge = x == 0 ? -infinity<T> : (x > 0 ? x : +not_a_number<T>);
  return (x > 0) & (x < infinity<T>) ? y : at_edge;
}

/// For a positive base.
GUARDBIT_HOST_DEVICE double pow(double base, double exponent) { return exp(exponent * log(base)); }

template <class T>
GUARDBIT_HOST_DEVICE T tanh(T x) {
  const T t = expm1(-2 * std::fabs(x));
  return std::copysign(t / (t + T(2)), x);
}

/// exp(-x^2 / 2). The square's rounding error is put back, since exp would magnify it.
template <class T>
GUARDBIT_HOST_DEVICE T gaussian(T x) {
  const T a = std::fabs(x) > 40 ? T(40) : x, square = a * a;
  const T e = exp_nonpositive(square / -2);
  return std::fma(e, std::fma(a, a, -square) / -2, e);
}

/// The probability that a standard normal number lies below x.
template <class T>
GUARDBIT_HOST_DEVICE T normal_cdf(T x) {
  const T a = std::fabs(x) > 40 ? T(40) : std::fabs(x);
  const T tail = detail::flattened_tail((a - 4) / (a + 4)) / (1 + a) * gaussian(a);
  return x < 0 ? tail : 1 - tail;
}

inline constexpr double two_pi = 6.283185307179586476925;

struct Rotation {
  double cos, sin;
};

/// The cosine and sine of an angle in whole turns, which reduce exactly where radians do not.
GUARDBIT_HOST_DEVICE Rotation rotation(double turns) {
  const double shifted = 4 * turns + integer_shifter<double>;
  const uint64_t quadrant = to_bits(shifted);
  const double r = (turns - (shifted - integer_shifter<double>) / 4) * two_pi;
  const double c = detail::alternating_series<0>(r * r);
  const double s = r * detail::alternating_series<1>(r * r);
  const double across = quadrant & 1 ? -s : c;
  const double up = quadrant & 1 ? c : s;
  return {quadrant & 2 ? -across : across, quadrant & 2 ? -up : up};
}

}  // namespace guardbit::math
