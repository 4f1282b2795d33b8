#include "engine/tape.h"

#include <catch2/catch.hpp>
#include <cmath>
#include <future>
#include <set>

#include "engine/error.h"
#include "ops/linear.h"
#include "ops/ops.h"
#include "tests/support/tensors.h"

namespace guardbit {
namespace {

using Catch::Contains;
using testing::values;
using testing::Values;
using Log = std::vector<std::string>;

struct Dense : Module {
  Dense(Module& parent, std::string_view name, int64_t in, int64_t out)
      : Module(parent, name),
        weight(add_parameter("weight", {out, in},
                             normal_source(1 / std::sqrt(in), Seed{}.with(path())), Reach::always)),
        bias(add_parameter("bias", {out}, constant_source(0))) {}

  Tensor operator()(const Tensor& x) const {
    const Scope scope(*this);
    return linear(x, {weight->value, bias->value});
  }

  Parameter *weight, *bias;
};

struct Block : Module {
  Block(Module& parent, std::string_view name) : Module(parent, name) {}

  Tensor operator()(const Tensor& x) const {
    const Scope scope(*this);
    return x + down(dropout(tanh(up(x)), probability));
  }

  Dense up{*this, "up", 8, 32}, down{*this, "down", 32, 8};
  double probability = 0.1;
};

struct Mlp : Module {
  Tensor operator()(const Tensor& x) const { return out(second(first(in(x)))); }

  Dense in{*this, "in", 2, 8};
  Block first{*this, "blocks.0"}, second{*this, "blocks.1"};
  Dense out{*this, "out", 8, 1};
};

// The squared error in guessing the product of two numbers, which no linear model can.
Tensor loss_of(const Mlp& model) {
  const Tensor x = uniform({64, 2}, -1, 1, Seed{1});
  const Tensor error = model(x) - slice(x, 1, 0, 1) * slice(x, 1, 1, 2);
  return mean(error * error);
}

std::string gradient_bits(Mlp& model, const Recipe& recipe, std::vector<Observer> observers = {}) {
  fill(model, recipe);
  const Context context(recipe, Seed{2}, std::move(observers));
  Tape tape;
  tape.backward(loss_of(model));
  std::string all;
  for (Parameter* parameter : model.parameters()) {
    all += testing::bits(std::exchange(parameter->gradient, {}));
  }
  return all;
}

TEST_CASE("a small MLP learns by plain gradient descent") {
  const Recipe recipe(GENERATE("fp32", "bf16-mixed", "fp16-mixed"));
  Mlp model;
  model.first.probability = model.second.probability = 0;
  fill(model, recipe);
  double loss = 0;
  for (int step = 0; step < 600; ++step) {
    {
      const Context context(recipe);
      Tape tape;
      const Tensor error = loss_of(model);
      tape.backward(error);
      loss = error.item<double>();
    }
    for (Parameter* p : model.parameters()) {
      p->master.assign(p->master - std::exchange(p->gradient, {}) * 0.05);
      p->value.assign(p->master.reshaped(p->shape));
    }
  }
  // The best linear model is left with the target's variance, 1/9.
  CHECK(loss < 0.1 / 9);
}

TEST_CASE("modules name their parameters by path, parents first") {
  Mlp model;
  Log paths;
  for (const Module* module : model.modules()) paths.push_back(module->path());
  CHECK(paths == Log{"", "in", "blocks.0", "blocks.0.up", "blocks.0.down", "blocks.1",
                     "blocks.1.up", "blocks.1.down", "out"});
  CHECK(model.parameters().size() == 12);
  CHECK(model.parameters()[2]->name == "blocks.0.up.weight");
  CHECK_THROWS_WITH(resolve(model, Recipe("fp32,blocks.2:compute=bf16")), Contains("blocks.2"));
}

TEST_CASE("only trained tensors get masters, and a working copy is its master rounded") {
  const Recipe recipe("int8,out:weights=bf16");
  Mlp model;
  model.first.up.weight->trainable = model.first.up.bias->trainable = false;
  resolve(model, recipe);
  CHECK_FALSE(model.in.weight->value);
  fill(model, recipe);
  CHECK(model.first.up.weight->value.format() == int8);
  CHECK(model.first.up.bias->value.format() == bf16);
  CHECK_FALSE(model.first.up.weight->master);
  CHECK(model.in.weight->master.format() == fp32);
  CHECK(testing::same_bits(model.in.weight->value, model.in.weight->master.to(bf16)));
  CHECK(model.out.weight->master.data() == model.out.weight->value.data());

  const Context context(recipe);
  Tape tape;
  CHECK(needs_gradient(model.in.weight->value));
  CHECK_FALSE(needs_gradient(model.first.up.weight->value));
  tape.backward(loss_of(model));
  CHECK(model.in.weight->gradient.format() == fp32);
  CHECK_FALSE(model.first.up.weight->gradient);
}

TEST_CASE("the working copy is rounded from the master, not from the source") {
  // In fp32 this is a tie between two bf16 values, and goes down. From fp64 it would go up.
  Module model;
  const Parameter* w = model.add_parameter("w", {1}, constant_source(1 + 0x1p-8 + 0x1p-40));
  fill(model, Recipe("bf16-mixed"));
  CHECK(w->value.item<double>() == 1);
}

TEST_CASE("a micro-batch's gradient is rounded to reduce, then summed in grads") {
  const auto total = [](const char* recipe, const Values& parts) {
    Module model;
    Parameter* w = model.add_parameter("w", {1}, constant_source(0));
    fill(model, Recipe(recipe));
    for (const double part : parts) w->accumulate(Tensor::from({part}, {1}, fp32));
    return w->gradient.item<double>();
  };
  CHECK(total("bf16-mixed", {256, 1, 1, -256}) == 2);
  CHECK(total("bf16-true", {256, 1, 1, -256}) == 0);
  CHECK(total("bf16-mixed,reduce=bf16", {257, 1}) == 257);
}

TEST_CASE("a tensor used many times has its gradient summed wide and rounded once") {
  const Recipe recipe("bf16-true");
  Module model;
  Parameter* w = model.add_parameter("w", {1}, constant_source(1));
  fill(model, recipe);
  const Context context(recipe);
  const Tensor x = Tensor::from({1}, {1}, bf16);
  Tape tape;
  tape.watch(x);
  const Tensor negated = -x;
  Tensor total = Tensor::zeros({1}, bf16);
  for (int use = 0; use < 515; ++use) total = total + negated * w->value;
  tape.backward(total);
  // A bf16 running total would stall at 256. 516 is the bf16 value nearest to 515.
  CHECK(values(tape.gradient(x)) == Values{-516});
  CHECK(values(w->gradient) == Values{-516});
}

TEST_CASE("a tensor shared by two modules gets one gradient from both") {
  const Recipe recipe("bf16-mixed");
  Module model, embed(model, "embed"), head(model, "head");
  Parameter* table =
      embed.add_parameter("weight", {2, 1}, tensor_source(Tensor::from({1, 2}, {2, 1}, fp32)));
  fill(model, recipe);
  const Context context(recipe);
  std::vector<Values> delivered;
  Tape tape([&](Parameter&, const Tensor& gradient) { delivered.push_back(values(gradient)); });
  Tensor x;
  {
    const Scope scope(embed);
    x = take_rows(table->value, std::vector<int32_t>{0});
  }
  {
    const Scope scope(head);
    x = linear(x, {table->value});
  }
  tape.backward(slice(x, 1, 1, 2));
  CHECK(delivered == std::vector<Values>{{2, 1}});
}

TEST_CASE("ops cast by the innermost module's formats, and gradients come back in their own") {
  const Recipe recipe("bf16-mixed,exact:compute=fp32");
  Module model, exact(model, "exact");
  const Tensor x = Tensor::from({257}, {1}, fp32);
  CHECK((x + Tensor::zeros({1}, fp16)).format() == fp32);
  const Context context(recipe);
  Tape tape;
  tape.watch(x);
  Tensor square;
  {
    const Scope scope(exact);
    square = x * x;
  }
  CHECK(square.item<double>() == 257 * 257);
  CHECK((x * x).item<double>() == 256 * 256);
  CHECK(cast(x, fp16).format() == fp16);
  // The scope has closed, but backward uses the formats that forward had.
  tape.backward(square);
  CHECK(tape.gradient(x).format() == fp32);
  CHECK(tape.gradient(x).item<double>() == 514);
}

TEST_CASE("a watched tensor that the result does not depend on has a zero gradient") {
  const Tensor x = Tensor::from({1, 2}, {2}, fp32), unused = x.clone();
  Tape tape;
  tape.watch(x);
  tape.watch(unused);
  exp(unused);
  const Tensor y = x * x;
  CHECK_THROWS_AS(tape.backward(y), InputError);
  CHECK_THROWS_AS(tape.backward(y, Tensor::zeros({3}, fp32)), InputError);
  tape.backward(y, Tensor::from({1, 10}, {2}, fp32));
  CHECK(values(tape.gradient(x)) == Values{2, 40});
  CHECK(values(tape.gradient(unused)) == Values{0, 0});
  CHECK_THROWS_AS(tape.backward(y, y), InputError);
  CHECK_THROWS_AS(tape.gradient(x.clone()), InputError);
}

TEST_CASE("recomputing and observing change no bits, dropout included") {
  const Recipe recipe(GENERATE("fp32", "bf16-mixed", "fp16-mixed,blocks.1.up:compute=fp32"));
  Mlp model;
  const std::string plain = gradient_bits(model, recipe);
  const Observer meddler = [](const Event& event) {
    if (event.results[0]) sum(dropout(event.results[0], 0.5));
  };
  CHECK((gradient_bits(model, recipe, {meddler}) == plain));
  model.first.recompute = model.second.recompute = true;
  CHECK((gradient_bits(model, recipe) == plain));
  for (Module* module : model.modules()) module->recompute = true;
  CHECK((gradient_bits(model, recipe, {meddler}) == plain));
}

TEST_CASE("two runs on two threads do not see each other") {
  const auto run = [](const char* text) {
    std::string all;
    Mlp model;
    for (int i = 0; i < 30; ++i) all += gradient_bits(model, Recipe(text));
    return all;
  };
  auto other = std::async(std::launch::async, run, "fp16-mixed");
  const std::string here = run("bf16-true"), there = other.get();
  CHECK((here == run("bf16-true")));
  CHECK((there == run("fp16-mixed")));
}

// Host memory that counts its live bytes.
struct CountingDevice : Device {
  std::string_view name() const override { return "counting"; }
  std::string description() const override { return {}; }
  void* allocate(int64_t bytes) override {
    live += bytes;
    return cpu().allocate(bytes);
  }
  void release(void* data, int64_t bytes) noexcept override {
    live -= bytes;
    cpu().release(data, bytes);
  }
  int64_t memory_limit() const override { return cpu().memory_limit(); }
  int64_t peak_memory() const override { return 0; }
  void upload(void* to, const void* from, int64_t n) override { cpu().upload(to, from, n); }
  void download(void* to, const void* from, int64_t n) override { cpu().download(to, from, n); }
  void zero(void* data, int64_t n) override { cpu().zero(data, n); }
  void synchronize() override {}
  void convert(const View& from, const View& to) override { cpu().convert(from, to); }
  void add(std::span<const Array> terms, Array out, int64_t n) override {
    cpu().add(terms, out, n);
  }
  void block_maxima(const Blocks&, Counted, Array) override { FAIL(); }
  void block_scales(const ScaleBlocks&) override { FAIL(); }
  void round_blocks(const RoundBlocks&) override { FAIL(); }
  void hadamard(const Blocks&, Array) override { FAIL(); }
  void pack_rows(const PackRows&) override { FAIL(); }
  void unpack(const Unpack&) override { FAIL(); }

  int64_t live = 0;
};

// An op from outside the library. The tape is told whether to keep its input.
Tensor copy(const Tensor& x, bool keep) {
  Op op{.name = "copy",
        .forward = [](const Call& call) { return Tensors{call.inputs[0].clone()}; },
        .gradient = [](const Call& call) { return Tensors{call.dy.clone()}; }};
  return apply(std::move(op), {{x, Role::compute, keep}})[0];
}

TEST_CASE("the tape holds only what backward reads, less when recomputing, and nothing after") {
  const Recipe recipe("fp32");
  const auto tensors_held = [&](bool keep, bool recompute) {
    CountingDevice device;
    Module model, block(model, "block");
    block.recompute = recompute;
    const Context context(recipe);
    const Tensor x = Tensor::zeros({1024}, fp32, device);
    Tape tape;
    tape.watch(x);
    Tensor y = x;
    for (int call = 0; call < 3; ++call) {
      const Scope scope(block);
      for (int op = 0; op < 10; ++op) y = copy(y, keep);
    }
    const int64_t held = device.live / x.bytes();
    tape.backward(y, x);
    CHECK(device.live == 3 * x.bytes());  // x, y and the gradient.
    return held;
  };
  CHECK(tensors_held(false, false) == 2);
  CHECK(tensors_held(true, false) == 31);
  CHECK(tensors_held(true, true) == 4);
}

TEST_CASE("hooks and observers see backward mirror forward") {
  const Recipe recipe("bf16-mixed");
  Mlp model;
  fill(model, recipe);
  Log forward, backward;
  const auto note = [&](Pass pass, const std::string& what) {
    (pass == Pass::forward ? forward : backward).push_back(what);
  };
  for (Module* module : model.first.modules()) {
    module->on_enter = [&, module](Pass pass) { note(pass, "enter " + module->path()); };
    module->on_exit = [&, module](Pass pass) { note(pass, "exit " + module->path()); };
  }
  const Observer observer = [&](const Event& event) {
    note(event.pass, fmt::format("{} in {}", event.op.name, event.scope));
  };
  const Context context(recipe, {}, {observer});
  const Tensor x = Tensor::zeros({1, 8}, bf16);
  Tape tape;
  tape.backward(model.first(x), x);
  CHECK(forward == Log{"enter blocks.0", "enter blocks.0.up", "linear in blocks.0.up",
                       "exit blocks.0.up", "tanh in blocks.0", "dropout in blocks.0",
                       "enter blocks.0.down", "linear in blocks.0.down", "exit blocks.0.down",
                       "add in blocks.0", "exit blocks.0"});
  CHECK(backward == Log{"enter blocks.0", "add in blocks.0", "enter blocks.0.down",
                        "linear in blocks.0.down", "exit blocks.0.down", "dropout in blocks.0",
                        "tanh in blocks.0", "enter blocks.0.up", "linear in blocks.0.up",
                        "exit blocks.0.up", "exit blocks.0"});
}

TEST_CASE("a weight may be away whenever a pass is outside its block") {
  const Recipe recipe("bf16-mixed");
  Mlp model;
  const std::string plain = gradient_bits(model, recipe);
  const Parameter* weight = model.first.up.weight;
  const Tensor saved = weight->value.clone();
  model.first.on_enter = [&](Pass) { weight->value.rebind(saved); };
  model.first.on_exit = [&](Pass) { weight->value.rebind({}); };
  model.first.recompute = GENERATE(false, true);
  CHECK((gradient_bits(model, recipe) == plain));
}

TEST_CASE("an exception leaves no scope, context or tape behind") {
  const Recipe recipe("bf16-mixed");
  Mlp model;
  fill(model, recipe);
  const Tensor x = Tensor::zeros({1, 3}, fp32);
  const auto misuse = [&] {
    const Context context(recipe);
    const Tape tape;
    model.first(x);
  };
  CHECK_THROWS_AS(misuse(), InputError);
  CHECK(exp(x).format() == fp32);
  CHECK_FALSE(needs_gradient(model.in.weight->value));
}

TEST_CASE("a module that is called twice draws new random numbers, and the same on a rerun") {
  Module root;
  const Module shared(root, "shared");
  const Recipe recipe("fp32");
  const auto masks = [&] {
    const Context context(recipe, Seed{1});
    const auto mask = [] {
      return dropout(Tensor::zeros({64}, fp32) + 1, 0.5).to_vector<double>();
    };
    std::set<std::vector<double>> all{mask()};
    for (const Module* module : std::array<const Module*, 4>{&shared, &shared, &root, &root}) {
      const Scope scope(*module);
      all.insert(mask());
    }
    return all;
  };
  CHECK(masks().size() == 5);
  CHECK(masks() == masks());
}

}  // namespace
}  // namespace guardbit
