#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <catch2/catch.hpp>
#include <cmath>
#include <limits>
#include <numbers>
#include <set>

#include "engine/formats/rounding.h"
#include "engine/random.h"
#include "ops/reference/bounded.h"
#include "tests/support/tensors.h"

namespace guardbit {
namespace {

using Catch::WithinAbs;
using testing::Values;

constexpr double infinite = std::numeric_limits<double>::infinity();
constexpr double nan = std::numeric_limits<double>::quiet_NaN();

// NaNs are one class. 0 and -0 differ.
bool identical(double a, double b) {
  return a != a ? b != b : std::bit_cast<uint64_t>(a) == std::bit_cast<uint64_t>(b);
}

// What IEEE 754 says a code without its sign means, were there no special exponent.
double magnitude(uint32_t code, const Format& f) {
  const int exponent = int(code >> f.grid.fraction_bits),
            bias = (1 << (f.grid.exponent_bits - 1)) - 1;
  const uint32_t fraction = code & ((1U << f.grid.fraction_bits) - 1);
  const uint32_t significand = exponent == 0 ? fraction : fraction + (1U << f.grid.fraction_bits);
  return std::ldexp(significand, std::max(exponent, 1) - bias - f.grid.fraction_bits);
}

uint32_t infinity_code(const Format& f) {
  return ((1U << f.grid.exponent_bits) - 1) << f.grid.fraction_bits;
}

double meaning(uint32_t code, const Format& f) {
  const uint32_t sign = 1U << (f.grid.exponent_bits + f.grid.fraction_bits),
                 rest = code & (sign - 1);
  const double special = rest == infinity_code(f) ? infinite : nan;
  return std::copysign(rest < infinity_code(f) ? magnitude(rest, f) : special,
                       code & sign ? -1 : 1);
}

struct Roundings {
  Values inputs, expected;
};

// Every value, every tie, and the T on either side of each tie. The right answers come from
// counting codes, not from rounding.
template <class T>
Roundings roundings(const Format& f) {
  Roundings all;
  const auto add = [&](T x, double right) {
    all.inputs.insert(all.inputs.end(), {x, -x});
    all.expected.insert(all.expected.end(), {right, -right});
  };
  const uint32_t stride = f == tf32 ? 7 : 1;
  for (uint32_t code = (infinity_code(f) - 1) % stride; code < infinity_code(f); code += stride) {
    const double below = meaning(code, f), above = meaning(code + 1, f);
    const T tie = T((magnitude(code, f) + magnitude(code + 1, f)) / 2);
    add(T(below), below);
    add(std::nextafter(tie, T(0)), below);
    add(tie, code % 2 == 0 ? below : above);
    add(std::nextafter(tie, T(infinite)), above);
  }
  add(std::numeric_limits<T>::denorm_min(), 0);
  add(std::numeric_limits<T>::max(), infinite);
  add(T(infinite), infinite);
  // Adding half a step to these payloads would carry into the sign, or cutting them leave infinity.
  add(math::from_bits<T>(~math::Bits<T>{0}), nan);
  add(math::from_bits<T>(math::to_bits(T(infinite)) + 1), nan);
  return all;
}

// The first input that went wrong, in words.
template <class Function>
std::string first_wrong(const Roundings& all, Function result) {
  for (size_t i = 0; i < all.inputs.size(); ++i) {
    const double got = result(i);
    if (identical(got, all.expected[i])) continue;
    return fmt::format("{:a} gave {:a}, not {:a}", all.inputs[i], got, all.expected[i]);
  }
  return "none";
}

TEST_CASE("all 65,536 codes of fp16 and bf16 decode to their values") {
  const Format format = GENERATE(fp16, bf16);
  const Tensor codes = Tensor::empty({65536}, format);
  Roundings all;
  for (uint32_t code = 0; code < 65536; ++code) {
    static_cast<uint16_t*>(codes.data())[code] = code;
    all.inputs.push_back(code);
    all.expected.push_back(meaning(code, format));
  }
  CHECK(first_wrong(all, [&](size_t i) {
          return format == fp16 ? decode_fp16(i) : decode_bf16(i);
        }) == "none");
  for (const std::string& isa : cpu_isas()) {
    const testing::Machine machine(isa, 1);
    for (const Format& wide : {fp32, fp64}) {
      CAPTURE(format.name, isa, wide.name);
      const Values got = testing::values(codes.to(wide));
      CHECK(first_wrong(all, [&](size_t i) { return got[i]; }) == "none");
    }
  }
}

TEMPLATE_TEST_CASE("every value, tie and neighbour of a tie is rounded once, to even", "", float,
                   double) {
  const Format format = GENERATE(fp16, bf16, tf32), wide = sizeof(TestType) == 8 ? fp64 : fp32;
  CAPTURE(format.name);
  const Roundings all = roundings<TestType>(format);
  const Values& x = all.inputs;
  const Rounder<TestType> round(format);
  CHECK(first_wrong(all, [&](size_t i) { return round(TestType(x[i])); }) == "none");
  CHECK(first_wrong(all, [&](size_t i) { return reference::nearest(x[i], format); }) == "none");
  if (wide == fp32 && format != tf32) {
    const auto encode = format == fp16 ? encode_fp16 : encode_bf16;
    CHECK(first_wrong(all, [&](size_t i) { return meaning(encode(x[i]), format); }) == "none");
  }

  const Tensor tensor = Tensor::empty({int64_t(x.size())}, wide);
  std::copy(x.begin(), x.end(), static_cast<TestType*>(tensor.data()));
  for (const std::string& isa : cpu_isas()) {
    CAPTURE(isa);
    const testing::Machine machine(isa, 1);
    const Values got = testing::values(tensor.to(format));
    CHECK(first_wrong(all, [&](size_t i) { return got[i]; }) == "none");
  }
}

TEST_CASE("rounding a double to fp32 agrees with the processor") {
  Roundings all;
  for (uint64_t i = 0; i < 20000; ++i) {
    // Short significands, so that many are ties.
    all.inputs.push_back(std::ldexp(double(Seed{1}.bits(i) >> 38), int(i % 290) - 180));
    all.expected.push_back(all.inputs[i] < 0x1.ffffffp127 ? float(all.inputs[i]) : infinite);
  }
  const Rounder<double> round(fp32);
  CHECK(first_wrong(all, [&](size_t i) { return round(all.inputs[i]); }) == "none");
  CHECK_FALSE(Rounder<float>(fp32).rounds());
  CHECK(Rounder<float>(fp64)(0.1F) == 0.1F);
}

TEST_CASE("a format's limits follow from its row") {
  CHECK(largest_finite(fp16) == 65504);
  CHECK(smallest_normal(fp16) == 0x1p-14);
  CHECK(smallest_subnormal(fp16) == 0x1p-24);
  CHECK(smallest_subnormal(bf16) == 0x1p-133);
  CHECK(unit_roundoff(bf16) == 0x1p-8);
  CHECK(largest_finite(fp32) == std::numeric_limits<float>::max());
  CHECK(smallest_subnormal(fp64) == std::numeric_limits<double>::denorm_min());
  CHECK((holds(tf32, fp16) && holds(tf32, bf16) && !holds(fp16, bf16) && !holds(bf16, fp16)));
}

// The largest error in units in the last place, over inputs that `draw` makes from [0, 1).
template <class T, class Draw>
double worst_ulps(T (*ours)(T), long double (*libm)(long double), Draw draw) {
  using Limits = std::numeric_limits<T>;
  double worst = 0;
  for (uint64_t i = 0; i < 20000; ++i) {
    const T x = T(draw(Seed{3}.uniform(i)));
    const long double exact = libm(x);
    const int exponent = std::max(std::ilogb(exact), Limits::min_exponent - 1);
    const double ulps =
        std::fabs(ours(x) - exact) / std::ldexp(1.0L, exponent - Limits::digits + 1);
    worst = math::maximum(worst, ulps);
  }
  return worst;
}

// The selftest's bounds rest on these counts.
TEMPLATE_TEST_CASE("the elementary functions are within a few ulps over their whole range", "",
                   float, double) {
  using T = TestType;
  const double lowest = std::log(double(std::numeric_limits<T>::denorm_min()));
  const double highest = std::log(double(std::numeric_limits<T>::max())) - 1e-3;
  const auto exponents = [&](double u) { return lowest + (highest - lowest) * u; };
  const auto small = [](double u) { return -std::exp(4 - 30 * u); };
  CHECK(worst_ulps<T>(math::exp<T>, std::exp, exponents) < 1.5);
  CHECK(worst_ulps<T>(math::exp<T>, std::exp, small) < 1.5);
  const auto negative = [&](double u) { return lowest * u; };
  CHECK(worst_ulps<T>(math::exp_nonpositive<T>, std::exp, negative) < 1.5);
  CHECK(worst_ulps<T>(math::exp_nonpositive<T>, std::exp, small) < 1.5);
  CHECK(worst_ulps<T>(math::expm1<T>, std::expm1, small) < 2);
  CHECK(worst_ulps<T>(math::log<T>, std::log, [&](double u) { return std::exp(exponents(u)); }) <
        3);
  CHECK(worst_ulps<T>(math::log<T>, std::log, [](double u) { return 0.5 + 1.5 * u; }) < 3);
  CHECK(worst_ulps<T>(math::tanh<T>, std::tanh, small) < 4);
  CHECK(worst_ulps<T>(math::tanh<T>, std::tanh, [](double u) { return 3 * u; }) < 4);
  const auto cdf = [](long double x) { return std::erfc(-x / std::sqrt(2.0L)) / 2; };
  for (const double reach : {1e-3, 3.0, std::sqrt(-2 * lowest)}) {
    CHECK(worst_ulps<T>(math::normal_cdf<T>, cdf, [&](double u) { return reach * (2 * u - 1); }) <
          6);
  }
}

TEMPLATE_TEST_CASE("the elementary functions give IEEE's special values", "", float, double) {
  using T = TestType;
  const T huge = std::numeric_limits<T>::max();
  const auto check = [](T (*f)(T), const std::vector<std::pair<T, T>>& pairs) {
    for (const auto& pair : pairs) {
      CAPTURE(pair.first, f(pair.first));
      CHECK(identical(f(pair.first), pair.second));
    }
  };
  check(math::exp<T>,
        {{0, 1}, {-infinite, 0}, {-huge, 0}, {710, infinite}, {infinite, infinite}, {nan, nan}});
  check(math::exp_nonpositive<T>, {{0, 1}, {-infinite, 0}, {-huge, 0}, {nan, nan}});
  check(math::expm1<T>, {{0, 0}, {-huge, -1}, {-infinite, -1}, {nan, nan}});
  check(math::log<T>, {{1, 0},
                       {0, -infinite},
                       {-0.0, -infinite},
                       {-1, nan},
                       {-infinite, nan},
                       {infinite, infinite},
                       {nan, nan}});
  check(math::tanh<T>,
        {{0, 0}, {-0.0, -0.0}, {huge, 1}, {infinite, 1}, {-infinite, -1}, {nan, nan}});
  check(math::normal_cdf<T>, {{-huge, 0}, {-infinite, 0}, {huge, 1}, {infinite, 1}, {nan, nan}});
  CHECK(std::isnan(math::maximum(T(nan), T(1))));
  CHECK(std::isnan(math::maximum(T(1), T(nan))));
}

TEST_CASE(
    "rotations stay accurate after any number of turns, and powers as their exponent allows") {
  const double u = unit_roundoff(fp64);
  double turning = 0, powers = 0;
  for (uint64_t i = 0; i < 20000; ++i) {
    const double turns = std::ldexp(2 * Seed{4}.uniform(i) - 1, int(i % 30));
    const long double angle = 2 * std::numbers::pi_v<long double> * (turns - std::round(turns));
    const math::Rotation got = math::rotation(turns);
    turning = math::maximum<double>(turning, std::fabs(got.cos - std::cos(angle)));
    turning = math::maximum<double>(turning, std::fabs(got.sin - std::sin(angle)));

    const double base = std::exp(28 * Seed{5}.uniform(i) - 14), power = 4 * Seed{6}.uniform(i) - 2;
    const long double exact = std::pow(static_cast<long double>(base), power);
    // log's 3 ulps and a product's rounding are magnified by the exponent. Then come exp's 1.5.
    const double bound = u * (7 * std::fabs(power * std::log(base)) + 3);
    powers = math::maximum<double>(powers, std::fabs(math::pow(base, power) / exact - 1) / bound);
  }
  CHECK(turning < 4 * u);
  CHECK(powers < 1);
  CHECK((math::rotation(0.25).sin == 1 && math::rotation(0.25).cos == 0));
  CHECK(math::pow(10000, 0) == 1);
}

TEST_CASE("a seed gives SplitMix64's published numbers") {
  CHECK(Seed{1234567}.bits(0) == 6457827717110365317U);
  CHECK(Seed{1234567}.bits(1) == 3203168211198807973U);
  CHECK(Seed{0}.bits(0) == 0xe220a8397b1dcdafU);
}

// Each bound is five deviations of its statistic.
TEST_CASE("draws have the moments of their distribution, and no correlation") {
  constexpr int n = 50000;
  const Seed seed = GENERATE(Seed{}, Seed{1}, Seed{}.with("dropout").with(uint64_t{7}));
  const auto check = [&](const std::function<double(int)>& f, double mean, double variance) {
    double total = 0;
    for (int i = 0; i < n; ++i) total += f(i);
    CHECK_THAT(total / n, WithinAbs(mean, 5 * std::sqrt(variance / n)));
  };
  check([&](int i) { return seed.uniform(i); }, 0.5, 1.0 / 12);
  check([&](int i) { return seed.uniform(i) < 0.01; }, 0.01, 0.0099);
  check([&](int i) { return seed.bits(i) & 1; }, 0.5, 0.25);
  check([&](int i) { return seed.normal(i); }, 0, 1);
  check([&](int i) { return std::pow(seed.normal(i), 2); }, 1, 2);
  check([&](int i) { return std::pow(seed.normal(i), 4); }, 3, 96);
  check([&](int i) { return seed.normal(i) * seed.normal(i + 1); }, 0, 1);
  check([&](int i) { return seed.normal(i) * Seed{seed.key + 1}.normal(i); }, 0, 1);
  check([&](int i) { return seed.normal(i) * seed.with(i).normal(0); }, 0, 1);
}

TEST_CASE("labels in another order, or split elsewhere, give another seed") {
  std::set<uint64_t> keys;
  for (uint64_t a = 0; a < 100; ++a) {
    for (uint64_t b = 0; b < 100; ++b) keys.insert(Seed{}.with(a).with(b).key);
  }
  for (const Seed seed : {Seed{}, Seed{}.with("ab").with("c"), Seed{}.with("a").with("bc"),
                          Seed{}.with("abc"), Seed{}.with("cba")}) {
    keys.insert(seed.key);
  }
  CHECK(keys.size() == 10005);
}

}  // namespace
}  // namespace guardbit
