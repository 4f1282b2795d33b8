#include "ops/reference/selftest.h"

#include <algorithm>
#include <catch2/catch.hpp>
#include <cmath>
#include <set>

#include "engine/error.h"
#include "ops/linear.h"
#include "ops/ops.h"
#include "ops/reference/cases.h"
#include "tests/support/tensors.h"

namespace guardbit {
namespace {

using Catch::Contains;
using reference::Case;
using reference::Draw;
using reference::Outcome;
using testing::values;
using testing::Values;

TEST_CASE("every op and gradient lies within its derived bound of fp64") {
  const SelftestResult result = selftest(cpu());
  for (const std::string& failure : result.failures) FAIL_CHECK(failure);
  CHECK(result.passed > int(reference::cases().size()));
}

TEST_CASE("the selftest can be narrowed by name and by size, and reports its progress") {
  std::set<std::string> names;
  int calls = 0, announced = 0;
  const auto note = [&](int done, int total, std::string_view name) {
    CHECK(done == calls++);
    announced = total;
    names.emplace(name);
  };
  CHECK(selftest(cpu(), {.filter = "silu [bf16", .progress = note}).passed == 2);
  CHECK(announced == 2);
  CHECK(names == std::set<std::string>{"silu [bf16-mixed]", "silu [bf16-true]"});
  CHECK(selftest(cpu(), {.filter = "silu", .max_elements = 100}).passed == 0);
}

TEST_CASE("no two cases share a name, and so their inputs") {
  std::set<std::string> names;
  for (const Case& c : reference::cases()) {
    CAPTURE(c.name);
    CHECK(names.insert(c.name).second);
  }
}

struct FullDevice : Device {
  std::string_view name() const override { return "full"; }
  std::string description() const override { return {}; }
  void* allocate(int64_t) override { fail("no memory left"); }
  void release(void*, int64_t) noexcept override {}
  int64_t memory_limit() const override { return 0; }
  int64_t peak_memory() const override { return 0; }
  void upload(void*, const void*, int64_t) override {}
  void download(void*, const void*, int64_t) override {}
  void zero(void*, int64_t) override {}
  void synchronize() override {}
  void convert(const View&, const View&) override {}
  void add(std::span<const Array>, Array, int64_t) override {}
  void block_maxima(const Blocks&, Counted, Array) override {}
  void block_scales(const ScaleBlocks&) override {}
  void round_blocks(const RoundBlocks&) override {}
  void hadamard(const Blocks&, Array) override {}
  void pack_rows(const PackRows&) override {}
  void unpack(const Unpack&) override {}
};

TEST_CASE("the selftest goes on past an exception") {
  FullDevice device;
  const SelftestResult result = selftest(device, {.filter = "silu"});
  CHECK(result.passed == 0);
  REQUIRE(result.failures.size() == 5);
  CHECK_THAT(result.failures.back(), Contains("silu [bf16-true]") && Contains("no memory left"));
}

// What the reference says of the case called `name` when `run` stands in for its op.
std::string verdict(std::string_view name, const char* text,
                    const std::function<Tensor(const Tensors&)>& run) {
  const auto& all = reference::cases();
  const auto found = std::find_if(all.begin(), all.end(), [&](auto& c) { return c.name == name; });
  REQUIRE(found != all.end());
  Case c = *found;
  c.run = [&](const Tensors& x) { return Tensors{run(x)}; };
  const Recipe recipe(text);
  return first_mismatch(comparisons(c, evaluate(c, draw(c), recipe, cpu()), recipe)[0]);
}

TEST_CASE("the bounds catch a second rounding, a narrow sum, a missing rounding and a NaN") {
  const auto caught = Catch::Matches("result 0, element .*: got .*, expected .* within .*");
  for (const char* recipe : {"bf16-mixed", "fp16-mixed"}) {
    CAPTURE(recipe);
    CHECK_THAT(verdict("silu", recipe, [](auto& x) { return x[0] * sigmoid(x[0]); }), caught);
    const auto late_bias = [](const Tensors& x) { return linear(x[0], {x[1]}) + x[2]; };
    CHECK_THAT(verdict("linear 197x37x199 bias", recipe, late_bias), caught);
    const auto in_halves = [](const Tensors& x) {
      return matmul(slice(x[0], 1, 0, 256), slice(x[1], 0, 0, 256)) +
             matmul(slice(x[0], 1, 256, 1100), slice(x[1], 0, 256, 1100));
    };
    CHECK_THAT(verdict("matmul [16, 1100] [1100, 16] integers", recipe, in_halves), caught);
  }
  const auto unrounded = [](const Tensors& x) {
    return reshape(sum(reshape(x[0], {23, 9, 1}) * x[1], 1), {23, 31});
  };
  CHECK(verdict("matmul [23, 9] [9, 31]", "fp32", unrounded).empty());
  CHECK_THAT(verdict("matmul [23, 9] [9, 31]", "fp32,matmul=bf16", unrounded), caught);
  const auto without_tail = [](const Tensors& x) {
    return linear(slice(x[0], 1, 0, 11520), {slice(x[1], 1, 0, 11520)}, Role::wide);
  };
  CHECK_THAT(verdict("linear 64x11528x64 ones", "fp16-mixed", without_tail), Contains("got 11520"));
  CHECK_THAT(verdict("negate", "fp32", [](auto& x) { return x[0] * NAN; }), Contains("nan"));
}

// The sum of a * b, and of its terms' sizes.
std::pair<double, double> dot(const Values& a, const Values& b) {
  long double total = 0, size = 0;
  for (size_t i = 0; i < a.size(); ++i) {
    total += static_cast<long double>(a[i]) * b[i];
    size += std::fabs(a[i] * b[i]);
  }
  return {total, size};
}

TEST_CASE("every gradient agrees with finite differences in fp64") {
  const testing::Machine machine(cpu_isas().front(), 1);
  const Recipe recipe("fp64");
  for (const Case& c : reference::cases()) {
    if (!c.smooth || c.start == reference::Start::no_backward) continue;
    Draw drawn = draw(c);
    drawn.dy = uniform(c.shape, -2, 2, Seed{8});
    const Values dy = values(drawn.dy);
    const Outcome outcome = evaluate(c, drawn, recipe, cpu());
    const std::vector<reference::Comparison> bounds = comparisons(c, outcome, recipe);
    // How far roundoff can move sum(y * dy).
    const double noise = dot(bounds[0].expected.error, dy).second +
                         unit_roundoff(fp64) * dot(bounds[0].expected.value, dy).second;

    for (size_t i = 0; i < drawn.inputs.size(); ++i) {
      if (!outcome.gradients[i]) continue;
      CAPTURE(c.name, i);
      // Each element moves in proportion to itself, so none crosses zero, where relu has a kink.
      const Values x = values(drawn.inputs[i]);
      Values direction(x.size());
      for (size_t j = 0; j < x.size(); ++j) direction[j] = x[j] * (2 * Seed{i}.uniform(j) - 1);
      const auto objective = [&](double step) {
        Values moved = x;
        for (size_t j = 0; j < x.size(); ++j) moved[j] += step * direction[j];
        Draw nearby{drawn.inputs};
        nearby.inputs[i] = Tensor::from(moved, c.operands[i].shape, fp64);
        return dot(values(evaluate(c, nearby, recipe, cpu()).results[0]), dy).first;
      };
      const auto slope = [&](double h) { return (objective(h) - objective(-h)) / (2 * h); };

      // Truncation grows as h^2, so two steps differ by three times that of the shorter one.
      // Rounding the moved inputs is the last source of error.
      const double h = 0x1p-22, fine = slope(h), coarse = slope(2 * h);
      const Values gradient = values(outcome.gradients[i]);
      const double bound = std::fabs(coarse - fine) +
                           2 * (noise + unit_roundoff(fp64) * dot(gradient, x).second) / h;
      const auto [claimed, size] = dot(gradient, direction);
      CHECK_THAT(claimed, Catch::WithinAbs(fine, bound));
      // Otherwise the line above would pass anything.
      if (size > 0) CHECK(bound < 1e-3 * size);
    }
  }
}

// The bytes of everything that each case and kernel check computes, hashed.
std::vector<std::pair<std::string, size_t>> fingerprints(const std::string& isa, int threads) {
  const testing::Machine machine(isa, threads);
  std::vector<std::pair<std::string, size_t>> all;
  const auto note = [&](const std::string& name, const Tensor& x) {
    if (x) all.emplace_back(name, std::hash<std::string>{}(testing::bits(x)));
  };
  for (const Case& c : reference::cases()) {
    if (c.name.ends_with("ones")) continue;  // Exact in any order, and slow without vectors.
    const Draw drawn = draw(c);
    for (const std::string& text : c.recipes) {
      const Outcome outcome = evaluate(c, drawn, Recipe(text), cpu());
      const std::string name = fmt::format("{} [{}]", c.name, text);
      for (const Tensor& x : outcome.results) note(name, x);
      for (const Tensor& x : outcome.gradients) note(name + " gradient", x);
    }
  }
  for (const reference::Check& check : reference::kernel_checks()) {
    for (const reference::Comparison& comparison : check.run(cpu())) {
      // Which NaN comes out is not promised.
      const Values got = values(comparison.got);
      if (std::any_of(got.begin(), got.end(), [](double v) { return v != v; })) continue;
      note(check.name, comparison.got);
    }
  }
  return all;
}

TEST_CASE("every op gives the same bits for any thread count and instruction set") {
  const std::vector<std::string> isas = cpu_isas();
  const auto expected = fingerprints(isas.front(), 1);
  std::vector<std::pair<std::string, int>> machines{{isas.front(), 2}, {isas.front(), 3}};
  for (size_t i = 1; i < isas.size(); ++i) machines.emplace_back(isas[i], 1);
  for (const auto& machine : machines) {
    CAPTURE(machine.first, machine.second);
    const auto got = fingerprints(machine.first, machine.second);
    REQUIRE(got.size() == expected.size());
    std::set<std::string> changed;
    for (size_t i = 0; i < got.size(); ++i) {
      if (got[i] != expected[i]) changed.insert(got[i].first);
    }
    CAPTURE(changed);
    CHECK(changed.empty());
  }
}

}  // namespace
}  // namespace guardbit
