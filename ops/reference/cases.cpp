#include "ops/reference/cases.h"

#include <fmt/core.h>

#include <cmath>
#include <numbers>
#include <numeric>
#include <optional>

#include "ops/linear.h"
#include "ops/ops.h"
#include "ops/transformer.h"

namespace guardbit::reference {
namespace {

using Cases = std::vector<Case>;
using Names = std::vector<std::string>;
using B = const Bounded&;
using T = const Tensor&;

const Operand absent{.kind = Kind::absent};

Case also_under(const Names& recipes, Case c) {
  c.recipes.insert(c.recipes.end(), recipes.begin(), recipes.end());
  return c;
}

// Between them, the last two tell each operand of each pass from the others.
Names narrow_operands() {
  return {"tf32", "fp32,matmul=bf16",
          "fp32,matmul.forward.input=bf16,matmul.dgrad.weight=fp16,matmul.wgrad.grad=fp16",
          "fp16-mixed,matmul.forward.weight=bf16,matmul.dgrad.grad=bf16,matmul.wgrad.input=bf16"};
}

Names narrow_weights() {
  return {"int8", "fp16-mixed,frozen=int8", "fp32,frozen=int8", "fp32,frozen=bf16"};
}

// Repeats some, and leaves others out.
std::vector<int32_t> random_ids(int64_t count, int64_t limit) {
  std::vector<int32_t> ids(count);
  for (int64_t i = 0; i < count; ++i) ids[i] = int32_t(Seed{5}.bits(i) % limit);
  ids.front() = int32_t(limit - 1);
  return ids;
}

// ---- Elementwise ops

Case unary(const std::string& name, Tensor (*op)(T), double low, double high, Bounded (*value)(B),
           Bounded (*slope)(B)) {
  const Shape shape{3, 347};
  const Spread spread = low < 0 ? Spread::near_zero : Spread::even;
  return {
      name,
      {{shape, low, high, Kind::activation, Layout::shifted, spread}},
      shape,
      [=](const Tensors& x) { return Tensors{op(x[0])}; },
      [=](const Given& g) { return Expected{{value(g.inputs[0])}, {g.dy * slope(g.inputs[0])}}; }};
}

struct Binary {
  std::string name;
  Tensor (*op)(T, T);
  // The value, and its slopes along a and b.
  std::array<Bounded, 3> (*math)(B, B);
};

Case binary(const Binary& f, const Operand& a, const Operand& b, const Shape& shape) {
  return {fmt::format("{} {} {}", f.name, to_string(a.shape), to_string(b.shape)),
          {a, b},
          shape,
          [op = f.op](const Tensors& x) { return Tensors{op(x[0], x[1])}; },
          [=, math = f.math](const Given& g) {
            const Indices from_a = broadcast_indices(a.shape, shape);
            const Indices from_b = broadcast_indices(b.shape, shape);
            const auto [y, da, db] = math(gather(g.inputs[0], from_a), gather(g.inputs[1], from_b));
            const Bounded dy = reshaped(g.dy, 1);
            return Expected{{y},
                            {scatter_sums(dy * da, from_a, g.inputs[0].count()),
                             scatter_sums(dy * db, from_b, g.inputs[1].count())}};
          }};
}

Bounded silu_slope(B x) { return sigmoid(x) * (1 + x * sigmoid(-x)); }

// (1 + tanh(u)) / 2 is sigmoid(2u). These are 2u and its derivative.
const double gelu_scale = 2 * std::sqrt(2 / std::numbers::pi);
Bounded gelu_argument(B x) { return gelu_scale * (x + 0.044715 * x * x * x); }
Bounded gelu_slope(B x) {
  const Bounded u = gelu_argument(x), du = gelu_scale * (1 + 3 * 0.044715 * x * x);
  return sigmoid(u) + x * sigmoid(u) * sigmoid(-u) * du;
}

void add_elementwise(Cases& all) {
  using Three = std::array<Bounded, 3>;
  // clang-format off
  all.insert(all.end(), {
    unary("negate", [](T x) { return -x; }, -4, 4, [](B x) { return -x; }, [](B) { return Bounded(-1); }),
    unary("exp", guardbit::exp, -12, 12, exp, exp),
    unary("log", guardbit::log, 0.01, 4, log, [](B x) { return 1 / x; }),
    unary("sqrt", guardbit::sqrt, 0.01, 900, sqrt, [](B x) { return 0.5 / sqrt(x); }),
    unary("relu", relu, -4, 4, [](B x) { return x * is_positive(x); }, [](B x) { return is_positive(x); }),
    unary("sigmoid", guardbit::sigmoid, -30, 30, sigmoid, [](B x) { return sigmoid(x) * sigmoid(-x); }),
    unary("tanh", guardbit::tanh, -12, 12, tanh, [](B x) { return 4 * sigmoid(2 * x) * sigmoid(-2 * x); }),
    unary("silu", silu, -30, 30, [](B x) { return x * sigmoid(x); }, silu_slope),
    unary("gelu", gelu, -12, 12, [](B x) { return x * sigmoid(gelu_argument(x)); }, gelu_slope),
    unary("add a number", [](T x) { return x + 0.3; }, -4, 4, [](B x) { return x + 0.3; }, [](B) { return Bounded(1); }),
    unary("subtract a number", [](T x) { return x - 0.3; }, -4, 4, [](B x) { return x - 0.3; }, [](B) { return Bounded(1); }),
    unary("multiply by a number", [](T x) { return x * 0.3; }, -4, 4, [](B x) { return x * 0.3; }, [](B) { return Bounded(0.3); }),
    unary("divide by a number", [](T x) { return x / 1e5; }, -900, 900, [](B x) { return x / 1e5; }, [](B) { return Bounded(1e-5); }),
  });
  const std::vector<Binary> binaries{
    {"add", [](T a, T b) { return a + b; }, [](B a, B b) { return Three{a + b, 1, 1}; }},
    {"subtract", [](T a, T b) { return a - b; }, [](B a, B b) { return Three{a - b, 1, -1}; }},
    {"multiply", [](T a, T b) { return a * b; }, [](B a, B b) { return Three{a * b, b, a}; }},
    {"divide", [](T a, T b) { return a / b; }, [](B a, B b) { return Three{a / b, 1 / b, -a / b / b}; }},
    {"swiglu", swiglu, [](B a, B b) { return Three{a * sigmoid(a) * b, silu_slope(a) * b, a * sigmoid(a)}; }},
  };
  const Binary equality{"equal", equal, [](B a, B b) { return Three{is_equal(a, b), 0, 0}; }};
  // clang-format on

  const auto left = [](const Shape& shape, Layout layout = Layout::plain) {
    return Operand{shape, -6, 6, Kind::activation, layout};
  };
  const auto right = [](const Shape& shape, Kind kind = Kind::activation) {
    return Operand{shape, 0.25, 3, kind};
  };
  for (const Binary& f : binaries) {
    all.push_back(binary(f, left({7, 151}, Layout::sliced), right({7, 151}), {7, 151}));
    all.push_back(
        binary(f, left({9, 13}, Layout::transposed), right({13}, Kind::trained), {9, 13}));
    all.push_back(binary(f, left({3, 1, 5, 1}), right({4, 1, 6}), {3, 4, 5, 6}));
    all.push_back(binary(f, left({37}), right({}), {37}));
  }
  // Long enough to be split among threads.
  all.push_back(binary(binaries.back(), left({37, 1001}), right({37, 1001}), {37, 1001}));

  const Operand ties{.shape = {5, 33}, .spread = Spread::whole};
  all.push_back(binary(equality, ties, {.shape = {33}, .spread = Spread::whole}, ties.shape));
  all.back().smooth = false;

  for (const double probability : {0.0, 0.3}) {
    all.push_back({fmt::format("dropout {}", probability),
                   {left({5, 211})},
                   {5, 211},
                   [=](const Tensors& x) { return Tensors{guardbit::dropout(x[0], probability)}; },
                   [=](const Given& g) { return dropout(g, probability); }});
  }
}

// ---- Reductions and views

Case reduction(const std::string& name, const Operand& x, std::optional<int> axis) {
  Shape shape;
  if (axis) {
    shape = x.shape;
    shape[(*axis + shape.size()) % shape.size()] = 1;
  }
  const auto run = [=](const Tensors& in) {
    if (name == "sum") return Tensors{axis ? sum(in[0], *axis) : sum(in[0])};
    if (name == "mean") return Tensors{axis ? mean(in[0], *axis) : mean(in[0])};
    return Tensors{axis ? max(in[0], *axis) : max(in[0])};
  };
  const auto expect = [=](const Given& g) {
    const Indices groups = broadcast_indices(shape, x.shape);
    if (name == "max") return maximum(g, groups, element_count(shape));
    return summed(g, groups, element_count(shape), name == "mean");
  };
  return {.name = fmt::format("{} {} to {}", name, to_string(x.shape), to_string(shape)),
          .operands = {x},
          .shape = shape,
          .run = run,
          .expect = expect,
          .smooth = x.spread != Spread::whole};
}

void add_reductions(Cases& all) {
  for (const char* name : {"sum", "mean", "max"}) {
    // With terms in [1, 2], a narrow running total stalls. With terms below 0, so does a maximum
    // that starts from 0.
    all.push_back(reduction(name, {{1000}, 1, 2}, {}));
    all.push_back(reduction(name, {{3, 6007}, -2, -1}, {}));
    all.push_back(reduction(name, {{601, 19}, 1, 2}, 0));
    all.push_back(reduction(name, {{3, 7, 70}}, 1));
    all.push_back(reduction(name, {{5, 1}}, 1));
    all.push_back(reduction(name, {.shape = {6, 67}, .layout = Layout::transposed}, -1));
  }
  all.push_back(reduction("max", {.shape = {9, 11}, .spread = Spread::whole}, 1));
  all.push_back(reduction("max", {.shape = {1201}, .spread = Spread::whole}, {}));

  for (const bool log : {false, true}) {
    for (const Operand& x : {Operand{{2, 3, 37}, -4, 4}, Operand{{3, 1}}, Operand{{2, 1031}, -9, 9},
                             Operand{{5, 8}, 990, 1010},
                             Operand{{4, 13}, -200, 200, Kind::activation, Layout::transposed}}) {
      all.push_back(
          {fmt::format("{} {}", log ? "log_softmax" : "softmax", to_string(x.shape)),
           {x},
           x.shape,
           [=](const Tensors& in) { return Tensors{log ? log_softmax(in[0]) : softmax(in[0])}; },
           [=](const Given& g) { return reference::softmax(g, log); }});
    }
  }
}

Case movement(const std::string& name, const Operand& x, const Shape& shape,
              const std::function<Tensor(T)>& op, const Indices& from, Role output = Role::stored) {
  return {name,
          {x},
          shape,
          [=](const Tensors& in) { return Tensors{op(in[0])}; },
          [=](const Given& g) { return moved(g, from); },
          output};
}

void add_views(Cases& all) {
  const Shape cube{3, 4, 5};
  const Operand x{cube, -1, 1, Kind::residual, Layout::sliced};
  const std::vector<int32_t> ids = random_ids(300, 11);
  // clang-format off
  all.insert(all.end(), {
    movement("reshape", x, {10, 6}, [](T t) { return reshape(t, {-1, 6}); }, slice_indices(cube, 0, 0, 3)),
    movement("transpose", x, {3, 5, 4}, [](T t) { return transpose(t); }, transpose_indices(cube, 1, 2)),
    movement("transpose outer axes", x, {5, 4, 3}, [](T t) { return transpose(t, 0, -1); }, transpose_indices(cube, 0, 2)),
    movement("slice", x, {3, 2, 5}, [](T t) { return slice(t, 1, 1, 3); }, slice_indices(cube, 1, 1, 3)),
    movement("slice a parameter", {cube, -1, 1, Kind::trained}, {3, 4, 1}, [](T t) { return slice(t, -1, 4, 5); }, slice_indices(cube, 2, 4, 5)),
    movement("broadcast_to", {{4, 1}}, {30, 4, 9}, [](T t) { return broadcast_to(t, {30, 4, 9}); }, broadcast_indices({4, 1}, {30, 4, 9})),
    movement("take_rows", {{11, 7}, -1, 1, Kind::activation, Layout::sliced}, {300, 7}, [=](T t) { return take_rows(t, ids); }, row_indices(ids, 7)),
  });
  // clang-format on

  for (const Kind kind : {Kind::trained, Kind::frozen}) {
    const std::vector<int32_t> tokens = random_ids(40, 53);
    const auto op = [=](T table) { return embedding(table, tokens); };
    Case c =
        movement(kind == Kind::frozen ? "embedding frozen" : "embedding", {{53, 67}, -1, 1, kind},
                 {40, 67}, op, row_indices(tokens, 67), Role::residual);
    if (kind == Kind::frozen) {
      c.start = Start::no_backward;
      c = also_under(narrow_weights(), c);
    }
    all.push_back(c);
  }

  const Shape whole{3, 8, 5};
  all.push_back({"concatenate",
                 {{{3, 1, 5}}, {cube, -1, 1, Kind::activation, Layout::transposed}, {{3, 3, 5}}},
                 whole,
                 [](const Tensors& parts) { return Tensors{concatenate(parts, -2)}; },
                 [=](const Given& g) {
                   return joined(g, {slice_indices(whole, 1, 0, 1), slice_indices(whole, 1, 1, 5),
                                     slice_indices(whole, 1, 5, 8)});
                 }});
}

// ---- Products

Case matmul_case(const Shape& a, const Shape& b, Layout a_layout = Layout::plain,
                 Layout b_layout = Layout::plain) {
  Shape shape = a;
  shape.back() = b.back();
  const int64_t batches = element_count({b.begin(), b.end() - 2});
  const std::array marks{"", " shifted", " sliced", " transposed"};
  return {fmt::format("matmul {}{} {}{}", to_string(a), marks[int(a_layout)], to_string(b),
                      marks[int(b_layout)]),
          {{a, -1, 1, Kind::activation, a_layout}, {b, -1, 1, Kind::activation, b_layout}},
          shape,
          [](const Tensors& x) { return Tensors{guardbit::matmul(x[0], x[1])}; },
          [=](const Given& g) { return matmul(g, batches); }};
}

struct Layer {
  int64_t tokens, in, out;
  Kind weight = Kind::trained;
  bool bias = false;
  int64_t rank = 0;
  double dropout = 0;
  Layout layout = Layout::plain;

  Lora lora() const { return {1.7, dropout}; }
  LinearWeights weights(const Tensors& x) const {
    return {x[1], x[2], x[3], x[4], lora().scale, dropout};
  }
  std::vector<Operand> operands() const {
    return {{{tokens, in}, -1, 1, Kind::activation, layout},
            {{out, in}, -1, 1, weight},
            bias ? Operand{{out}, -1, 1, weight} : absent,
            rank > 0 ? Operand{{rank, in}, -0.5, 0.5, Kind::trained} : absent,
            rank > 0 ? Operand{{out, rank}, -0.5, 0.5, Kind::trained} : absent};
  }
  std::string name() const {
    return fmt::format("{}x{}x{}{}{}{}{}", tokens, in, out, weight == Kind::frozen ? " frozen" : "",
                       bias ? " bias" : "", rank > 0 ? fmt::format(" rank {}", rank) : "",
                       dropout > 0 ? " dropout" : "");
  }
  Names recipes() const { return weight == Kind::frozen ? narrow_weights() : Names{}; }
};

Case linear_case(const Layer& layer, Role output = Role::compute) {
  return also_under(
      layer.recipes(),
      {"linear " + layer.name(),
       layer.operands(),
       {layer.tokens, layer.out},
       [=](const Tensors& x) { return Tensors{guardbit::linear(x[0], layer.weights(x), output)}; },
       [=](const Given& g) { return linear(g, layer.lora()); },
       output});
}

void add_products(Cases& all) {
  using enum Layout;
  for (const int64_t skinny : {1, 7, 8, 13}) {
    all.push_back(matmul_case({skinny, 67}, {67, 35}));
    all.push_back(matmul_case({35, 67}, {67, skinny}));
    all.push_back(linear_case({skinny, 261, 50, Kind::frozen}));
  }
  for (const Layout a : {shifted, sliced, transposed}) {
    for (const Layout b : {shifted, sliced, transposed}) {
      all.push_back(matmul_case({19, 21}, {21, 34}, a, b));
    }
  }
  all.push_back(matmul_case({1, 1}, {1, 1}));
  all.push_back(matmul_case({1, 600}, {600, 1}, sliced, sliced));
  all.push_back(matmul_case({17, 530}, {530, 18}, transposed));
  all.push_back(matmul_case({2, 3, 5, 9}, {2, 3, 9, 4}, plain, transposed));
  all.push_back(matmul_case({3, 5, 9}, {9, 4}, sliced));
  all.push_back(also_under(narrow_operands(), matmul_case({23, 9}, {9, 31})));
  all.push_back(also_under({"tf32", "fp32,accumulate=fp64"}, matmul_case({32, 64}, {64, 48})));

  const Kind trained = Kind::trained, frozen = Kind::frozen;
  all.push_back(linear_case({197, 37, 199, trained, true}));
  all.push_back(linear_case({263, 20, 17, trained, true, 8}));
  all.push_back(linear_case({25, 259, 197, frozen, false, 8}));
  all.push_back(linear_case({64, 128, 64, frozen, false, 16}));
  all.push_back(linear_case({1, 70, 45, frozen, true, 4}));
  all.push_back(linear_case({21, 33, 19, frozen, true, 1, 0, sliced}));
  all.push_back(linear_case({29, 35, 18, frozen, false, 3, 0.25, transposed}));
  all.push_back(also_under(narrow_operands(), linear_case({14, 11, 23, trained, true, 2})));
  all.push_back(also_under(narrow_operands(), linear_case({9, 12, 10, trained, true, 5, 0.5})));
  all.push_back(also_under({"bf16-mixed,logits=bf16", "fp16-mixed,logits=fp16"},
                           linear_case({6, 24, 101}, Role::logits)));

  // Over a long k the bound for fp32 sums passes fp16's roundoff, and would hide partial sums kept
  // in fp16. Integers have no such bound: their sum is exact.
  Case integers = matmul_case({16, 1100}, {1100, 16});
  integers.name += " integers";
  for (Operand& x : integers.operands) x = {x.shape, -20, 20, x.kind, plain, Spread::whole};
  all.push_back(integers);

  // Some cuBLASLt algorithms that split k drop its last k % 64 terms.
  Case ones = linear_case({64, 11528, 64}, Role::wide);
  ones.name += " ones";
  ones.operands[0].low = ones.operands[1].low = 1;
  ones.recipes = {"fp32", "bf16-mixed", "fp16-mixed"};
  ones.start = Start::no_backward;
  all.push_back(ones);
}

// ---- Losses

std::vector<int32_t> targets_with_gaps(int64_t tokens, int64_t classes) {
  std::vector<int32_t> targets = random_ids(tokens, classes);
  for (int64_t i = 2; i < tokens; i += 5) targets[i] = -1;
  return targets;
}

Case loss_case(Case c) {
  c.output = Role::wide;
  c.start = Start::one;
  return also_under({"bf16-mixed,logits=bf16", "fp16-mixed,logits=fp16"}, std::move(c));
}

Case cross_entropy_case(int64_t tokens, int64_t classes, double size, Layout layout) {
  const std::vector<int32_t> targets = targets_with_gaps(tokens, classes);
  return loss_case({fmt::format("cross_entropy {}x{}", tokens, classes),
                    {{{tokens, classes}, -size, size, Kind::logits, layout}},
                    {},
                    [=](const Tensors& x) {
                      const Loss loss = guardbit::cross_entropy(x[0], targets, 0.3);
                      return Tensors{loss.total, loss.per_token};
                    },
                    [=](const Given& g) { return cross_entropy(g, targets, 0.3); }});
}

Case head_loss_case(const Layer& head, double weight) {
  const std::vector<int32_t> targets = targets_with_gaps(head.tokens, head.out);
  const auto run = [=](const Tensors& x) {
    const Loss loss = guardbit::head_loss(x[0], head.weights(x), targets, weight);
    return Tensors{loss.total, loss.per_token};
  };
  const auto expect = [=](const Given& g) { return head_loss(g, head.lora(), targets, weight); };
  return also_under(head.recipes(),
                    loss_case({"head_loss " + head.name(), head.operands(), {}, run, expect}));
}

void add_losses(Cases& all) {
  all.push_back(cross_entropy_case(9, 37, 5, Layout::sliced));
  all.push_back(cross_entropy_case(4, 2053, 12, Layout::plain));
  all.push_back(cross_entropy_case(7, 5, 300, Layout::transposed));
  all.push_back(cross_entropy_case(3, 1, 1, Layout::plain));
  all.push_back(also_under(narrow_operands(), head_loss_case({11, 16, 53}, 1.0 / 9)));
  all.push_back(head_loss_case({5, 24, 1031, Kind::frozen}, 1024.0 / 3));
  all.push_back(head_loss_case({700, 8, 13, Kind::trained, true}, 0.01));
  all.push_back(head_loss_case({13, 12, 21, Kind::frozen, false, 2}, 0.3));
  all.push_back(head_loss_case({400, 6, 7, Kind::trained, false, 2, 0.25}, 0.3));
}

// ---- The transformer's ops

void add_norms(Cases& all) {
  const auto add = [&](const Operand& x, int64_t width, Kind kind = Kind::trained) {
    const Operand gain{{width}, 0.5, 1.5, kind}, bias{{width}, -1, 1, kind};
    const std::string name = fmt::format("{} by {}", to_string(x.shape), width);
    const auto expect = [](const Given& g) { return norm(g, 1e-5); };
    all.push_back({"rms_norm " + name,
                   {x, gain},
                   x.shape,
                   [](const Tensors& in) { return Tensors{rms_norm(in[0], in[1], 1e-5)}; },
                   expect});
    all.push_back({"layer_norm " + name,
                   {x, gain, bias},
                   x.shape,
                   [](const Tensors& in) { return Tensors{layer_norm(in[0], in[1], in[2], 1e-5)}; },
                   expect});
  };
  add({{5, 67}, -2, 2, Kind::residual}, 67);
  add({{3, 1100}, -2, 2, Kind::residual}, 1100, Kind::frozen);
  add({{301, 24}, -2, 2, Kind::residual}, 24);
  add({{7, 96}, -2, 2, Kind::activation, Layout::sliced}, 32);
  // Squares past fp16's range; a variance below eps; a mean far larger than the deviation.
  add({{4, 16}, -900, 900, Kind::residual}, 16);
  add({{4, 17}, -1e-3, 1e-3, Kind::residual}, 17);
  add({{4, 18}, 99, 101, Kind::residual}, 18);

  all.push_back({"add_residual",
                 {{{9, 131}, -8, 8, Kind::residual}, {{9, 131}}},
                 {9, 131},
                 [](const Tensors& x) { return Tensors{add_residual(x[0], x[1])}; },
                 [](const Given& g) { return Expected{{g.inputs[0] + g.inputs[1]}, {g.dy, g.dy}}; },
                 Role::residual});
}

struct Heads {
  std::vector<int32_t> lengths;
  int64_t heads, kv_heads, size;
  int32_t past = 0;
  Layout layout = Layout::plain;
  double range = 1.5;

  int64_t tokens() const { return std::accumulate(lengths.begin(), lengths.end(), int64_t{0}); }
  Rows rows(const Tensor& x) const { return Rows(lengths, x.device(), past); }
  Operand operand(int64_t rows, int64_t count) const {
    return {{rows, count * size}, -range, range, Kind::activation, layout};
  }
  std::string name() const {
    return fmt::format("rows {} past {} heads {}/{} of {}",
                       to_string(Shape(lengths.begin(), lengths.end())), past, heads, kv_heads,
                       size);
  }
};

Case rope_case(const Heads& h) {
  std::vector<double> frequencies{1};
  while (2 * std::ssize(frequencies) < h.size) frequencies.push_back(frequencies.back() * 0.77);
  const Operand x = h.operand(h.tokens(), h.heads);
  return {"rope " + h.name(),
          {x},
          x.shape,
          [=](const Tensors& in) {
            return Tensors{guardbit::rope(in[0], Rotary(frequencies), h.rows(in[0]))};
          },
          [=](const Given& g) { return rope(g, frequencies, h.lengths, h.past); }};
}

Case attention_case(const Heads& h) {
  const Operand q = h.operand(h.tokens(), h.heads), kv = h.operand(h.past + h.tokens(), h.kv_heads);
  return {.name = "causal_attention " + h.name(),
          .operands = {q, kv, kv},
          .shape = q.shape,
          .run =
              [=](const Tensors& x) {
                return Tensors{guardbit::causal_attention(x[0], x[1], x[2], h.rows(x[0]), h.size)};
              },
          .expect = [=](const Given& g) { return causal_attention(g, h.lengths, h.past, h.size); },
          .start = h.past > 0 ? Start::no_backward : Start::random};
}

void add_attention(Cases& all) {
  all.push_back(rope_case({{3, 1, 9}, 3, 3, 4}));
  all.push_back(rope_case({{70, 5}, 2, 2, 64}));
  all.push_back(rope_case({{6}, 3, 3, 38, 0, Layout::sliced}));
  all.push_back(rope_case({{2}, 1, 1, 8, 4097}));

  const Names narrow_scores{"bf16-mixed,scores=bf16", "fp16-mixed,scores=fp16", "fp32,scores=bf16"};
  for (const Heads& h : std::vector<Heads>{{{1}, 1, 1, 4},
                                           {{3, 1, 9}, 4, 2, 4},
                                           {{17, 2}, 3, 1, 32, 0, Layout::sliced},
                                           {{7, 5}, 2, 2, 64, 0, Layout::shifted, 8},
                                           {{10}, 2, 1, 6, 0, Layout::transposed},
                                           {{1}, 4, 2, 64, 130, Layout::sliced},
                                           {{5}, 2, 1, 128, 62},
                                           {{67}, 1, 1, 32, 3}}) {
    all.push_back(also_under(narrow_scores, attention_case(h)));
  }
  all.push_back(attention_case({{49, 1, 131}, 2, 1, 4}));
  all.push_back(attention_case({{48, 64, 97}, 1, 1, 32}));
  all.push_back(attention_case({{129, 65}, 2, 1, 64}));
  all.push_back(attention_case({{3, 70}, 2, 1, 128}));
}

}  // namespace

const std::vector<Case>& cases() {
  static const Cases list = [] {
    Cases all;
    for (const auto add : {add_elementwise, add_reductions, add_views, add_products, add_losses,
                           add_norms, add_attention}) {
      add(all);
    }
    return all;
  }();
  return list;
}

}  // namespace guardbit::reference
