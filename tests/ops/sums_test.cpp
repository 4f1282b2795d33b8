#include <catch2/catch.hpp>
#include <cmath>
#include <filesystem>
#include <fstream>

#include "engine/context.h"
#include "ops/linear.h"
#include "ops/operands.h"
#include "ops/reference/cases.h"
#include "tests/support/tensors.h"

namespace guardbit {
namespace {

using testing::values;
using testing::Values;

// start + a . b, through a linear layer with `start` as its bias.
double dot(const std::string& recipe, const Values& a, const Values& b, double start = 0) {
  const Recipe parsed("fp32," + recipe);
  const Context context(parsed);
  const auto k = std::ssize(a);
  return linear(Tensor::from(a, {1, k}, fp32),
                {Tensor::from(b, {1, k}, fp32), Tensor::from({start}, {1}, fp32)})
      .item<double>();
}

double sum(const std::string& recipe, const Values& terms, double start = 0) {
  return dot(recipe, terms, Values(terms.size(), 1), start);
}

TEST_CASE("every accumulator matches the scalar model, with the same bits on any machine") {
  for (const reference::Check& check : reference::sum_checks()) {
    const reference::Comparison first = check.run(cpu())[0];
    CAPTURE(check.name);
    CHECK(first_mismatch(first) == "");
    for (const std::string& isa : cpu_isas()) {
      const testing::Machine machine(isa, 3);
      const Values again = values(check.run(cpu())[0].got), expected = values(first.got);
      const auto same = [](double x, double y) { return x == y || (x != x && y != y); };
      CAPTURE(isa);
      CHECK(std::equal(again.begin(), again.end(), expected.begin(), same));
    }
  }
}

TEST_CASE("a narrow sum of ones stalls, unless it is promoted") {
  const Values ones(3000, 1);
  CHECK(sum("accumulate=bf16", ones) == 256);
  CHECK(sum("accumulate=fp16", ones) == 2048);
  CHECK(sum("accumulate=bf16/promote256", ones) == 3000);
  CHECK(sum("accumulate=bf16/promote1000", ones) == 3 * 256);
}

TEST_CASE("a product joins a narrow sum with one rounding") {
  // 1 + 2^-8 is a tie of bf16. In a double, 2^-80 more or less would vanish.
  CHECK(sum("accumulate=bf16", {0x1p-80, 1 + 0x1p-8}) == 1 + 0x1p-7);
  CHECK(sum("accumulate=bf16", {-0x1p-80, 1 + 0x3p-8}) == 1 + 0x1p-7);
  CHECK(sum("accumulate=bf16/zero", {1, -0x1p-80}) == 1 - 0x1p-8);
  // The product is 1 - 2^-46, which a float would hold as 1.
  CHECK(dot("accumulate=fp16/zero", {1 + 0x1p-23}, {1 - 0x1p-23}) == 1 - 0x1p-11);
}

TEST_CASE("a narrow sum starts from the bias, and keeps its format's special values") {
  CHECK(sum("accumulate=bf16", {1, 1}, 256) == 256);
  CHECK(sum("accumulate=bf16/promote2", {1, 1}, 257) == 259);
  CHECK(sum("accumulate=fp16", {6e4, 6e4, -6e4}) == HUGE_VAL);
  CHECK(sum("accumulate=fp16/saturate", {65504, 65504, -32768}) == 32736);
  CHECK(std::isnan(sum("accumulate=e4m3", {448, 448})));
}

TEST_CASE("a stochastic sum is unbiased, and each element draws for itself") {
  constexpr int64_t side = 40, k = 1000;
  const Recipe recipe("fp32,accumulate=bf16/stochastic");
  const Context context(recipe, Seed{5});
  const Tensor ones = Tensor::from(Values(side * k, 1), {side, k}, fp32);
  const Values sums = values(linear(ones, {ones}));
  double mean = 0;
  for (const double x : sums) mean += x / double(sums.size());
  // Below 2048 a step is at most 8, so each rounding has a variance of at most 16.
  CHECK(std::fabs(mean - k) <= 5 * std::sqrt(16.0 * k) / side);
  CHECK(!std::equal(sums.begin(), sums.begin() + side, sums.begin() + side));
  CHECK(std::count(sums.begin(), sums.begin() + side, sums[0]) < side / 2);
}

TEST_CASE("each tensor core keeps its own bits below a block's largest term") {
  const auto small_term_left = [](const std::string& core, int exponent) {
    const double root = std::ldexp(1.0, exponent / 2), rest = std::ldexp(1.0, exponent) / root;
    return dot("matmul=fp16,accumulate=" + core, {1, -1, root}, {1, 1, rest}) != 0;
  };
  for (const auto& [core, kept] :
       {std::pair{"v100", 23}, {"a100", 24}, {"ada", 24}, {"h100", 25}, {"b200", 25}}) {
    CHECK(small_term_left(core, -kept));
    CHECK(!small_term_left(core, -kept - 1));
  }
  CHECK(dot("matmul=e4m3,accumulate=h100", {128, 1, 0.25}, {128, 2, 4}) == 16384 + 2);
  // 1.5 x 1.5 aligns as 2^0, though it is above 2.
  CHECK(dot("matmul=bf16,accumulate=h100", {1.5, -1.5, 0x1p-25}, {1.5, 1.5, 1}) == 0x1p-25);
}

TEST_CASE("a tensor core passes on infinities and NaNs") {
  const std::string h100 = "matmul=bf16,accumulate=h100";
  CHECK(sum(h100, {1, -HUGE_VAL}) == -HUGE_VAL);
  CHECK(sum(h100, {0x1p127, 0x1p127}) == HUGE_VAL);
  CHECK(std::isnan(sum(h100, {HUGE_VAL}, -HUGE_VAL)));
  CHECK(std::isnan(dot(h100, {HUGE_VAL, 1}, {0, 1})));
}

TEST_CASE("integer sums are exact past the range of an int32") {
  constexpr int64_t k = 140'001;
  const int64_t rows = GENERATE(1, 3);
  const testing::Machine machine(GENERATE(from_range(cpu_isas())), 1);
  std::vector<int8_t> lowest(rows * k, -128), highest(rows * k, 127);
  const float one = 1;
  for (std::vector<int8_t>* left : {&lowest, &highest}) {
    const detail::Matrix a{{left->data(), int8}, rows, k, k}, b{{lowest.data(), int8}, 1, k, k};
    const Tensor out = Tensor::empty({rows, 1}, fp64);
    detail::kernels(out).gemm(
        {.main = {a, b.transposed(), int8, int8, 1, {&one}, {&one}}, .out = detail::matrix(out)});
    CHECK(values(out) == Values(rows, -128.0 * left->front() * k));
  }
}

std::vector<Values> read_words(const std::filesystem::path& path, int base) {
  std::ifstream file(path);
  std::vector<Values> lines;
  for (std::string line; std::getline(file, line);) {
    std::istringstream words(line);
    lines.emplace_back();
    for (std::string word; words >> word;) {
      lines.back().push_back(math::from_bits<float>(std::stoul(word, nullptr, base)));
    }
  }
  return lines;
}

// Hidden: tests/peers/test_tensor_cores.py runs it, and names the folder.
TEST_CASE("linear layers give the dot products that were measured on GPUs", "[.measured]") {
  const char* root = std::getenv("GUARDBIT_TENSOR_CORES");
  REQUIRE(root != nullptr);
  for (const auto& [gpu, format] : {std::pair{"V100", "fp16"},
                                    {"A100", "bf16"},
                                    {"A100", "tf32"},
                                    {"H100", "fp16"},
                                    {"H100", "bf16"},
                                    {"H100", "E4M3"},
                                    {"Ada", "E4M3"},
                                    {"B200", "E4M3"}}) {
    const auto read = [&](char name, std::string_view type, int base) {
      return read_words(fmt::format("{}/{}/{}/{}_{}_{}.txt", root, gpu, format, name, gpu, type),
                        base);
    };
    const auto a = read('a', format, 16), b = read('b', format, 16);
    const auto c = read('c', "fp32", 2), d = read('d', "fp32", 2);
    const std::string recipe = fmt::format("matmul={},accumulate={}", format, gpu);
    int matches = 0;
    for (size_t i = 0; i < d.size(); ++i) {
      // The H100's 8-bit set was measured from zero.
      const double got =
          dot(recipe, a[i], b[i], recipe == "matmul=E4M3,accumulate=H100" ? 0 : c[i][0]);
      matches += math::to_bits(got) == math::to_bits(d[i][0]);
    }
    CAPTURE(recipe);
    CHECK(matches == std::max<int>(1000, d.size()));
  }
}

}  // namespace
}  // namespace guardbit
