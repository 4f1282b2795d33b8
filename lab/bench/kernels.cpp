// The work that needs no model.

#include <chrono>

#include "engine/error.h"
#include "engine/formats/quantise.h"
#include "engine/parallel.h"
#include "engine/tape.h"
#include "engine/text.h"
#include "lab/bench/work.h"
#include "ops/cpu/isa.h"
#include "ops/layers.h"
#include "ops/transformer.h"

namespace guardbit {
namespace {

// Drawn in fp32, so that every recipe and every peer starts from the same numbers.
TensorEntry drawn(const std::string& name, const Shape& shape, Seed seed) {
  return {name, shape, {}, [=] { return normal(shape, 1, seed.with(name)).to(fp32); }};
}

TensorEntry entry_for(const std::string& name, const Tensor& x) {
  return {name, x.shape(), {}, [x] { return x.to(cpu()); }};
}

void require_room_for(const std::string& name, double elements, const Device& device) {
  // The reference holds them in fp64, beside the numbers that they were drawn from.
  const double bytes = 20 * elements;
  if (bytes <= double(device.memory_limit())) return;
  refuse("{} needs about {} for its reference in fp64, and the {} has {}. Use smaller sizes.", name,
         byte_size(bytes), device.name(), byte_size(double(device.memory_limit())));
}

struct OneLayer : Module {
  explicit OneLayer(const Shape& shape) : layer(*this, "linear", shape[1], shape[0], false, {}) {
    layer.weight->trainable = false;
  }
  Linear layer;
};

// GPUs differ a hundredfold, so the size doubles until a step is long enough to hide its launch.
Timed grown(Device& device, const std::function<Timed(int64_t size)>& make) {
  using Clock = std::chrono::steady_clock;
  for (int64_t size = 64;; size *= 2) {
    Timed timed = make(size);
    Clock::time_point start;
    for (int round = 0; round < 2; ++round) {
      start = Clock::now();
      timed.step();
      device.synchronize();
    }
    if (Clock::now() - start > std::chrono::microseconds(500) || size >= 16384) return timed;
  }
}

}  // namespace

Work product_work(int64_t m, int64_t n, int64_t k, Seed seed) {
  const TensorEntry input = drawn("x", {m, k}, seed), weight = drawn("w", {n, k}, seed);
  Work work{"gemm", fmt::format("gemm {}x{}x{}", m, n, k), {m, n, k}};
  work.check = [=, name = work.name](const Recipe& recipe, const Device& device) {
    require_room_for(name, double(m + n) * double(k) + double(m) * double(n), device);
    OneLayer model(weight.shape);
    resolve(model, recipe);
  };
  work.save_values = [=](const fs::path& folder) {
    write_safetensors(folder / "values.safetensors", {input, weight});
  };
  work.load = [=](const Recipe& recipe, Device& device) {
    const auto model = std::make_shared<OneLayer>(weight.shape);
    Parameter& w = *model->layer.weight;
    w.source = tensor_source(weight.tensor());
    fill(*model, recipe, device);
    w.source = {};
    const Tensor x = rounded(input.tensor(), w.formats.compute, seed).to(device);
    const auto run = [=, &recipe] {
      const Context context(recipe);
      return model->layer(x);
    };
    return Timed{run, [=] { return std::vector{entry_for("y", run())}; },
                 2 * double(m) * double(n) * double(k), double(x.bytes() + w.value.bytes())};
  };
  return work;
}

Work attention_work(int64_t rows, int64_t length, int64_t heads, int64_t kv_heads,
                    int64_t head_size, Seed seed) {
  const int64_t tokens = rows * length;
  const Shape wide{tokens, heads * head_size}, narrow{tokens, kv_heads * head_size};
  const std::vector<TensorEntry> values{drawn("q", wide, seed), drawn("k", narrow, seed),
                                        drawn("v", narrow, seed), drawn("dy", wide, seed)};
  Work work{"attention",
            fmt::format("attention {}x{}", rows, length),
            {rows, length, heads, kv_heads, head_size},
            double(tokens)};
  work.check = [=, name = work.name](const Recipe& recipe, const Device& device) {
    require_room_for(name, 8 * double(element_count(wide)), device);
    Module nothing;
    resolve(nothing, recipe);
  };
  work.save_values = [=](const fs::path& folder) {
    write_safetensors(folder / "values.safetensors", values);
  };
  work.load = [=](const Recipe& recipe, Device& device) {
    Tensors x;
    for (const TensorEntry& value : values)
      x.push_back(rounded(value.tensor(), recipe.at("").compute, seed).to(device));
    const Rows all(std::vector(rows, int32_t(length)), device);
    const auto run = [=, &recipe] {
      const Context context(recipe);
      const Module root;
      const Scope scope(root);
      Tape tape;
      for (int i = 0; i < 3; ++i) tape.watch(x[i]);
      tape.backward(causal_attention(x[0], x[1], x[2], all, head_size), x[3]);
      return std::vector{entry_for("dq", tape.gradient(x[0])), entry_for("dk", tape.gradient(x[1])),
                         entry_for("dv", tape.gradient(x[2]))};
    };
    // Two products forward and five backward, without the masked half of the scores.
    return Timed{run, run, 7 * double(element_count(wide)) * double(length + 1)};
  };
  return work;
}

Timed peak_work(Device& device) {
  if (&device == &cpu()) return {.step = run_fmas, .flops = run_fmas()};
  return grown(device, [&](int64_t size) {
    const Tensor x = normal({size, size}, 1, {}).to(fp16).to(device);
    return Timed{.step = [x] { linear(x, {x}); }, .flops = 2 * double(size * size * size)};
  });
}

Timed bandwidth_work(Device& device) {
  if (&device != &cpu()) {
    return grown(device, [&](int64_t size) {
      const Tensor x = Tensor::zeros({size, size}, fp32, device), y = x.clone();
      return Timed{.step = [=] { y.assign(x); }, .bytes = 2 * double(x.bytes())};
    });
  }
  // Each thread reads eight streams, which memory serves faster than one. A word brings its line.
  constexpr int64_t words = int64_t{1} << 26, streams = 8, stretch = words / 256;
  const auto read = [memory = Tensor::zeros({words}, fp64)] {
    parallel_for(words, stretch, [&](int64_t begin, int64_t) {
      const auto* const first = static_cast<const uint64_t*>(memory.data()) + begin;
      uint64_t seen = 0;
      for (int64_t i = 0; i < stretch / streams; i += 8) {
        for (int64_t s = 0; s < streams; ++s) seen |= first[s * (stretch / streams) + i];
      }
      [[maybe_unused]] const volatile uint64_t used = seen;
    });
  };
  return {.step = read, .bytes = words * 8};
}

}  // namespace guardbit
