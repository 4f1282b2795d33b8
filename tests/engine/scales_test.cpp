// The rules that choose a scale.

#include <catch2/catch.hpp>

#include "engine/formats/history.h"
#include "engine/formats/quantise.h"
#include "tests/engine/rounding.h"
#include "tests/support/tensors.h"

namespace guardbit {
namespace {

using namespace testing;

TEST_CASE("a zero point spreads all the codes over a block's range, which takes in zero") {
  // The step is 15 / 15, and zero has the fourth code.
  CHECK(round_all({-3, 12, 0, 4.4, -1.6}, "int4/zeropoint") == Values{-3, 12, 0, 4, -2});
  CHECK(round_all({7.5, 3.1, 0.4}, "uint4/zeropoint") == Values{7.5, 3, 0.5});
  CHECK(round_all({-30, -2.9}, "int4/zeropoint") == Values{-30, -2});
  // A tie goes to the even code. Zero's code is odd here, so that is the odd value.
  CHECK(round_all({-3, 12, 0.5, 1.5}, "int4/zeropoint") == Values{-3, 12, 1, 1});
  CHECK(round_all({0, 0}, "int4/zeropoint") == Values{0, 0});
  CHECK(std::isnan(round_all({1, -INFINITY}, "int4/zeropoint")[0]));
}

TEST_CASE("integers may be unsigned, and have up to 16 bits") {
  CHECK(round_all({255, 100.4, -7}, "uint8") == Values{255, 100, 0});
  CHECK(round_all({2, 0.9, 1.1}, "uint1") == Values{2, 0, 2});
  CHECK(round_all({-32767, 20000.6, 0.5}, "int16") == Values{-32767, 20001, 0});
  CHECK(round_all({65535, 40000.6}, "uint16") == Values{65535, 40001});
}

TEST_CASE("a scale is rounded to its own format, and one that overflows is NaN") {
  // The exact scale is 1 + 2^-5.
  const Values x{7 * 1.03125, 1};
  CHECK(round_all(x, "int4/fp16") == Values{7 * 1.03125, 1.03125});
  CHECK(round_all(x, "int4/e5m3") == Values{7, 1});
  CHECK(round_all(x, "int4/e5m3/unbiased")[1] != 1);
  CHECK(round_all({7e5, 1}, "int4/bf16")[0] == 7 * 99840);
  CHECK(std::isnan(round_all({7e5, 1}, "int4/fp16")[1]));
}

// The least squared error of each run of `length` values, over 450 scales, for a symmetric integer.
Values least_errors(const Values& x, size_t length, double largest_code) {
  Values least;
  for (size_t first = 0; first < x.size(); first += length) {
    const std::span block(x.data() + first, length);
    const double top =
        std::fabs(std::ranges::max(block, {}, [](double v) { return std::fabs(v); }));
    least.push_back(INFINITY);
    for (double scale = top / largest_code * 2; scale > top / largest_code / 44; scale *= 0.99) {
      double error = 0;
      for (const double v : block)
        error +=
            std::pow(v - std::clamp(std::rint(v / scale), -largest_code, largest_code) * scale, 2);
      least.back() = std::min(least.back(), error);
    }
  }
  return least;
}

TEST_CASE("a search does no worse than the largest magnitude, and nearly as well as any scale") {
  const Values x = values(normal({2048}, 1, Seed{8}).to(fp32));
  for (const auto& [name, length, largest_code] :
       {std::tuple{"int4/block32", 32, 7}, {"int2/block128", 128, 1}, {"int3/row", 2048, 3}}) {
    const Values plain = round_all(x, name), found = round_all(x, std::string(name) + "/mse");
    double total = 0, best = 0;
    for (const double least : least_errors(x, length, largest_code)) best += least;
    for (int first = 0; first < 2048; first += length) {
      double before = 0, after = 0;
      for (int i = first; i < first + length; ++i) {
        before += std::pow(plain[i] - x[i], 2);
        after += std::pow(found[i] - x[i], 2);
      }
      // The search compares sums of `length` fp32 terms.
      CHECK(after <= before * (1 + 2 * length * unit_roundoff(fp32)));
      total += after;
    }
    CAPTURE(name);
    CHECK(total < 1.04 * best);
  }
}

TEST_CASE("a history gives the largest of the last maxima, whatever their order") {
  ScaleHistory history;
  Values all;
  for (uint64_t step = 0; step < 300; ++step) {
    all.push_back(std::floor(1 + 50 * Seed{6}.uniform(step)));
    history.advance(all.back());
    history.advance(0);
    for (const int steps : {1, 7, 1024}) {
      CHECK(history.largest(steps) ==
            *std::max_element(all.end() - std::min<int64_t>(steps, std::ssize(all)), all.end()));
    }
  }
}

TEST_CASE("delayed scaling starts unscaled, saturates, and still shows an infinity") {
  ScaleHistory history;
  const auto step = [&](const Values& x) {
    const Values y = values(detail::Quantiser(Tensor::from(x, {1, std::ssize(x)}, fp32),
                                              parse_format("e4m3/history2"), {.history = &history})
                                .values({}));
    history.advance(history.take_seen());
    return y;
  };
  CHECK(step({896, 0x1p-11}) == Values{448, 0});
  CHECK(step({7, 0x1p-9, 0x1p-8}) == Values{7, 0, 0x1p-8});
  CHECK(step({3.5, 0x1p-9}) == Values{3.5, 0});
  // 896 has left the history, and 7 is its largest.
  CHECK(step({0x1p-15, 14}) == Values{0x1p-15, 7});
  CHECK(std::isnan(step({1, INFINITY})[0]));
  CHECK(history.largest(2) == 14);
}

}  // namespace
}  // namespace guardbit
