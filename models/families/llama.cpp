// Llama, which SmolLM2 is too, and the two Qwens, which differ from it in biases and norms.

#include "models/families/family.h"

namespace guardbit {
namespace {

using namespace detail;

struct LlamaVariant {
  bool qkv_bias = false, output_bias = false, mlp_bias = false;
  // Whether each head's query and key are normalised.
  bool head_norms = false;
};

struct LlamaAttention : Module {
  LlamaAttention(Module& parent, const ModelConfig& c, const LlamaVariant& v, const Init& init)
      : Module(parent, "self_attn"),
        query(*this, "q_proj", c.width, c.heads * c.head_size, v.qkv_bias, init),
        key(*this, "k_proj", c.width, c.kv_heads * c.head_size, v.qkv_bias, init),
        value(*this, "v_proj", c.width, c.kv_heads * c.head_size, v.qkv_bias, init),
        output(*this, "o_proj", c.heads * c.head_size, c.width, v.output_bias, init) {
    if (!v.head_norms) return;
    query_norm.emplace(*this, "q_norm", Norm::Kind::rms, c.head_size, c.norm_eps);
    key_norm.emplace(*this, "k_norm", Norm::Kind::rms, c.head_size, c.norm_eps);
  }

  // Each op has a statement of its own. C++ may evaluate a call's arguments in any order, and the
  // order of the ops on the tape decides the low bits of the gradients.
  Tensor operator()(const Tensor& x, const Sequence& sequence) const {
    const Scope scope(*this);
    Tensor q = query(x), k = key(x);
    const Tensor v = value(x);
    if (query_norm) q = (*query_norm)(q);
    if (key_norm) k = (*key_norm)(k);
    q = sequence.rope(q);
    k = sequence.rope(k);
    return output(sequence.attend(q, k, v));
  }

  Linear query, key, value, output;
  std::optional<Norm> query_norm, key_norm;
};

struct LlamaMlp : Module {
  LlamaMlp(Module& parent, const ModelConfig& c, bool bias, const Init& init)
      : Module(parent, "mlp"),
        gate(*this, "gate_proj", c.width, c.mlp_width, bias, init),
        up(*this, "up_proj", c.width, c.mlp_width, bias, init),
        down(*this, "down_proj", c.mlp_width, c.width, bias, init) {}

  Tensor operator()(const Tensor& x) const {
    const Scope scope(*this);
    const Tensor gates = gate(x);
    return down(swiglu(gates, up(x)));
  }

  Linear gate, up, down;
};

struct LlamaBlock : Block {
  LlamaBlock(Module& stack, const std::string& name, const ModelConfig& c, const Init& init,
             const LlamaVariant& v)
      : Block(stack, name),
        attention_norm(*this, "input_layernorm", Norm::Kind::rms, c.width, c.norm_eps),
        attention(*this, c, v, init),
        mlp_norm(*this, "post_attention_layernorm", Norm::Kind::rms, c.width, c.norm_eps),
        mlp(*this, c, v.mlp_bias, init) {
    // Queries, keys, values and attention's result; and with norms, q and k before them too.
    const int64_t heads = (c.heads + c.kv_heads) * (v.head_norms ? 3 : 2);
    saved = {2 * c.width, {{&attention, heads * c.head_size}, {&mlp, 2 * c.mlp_width}}};
  }

  Tensor operator()(const Tensor& x, const Sequence& sequence) const override {
    const Scope scope(*this);
    const Tensor h = add_residual(x, attention(attention_norm(x), sequence));
    return add_residual(h, mlp(mlp_norm(h)));
  }

  Norm attention_norm;
  LlamaAttention attention;
  Norm mlp_norm;
  LlamaMlp mlp;
};

void read_heads(const JsonObject& file, ModelConfig& c, std::optional<int64_t> usual_size) {
  c.heads = file.integer("num_attention_heads", 1, max_heads);
  c.kv_heads = file.integer("num_key_value_heads", 1, max_heads, c.heads);
  if (c.heads % c.kv_heads != 0) {
    file.reject("num_key_value_heads",
                fmt::format("It must divide the {} attention heads.", c.heads));
  }
  c.head_size = file.integer("head_dim", 2, max_head_size, usual_size.value_or(c.width / c.heads));
  if (file.find("head_dim") == nullptr && !usual_size && c.width % (2 * c.heads) != 0) {
    file.reject("num_attention_heads",
                fmt::format("It must cut the width {} into heads of an even size.", c.width));
  }
  if (c.head_size % 2 != 0) file.reject("head_dim", "RoPE needs an even size.");

  for (const JsonObject& place : {file, rope_keys(file)}) {
    if (place.number("partial_rotary_factor", 0, 1, 1) != 1) {
      place.reject("partial_rotary_factor", "Use a model whose RoPE turns the whole head.");
    }
  }
  read_rope(file, c, c.head_size, file.number("rope_theta", 1, 1e30, 1e4));
}

void read_sizes(const JsonObject& file, ModelConfig& c, const LlamaVariant& variant,
                int64_t usual_positions) {
  c.width = file.integer("hidden_size", 1, max_width);
  c.mlp_width = file.integer("intermediate_size", 1, max_mlp_width);
  c.layers = file.integer("num_hidden_layers", 1, max_layers);
  c.positions = file.integer("max_position_embeddings", 1, max_positions, usual_positions);
  c.norm_eps = file.number("rms_norm_eps", 0, 1, 1e-6);
  c.tied = file.flag("tie_word_embeddings", false);
  read_heads(file, c, variant.head_norms ? std::optional(128) : std::nullopt);

  const std::string activation = file.text("hidden_act", "silu");
  if (activation != "silu" && activation != "swish") {
    file.reject("hidden_act", "The supported activation of this family is \"silu\".");
  }
  // PyTorch counts a negative row from the end.
  const int64_t padding = file.integer("pad_token_id", -c.vocabulary, max_positions, c.vocabulary);
  if (padding < c.vocabulary) c.padding = int32_t((padding + c.vocabulary) % c.vocabulary);
  c.make_block = [variant](auto&... common) {
    return std::make_unique<LlamaBlock>(common..., variant);
  };
}

void read_llama(const JsonObject& file, ModelConfig& c) {
  const bool bias = file.flag("attention_bias", false);
  read_sizes(file, c, {bias, bias, file.flag("mlp_bias", false)}, 2048);
}

void read_qwen(const JsonObject& file, ModelConfig& c, const LlamaVariant& variant) {
  read_sizes(file, c, variant, 32768);
  // The window starts at layer `max_window_layers`, which is often past the last.
  if (file.texts("layer_types").empty() && file.flag("use_sliding_window", false) &&
      !file.is_null("sliding_window") &&
      file.integer("max_window_layers", 0, max_positions, 28) < c.layers) {
    file.reject("use_sliding_window", no_windows);
  }
}

void read_qwen2(const JsonObject& file, ModelConfig& c) { read_qwen(file, c, {.qkv_bias = true}); }

void read_qwen3(const JsonObject& file, ModelConfig& c) {
  const bool bias = file.flag("attention_bias", false);
  read_qwen(file, c, {.qkv_bias = bias, .output_bias = bias, .head_norms = true});
}

Family like_llama(Family family) {
  using enum ShardingPlan::Style;
  family.body = "model";
  family.embedding = "embed_tokens";
  family.blocks = "layers";
  family.final_norm = "norm";
  family.tensor_parallel = {{"q_proj", outputs},  {"k_proj", outputs},  {"v_proj", outputs},
                            {"o_proj", inputs},   {"up_proj", outputs}, {"gate_proj", outputs},
                            {"down_proj", inputs}};
  family.lora_targets = {"q_proj", "v_proj"};
  family.reads_window = family.read != read_llama;
  return family;
}

}  // namespace

extern const Family llama = like_llama({"llama", "LlamaForCausalLM", "LlamaModel", read_llama});
extern const Family qwen2 = like_llama({"qwen2", "Qwen2ForCausalLM", "Qwen2Model", read_qwen2});
extern const Family qwen3 = like_llama({"qwen3", "Qwen3ForCausalLM", "Qwen3Model", read_qwen3});

}  // namespace guardbit
