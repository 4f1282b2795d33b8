// The CUDA back end on the simulated GPU.

#include "ops/cuda/backend.h"

#include <catch2/catch.hpp>
#include <cstdlib>
#include <numeric>
#include <utility>

#include "engine/error.h"
#include "engine/tensor.h"
#include "ops/kernels/kernels.h"
#include "ops/linear.h"
#include "ops/reference/selftest.h"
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

TEST_CASE("selftest passes, with and without --exact, and launches every kernel that is compiled") {
  for (auto& [name, tally] : simulator::tallies()) tally = {};
  // Only the products that are there to make cuBLASLt split its sums are larger.
  check_cases(hopper(), {.max_elements = 2'000'000});
  check_cases(hopper().exact(), {});
  setenv("GUARDBIT_CUDA_MMA", "1", 1);
  check_cases(hopper(), {.filter = "accumulate=h100 of bf16"});
  unsetenv("GUARDBIT_CUDA_MMA");
  CHECK(simulator::tallies().size() > 100);
  for (const auto& [name, tally] : simulator::tallies()) {
    if (tally.launches == 0) FAIL_CHECK("selftest never launches " << name);
  }
}

TEST_CASE("selftest passes with the threads in the other order") {
  simulator::options().reversed = true;
  check_cases(hopper(), {.max_elements = 1'000'000});
  check_cases(hopper().exact(), {.max_elements = 5000});
  simulator::options().reversed = false;
}

TEST_CASE("the release of cuBLAS whose integer sums can be wrong is not given any") {
  const size_t usual = std::exchange(simulator::options().cublas_version, 130000);
  check_cases(hopper(), {.filter = "accumulate=fp32 of int8", .max_elements = 5000});
  simulator::options().cublas_version = usual;
}

TEST_CASE("rows that lie 2^31 bytes apart keep off the algorithm that misreads them") {
  hopper().synchronize();
  simulator::options().only_counts = true;
  {
    const Tensor x = Tensor::empty({2, int64_t{1} << 30}, bf16, hopper()).sliced(1, 0, 64);
    const int64_t before = simulator::tallies()["cuBLASLt in bf16"].launches;
    linear(x, {Tensor::empty({64, 64}, bf16, hopper())});
    CHECK(simulator::tallies()["cuBLASLt in bf16"].launches == before + 1);
  }
  simulator::options().only_counts = false;
}

TEST_CASE("a GPU without bf16, tf32, fp8 or the fused attention gives the same answers") {
  check_cases(turing(),
              {.filter = GENERATE("linear", "layer of", "attention", "accumulate=fp32 of"),
               .max_elements = 7000});
}

TEST_CASE("integers, and from Ada on most pairs of fp8, are multiplied as bytes") {
  const auto as_bytes = [](Device& gpu, const Format& a, const Format& b) {
    return detail::kernels(gpu).multiplies_codes(a, b);
  };
  CHECK(as_bytes(turing(), int8, parse_format("int4/tensor")));
  CHECK(as_bytes(hopper(), parse_format("e5m2/tensor"), parse_format("e4m3/row")));
  CHECK(!as_bytes(turing(), e4m3, e4m3));
  CHECK(!as_bytes(hopper(), e5m2, e5m2));
  CHECK(!as_bytes(hopper(), e4m3, parse_format("e4m3/fnuz")));
}

// The simulated instruction sums as an H100 does.
TEST_CASE("the GPU's own instruction does not match another GPU's model") {
  setenv("GUARDBIT_CUDA_MMA", "1", 1);
  const SelftestResult other = selftest(hopper(), {.filter = "accumulate=a100 of bf16"});
  unsetenv("GUARDBIT_CUDA_MMA");
  CHECK(!other.failures.empty());
}

// meson.build runs these two again with a planted fault each, and expects them to fail.
TEST_CASE("a block's warps share their sums", "[barrier]") {
  simulator::options().reversed = GENERATE(false, true);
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

TEST_CASE("out of memory names the flags that use less, and the GPU carries on") {
  CHECK_THROWS_WITH(Tensor::empty({1 << 20, 1 << 20}, fp32, hopper()),
                    Contains("4096.00 GiB") && Contains("--micro-batch") &&
                        Contains("--recompute") && Contains("--fsdp"));
  CHECK(Tensor::scalar(1.5, bf16, hopper()).item<double>() == 1.5);
}

TEST_CASE("a GPU that the machine lacks is refused") {
  CHECK_THROWS_AS(guardbit_open_cuda(2), InputError);
  CHECK_THROWS_WITH(guardbit_open_cuda(2), Contains("no cuda:2") && Contains("2 GPUs"));
  simulator::options().gpus = 0;
  CHECK_THROWS_WITH(guardbit_open_cuda(0), Contains("no usable GPU"));
  simulator::options().gpus = 2;
}
