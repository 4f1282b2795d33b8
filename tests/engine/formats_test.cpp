#include <algorithm>
#include <catch2/catch.hpp>
#include <numeric>

#include "engine/formats/names.h"
#include "engine/formats/packing.h"
#include "engine/formats/quantise.h"
#include "tests/engine/rounding.h"
#include "tests/support/refusal.h"
#include "tests/support/tensors.h"

namespace guardbit {
namespace {

using namespace testing;
using Catch::Contains;

constexpr double inf = INFINITY;

// Weights with rows of very different sizes.
Tensor weights(int64_t rows, int64_t columns) {
  Values x = values(normal({rows, columns}, 1, Seed{3}));
  for (size_t i = 0; i < x.size(); ++i) x[i] = std::ldexp(x[i], int(i / columns % 5) - 2);
  return Tensor::from(x, {rows, columns}, fp32);
}

TEST_CASE("the narrow formats have their published limits") {
  struct Row {
    const char* name;
    double largest, normal, least;
  };
  for (const Row& row : {Row{"e5m2", 57344, 0x1p-14, 0x1p-16},
                         {"e4m3", 448, 0x1p-6, 0x1p-9},
                         {"e4m3/ieee", 240, 0x1p-6, 0x1p-9},
                         {"e4m3/fnuz", 240, 0x1p-7, 0x1p-10},
                         {"e4m3/bias11/fnuz", 30, 0x1p-10, 0x1p-13},
                         {"e3m2", 28, 0x1p-2, 0x1p-4},
                         {"e2m3", 7.5, 1, 0x1p-3},
                         {"e2m1", 6, 1, 0.5},
                         {"fp16/ftz", 65504, 0x1p-14, 0x1p-14},
                         {"int3", 3, 1, 1}}) {
    const Format f = parse_format(row.name);
    CAPTURE(row.name);
    CHECK(Values{largest_finite(f), smallest_normal(f), smallest_subnormal(f)} ==
          Values{row.largest, row.normal, row.least});
  }
}

TEST_CASE("two spellings of a format are equal, and a mistake is refused with its fix") {
  CHECK(parse_format(" E5M10 ").name == "fp16");
  CHECK(parse_format("e4m3") == e4m3);
  CHECK(parse_format("e4m3/block32/e8m0/stochastic") == parse_format("mxfp8/stochastic"));
  CHECK(parse_format("mxfp8/ceil") != parse_format("mxfp8"));
  CHECK(parse_format("mxfp4/ceil/unbiased") == parse_format("mxfp4/ceil/stochastic"));
  CHECK(parse_format("nvfp4/unbiased/nearest") == parse_format("nvfp4"));
  for (const NamedFormat& row : named_formats) CHECK(parse_format(row.name).name == row.name);
  for (const auto& [text, fix] : {std::pair{"e12m3", "from 2 to 11"},
                                  {"mxfp8/4over6", "nvfp4/4over6"},
                                  {"e2m1/row/4over6", "block by block"},
                                  {"e8m24", "from 0 to 23"},
                                  {"int17", "from 2 to 16"},
                                  {"e4m3/row/zeropoint", "needs an integer"},
                                  {"int4/mse/unbiased", "/stochastic"},
                                  {"e4m3/history4/row", "tensor's maximum"},
                                  {"bf16/mse", "no scale yet"},
                                  {"levels:1", "2 to 256"},
                                  {"levels:0:1:1.00000001", "twice"},
                                  {"levels:0:one", "not a number"},
                                  {"levels:-1:0", "positive"},
                                  {"levels:0:inf", "finite"},
                                  {"nvfp5", "nvfp4"},
                                  {"bf16/stochastik", "stochastic"},
                                  {"e4m3/e8m0", "/block32"},
                                  {"e2m1/block16x32", "block16x16"},
                                  {"e11m4/finite", "fp64"},
                                  {"mxfp4/hadamard12", "power of two"},
                                  {"int4/ftz", "floating"},
                                  {"h100/zero", "promote"}}) {
    CHECK_THAT(refusal([text = text] { parse_format(text); }), Contains(fix));
  }
}

// The values from zero up, in the order of their codes, with one more where overflow starts.
Values ladder(const Format& f) {
  const int bias = (1 << (f.grid.exponent_bits - 1)) - 1 + f.grid.extra_bias,
            one = 1 << f.grid.fraction_bits;
  Values all;
  for (int code = 0; all.empty() || all.back() <= largest_finite(f); ++code) {
    const int exponent = code / one;
    all.push_back(std::ldexp(code % one + (exponent > 0 ? one : 0),
                             std::max(exponent, 1) - bias - f.grid.fraction_bits));
  }
  return all;
}

TEST_CASE("every value, tie and neighbour of a tie in the small formats rounds as defined") {
  for (const std::string name : {"e2m1", "e2m3", "e3m2", "e4m3", "e5m2", "e3m4", "e5m0",
                                 "e4m0/fnuz", "e4m3/fnuz", "e6m5", "e8m2", "e9m1"}) {
    const Format f = parse_format(name);
    const Values steps = ladder(f);
    for (const Format& from : {wide_for(f), fp64}) {
      const auto beside = [&](double x, double toward) {
        return from == fp64 ? std::nextafter(x, toward) : std::nextafterf(float(x), float(toward));
      };
      Values given, nearest, toward_zero;
      for (size_t i = 0; i + 1 < steps.size(); ++i) {
        const double low = steps[i], tie = (low + steps[i + 1]) / 2;
        const double high = std::min(steps[i + 1], largest_finite(f));
        given.insert(given.end(), {low, beside(tie, 0), tie, -beside(tie, inf)});
        nearest.insert(nearest.end(), {low, low, i % 2 == 0 ? low : high, -high});
        toward_zero.insert(toward_zero.end(), {low, low, low, -low});
      }
      CAPTURE(name, from.name);
      CHECK(round_all(given, name + "/saturate", from) == nearest);
      CHECK(round_all(given, name + "/zero", from) == toward_zero);
    }
  }
}

TEST_CASE("an overflow becomes what the format has, and a NaN is never hidden") {
  CHECK(round_all({61439, 61440, -inf}, "e5m2") == Values{57344, inf, -inf});
  CHECK(round_all({1e9, -inf}, "e5m2/saturate") == Values{57344, -57344});
  CHECK(round_all({1e9, -inf}, "e5m2/zero") == Values{57344, -inf});
  CHECK(round_all({464}, "e4m3")[0] == 448);
  CHECK(std::isnan(round_all({465}, "e4m3")[0]));
  CHECK(round_all({100, -inf}, "e2m1") == Values{6, -6});
  CHECK(round_all({0x1p-15, 0x1.fffp-15}, "fp16/ftz") == Values{0, 0x1p-14});
  CHECK(std::signbit(round_all({-1e-9}, "e4m3")[0]));
  CHECK_FALSE(std::signbit(round_all({-1e-9}, "e4m3/fnuz")[0]));
  for (const NamedFormat& row : named_formats) {
    CAPTURE(row.name);
    CHECK(std::isnan(round_all({1, NAN}, row.name)[1]));
    if (is_scaled(parse_format(row.name))) CHECK(std::isnan(round_all({1, inf}, row.name)[1]));
    CHECK(round_all({0, 0}, row.name) == Values{0, 0});
  }
}

TEST_CASE("each rule gives a block the scale that its specification does") {
  CHECK(round_all({500, 1}, "mxfp8") == Values{448, 1});
  CHECK(round_all({500, 1}, "mxfp8/ceil") == Values{512, 1});
  CHECK(round_all({100, 9, 7}, "mxfp4") == Values{96, 8, 8});
  CHECK(round_all({14, 3, 5, 0.875, 0.3}, "int4/block3") == Values{14, 4, 4, 0.875, 0.25});
  CHECK(round_all({2, -0.9, 0.07}, "nf4") == Values{2, 2 * -0.3949175F, 0});
  // The tensor's scale is 1, and the second block's is 100 / 6 in e4m3, which is 16.
  CHECK(round_all({2688, 500, 100, 25}, "nvfp4/block2") == Values{2688, 448, 96, 24});
  const Tensor square = Tensor::from({7, 1.25, 0.875, 0.3, 2.5, 0, 0.2, 0}, {2, 4}, fp32);
  CHECK(values(rounded(square, parse_format("int4/block2x2"))) ==
        Values{7, 1, 0.875, 0.25, 2, 0, 0.25, 0});
}

TEST_CASE("stochastic rounding picks a neighbour, without bias or pattern") {
  constexpr int count = 1 << 15;
  struct Row {
    std::string format;
    double x, below, above;
  };
  for (const Row& row : {Row{"bf16", 1.001, 1, 1.0078125},
                         {"e4m3", -300, -320, -288},
                         {"e5m2", 0x1.3p-17, 0, 0x1p-16},
                         {"e2m1", 1.9, 1.5, 2},
                         {"e10m1", 0x1.1p200, 0x1p200, 0x1.8p200},
                         {"nf4/tensor", 0.8, 0.72295684F, 1},
                         {"int2", 0.01, 0, 1}}) {
    const Format format = parse_format(row.format + "/stochastic");
    Values given(count + 1, row.x);
    given.back() = 1;  // Which makes a scale 1.
    const Tensor x = Tensor::from(given, {count + 1}, wide_for(format));
    const Values y = values(rounded(x, format, Seed{1})), z = values(rounded(x, format, Seed{2}));
    int below = 0, above = 0, pairs = 0, both_seeds = 0;
    for (int i = 0; i < count; ++i) {
      below += int(y[i] == row.below);
      above += int(y[i] == row.above);
      pairs += int(y[i] == row.above && y[(i + 1) % count] == row.above);
      both_seeds += int(y[i] == row.above && z[i] == row.above);
    }
    CAPTURE(row.format);
    CHECK(below + above == count);
    const double p = (row.x - row.below) / (row.above - row.below), q = p * p;
    CHECK(std::fabs(above - count * p) < 4 * std::sqrt(count * p * (1 - p)));
    // Overlapping pairs have at most three times the variance of separate ones.
    CHECK(std::fabs(pairs - count * q) < 4 * std::sqrt(3 * count * q * (1 - q)));
    CHECK(std::fabs(both_seeds - count * q) < 4 * std::sqrt(count * q * (1 - q)));
  }
}

TEST_CASE("4-bit formats have their published errors on normal numbers") {
  const Tensor x = normal({1024, 1024}, 1, Seed{1}).to(fp32);
  const Values exact = values(x);
  // Mean squared errors x 1000. The first four are Quartet II's (arXiv 2601.22813).
  for (const auto& [name, expected] : {std::pair{"nvfp4", 9.0},
                                       {"nvfp4/block16x16", 12.4},
                                       {"nvfp4/4over6", 7.6},
                                       {"nvfp4/unbiased", 23.5},
                                       {"nvfp4/stochastic", 18.8},
                                       {"nvfp4/block16x16/4over6", 12.4},
                                       {"mxfp4/unbiased", 28.2},
                                       {"mxfp4/ceil/unbiased", 27.2}}) {
    const Values y = values(rounded(x, parse_format(name), Seed{2}));
    double squares = 0;
    for (size_t i = 0; i < y.size(); ++i) squares += (y[i] - exact[i]) * (y[i] - exact[i]);
    CAPTURE(name);
    CHECK_THAT(1000 * squares / double(y.size()), Catch::WithinAbs(expected, 0.1));
  }
}

TEST_CASE("four-over-six keeps the second scale only where its error is smaller") {
  // The tensor's scale is 1, from the first block. The second fits 6, 4.5 and 1.5 only when 6 maps
  // to 4, and the third fits either way.
  Values x(48);
  x[0] = 6 * 256;
  std::tie(x[16], x[17], x[18], x[32], x[33]) = std::tuple(6, 4.5, -1.5, 6, 3);
  const detail::Quantiser quantiser(Tensor::from(x, {1, 48}, fp32), parse_format("nvfp4/4over6"));
  CHECK(values(quantiser.scales.of_blocks) == Values{256, 1.5, 1});
  CHECK(values(quantiser.values({})) == x);
}

TEST_CASE(
    "an unbiased format's mean is its input, for a block's largest value and a tiny block too") {
  constexpr int64_t draws = 4000, width = 64 * 8;
  // Blocks of such different sizes that some e4m3 scales are subnormal, or would round to zero.
  Values row = values(uniform({width}, -1, 1, Seed{4}));
  for (int64_t j = 0; j < width; ++j)
    row[j] = std::ldexp(row[j] * (1 + double(j / 16 % 4) / 4), -3 * int(j / 64));
  const Tensor x = Tensor::from(row, {1, width}, fp32).broadcast({draws, width}).contiguous();
  row = values(x.sliced(0, 0, 1));
  const auto count_biased = [&](const std::string& name) {
    const Format format = parse_format(name);
    const detail::Quantiser quantiser(x, format);
    const Values y = values(quantiser.values(Seed{5})), scales = values(quantiser.scales.of_blocks);
    int biased = 0;
    for (int64_t j = 0; j < width; ++j) {
      double sum = 0;
      for (int64_t i = 0; i < draws; ++i) sum += y[i * width + j];
      // A draw's deviation is at most half the gap between its two neighbours.
      const double scale = scales[j / quantiser.blocks.width];
      const double gap =
          format.grid.levels != nullptr
              ? 0.31 * scale
              : std::max(scale * smallest_subnormal(format),
                         is_integer(format) ? 0 : 2 * unit_roundoff(format) * std::fabs(row[j]));
      biased += !(std::fabs(sum / draws - row[j]) <= 4.5 * gap / 2 / std::sqrt(draws));
    }
    return biased;
  };
  for (const std::string elements : {"e2m1", "e2m3", "e4m3", "e5m2", "int4", "int8", "nf4"}) {
    for (const char* scale :
         {"block16/e4m3", "block16x16/e4m3", "block32/e8m0", "block32/ceil", "block64/fp32",
          "row/e8m0", "tensor", "block32/bf16", "block16/e5m3", "block16/e3m2"}) {
      CAPTURE(elements, scale);
      CHECK(count_biased(elements + "/" + scale + "/unbiased") == 0);
    }
  }
  for (const char* name :
       {"nvfp4/4over6", "int4/block16/zeropoint", "uint3/block32/zeropoint/bf16",
        "int4/block32/e8m0/zeropoint", "int12", "levels:-0.4:-0.2:0:0.2:0.5:0.75:1/block16",
        "levels:-0.4:-0.2:0:0.2:0.5:0.75:1/block16/e8m0"}) {
    CAPTURE(name);
    CHECK(count_biased(std::string(name) + "/unbiased") == 0);
  }
  CHECK(count_biased("int4/block16/zeropoint/stochastic") > 0);
  CHECK(count_biased("nvfp4/stochastic") > 0);
  CHECK(count_biased("mxfp4/stochastic") > 0);
}

TEST_CASE("rounding gives the same bits on every machine, and for a slice alone") {
  const Tensor x = weights(70, 1100);
  for (const char* name :
       {"bf16/stochastic", "e3m2/zero", "int5/stochastic", "mxfp6/ceil", "nf4",
        "nvfp4/block16x16/stochastic/hadamard32", "e5m2/tensor", "nvfp4/4over6/unbiased",
        "nvfp4/mse", "int4/mse/zeropoint", "int3/block16x16/mse/fp16", "uint12", "levels:-1:0:3"}) {
    const Format format = parse_format(name);
    const Tensor expected = rounded(x, format, Seed{5});
    for (const std::string& isa : cpu_isas()) {
      const Machine machine(isa, 3);
      CHECK(same_bits(rounded(x, format, Seed{5}), expected));
    }
  }
  const Format format = parse_format("mxfp4/stochastic");
  const Tensor flat = x.reshaped({x.count()});
  CHECK(same_bits(rounded(flat.sliced(0, 2048, 5000), format, Seed{5}, 2048).sliced(0, 0, 2048),
                  rounded(flat, format, Seed{5}).sliced(0, 2048, 4096)));
}

TEST_CASE("scales down the columns are those along the rows of the transpose") {
  const Tensor x = weights(300, 37), turned = x.transposed().contiguous();
  for (const char* name : {"int4", "mxfp4", "nvfp4", "nvfp4/block16x16", "nvfp4/4over6",
                           "e4m3/tensor", "int4/block32/mse/zeropoint"}) {
    const Format format = parse_format(name);
    CHECK(same_bits(detail::Quantiser(x, format, {.down = true}).values({}).transposed(),
                    rounded(turned, format)));
  }
  CHECK(same_bits(detail::rotated(x, 32, true).transposed(), detail::rotated(turned, 32, false)));
}

TEST_CASE("a rotation spreads an outlier evenly, and is undone exactly where nothing rounds") {
  Values spike(16);
  spike[5] = 8;
  for (const double y : values(detail::rotated(Tensor::from(spike, {1, 16}, fp32), 16, false))) {
    CHECK(std::fabs(y) == 2);
  }
  Values counting(21);
  std::iota(counting.begin(), counting.end(), 1);
  CHECK(round_all(counting, "fp16/hadamard") == counting);
}

TEST_CASE("a packed matrix has its format's values in its format's bytes") {
  const Tensor x = weights(35, 1001);
  for (const auto& [name, bits] : {std::pair{"nf4", 4.5},
                                   {"mxfp4", 4.25},
                                   {"nvfp4", 4.5},
                                   {"nvfp4/block16x16", 4.5},
                                   {"nvfp4/4over6", 4.5},
                                   {"nvfp4/unbiased", 4.5},
                                   {"mxfp4/unbiased", 4.25},
                                   {"nf4/e8m0/unbiased", 4.125},
                                   {"int4", 4},
                                   {"int4/block128/bf16/zeropoint", 4.19},
                                   {"uint8/zeropoint", 8},
                                   {"uint4/block32/fp16", 4.5},
                                   {"e2m1/block16/e5m3/mse", 4.5},
                                   {"levels:-2:0:1:5/block64", 4.5},
                                   {"levels:-9:-7:-6:-5:-4:-3:-2:-1:0:1:2:3:4:5:6:7:8:11/row", 8},
                                   {"int3/block128", 4.25},
                                   {"e2m1", 4},
                                   {"e4m3", 8},
                                   {"e5m2/tensor", 8},
                                   {"mxfp8/ceil", 8.25},
                                   {"int8/block32", 9}}) {
    const Format format = parse_format(name);
    const Tensor packed = x.to(detail::packed(format));
    CAPTURE(name);
    CHECK(values(packed.clone().to(fp32)) == values(rounded(x, format)));
    // A row has 4 bytes of its own, may end inside a block, and is padded to a word.
    CHECK(double(packed.bytes()) <= 35 * (1001 * bits / 8 + 12));
    CHECK(values(packed.sliced(0, 3, 9).to(fp32)) == values(rounded(x, format).sliced(0, 3, 9)));
    CHECK_THAT(refusal([&] { packed.transposed(); }), Contains("packed"));
    const Tensor broken = Tensor::from({1, NAN}, {1, 2}, fp32).to(detail::packed(format));
    CHECK(std::isnan(values(broken)[1]));
  }
}

}  // namespace
}  // namespace guardbit
