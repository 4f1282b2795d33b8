// Tables of levels and functions as formats.

#include <catch2/catch.hpp>

#include "engine/formats/defined.h"
#include "engine/formats/quantise.h"
#include "engine/recipe.h"
#include "tests/engine/rounding.h"
#include "tests/support/refusal.h"
#include "tests/support/tensors.h"

namespace guardbit {
namespace {

using namespace testing;
using Catch::Contains;

TEST_CASE("a table of levels is a format, and another table is another format") {
  define_format("Trit", {1, 0, -1});
  CHECK(parse_format("trit/row") == parse_format("levels:-1:0:+1/row"));
  CHECK(parse_format("trit") != parse_format("levels:-1:0.25:1"));

  const Values x{-4, -2.1, -1.9, 0.3, 2.1, 3};
  CHECK(round_all(x, "trit") == Values{-1, -1, -1, 0, 1, 1});
  // The row's scale is 4.
  CHECK(round_all(x, "trit/row") == Values{-4, -4, 0, 0, 4, 4});
  CHECK(round_all(x, "levels:-1:0.25:1/row") == Values{-4, -4, -4, 1, 1, 4});
  CHECK(round_all(x, "trit/row/zero") == Values{-4, 0, 0, 0, 0, 0});
  CHECK(std::isnan(round_all({NAN}, "trit")[0]));
}

TEST_CASE("a table of any length rounds to its nearest level, packed or not") {
  for (const int64_t count : {2, 3, 15, 16, 17, 100, 255, 256}) {
    const Values levels = values(uniform({count}, -1, 1, Seed{11}.with(count)).to(fp32));
    Values table = levels;
    table[0] = 1.5;
    define_format("drawn", table);
    const Tensor x = uniform({8, 500}, -2, 2, Seed{2}).to(fp32);
    Values expected = values(x);
    for (double& value : expected)
      value = *std::ranges::min_element(table, {}, [&](double l) { return std::fabs(l - value); });
    Format format = parse_format("drawn");
    CAPTURE(count);
    CHECK(values(rounded(x, format)) == expected);
    CHECK(values(x.to(format)) == expected);
    format.storage = Storage::packed;
    CHECK(values(x.to(format)) == expected);
  }
}

TEST_CASE("a recipe spells its tables out, so that another process can read it") {
  define_format("tenths", {0.1, 0, -0.3});
  const std::string spelt = with_tables_spelt_out("fp32, a.b:matmul = Tenths/row,frozen=int8");
  CHECK(spelt == "fp32, a.b:matmul = Tenths:-0.3:0:0.1/row,frozen=int8");
  CHECK(with_tables_spelt_out(spelt) == spelt);
  const Formats before = Recipe("fp32,a.b:matmul=tenths/row").at("a.b", Reach::always);
  define_format("tenths", {0, 1});
  CHECK(Recipe(spelt).at("a.b", Reach::always).matmul == before.matmul);
}

TEST_CASE("a function rounds a tensor, and what it cannot do is refused by its name") {
  define_format("half-signs", [](const Tensor& x) {
    Values signs = values(x);
    for (double& value : signs) value = std::copysign(0.5, value);
    return Tensor::from(signs, x.shape(), fp32);
  });
  CHECK(round_all({-3, 0.1}, "half-signs") == Values{-0.5, 0.5});
  CHECK_THAT(refusal([] { parse_format("half-signs/block32"); }), Contains("/block32"));
  CHECK_THAT(refusal([] { Recipe("fp32,frozen=half-signs"); }), Contains("matmul=half-signs"));

  define_format("first", [](const Tensor& x) { return x.sliced(0, 0, 1); });
  CHECK_THAT(refusal([] { round_all({1, 2}, "first"); }), Contains("\"first\"") && Contains("[2]"));
  for (const char* name : {"bf16", "int5", "half", "kahan", "", "a/b", "1st"})
    CHECK_THAT(refusal([&] { define_format(name, {0, 1}); }), Contains("define_format"));
}

}  // namespace
}  // namespace guardbit
