#include <fmt/format.h>

#include <numeric>

#include "ops/linear.h"
#include "ops/ops.h"
#include "ops/reference/case_parts.h"
#include "ops/transformer.h"

namespace guardbit::reference {
namespace {

const Operand absent{.kind = Kind::absent};

// Between them, the last two tell each operand of each pass from the others.
Names narrow_operands() {
  return {"tf32", "fp32,matmul=bf16",
          "fp32,matmul.forward.input=bf16,matmul.dgrad.weight=fp16,matmul.wgrad.grad=fp16",
          "fp16-mixed,matmul.forward.weight=bf16,matmul.dgrad.grad=bf16,matmul.wgrad.input=bf16"};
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
  double scale = 1.7;

  Lora lora() const { return {scale, dropout}; }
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
  all.push_back(linear_case({16, 64, 32, frozen}));
  // With such scales, a GPU joins the adapter's product to the base's.
  for (const double scale : {0.5, 2.0, 3.0}) {
    Case joined = linear_case({72, 24, 40, frozen, true, scale == 2 ? 8 : 3, 0, plain, scale});
    joined.name += fmt::format(" scale {}", scale);
    all.push_back(joined);
  }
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
  all.push_back({.name = "as_loss",
                 .operands = {{{3, 5}, 1, 2}},
                 .run =
                     [](const Tensors& x) {
                       const Loss loss = as_loss(x[0], 0.25);
                       return Tensors{loss.total, loss.per_token};
                     },
                 .expect =
                     [](const Given& g) {
                       const Bounded terms = reshaped(g.inputs[0], 1);
                       return Expected{{0.25 * column_sums(terms), terms},
                                       {0.25 * g.dy + 0 * terms}};
                     },
                 .output = Role::wide});
  all.push_back(cross_entropy_case(9, 37, 5, Layout::sliced));
  all.push_back(cross_entropy_case(3, 4133, 12, Layout::plain));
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

Case masked_attention_case(bool is_causal) {
  constexpr int64_t queries = 5, keys = 9;
  std::vector<double> mask(queries * keys);
  for (int64_t i = 0; i < queries * keys; ++i)
    mask[i] = i % keys > i / keys + keys - queries ? -INFINITY : 0;
  const auto run = [=](const Tensors& x) {
    const Tensor hidden =
        is_causal ? Tensor::from(mask, {queries, keys}, fp32, x[0].device()) : Tensor();
    return Tensors{guardbit::attention(x[0], x[1], x[2], hidden)};
  };
  return {is_causal ? "attention with a mask" : "attention",
          {{{1, queries, 8}, -2, 2}, {{1, keys, 8}, -2, 2}, {{1, keys, 6}}},
          {1, queries, 6},
          run,
          [=](const Given& g) { return attention(g, is_causal); }};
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
  for (const bool is_causal : {false, true})
    all.push_back(also_under(narrow_scores, masked_attention_case(is_causal)));
  all.push_back(attention_case({{2}, 1, 1, 2, 4200}));
  all.push_back(attention_case({{49, 1, 131}, 2, 1, 4}));
  all.push_back(attention_case({{48, 64, 97}, 1, 1, 32}));
  all.push_back(attention_case({{129, 65}, 2, 1, 64}));
  all.push_back(attention_case({{3, 70}, 2, 1, 128}));
}

}  // namespace

void add_layer_cases(Cases& all) {
  for (const auto add : {add_products, add_losses, add_norms, add_attention}) add(all);
}

}  // namespace guardbit::reference
