#pragma once

// The model of moe.py: a small transformer with a mixture of experts. moe.cpp trains it.

#include <guardbit.h>

#include <deque>

namespace moe {

using namespace guardbit;

constexpr int32_t tokens = 32, width = 32, head_size = 8, length = 16, expert_count = 4, chosen = 2;
const Init init{.seed = {1}, .deviation = 0.1};

struct Expert : Module {
  using Module::Module;
  Linear up{*this, "up", width, 2 * width, true, init},
      down{*this, "down", 2 * width, width, true, init};

  Tensor operator()(const Tensor& x) const {
    const Scope scope(*this);
    return down(exact_gelu(up(x)));
  }
};

struct Mixture : Module {
  Linear router{*this, "router", width, expert_count, false, init};
  std::deque<Expert> experts;

  explicit Mixture(Module& block) : Module(block, "mixture") {
    for (int i = 0; i < expert_count; ++i)
      experts.emplace_back(*this, fmt::format("experts.{}", i));
  }

  Tensor operator()(const Tensor& x) const {
    const Scope scope(*this);
    const Top top = topk(router(x), chosen);
    const Tensor gates = reshape(softmax(top.values), {-1, 1});
    Tensor total = Tensor::zeros(x.shape(), x.format(), x.device());
    for (int number = 0; number < expert_count; ++number) {
      std::vector<int32_t> rows, slots;
      for (int32_t slot = 0; slot < std::ssize(top.indices); ++slot) {
        if (top.indices[slot] != number) continue;
        rows.push_back(slot / chosen);
        slots.push_back(slot);
      }
      if (rows.empty()) continue;
      const Tensor y = experts[number](take_rows(x, rows));
      total = scatter_add(total, rows, y * take_rows(gates, slots));
    }
    return total;
  }
};

struct Attention : Module {
  using Module::Module;
  Linear query{*this, "query", width, width, false, init},
      key{*this, "key", width, width, false, init};
  Linear value{*this, "value", width, width, false, init},
      out{*this, "out", width, width, false, init};
  Rotary rotary{{1, 0.1, 0.01, 0.001}};

  // One op to a statement, since C++ may evaluate a call's arguments in any order.
  Tensor operator()(const Tensor& x, const Rows& rows) const {
    const Scope scope(*this);
    const Tensor q = rope(query(x), rotary, rows), k = rope(key(x), rotary, rows), v = value(x);
    return out(causal_attention(q, k, v, rows, head_size));
  }
};

struct Block : Module {
  using Module::Module;
  Norm first_norm{*this, "first_norm", Norm::Kind::rms, width, 1e-5};
  Attention attention{*this, "attention"};
  Norm second_norm{*this, "second_norm", Norm::Kind::rms, width, 1e-5};
  Mixture mixture{*this};

  Tensor operator()(const Tensor& x, const Rows& rows) const {
    const Scope scope(*this);
    const Tensor h = add_residual(x, attention(first_norm(x), rows));
    return add_residual(h, mixture(second_norm(h)));
  }
};

struct Net : Module {
  Embedding embedding{*this, "embedding", tokens, width, init};
  Block first{*this, "blocks.0"}, second{*this, "blocks.1"};
  Norm norm{*this, "norm", Norm::Kind::rms, width, 1e-5};
  Linear head{*this, "head", width, tokens, false, init, Reach::named};

  // An example is two rows, which count from one start in steps of 1 and of 3.
  Loss loss(int32_t start, double weight) const {
    std::vector<int32_t> ids, targets;
    for (const int32_t step : {1, 3}) {
      for (int32_t i = 0; i < length; ++i) {
        ids.push_back((start + step * i) % tokens);
        targets.push_back((start + step * (i + 1)) % tokens);
      }
    }
    const Rows rows({length, length}, head.weight->value.device());
    return head.loss(norm(second(first(embedding(ids), rows), rows)), targets, weight);
  }
};

inline Workload workload(const Opening& /*run*/) {
  const auto net = std::make_shared<Net>();
  const auto micro_batch = [net](std::span<const int64_t> examples) {
    const auto loss = [net, start = int32_t(examples[0])](double weight) {
      return net->loss(start, weight);
    };
    return MicroBatch{.counted = 2 * length, .inputs = 2 * length, .loss = loss};
  };
  using enum ShardingPlan::Style;
  const ShardingPlan sharding{.stages = {{&net->first}, {&net->second}},
                              .rules = {{"query", outputs},
                                        {"key", outputs},
                                        {"value", outputs},
                                        {"out", inputs},
                                        {"up", outputs},
                                        {"down", inputs}},
                              .divided = {{"heads", width / head_size}}};
  return {.model = net,
          .sharding = sharding,
          .blocks = {&net->first, &net->second},
          .examples = tokens,
          .micro_batch = micro_batch};
}

}  // namespace moe
