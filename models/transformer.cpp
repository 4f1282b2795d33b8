#include "models/transformer.h"

#include <algorithm>
#include <deque>

#include "engine/context.h"
#include "engine/error.h"
#include "ops/ops.h"

namespace guardbit {
namespace {

// What Hugging Face calls the parts that all families have.
struct Names {
  std::string_view body, embedding, blocks, final_norm;
  std::string_view attention_norm, attention, output, mlp_norm, up, down;
};

constexpr Names llama_names{"model",           "embed_tokens", "layers", "norm",
                            "input_layernorm", "self_attn",    "o_proj", "post_attention_layernorm",
                            "up_proj",         "down_proj"};
constexpr Names gpt2_names{"transformer", "wte",    "h",    "ln_f", "ln_1",
                           "attn",        "c_proj", "ln_2", "c_fc", "c_proj"};

// What the parts are built from.
struct Blueprint : ModelConfig {
  Blueprint(const ModelConfig& config, Seed seed)
      : ModelConfig(config),
        gpt2(family == Family::gpt2),
        names(gpt2 ? gpt2_names : llama_names),
        init{seed, init_deviation},
        // GPT-2 shrinks what feeds the residual stream, so that the sum does not grow with depth.
        residual_init{seed, init_deviation / (gpt2 ? std::sqrt(2.0 * double(layers)) : 1)} {
    if (!gpt2) rotary.emplace(rope_frequencies);
  }

  Norm norm(Module& parent, std::string_view name) const {
    return {parent, name, gpt2 ? Norm::Kind::layer : Norm::Kind::rms, width, norm_eps};
  }

  bool gpt2;
  Names names;
  Init init, residual_init;
  std::optional<Rotary> rotary;
};

// A part that only some families have.
template <class Part, class... Args>
std::optional<Part> only_if(bool present, Args&&... args) {
  if (!present) return std::nullopt;
  return std::optional<Part>(std::in_place, std::forward<Args>(args)...);
}

class Attention : public Module {
 public:
  Attention(Module& parent, const Blueprint& b, int64_t layer)
      : Module(parent, b.names.attention),
        layer_(layer),
        head_size_(b.head_size),
        rotary_(b.rotary),
        fused_(only_if<Linear>(b.gpt2, *this, "c_attn", b.width, 3 * b.width, true, b.init)),
        query_(projection(b, "q_proj", b.heads)),
        key_(projection(b, "k_proj", b.kv_heads)),
        value_(projection(b, "v_proj", b.kv_heads)),
        output_(*this, b.names.output, b.heads * b.head_size, b.width, b.output_bias,
                b.residual_init),
        query_norm_(head_norm(b, "q_norm")),
        key_norm_(head_norm(b, "k_norm")) {}

  Tensor operator()(const Tensor& x, const Rows& rows, KvCache* cache) const {
    const Scope scope(*this);
    auto [q, k, v] = project(x);
    if (query_norm_) {
      q = (*query_norm_)(q);
      k = (*key_norm_)(k);
    }
    if (rotary_) {
      q = rope(q, *rotary_, rows);
      k = rope(k, *rotary_, rows);
    }
    KvCache::Entry seen{k, v};
    if (cache != nullptr) seen = cache->extend(layer_, rows.past(), seen);
    // Split by head size, not head count: a projection may hold only some of the heads.
    return output_(causal_attention(q, seen.keys, seen.values, rows, head_size_));
  }

 private:
  std::optional<Linear> projection(const Blueprint& b, std::string_view name, int64_t heads) {
    return only_if<Linear>(!b.gpt2, *this, name, b.width, heads * b.head_size, b.qkv_bias, b.init);
  }

  std::optional<Norm> head_norm(const Blueprint& b, std::string_view name) {
    return only_if<Norm>(b.family == Family::qwen3, *this, name, Norm::Kind::rms, b.head_size,
                         b.norm_eps);
  }

  std::array<Tensor, 3> project(const Tensor& x) const {
    if (!fused_) return {(*query_)(x), (*key_)(x), (*value_)(x)};
    const Tensor qkv = (*fused_)(x);
    const int64_t n = qkv.size(-1) / 3;
    return {slice(qkv, -1, 0, n), slice(qkv, -1, n, 2 * n), slice(qkv, -1, 2 * n, 3 * n)};
  }

  int64_t layer_, head_size_;
  std::optional<Rotary> rotary_;
  std::optional<Linear> fused_, query_, key_, value_;
  Linear output_;
  std::optional<Norm> query_norm_, key_norm_;
};

class Mlp : public Module {
 public:
  Mlp(Module& parent, const Blueprint& b)
      : Module(parent, "mlp"),
        gate_(
            only_if<Linear>(!b.gpt2, *this, "gate_proj", b.width, b.mlp_width, b.mlp_bias, b.init)),
        up_(*this, b.names.up, b.width, b.mlp_width, b.mlp_bias, b.init),
        down_(*this, b.names.down, b.mlp_width, b.width, b.mlp_bias, b.residual_init) {}

  Tensor operator()(const Tensor& x) const {
    const Scope scope(*this);
    if (!gate_) return down_(gelu(up_(x)));
    // Named, because the order of arguments is the compiler's and the tape's order sets the bits.
    const Tensor gate = (*gate_)(x);
    return down_(swiglu(gate, up_(x)));
  }

 private:
  std::optional<Linear> gate_;
  Linear up_, down_;
};

class Block : public Module {
 public:
  Block(Module& parent, const Blueprint& b, int64_t layer)
      : Module(parent, std::to_string(layer)),
        attention_norm_(b.norm(*this, b.names.attention_norm)),
        attention_(*this, b, layer),
        mlp_norm_(b.norm(*this, b.names.mlp_norm)),
        mlp_(*this, b) {}

  // x: [tokens, width], the rows of a micro-batch end to end
  Tensor operator()(const Tensor& x, const Rows& rows, KvCache* cache) const {
    const Scope scope(*this);
    const Tensor h = add_residual(x, attention_(attention_norm_(x), rows, cache));
    return add_residual(h, mlp_(mlp_norm_(h)));
  }

 private:
  Norm attention_norm_;
  Attention attention_;
  Norm mlp_norm_;
  Mlp mlp_;
};

// Returns `room`, or a larger copy of it, with `fresh` after its first `past` rows.
Tensor append(Tensor room, int64_t past, const Tensor& fresh) {
  const int64_t end = past + fresh.size(0);
  if (past == 0 || end > room.size(0)) {
    const Tensor larger =
        Tensor::empty({std::max(end, 2 * past), fresh.size(1)}, fresh.format(), fresh.device());
    if (past > 0) larger.sliced(0, 0, past).assign(room.sliced(0, 0, past));
    room = larger;
  }
  room.sliced(0, past, end).assign(fresh);
  return room;
}

}  // namespace

KvCache::Entry KvCache::extend(int64_t layer, int64_t past, const Entry& fresh) {
  layers_.resize(std::max(layers_.size(), size_t(layer + 1)));
  auto& [room, tokens] = layers_[layer];
  if (past > tokens) refuse("KvCache: the row has {} past tokens, but {} are here.", past, tokens);
  room = {append(room.keys, past, fresh.keys), append(room.values, past, fresh.values)};
  tokens = past + fresh.keys.size(0);
  return {room.keys.sliced(0, 0, tokens), room.values.sliced(0, 0, tokens)};
}

struct Transformer::Parts {
  Parts(Module& root, const Blueprint& b)
      : body(root, b.names.body),
        tokens(body, b.names.embedding, b.vocabulary, b.width, b.init, b.padding),
        positions(only_if<Embedding>(b.gpt2, body, "wpe", b.positions, b.width, b.init)),
        stack(body, b.names.blocks),
        final_norm(b.norm(body, b.names.final_norm)),
        head(b.tied ? Linear(root, "lm_head", tokens.weight)
                    : Linear(root, "lm_head", b.width, b.vocabulary, false, b.init, Reach::named)) {
    for (int64_t layer = 0; layer < b.layers; ++layer) blocks.emplace_back(stack, b, layer);
  }

  Module body;
  Embedding tokens;
  std::optional<Embedding> positions;
  Module stack;
  std::deque<Block> blocks;
  Norm final_norm;
  Linear head;
};

Transformer::Transformer(ModelConfig config, Seed seed)
    : config_(std::move(config)),
      parts_(std::make_unique<Parts>(*this, Blueprint(config_, seed))) {}

Transformer::~Transformer() = default;

std::vector<Module*> Transformer::blocks() { return parts_->stack.children(); }
Embedding& Transformer::embedding() { return parts_->tokens; }
Linear& Transformer::head() { return parts_->head; }
Device& Transformer::device() const { return parts_->tokens.weight->value.device(); }

bool Transformer::is_stored_transposed(const Parameter& parameter) const {
  if (config_.family != Family::gpt2 || parameter.shape.size() != 2) return false;
  return parameter.name.starts_with(parts_->stack.path() + ".") &&
         parameter.name.find(".lora_") == std::string::npos;
}

Tensor Transformer::stream(std::span<const int32_t> ids, const Rows& rows, KvCache* cache) const {
  if (int64_t(ids.size()) != rows.tokens()) {
    refuse("Transformer: there are {} ids for rows of {} tokens.", ids.size(), rows.tokens());
  }
  if (cache != nullptr ? rows.offsets().size() != 2 : rows.past() != 0) {
    refuse("Transformer: past tokens need a key-value cache, and a cache takes one row.");
  }
  if (const auto limit = config_.position_limit(); limit && rows.longest() > *limit) {
    refuse("a row has {} tokens, but this model has only {} positions. Use a shorter one.",
           rows.longest(), *limit);
  }
  Tensor x = parts_->tokens(ids);
  if (parts_->positions) {
    const Tensor places = (*parts_->positions)(rows.positions());
    x = add_residual(x, places);
  }
  for (const Block& block : parts_->blocks) x = block(x, rows, cache);
  return x;
}

Loss Transformer::loss(std::span<const int32_t> ids, std::span<const int32_t> targets,
                       const Rows& rows, double weight) const {
  std::vector<int32_t> places, counted;
  for (size_t i = 0; i < targets.size(); ++i) {
    if (targets[i] < 0) continue;
    places.push_back(int32_t(i));
    counted.push_back(targets[i]);
  }
  if (targets.size() != ids.size() || counted.empty()) {
    refuse(
        "Transformer: {} ids have {} targets, of which {} count. Give each id a target, and "
        "count at least one.",
        ids.size(), targets.size(), counted.size());
  }
  const Scope scope(*this);
  Tensor x = stream(ids, rows, nullptr);
  // The head is the largest product, and a prompt's tokens do not need it.
  if (counted.size() < targets.size()) x = take_rows(x, places);
  return parts_->head.loss(parts_->final_norm(x), counted, weight);
}

Tensor Transformer::hidden(std::span<const int32_t> ids, const Rows& rows, KvCache* cache) const {
  const Scope scope(*this);
  return parts_->final_norm(stream(ids, rows, cache));
}

Tensor Transformer::logits(const Tensor& hidden) const {
  const Scope scope(*this);
  return parts_->head(hidden, Role::logits);
}

}  // namespace guardbit
