// The CUDA back end on the simulated card.

#include "ops/cuda/backend.h"

#include <catch2/catch.hpp>
#include <numeric>

#include "engine/error.h"
#include "engine/tensor.h"
#include "ops/selftest.h"
#include "tests/cuda/simulator.h"

using namespace guardbit;
using Catch::Contains;

namespace {

Device& hopper() { return *guardbit_open_cuda(0); }
Device& turing() { return *guardbit_open_cuda(1); }

void check_cases(Device& device, const SelftestOptions& options) {
  const SelftestResult result = selftest(device, options);
  for (const std::string& failure : result.failures) FAIL_CHECK(failure);
  CHECK(result.passed > 0);
  device.synchronize();
}

}  // namespace

TEST_CASE("every op agrees with fp64 in both thread orders") {
  simulator::settings().reversed = GENERATE(false, true);
  check_cases(hopper(), {});
}

TEST_CASE("a card without bf16, tf32 or the fused attention gives the same answers") {
  check_cases(turing(), {.filter = GENERATE("linear", "attention"), .max_elements = 5000});
}

// meson.build runs these two again with a planted fault each, and expects them to fail.
TEST_CASE("a block's warps share their sums", "[barrier]") {
  simulator::settings().reversed = GENERATE(false, true);
  check_cases(hopper(), {.filter = "sum", .max_elements = 5000});
}

TEST_CASE("products read and write only their operands, the right way round", "[product]") {
  check_cases(hopper(), {.filter = "matmul", .max_elements = 5000});
}

TEST_CASE("uploads keep their bytes while the staging ring wraps") {
  std::vector<int32_t> values(5'000'003);
  std::iota(values.begin(), values.end(), 0);
  const Tensor first = Tensor::indices(values, hopper());
  const Tensor second = Tensor::indices(std::span(values).subspan(7, 3), hopper());
  CHECK((first.to_vector<int32_t>() == values));
  CHECK(second.to_vector<int32_t>() == std::vector{7, 8, 9});
}

TEST_CASE("out of memory names the flags that use less, and the card carries on") {
  CHECK_THROWS_WITH(Tensor::empty({1 << 20, 1 << 20}, fp32, hopper()),
                    Contains("4096.00 GiB") && Contains("--micro-batch") &&
                        Contains("--recompute") && Contains("--fsdp"));
  CHECK(Tensor::scalar(1.5, bf16, hopper()).item<double>() == 1.5);
}

TEST_CASE("a card that the machine lacks is refused") {
  CHECK_THROWS_AS(guardbit_open_cuda(2), InputError);
  CHECK_THROWS_WITH(guardbit_open_cuda(2), Contains("no cuda:2") && Contains("2 cards"));
  simulator::settings().cards = 0;
  CHECK_THROWS_WITH(guardbit_open_cuda(0), Contains("no usable card"));
  simulator::settings().cards = 2;
}
