// GPT-2: a table of positions, layer norms, biases, and one projection for q, k and v.

#include "models/families/family.h"

namespace guardbit {
namespace {

using namespace detail;
using enum ShardingPlan::Style;

// GPT-2 shrinks the layers that feed the residual stream, so that it does not grow with depth.
Init shrunk(const Init& init, const ModelConfig& c) {
  return {init.seed, init.deviation / std::sqrt(2.0 * double(c.layers))};
}

struct Gpt2Attention : Module {
  Gpt2Attention(Module& parent, const ModelConfig& c, const Init& init)
      : Module(parent, "attn"),
        fused(*this, "c_attn", c.width, 3 * c.width, true, init),
        output(*this, "c_proj", c.width, c.width, true, shrunk(init, c)) {}

  Tensor operator()(const Tensor& x, const Sequence& sequence) const {
    const Scope scope(*this);
    const Tensor qkv = fused(x);
    const int64_t n = qkv.size(-1) / 3;
    const Tensor q = slice(qkv, -1, 0, n), k = slice(qkv, -1, n, 2 * n);
    return output(sequence.attend(q, k, slice(qkv, -1, 2 * n, 3 * n)));
  }

  Linear fused, output;
};

struct Gpt2Mlp : Module {
  Gpt2Mlp(Module& parent, const ModelConfig& c, const Init& init)
      : Module(parent, "mlp"),
        up(*this, "c_fc", c.width, c.mlp_width, true, init),
        down(*this, "c_proj", c.mlp_width, c.width, true, shrunk(init, c)) {}

  Tensor operator()(const Tensor& x) const {
    const Scope scope(*this);
    return down(gelu(up(x)));
  }

  Linear up, down;
};

struct Gpt2Block : Block {
  Gpt2Block(Module& stack, const std::string& name, const ModelConfig& c, const Init& init)
      : Block(stack, name),
        attention_norm(*this, "ln_1", Norm::Kind::layer, c.width, c.norm_eps),
        attention(*this, c, init),
        mlp_norm(*this, "ln_2", Norm::Kind::layer, c.width, c.norm_eps),
        mlp(*this, c, init) {
    saved = {2 * c.width, {{&attention, 4 * c.width}, {&mlp, c.mlp_width}}};
  }

  Tensor operator()(const Tensor& x, const Sequence& sequence) const override {
    const Scope scope(*this);
    const Tensor h = add_residual(x, attention(attention_norm(x), sequence));
    return add_residual(h, mlp(mlp_norm(h)));
  }

  Norm attention_norm;
  Gpt2Attention attention;
  Norm mlp_norm;
  Gpt2Mlp mlp;
};

void read_gpt2(const JsonObject& file, ModelConfig& c) {
  const auto key = [&](const char* own, const char* common) {
    return file.find(common) != nullptr ? common : own;
  };
  c.width = file.integer(key("n_embd", "hidden_size"), 1, max_width);
  c.mlp_width = file.integer("n_inner", 1, max_mlp_width, 4 * c.width);
  c.layers = file.integer(key("n_layer", "num_hidden_layers"), 1, max_layers);
  const char* heads = key("n_head", "num_attention_heads");
  c.heads = c.kv_heads = file.integer(heads, 1, max_heads);
  if (c.width % c.heads != 0) {
    file.reject(heads, fmt::format("It must divide the width {}.", c.width));
  }
  c.head_size = c.width / c.heads;
  c.positions = file.integer(key("n_positions", "max_position_embeddings"), 1, max_positions, 1024);
  c.norm_eps = file.number("layer_norm_epsilon", 0, 1, 1e-5);
  c.tied = file.flag("tie_word_embeddings", true);

  if (!is_tanh_gelu(file.text("activation_function", "gelu_new"))) {
    file.reject("activation_function", "The supported activation of GPT-2 is \"gelu_new\".");
  }
  for (const auto& [name, usual] : {std::pair{"scale_attn_weights", true},
                                    {"scale_attn_by_inverse_layer_idx", false},
                                    {"add_cross_attention", false}}) {
    if (file.flag(name, usual) != usual) {
      file.reject(name, fmt::format("Use a GPT-2 in which it is {}.", usual));
    }
  }
  c.make_block = [](auto&... common) { return std::make_unique<Gpt2Block>(common...); };
}

}  // namespace

extern const Family gpt2{
    .model_type = "gpt2",
    .with_head = "GPT2LMHeadModel",
    .without_head = "GPT2Model",
    .read = read_gpt2,
    .body = "transformer",
    .embedding = "wte",
    .positions = "wpe",
    .blocks = "h",
    .final_norm = "ln_f",
    .norm = Norm::Kind::layer,
    .tensor_parallel = {{"c_attn", outputs, 3}, {"c_fc", outputs}, {"c_proj", inputs}},
    .lora_targets = {"c_attn"},
    .stores_transposed = true};

}  // namespace guardbit
