// Scales, rotations and random numbers leave a device no freedom, and an exact device has none at
// all. So here the CPU is the reference. Its own results are tested against fp64 and other
// libraries.

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "engine/error.h"
#include "engine/formats/packing.h"
#include "ops/reference/cases.h"

namespace guardbit::reference {
namespace {

using Work = std::function<Tensors(Device&)>;

// `tolerance` is absolute.
Check agreeing(const std::string& name, int64_t elements, const Work& work, double tolerance = 0) {
  const auto run = [=](Device& device) {
    const Tensors got = work(device), expected = work(cpu());
    std::vector<Comparison> all;
    for (size_t i = 0; i < got.size(); ++i) {
      if (!expected[i]) continue;
      Bounded value = stored(expected[i], fp64);
      std::fill(value.error.begin(), value.error.end(), tolerance);
      all.push_back({fmt::format("tensor {}", i), got[i].to(cpu()).to(fp64), value, fp64});
    }
    return all;
  };
  return {name + " as on the CPU", elements, run};
}

// No block size divides either side. There is a row of zeros, and with `specials` a NaN and an
// infinity.
Tensor awkward_matrix(const Format& format, bool specials) {
  constexpr int64_t rows = 35, columns = 75;
  std::vector<double> values;
  for (int64_t i = 0; i < rows * columns; ++i) {
    const int exponent = int(i / columns) - 24 + int(i % 3);
    values.push_back(i / columns == 2 ? 0 : std::ldexp(2 * Seed{4}.uniform(i) - 1, exponent));
  }
  if (specials) std::tie(values[5], values[300]) = std::pair(HUGE_VAL, std::nan(""));
  return Tensor::from(values, {rows, columns}, format);
}

Tensors rounded_every_way(const Format& format, Device& device) {
  Tensors all;
  for (const Format& from : {bf16, fp32, fp64}) {
    const Tensor x = laid_out(awkward_matrix(from, from == bf16), Layout::sliced, device);
    all.push_back(rounded(x, format, Seed{5}, 1000));
    if (format.transform.hadamard > 0)
      all.push_back(detail::rotated(x, format.transform.hadamard, true));
    if (!is_scaled(format)) continue;
    Format with_outliers = format;
    if (from == fp32 && format == int8) with_outliers.transform.outliers = 6;
    const detail::Quantiser down(x, with_outliers, {.down = true});
    all.insert(all.end(), {down.scales.of_blocks, down.scales.zero_points, down.values(Seed{6})});
  }
  // Whole packs of elements take another build of the kernels.
  const Tensor packs = awkward_matrix(bf16, true).sliced(1, 0, 72).clone().to(device);
  all.push_back(rounded(packs, format, Seed{7}));
  if (is_scaled(format)) {
    const detail::Quantiser down(packs, format, {.down = true});
    all.push_back(down.values(Seed{8}));
  }
  return all;
}

Tensors unpacked(const Format& format, Device& device) {
  const Tensor x = awkward_matrix(fp32, format.scaling.length > 0).to(device);
  const Tensor packed =
      pack(detail::quantised(x, format, {}, 0, {.rows_alone = true}), detail::packed(format));
  return {packed.to(bf16), packed.to(fp32), packed.to(fp64)};
}

Check agreeing_case(const Case& c, const std::string& recipe, double tolerance = 0) {
  const auto work = [&c, recipe](Device& device) {
    Outcome outcome = evaluate(c, draw(c), Recipe(recipe), device);
    outcome.gradients.insert(outcome.gradients.end(), outcome.results.begin(),
                             outcome.results.end());
    return outcome.gradients;
  };
  return agreeing(fmt::format("{} [{}]", c.name, recipe), elements_of(c), work, tolerance);
}

Check agreeing_case(std::string_view name, const std::string& recipe, double tolerance = 0) {
  const auto found = std::find_if(cases().begin(), cases().end(), [&](const Case& each) {
    return each.name.find(name) != std::string::npos;
  });
  if (found == cases().end()) fail("no case has \"{}\" in its name.", name);
  return agreeing_case(*found, recipe, tolerance);
}

}  // namespace

std::vector<Check> exact_checks() {
  std::vector<Check> all;
  for (const Case& c : cases()) {
    for (const std::string& recipe : c.recipes) all.push_back(agreeing_case(c, recipe));
  }
  for (const char* recipe : {"w8a8", "w4a8"})
    all.push_back(agreeing_case("linear 64x128x64", recipe));
  return all;
}

std::vector<Check> agreement_checks() {
  constexpr int64_t elements = 10'000;
  std::vector<Check> all;
  for (const char* name : {"e4m3",
                           "e5m2/saturate",
                           "e4m3/fnuz",
                           "e2m1/zero",
                           "e5m10/ftz",
                           "e3m4/bias1",
                           "e11m20",
                           "fp32/zero",
                           "bf16/stochastic",
                           "int8",
                           "int4/block32/stochastic",
                           "e4m3/tensor",
                           "mxfp8",
                           "mxfp4/ceil",
                           "nvfp4",
                           "nvfp4/block16x16",
                           "nvfp4/4over6",
                           "mxfp4/block8x8/4over6",
                           "nvfp4/unbiased",
                           "mxfp8/unbiased",
                           "nvfp4/hadamard16/stochastic",
                           "bf16/hadamard256",
                           "nvfp4/mse",
                           "int4/block32/zeropoint/mse",
                           "int4/zeropoint/unbiased",
                           "int3/tensor/mse",
                           "uint8/block32/fp16",
                           "int12",
                           "e2m1/block16/e5m3/unbiased",
                           "levels:-1:0:2/block32/mse",
                           "levels:-9:-7:-6:-5:-4:-3:-2:-1:0:1:2:3:4:5:6:7:8:11/block32/mse",
                           "levels:-1:0:2",
                           "nf4",
                           "nf4/stochastic"}) {
    all.push_back(agreeing(fmt::format("round to {}", name), elements, [=](Device& device) {
      return rounded_every_way(parse_format(name), device);
    }));
  }
  for (const char* name :
       {"levels:-1:0:2/block32", "levels:-9:-7:-6:-5:-4:-3:-2:-1:0:1:2:3:4:5:6:7:8:11/block32",
        "nf4", "int4", "mxfp8", "mxfp4", "nvfp4", "mxfp4/unbiased", "e4m3/row",
        "int4/block32/bf16/zeropoint", "uint8/zeropoint", "e4m3/block16x16", "e5m2"}) {
    all.push_back(agreeing(fmt::format("pack and unpack {}", name), elements,
                           [=](Device& device) { return unpacked(parse_format(name), device); }));
  }
  // A chain fixes the order of the sums, so that a whole layer has one right result.
  for (const char* recipe :
       {"fp8,accumulate=h100/promote128", "mxfp8,accumulate=fp16", "nvfp4,accumulate=fp32/promote8",
        "nf4,accumulate=a100", "deepseek-v3,matmul.forward=e4m3/block32,accumulate=h100/promote32",
        "fp32,compute=bf16/stochastic,accumulate=bf16/stochastic"}) {
    all.push_back(agreeing_case("linear 29x35x18", recipe));
  }
  all.push_back(agreeing_case("linear 13x261x50", "fp32,matmul=int8"));
  all.push_back(agreeing_case("linear 13x261x50", "fp32,frozen=int8,matmul=int4/tensor"));
  all.push_back(agreeing_case("linear 16x64x32", "fp32,matmul=int8"));
  all.push_back(agreeing_case("gelu", "fp32,compute=e4m3/zero"));
  // As closely as any two runs in fp64 must agree.
  all.push_back(agreeing_case("attention rows [49, 1, 131]", "fp64,scores=e5m2/stochastic", 1e-10));
  for (const char* recipe : {"fp64,attention=int8/block32/smooth", "fp64,softmax=flash-shifted"})
    all.push_back(agreeing_case("attention rows [49, 1, 131]", recipe, 1e-10));
  return all;
}

}  // namespace guardbit::reference
