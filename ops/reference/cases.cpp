#include "ops/reference/cases.h"

#include <fmt/format.h>

#include <cmath>
#include <numbers>
#include <optional>

#include "ops/ops.h"
#include "ops/reference/case_parts.h"
#include "ops/transformer.h"

namespace guardbit::reference {
namespace {

using B = const Bounded&;
using T = const Tensor&;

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

Bounded exact_gelu_slope(B x) {
  return normal_cdf(x) + x * exp(-0.5 * x * x) / std::sqrt(2 * std::numbers::pi);
}

Bounded sign_of(B x) { return is_positive(x) - is_positive(-x); }

// For a clamp to [-1.5, 2.25].
Bounded is_below(B x) { return is_positive(-1.5 - x); }
Bounded is_above(B x) { return is_positive(x - 2.25); }
Bounded is_inside(B x) { return 1 - is_below(x) - is_above(x); }

Case choice_by_condition() {
  const Shape shape{3, 5, 33}, of_a{5, 33}, of_b{3, 1, 1};
  const auto condition = [shape](const Format& format) {
    std::vector<double> values(element_count(shape));
    for (size_t i = 0; i < values.size(); ++i) values[i] = double(Seed{6}.bits(i) % 2);
    return Tensor::from(values, shape, format);
  };
  const auto run = [=](const Tensors& x) {
    return Tensors{where(condition(fp32).to(x[0].device()), x[0], x[1])};
  };
  const auto expect = [=](const Given& g) {
    const Indices from_a = broadcast_indices(of_a, shape), from_b = broadcast_indices(of_b, shape);
    const Bounded yes = reshaped(stored(condition(fp64), g.formats.wide()), 1),
                  no = is_equal(yes, 0);
    const Bounded dy = reshaped(g.dy, 1);
    return Expected{{yes * gather(g.inputs[0], from_a) + no * gather(g.inputs[1], from_b)},
                    {scatter_sums(dy * yes, from_a, g.inputs[0].count()),
                     scatter_sums(dy * no, from_b, g.inputs[1].count())}};
  };
  return {"where", {{of_a, -6, 6, Kind::activation, Layout::sliced}, {of_b}}, shape, run, expect};
}

void add_elementwise(Cases& all) {
  using Three = std::array<Bounded, 3>;
  // clang-format off
  all.insert(all.end(), {
    unary("negate", [](T x) { return -x; }, -4, 4, [](B x) { return -x; }, [](B) { return Bounded(-1); }),
    unary("exp", guardbit::exp, -12, 12, exp, exp),
    unary("log", guardbit::log, 0.01, 4, log, [](B x) { return 1 / x; }),
    unary("sqrt", guardbit::sqrt, 0.01, 900, sqrt, [](B x) { return 0.5 / sqrt(x); }),
    unary("abs", [](T x) { return abs(x); }, -4, 4, [](B x) { return x * sign_of(x); }, sign_of),
    unary("sign", sign, -4, 4, sign_of, [](B) { return Bounded(0); }),
    unary("clamp", [](T x) { return clamp(x, -1.5, 2.25); }, -4, 4, [](B x) { return x * is_inside(x) - 1.5 * is_below(x) + 2.25 * is_above(x); }, is_inside),
    unary("square", [](T x) { return pow(x, 2); }, -4, 4, [](B x) { return x * x; }, [](B x) { return 2 * x; }),
    unary("cube", [](T x) { return pow(x, 3); }, -4, 4, [](B x) { return x * x * x; }, [](B x) { return 3 * x * x; }),
    unary("power of -0.5", [](T x) { return pow(x, -0.5); }, 0.1, 900, [](B x) { return 1 / sqrt(x); }, [](B x) { return -0.5 / sqrt(x) / x; }),
    unary("relu", relu, -4, 4, [](B x) { return x * is_positive(x); }, [](B x) { return is_positive(x); }),
    unary("sigmoid", guardbit::sigmoid, -30, 30, sigmoid, [](B x) { return sigmoid(x) * sigmoid(-x); }),
    unary("tanh", guardbit::tanh, -12, 12, tanh, [](B x) { return 4 * sigmoid(2 * x) * sigmoid(-2 * x); }),
    unary("silu", silu, -30, 30, [](B x) { return x * sigmoid(x); }, silu_slope),
    unary("gelu", gelu, -12, 12, [](B x) { return x * sigmoid(gelu_argument(x)); }, gelu_slope),
    unary("exact_gelu", exact_gelu, -12, 12, [](B x) { return x * normal_cdf(x); }, exact_gelu_slope),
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
    {"pow", [](T a, T b) { return pow(b, a); }, [](B a, B b) { const Bounded y = exp(a * log(b)); return Three{y, y * log(b), a * exp((a - 1) * log(b))}; }},
    {"swiglu", swiglu, [](B a, B b) { return Three{a * sigmoid(a) * b, silu_slope(a) * b, a * sigmoid(a)}; }},
  };
  const std::vector<Binary> comparisons{
    {"equal", equal, [](B a, B b) { return Three{is_equal(a, b), 0, 0}; }},
    {"less", less, [](B a, B b) { return Three{is_positive(b - a), 0, 0}; }},
    {"less_equal", less_equal, [](B a, B b) { return Three{1 - is_positive(a - b), 0, 0}; }},
  };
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
  // Whole packs of elements, which a GPU reads at once.
  all.push_back(binary(binaries.back(), left({5, 16}), right({5, 16}), {5, 16}));
  // Long enough to be split among threads.
  all.push_back(binary(binaries.back(), left({37, 1001}), right({37, 1001}), {37, 1001}));

  const Operand ties{.shape = {5, 33}, .spread = Spread::whole};
  for (const Binary& f : comparisons) {
    all.push_back(binary(f, ties, {.shape = {33}, .spread = Spread::whole}, ties.shape));
    all.back().smooth = false;
  }
  all.push_back(choice_by_condition());

  for (const auto& each : {std::pair{0.0, 211}, {0.3, 211}, {0.3, 208}}) {
    const double probability = each.first;
    const Shape shape{5, each.second};
    all.push_back({fmt::format("dropout {} {}", probability, to_string(shape)),
                   {left(shape)},
                   shape,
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

// The k largest of each row, found by taking the first maximum k times.
Indices largest_of(const Bounded& x, int64_t k) {
  std::vector<double> left = x.value;
  Indices found;
  for (int64_t i = 0; i < x.rows * k; ++i) {
    const auto row = left.begin() + i / k * x.columns, top = std::max_element(row, row + x.columns);
    found.push_back(top - left.begin());
    *top = -INFINITY;
  }
  return found;
}

void add_choices(Cases& all) {
  for (const Spread spread : {Spread::even, Spread::whole}) {
    const Operand x{{2, 9, 7}, -3, 3, Kind::residual, Layout::transposed, spread};
    const std::string kind = spread == Spread::whole ? " with ties" : "";
    all.push_back({"topk" + kind,
                   {x},
                   {2, 9, 3},
                   [](const Tensors& in) { return Tensors{topk(in[0], 3).values}; },
                   [](const Given& g) { return moved(g, largest_of(g.inputs[0], 3)); },
                   Role::stored});
    all.back().smooth = spread == Spread::even;
    all.push_back(
        {"argmax and gather" + kind,
         {x},
         {2, 9, 1},
         [](const Tensors& in) { return Tensors{guardbit::gather(in[0], argmax(in[0]), 1)}; },
         [](const Given& g) { return moved(g, largest_of(g.inputs[0], 1)); },
         Role::stored});
    all.back().smooth = spread == Spread::even;
  }

  const std::vector<int32_t> ids = random_ids(300, 11);
  const Indices to = row_indices(ids, 7);
  all.push_back({"scatter_add",
                 {{{12, 7}}, {{300, 7}, 1, 2, Kind::activation, Layout::sliced}},
                 {12, 7},
                 [=](const Tensors& in) { return Tensors{scatter_add(in[0], ids, in[1])}; },
                 [=](const Given& g) {
                   const Bounded& x = g.inputs[0];
                   return Expected{{reshaped(x, 1) + scatter_sums(g.inputs[1], to, x.count())},
                                   {g.dy, gather(g.dy, to)}};
                 }});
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
  const std::vector<int32_t> few = random_ids(9, 5);
  all.push_back(movement(
      "embedding in whole packs", {{5, 24}, -1, 1, Kind::trained}, {9, 24},
      [=](T table) { return embedding(table, few); }, row_indices(few, 24), Role::residual));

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

}  // namespace

const std::vector<Case>& cases() {
  static const Cases list = [] {
    Cases all;
    for (const auto add :
         {add_elementwise, add_reductions, add_choices, add_views, add_layer_cases}) {
      add(all);
    }
    return all;
  }();
  return list;
}

}  // namespace guardbit::reference
