#pragma once

// The math of each elementwise op and of its gradient, for every device. A gradient is element
// math too, so that it is rounded once; a chain of tensor ops would round at every link.

#include <string_view>
#include <tuple>

#include "engine/math.h"
#include "engine/random.h"

namespace guardbit::element {

/// The gradients of a function of two arguments.
template <class T>
struct Pair {
  T a, b;
};

// clang-format off
struct Negate {
  static constexpr std::string_view name = "negate";
  template <class T> GUARDBIT_HOST_DEVICE static T value(T x) { return -x; }
  template <class T> GUARDBIT_HOST_DEVICE static T gradient(T, T dy) { return -dy; }
};

struct Exp {
  static constexpr std::string_view name = "exp";
  template <class T> GUARDBIT_HOST_DEVICE static T value(T x) { return math::exp(x); }
  template <class T> GUARDBIT_HOST_DEVICE static T gradient(T x, T dy) { return dy * value(x); }
};

struct Log {
  static constexpr std::string_view name = "log";
  template <class T> GUARDBIT_HOST_DEVICE static T value(T x) { return math::log(x); }
  template <class T> GUARDBIT_HOST_DEVICE static T gradient(T x, T dy) { return dy / x; }
};

struct Sqrt {
  static constexpr std::string_view name = "sqrt";
  template <class T> GUARDBIT_HOST_DEVICE static T value(T x) { return std::sqrt(x); }
  template <class T> GUARDBIT_HOST_DEVICE static T gradient(T x, T dy) {
    return dy / (2 * value(x));
  }
};

struct Square {
  static constexpr std::string_view name = "square";
  template <class T> GUARDBIT_HOST_DEVICE static T value(T x) { return x * x; }
  template <class T> GUARDBIT_HOST_DEVICE static T gradient(T x, T dy) { return dy * x * 2; }
};

struct Sign {
  static constexpr std::string_view name = "sign";
  template <class T> GUARDBIT_HOST_DEVICE static T value(T x) {
    return x > 0 ? T(1) : (x < 0 ? T(-1) : std::fabs(x));
  }
  template <class T> GUARDBIT_HOST_DEVICE static T gradient(T, T) { return 0; }
};

struct Abs {
  static constexpr std::string_view name = "abs";
  template <class T> GUARDBIT_HOST_DEVICE static T value(T x) { return std::fabs(x); }
  template <class T> GUARDBIT_HOST_DEVICE static T gradient(T x, T dy) { return dy * Sign::value(x); }
};

struct Relu {
  static constexpr std::string_view name = "relu";
  template <class T> GUARDBIT_HOST_DEVICE static T value(T x) { return x < 0 ? T(0) : x; }
  template <class T> GUARDBIT_HOST_DEVICE static T gradient(T x, T dy) {
    return x > 0 ? dy : T(0);
  }
};

/// sigmoid(x) and sigmoid(-x) from one exponential. The second keeps the digits that
/// 1 - sigmoid(x) cancels for large x.
template <class T>
GUARDBIT_HOST_DEVICE Pair<T> sigmoids(T x) {
  const T e = math::exp_nonpositive(-std::fabs(x));
  const T large = T(1) / (T(1) + e);
  const T small = e * large;
  return {x < 0 ? small : large, x < 0 ? large : small};
}

struct Sigmoid {
  static constexpr std::string_view name = "sigmoid";
  template <class T> GUARDBIT_HOST_DEVICE static T value(T x) { return sigmoids(x).a; }
  template <class T> GUARDBIT_HOST_DEVICE static T gradient(T x, T dy) {
    const Pair<T> s = sigmoids(x);
    return dy * s.a * s.b;
  }
};

struct Tanh {
  static constexpr std::string_view name = "tanh";
  template <class T> GUARDBIT_HOST_DEVICE static T value(T x) { return math::tanh(x); }
  template <class T> GUARDBIT_HOST_DEVICE static T gradient(T x, T dy) {
    return 4 * Sigmoid::gradient(2 * x, dy);
  }
};

struct Silu {
  static constexpr std::string_view name = "silu";
  template <class T> GUARDBIT_HOST_DEVICE static T value(T x) { return x * sigmoids(x).a; }
  template <class T> GUARDBIT_HOST_DEVICE static T gradient(T x, T dy) {
    const Pair<T> s = sigmoids(x);
    return dy * s.a * (T(1) + x * s.b);
  }
};

/// GPT-2's tanh form, written as x sigmoid(u), which does not cancel for negative x.
struct Gelu {
  static constexpr std::string_view name = "gelu";
  static constexpr double linear = 1.5957691216057307118;  // 2 sqrt(2 / pi)
  static constexpr double cubic = linear * 0.044715;

  template <class T> GUARDBIT_HOST_DEVICE static T value(T x) {
    return x * sigmoids(x * (T(linear) + T(cubic) * x * x)).a;
  }
  template <class T> GUARDBIT_HOST_DEVICE static T gradient(T x, T dy) {
    const Pair<T> s = sigmoids(x * (T(linear) + T(cubic) * x * x));
    // The vanishing factor comes first: x^3 may overflow where the true product is zero.
    const T slope = s.a * s.b * x;
    return dy * (s.a + slope * T(linear) + slope * x * x * T(3 * cubic));
  }
};

struct ExactGelu {
  static constexpr std::string_view name = "exact_gelu";
  static constexpr double density = 0.39894228040143267794;  // 1 / sqrt(2 pi)
  template <class T> GUARDBIT_HOST_DEVICE static T value(T x) { return x * math::normal_cdf(x); }
  template <class T> GUARDBIT_HOST_DEVICE static T gradient(T x, T dy) {
    return dy * (math::normal_cdf(x) + x * T(density) * math::gaussian(x));
  }
};

struct Add {
  static constexpr std::string_view name = "add";
  template <class T> GUARDBIT_HOST_DEVICE static T value(T a, T b) { return a + b; }
  template <class T> GUARDBIT_HOST_DEVICE static Pair<T> gradient(T, T, T dy) { return {dy, dy}; }
};

struct Subtract {
  static constexpr std::string_view name = "subtract";
  template <class T> GUARDBIT_HOST_DEVICE static T value(T a, T b) { return a - b; }
  template <class T> GUARDBIT_HOST_DEVICE static Pair<T> gradient(T, T, T dy) { return {dy, -dy}; }
};

struct Multiply {
  static constexpr std::string_view name = "multiply";
  template <class T> GUARDBIT_HOST_DEVICE static T value(T a, T b) { return a * b; }
  template <class T> GUARDBIT_HOST_DEVICE static Pair<T> gradient(T a, T b, T dy) {
    return {dy * b, dy * a};
  }
};

struct Divide {
  static constexpr std::string_view name = "divide";
  template <class T> GUARDBIT_HOST_DEVICE static T value(T a, T b) { return a / b; }
  template <class T> GUARDBIT_HOST_DEVICE static Pair<T> gradient(T a, T b, T dy) {
    return {dy / b, -(dy / b) * (a / b)};
  }
};

/// 1 where a and b are equal, else 0.
struct Equal {
  static constexpr std::string_view name = "equal";
  template <class T> GUARDBIT_HOST_DEVICE static T value(T a, T b) { return a == b ? T(1) : T(0); }
  template <class T> GUARDBIT_HOST_DEVICE static Pair<T> gradient(T, T, T) { return {0, 0}; }
};

struct Less {
  static constexpr std::string_view name = "less";
  template <class T> GUARDBIT_HOST_DEVICE static T value(T a, T b) { return a < b ? T(1) : T(0); }
  template <class T> GUARDBIT_HOST_DEVICE static Pair<T> gradient(T, T, T) { return {0, 0}; }
};

struct LessEqual {
  static constexpr std::string_view name = "less_equal";
  template <class T> GUARDBIT_HOST_DEVICE static T value(T a, T b) { return a <= b ? T(1) : T(0); }
  template <class T> GUARDBIT_HOST_DEVICE static Pair<T> gradient(T, T, T) { return {0, 0}; }
};

/// a where b is not zero. Elsewhere it is -0, which changes no number that it is added to.
struct Keep {
  static constexpr std::string_view name = "keep";
  template <class T> GUARDBIT_HOST_DEVICE static T value(T a, T b) { return b != 0 ? a : -T(0); }
  template <class T> GUARDBIT_HOST_DEVICE static Pair<T> gradient(T, T b, T dy) {
    return {b != 0 ? dy : T(0), 0};
  }
};

struct ClampMin {
  static constexpr std::string_view name = "clamp_min";
  template <class T> GUARDBIT_HOST_DEVICE static T value(T a, T b) { return a < b ? b : a; }
  template <class T> GUARDBIT_HOST_DEVICE static Pair<T> gradient(T a, T b, T dy) {
    return {a < b ? T(0) : dy, a < b ? dy : T(0)};
  }
};

struct ClampMax {
  static constexpr std::string_view name = "clamp_max";
  template <class T> GUARDBIT_HOST_DEVICE static T value(T a, T b) { return a > b ? b : a; }
  template <class T> GUARDBIT_HOST_DEVICE static Pair<T> gradient(T a, T b, T dy) {
    return {a > b ? T(0) : dy, a > b ? dy : T(0)};
  }
};

/// Always in double, since exp magnifies the rounding error of b log(a).
struct Power {
  static constexpr std::string_view name = "pow";

  /// With a = m 2^e, the whole part of b e goes straight into the result's exponent, and leaves exp
  /// only a small argument.
  GUARDBIT_HOST_DEVICE static double of_positive(double a, double b) {
    int e = 0;
    std::frexp(a * 0.7071, &e);
    const double whole = std::rint(b * e), rest = std::fma(b, double(e), -whole);
    if (!(a > 0 && math::is_finite(a) && std::fabs(whole) < 2200)) return math::pow(a, b);
    const double ln2 = math::detail::ln2_high + math::detail::ln2_low;
    return std::ldexp(math::exp(b * math::log(std::ldexp(a, -e)) + rest * ln2), int(whole));
  }

  GUARDBIT_HOST_DEVICE static double raise(double a, double b) {
    const double base = std::fabs(a), n = std::fabs(b);
    // A small whole power is taken by squaring, so that it is exact where it can be.
    double product = 1, square = base, rest = n;
    for (int bit = 0; bit < 6; ++bit) {
      const double half = std::floor(rest / 2);
      product *= rest > 2 * half ? square : 1;
      square *= square;
      rest = half;
    }
    const bool is_whole = n == std::floor(n), is_odd = is_whole && n > 2 * std::floor(n / 2);
    double size = n == 0.5 ? std::sqrt(base) : product;
    size = b < 0 ? 1 / size : size;
    if (!(is_whole && n < 64) && n != 0.5) size = base == 1 ? 1 : of_positive(base, b);
    return a < 0 && !is_whole ? +math::not_a_number<double> : (is_odd ? std::copysign(size, a) : size);
  }
  template <class T> GUARDBIT_HOST_DEVICE static T value(T a, T b) { return T(raise(a, b)); }
  template <class T> GUARDBIT_HOST_DEVICE static Pair<T> gradient(T a, T b, T dy) {
    return {b == 0 ? T(0) : T(dy * (b * raise(a, double(b) - 1))),
            a == 0 && b >= 0 ? T(0) : T(dy * (raise(a, b) * math::log(double(a))))};
  }
};

struct Swiglu {
  static constexpr std::string_view name = "swiglu";
  template <class T> GUARDBIT_HOST_DEVICE static T value(T gate, T up) {
    return Silu::value(gate) * up;
  }
  template <class T> GUARDBIT_HOST_DEVICE static Pair<T> gradient(T gate, T up, T dy) {
    return {Silu::gradient(gate, dy * up), dy * Silu::value(gate)};
  }
};
// clang-format on

/// Each device builds its kernels from this list, and an op names a function by its place here.
using Functions = std::tuple<Negate, Exp, Log, Sqrt, Square, Sign, Abs, Relu, Sigmoid, Tanh, Silu,
                             Gelu, ExactGelu, Add, Subtract, Multiply, Divide, Equal, Less,
                             LessEqual, Keep, ClampMin, ClampMax, Power, Swiglu>;

template <class F>
inline constexpr bool is_binary = requires(float x) { F::value(x, x); };

template <class F, int I = 0>
constexpr int index_of() {
  if constexpr (std::is_same_v<F, std::tuple_element_t<I, Functions>>) {
    return I;
  } else {
    return index_of<F, I + 1>();
  }
}

/// Calls `visit` with the function at `index`.
template <class Visit>
void with_function(int index, Visit&& visit) {
  std::apply([&](auto... f) { ((index_of<decltype(f)>() == index ? visit(f) : void()), ...); },
             Functions{});
}

/// Zeroes x with the given probability, and scales up what survives. Its gradient is itself.
template <class T>
GUARDBIT_HOST_DEVICE T dropout(T x, double probability, Seed seed, int64_t index) {
  const auto threshold = uint32_t(probability * 0x1p32);
  return uint32_t(seed.bits(index) >> 32) < threshold ? T(0) : x * T(1 / (1 - probability));
}

}  // namespace guardbit::element
