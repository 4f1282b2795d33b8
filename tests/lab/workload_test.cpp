// Training and diagnosing a network that is no transformer.

#include <catch2/catch.hpp>
#include <deque>

#include "lab/diagnose/diagnose.h"
#include "ops/ops.h"
#include "tests/support/scratch.h"

namespace guardbit {
namespace {

constexpr int64_t width = 16, classes = 4;
const Init init{Seed{1}, 0.25};

struct Expert : Module {
  Expert(Module& parent, const std::string& name)
      : Module(parent, name),
        inner(*this, "inner"),
        up(inner, "up", width, width, true, init),
        down(*this, "down", width, width, true, init) {}

  Tensor operator()(const Tensor& x) const {
    const Scope scope(*this);
    return down(relu(up(x)));
  }

  Module inner;
  Linear up, down;
};

// Two mixtures of three experts. A mixture's sum is its own op, so each is one site.
struct Net : Module {
  Net() : head(*this, "head", width, classes, true, init) {
    for (const char* name : {"first", "second"}) {
      Module& mixture = mixtures.emplace_back(*this, name);
      for (int i = 0; i < 3; ++i) experts.emplace_back(mixture, fmt::format("experts.{}", i));
    }
  }

  Tensor operator()(Tensor x) const {
    for (size_t m = 0; m < mixtures.size(); ++m) {
      const Scope scope(mixtures[m]);
      Tensor total = x;
      for (size_t i = 0; i < 3; ++i) total = total + experts[3 * m + i](x);
      x = total * 0.5;
    }
    return head(x);
  }

  std::deque<Module> mixtures;
  std::deque<Expert> experts;
  Linear head;
};

// The class of a point is the largest of its first coordinates.
Workload points(const std::vector<std::string>& sites) {
  const auto net = std::make_shared<Net>();
  const auto micro_batch = [net](std::span<const int64_t> examples) {
    std::vector<double> values;
    std::vector<int32_t> labels;
    for (const int64_t example : examples) {
      const auto row = normal({width}, 1, Seed{2}.with(example)).to_vector<double>();
      values.insert(values.end(), row.begin(), row.end());
      labels.push_back(int32_t(std::max_element(row.begin(), row.begin() + classes) - row.begin()));
    }
    const Tensor x = Tensor::from(values, {std::ssize(labels), width}, fp32);
    return MicroBatch{x.size(0), x.size(0),
                      [=](double weight) { return cross_entropy((*net)(x), labels, weight); }};
  };
  return {.model = net, .sites = sites, .examples = 512, .micro_batch = micro_batch};
}

TrainRequest request_for(const std::string& recipe, const std::vector<std::string>& sites = {}) {
  return {.settings = {.batch = 32,
                       .micro_batch = 16,
                       .steps = 60,
                       .lr = 1e-2,
                       .precision = recipe,
                       .threads = 1},
          .open = [sites](const Opening&) { return points(sites); }};
}

TEST_CASE("any workload trains, and resumes to the same bits") {
  const testing::Scratch scratch;
  TrainRequest request = request_for("bf16-mixed");
  request.out = scratch / "whole";
  const Summary whole = train_observed(request);
  CHECK(*whole.progress.loss < *whole.progress.first_loss / 3);

  request.out = scratch / "broken";
  int steps = 0;
  CHECK(train_observed(request, {.should_stop = [&] { return ++steps == 7; }}).progress.step == 7);
  request.resume = true;
  CHECK(train_observed(request).fingerprint == whole.fingerprint);
}

TEST_CASE("a fault is named and cured as deep inside its site as it lies") {
  const std::string mixture = GENERATE("first", "second");
  const std::string layer = fmt::format("{}.experts.{}.inner.up", mixture, GENERATE(0, 2));
  const std::string fault = GENERATE("matmul=e2m1/tensor", "accumulate=e2m10/bias3");
  const std::string recipe = fmt::format("fp32,{}:{}", layer, fault);
  const Diagnosis found = diagnose({request_for(recipe)});
  REQUIRE(found.sites.size() == 1);
  CHECK(found.sites[0].module == layer);
  CHECK(found.fix == fmt::format("{},{}:{}=fp32", recipe, layer, fault.substr(0, fault.find('='))));
  CHECK(diagnose({request_for(*found.fix)}).healthy);
}

TEST_CASE("a workload may name its own sites") {
  std::vector<std::string> sites{"head"};
  for (int i = 0; i < 6; ++i)
    sites.push_back(fmt::format("{}.experts.{}", i < 3 ? "first" : "second", i % 3));
  const Diagnosis found =
      diagnose({request_for("fp32,second.experts.1.down:matmul=e2m1/tensor", sites)});
  REQUIRE(found.sites.size() == 1);
  CHECK(found.sites[0].module == "second.experts.1");
}

}  // namespace
}  // namespace guardbit
