// The CPU kernels, on the shapes of one step of SmolLM2-135M at 4 x 256 tokens, for Google
// Benchmark.

#include <benchmark/benchmark.h>

#include <functional>
#include <map>

#include "engine/context.h"
#include "engine/tape.h"
#include "ops/cpu/isa.h"
#include "ops/linear.h"
#include "ops/operands.h"
#include "ops/ops.h"
#include "ops/transformer.h"

namespace guardbit {
namespace {

constexpr int64_t tokens = 1024;

Tensor random(const Shape& shape, const Format& format) {
  return uniform(shape, -1, 1, Seed{1}).to(format);
}

// Runs once, and returns the work that it did.
using Job = std::function<double()>;

struct Kernel {
  const char* unit;
  std::function<Job()> prepare;
};

std::map<std::string, Kernel> all;

// `work` is in floating-point operations or in elements, as `unit` says.
void add(const std::string& name, const char* unit, double work,
         const std::function<std::function<void()>()>& prepare) {
  all[name] = {unit, [=] { return [work, run = prepare()] { return run(), work; }; }};
}

struct Product {
  const char* name;
  int64_t m, n, k;
  bool a_transposed, b_transposed;
};

void add_product(const Product& p, const Format& weights) {
  const Format compute = is_floating(weights) ? weights : bf16;
  const std::string name = fmt::format("gemm/{}/{}x{}x{}/{}", p.name, p.m, p.n, p.k, weights.name);
  add(name, "FLOP", 2.0 * double(p.m * p.n * p.k), [=] {
    const Tensor a = random(p.a_transposed ? Shape{p.k, p.m} : Shape{p.m, p.k}, compute);
    const Tensor b = random(p.b_transposed ? Shape{p.n, p.k} : Shape{p.k, p.n}, weights);
    const Tensor out = Tensor::empty({p.m, p.n}, compute);
    return [=] {
      const auto operand = [](const Tensor& x, bool transposed) {
        return transposed ? detail::matrix(x).transposed() : detail::matrix(x);
      };
      detail::kernels(out).gemm(
          {.main = {operand(a, p.a_transposed), operand(b, p.b_transposed), compute, compute},
           .out = detail::matrix(out)});
    };
  });
}

// Rounding the operands is part of the time.
void add_accumulator(const std::string& entries) {
  add("sums/" + entries, "multiply-adds", tokens * 1536.0 * 576, [=] {
    const Tensor x = random({tokens, 576}, bf16), weight = random({1536, 576}, bf16);
    return [=] {
      const Recipe recipe("bf16-mixed," + entries);
      const Context context(recipe);
      linear(x, {weight});
    };
  });
}

// Forward and backward, on inputs of the given widths.
void add_op(const std::string& name, const Format& format, const std::vector<int64_t>& widths,
            const std::function<Tensor(const Tensors&)>& op) {
  add(fmt::format("{}/{}", name, format.name), "elements", double(tokens * widths[0]), [=] {
    Tensors inputs;
    for (const int64_t width : widths) inputs.push_back(random({tokens, width}, format));
    return [=] {
      Tape tape;
      for (const Tensor& input : inputs) tape.watch(input);
      tape.backward(op(inputs), inputs[0]);
    };
  });
}

void add_all() {
  all["peak"] = {"FLOP", [] { return run_fmas; }};
  for (const std::string format : {"e5m2", "e4m3", "e3m2", "e5m4", "e7m12"}) {
    add("round/" + format, "elements", 1 << 20,
        [=] { return [x = random({1 << 20}, fp32), to = parse_format(format)] { x.to(to); }; });
  }
  for (const Product& p : {Product{"forward", tokens, 1536, 576, false, true},
                           Product{"decode", 1, 49152, 576, false, true}}) {
    for (const Format& format : {fp32, bf16, fp16, int8}) add_product(p, format);
  }
  for (const Product& p : {Product{"forward", tokens, 576, 1536, false, true},
                           Product{"forward", tokens, 192, 576, false, true},
                           Product{"head", 256, 49152, 576, false, true},
                           Product{"dgrad", tokens, 576, 1536, false, false},
                           Product{"head-dgrad", 256, 576, 49152, false, false},
                           Product{"wgrad", 1536, 576, tokens, true, false},
                           Product{"lora", tokens, 8, 1536, false, true},
                           Product{"lora-dA", 8, 1536, tokens, true, false},
                           Product{"lora-dB", 1536, 8, tokens, true, false}}) {
    add_product(p, fp32);
  }
  for (const char* entries :
       {"accumulate=fp32", "accumulate=h100", "accumulate=a100", "matmul=fp16,accumulate=v100",
        "matmul=e4m3,accumulate=h100/promote128", "accumulate=fp16", "accumulate=bf16/stochastic",
        "matmul=int8"}) {
    add_accumulator(entries);
  }
  const Rows rows({256, 256, 256, 256});
  for (const Format& format : {fp32, bf16}) {
    const Tensor gain = random({576}, format);
    add_op("attention", format, {576, 192, 192},
           [=](const Tensors& x) { return causal_attention(x[0], x[1], x[2], rows, 64); });
    add_op("swiglu", format, {1536, 1536}, [](const Tensors& x) { return swiglu(x[0], x[1]); });
    add_op("rms_norm", format, {576}, [=](const Tensors& x) { return rms_norm(x[0], gain, 1e-5); });
  }
}

void register_all() {
  for (const auto& entry : all) {
    const auto measure = [kernel = entry.second](benchmark::State& state) {
      const Job job = kernel.prepare();
      double work = 0;
      for ([[maybe_unused]] auto iteration : state) work += job();
      state.counters[kernel.unit] = {work, benchmark::Counter::kIsRate};
    };
    benchmark::RegisterBenchmark(entry.first.c_str(), measure)
        ->UseRealTime()
        ->Unit(benchmark::kMicrosecond);
  }
}

}  // namespace
}  // namespace guardbit

int main(int argc, char** argv) {
  using namespace guardbit;
  add_all();
  benchmark::Initialize(&argc, argv);
  benchmark::AddCustomContext("device", cpu().description());
  register_all();
  benchmark::RunSpecifiedBenchmarks();
}
