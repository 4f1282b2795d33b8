// GPT-NeoX, which Pythia is: attention and the MLP read the stream side by side, RoPE turns only a
// part of each head, and one projection has each head's q, k and v next to each other.

#include "models/families/family.h"

namespace guardbit {
namespace {

using namespace detail;
using enum ShardingPlan::Style;

struct NeoxVariant {
  bool is_parallel = true, attention_bias = true;
  Tensor (*activation)(const Tensor&) = exact_gelu;
};

struct NeoxAttention : Module {
  NeoxAttention(Module& parent, const ModelConfig& c, bool bias, const Init& init)
      : Module(parent, "attention"),
        fused(*this, "query_key_value", c.width, 3 * c.width, bias, init),
        output(*this, "dense", c.width, c.width, bias, init) {}

  Tensor operator()(const Tensor& x, const Sequence& sequence) const {
    const Scope scope(*this);
    const int64_t tokens = x.size(0), size = sequence.head_size;
    const int64_t turned = sequence.rotary->head_size();
    // Between [tokens, heads, n] and the [tokens, heads * n] that the ops take.
    const auto joined = [&](const Tensor& heads) { return reshape(heads, {tokens, -1}); };
    const auto split = [&](const Tensor& row, int64_t n) { return reshape(row, {tokens, -1, n}); };
    const auto rope = [&](const Tensor& heads) {
      const Tensor front = split(sequence.rope(joined(slice(heads, -1, 0, turned))), turned);
      return joined(turned == size ? front
                                   : concatenate({front, slice(heads, -1, turned, size)}, -1));
    };

    const Tensor qkv = split(fused(x), 3 * size);
    const Tensor q = rope(slice(qkv, -1, 0, size)), k = rope(slice(qkv, -1, size, 2 * size));
    return output(sequence.attend(q, k, joined(slice(qkv, -1, 2 * size, 3 * size))));
  }

  Linear fused, output;
};

struct NeoxMlp : Module {
  NeoxMlp(Module& parent, const ModelConfig& c, const NeoxVariant& v, const Init& init)
      : Module(parent, "mlp"),
        up(*this, "dense_h_to_4h", c.width, c.mlp_width, true, init),
        down(*this, "dense_4h_to_h", c.mlp_width, c.width, true, init),
        activation(v.activation) {}

  Tensor operator()(const Tensor& x) const {
    const Scope scope(*this);
    return down(activation(up(x)));
  }

  Linear up, down;
  Tensor (*activation)(const Tensor&);
};

struct NeoxBlock : Block {
  NeoxBlock(Module& stack, const std::string& name, const ModelConfig& c, const Init& init,
            const NeoxVariant& v)
      : Block(stack, name),
        attention_norm(*this, "input_layernorm", Norm::Kind::layer, c.width, c.norm_eps),
        attention(*this, c, v.attention_bias, init),
        mlp_norm(*this, "post_attention_layernorm", Norm::Kind::layer, c.width, c.norm_eps),
        mlp(*this, c, v, init),
        is_parallel(v.is_parallel) {
    saved = {(is_parallel ? 1 : 2) * c.width, {{&attention, 4 * c.width}, {&mlp, c.mlp_width}}};
  }

  Tensor operator()(const Tensor& x, const Sequence& sequence) const override {
    const Scope scope(*this);
    const Tensor h = add_residual(x, attention(attention_norm(x), sequence));
    return add_residual(h, mlp(mlp_norm(is_parallel ? x : h)));
  }

  Norm attention_norm;
  NeoxAttention attention;
  Norm mlp_norm;
  NeoxMlp mlp;
  bool is_parallel;
};

void read_partial_rope(const JsonObject& file, ModelConfig& c) {
  const JsonObject rope = rope_keys(file);
  const bool is_new = rope.find("partial_rotary_factor") != nullptr;
  const JsonObject& place = is_new ? rope : file;
  const char* key = is_new ? "partial_rotary_factor" : "rotary_pct";
  const auto turned = int64_t(double(c.head_size) * place.number(key, 0, 1, 0.25));
  if (turned == 0 || turned % 2 != 0) {
    place.reject(
        key,
        fmt::format("RoPE would turn {} elements of each head, and needs an even number from 2 up.",
                    turned));
  }
  read_rope(file, c, turned, file.number("rotary_emb_base", 1, 1e30, 1e4));
}

void read_neox(const JsonObject& file, ModelConfig& c) {
  c.width = file.integer("hidden_size", 1, max_width);
  c.mlp_width = file.integer("intermediate_size", 1, max_mlp_width);
  c.layers = file.integer("num_hidden_layers", 1, max_layers);
  c.heads = c.kv_heads = file.integer("num_attention_heads", 1, max_heads);
  c.head_size = c.width / c.heads;
  if (c.width % c.heads != 0) {
    file.reject("num_attention_heads", fmt::format("It must divide the width {}.", c.width));
  }
  if (file.integer("head_dim", 1, max_width, c.head_size) != c.head_size) {
    file.reject("head_dim", "In this family it is the width over the number of heads.");
  }
  c.positions = file.integer("max_position_embeddings", 1, max_positions, 2048);
  c.norm_eps = file.number("layer_norm_eps", 0, 1, 1e-5);
  c.tied = file.flag("tie_word_embeddings", false);
  read_partial_rope(file, c);

  NeoxVariant variant{file.flag("use_parallel_residual", true), file.flag("attention_bias", true)};
  if (const std::string activation = file.text("hidden_act", "gelu"); is_tanh_gelu(activation)) {
    variant.activation = gelu;
  } else if (activation != "gelu") {
    file.reject("hidden_act",
                "The supported activations of this family are \"gelu\" and \"gelu_new\".");
  }
  c.make_block = [variant](auto&... common) {
    return std::make_unique<NeoxBlock>(common..., variant);
  };
}

}  // namespace

extern const Family gpt_neox{.model_type = "gpt_neox",
                             .with_head = "GPTNeoXForCausalLM",
                             .without_head = "GPTNeoXModel",
                             .read = read_neox,
                             .body = "gpt_neox",
                             .embedding = "embed_in",
                             .blocks = "layers",
                             .final_norm = "final_layer_norm",
                             .norm = Norm::Kind::layer,
                             .tensor_parallel = {{"query_key_value", outputs},
                                                 {"dense", inputs},
                                                 {"dense_h_to_4h", outputs},
                                                 {"dense_4h_to_h", inputs}},
                             .lora_targets = {"query_key_value"},
                             .stored_head = "embed_out.weight"};

}  // namespace guardbit
