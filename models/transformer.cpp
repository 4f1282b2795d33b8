#include "models/transformer.h"

#include <algorithm>

#include "engine/error.h"

namespace guardbit {
namespace {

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

KvCache::Entry KvCache::extend(int64_t layer, const Rows& rows, const Entry& fresh) {
  layers_.resize(std::max(layers_.size(), size_t(layer + 1)));
  auto& [room, tokens] = layers_[layer];
  const int64_t past = rows.past();
  if (past > tokens) refuse("KvCache: the row has {} past tokens, but {} are here.", past, tokens);
  tokens = past + rows.tokens();
  const auto extended = [&](Tensor& held, const Tensor& more) {
    const int64_t rows_per_token = more.size(0) / rows.tokens();
    held = append(held, past * rows_per_token, more);
    return held.sliced(0, 0, past * rows_per_token + more.size(0));
  };
  return {extended(room.keys, fresh.keys), extended(room.values, fresh.values)};
}

int64_t KvCache::bytes() const {
  int64_t total = 0;
  for (const Layer& layer : layers_) total += layer.room.keys.bytes() + layer.room.values.bytes();
  return total;
}

// Evaluation has no cache, and rounds as one would.
Tensor Sequence::attend(const Tensor& q, const Tensor& k, const Tensor& v) const {
  KvCache::Entry seen{to_cache(k, &Formats::cached_key, head_size, rows.past()),
                      to_cache(v, &Formats::cached_value, head_size, rows.past())};
  if (cache != nullptr) seen = cache->extend(layer, rows, seen);
  const int64_t tokens = rows.past() + rows.tokens();
  return causal_attention(q, from_cache(seen.keys, tokens), from_cache(seen.values, tokens), rows,
                          head_size);
}

// Modules are made in the order of forward, which is also the order of a checkpoint's tensors.
Transformer::Transformer(ModelConfig config, Seed seed)
    : config_(std::move(config)), body_(*this, config_.family->body) {
  const ModelConfig& c = config_;
  const Family& family = *c.family;
  const Init init{seed, c.init_deviation};
  tokens_.emplace(body_, family.embedding, c.vocabulary, c.width, init, c.padding);
  if (c.position_limit()) {
    positions_.emplace(body_, family.positions, c.positions, c.width, init);
  } else {
    rotary_.emplace(c.rope_frequencies);
  }
  stack_.emplace(body_, family.blocks);
  for (int64_t layer = 0; layer < c.layers; ++layer) {
    blocks_.push_back(c.make_block(*stack_, std::to_string(layer), c, init));
  }
  final_norm_.emplace(body_, family.final_norm, family.norm, c.width, c.norm_eps);
  c.tied ? head_.emplace(*this, "lm_head", tokens_->weight)
         : head_.emplace(*this, "lm_head", c.width, c.vocabulary, false, init, Reach::named);
}

bool Transformer::is_stored_transposed(const Parameter& parameter) const {
  if (!config_.family->stores_transposed || parameter.shape.size() != 2) return false;
  return parameter.name.starts_with(stack_->path() + ".") &&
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
  Tensor x = (*tokens_)(ids);
  if (positions_) {
    const Tensor places = (*positions_)(rows.positions());
    x = add_residual(x, places);
  }
  for (int64_t layer = 0; layer < config_.layers; ++layer) {
    x = (*blocks_[layer])(x, {rows, rotary_, config_.head_size, cache, layer});
  }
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
  return head_->loss((*final_norm_)(x), counted, weight);
}

Tensor Transformer::hidden(std::span<const int32_t> ids, const Rows& rows, KvCache* cache) const {
  const Scope scope(*this);
  return (*final_norm_)(stream(ids, rows, cache));
}

Tensor Transformer::logits(const Tensor& hidden) const {
  const Scope scope(*this);
  return (*head_)(hidden, Role::logits);
}

Tensor Transformer::losses(const Tensor& logits, std::span<const int32_t> targets) const {
  const Scope scope(*this), of_head(*head_);
  return cross_entropy(logits, targets).per_token;
}

ShardingPlan sharding_plan(Transformer& model) {
  const ModelConfig& c = model.config();
  ShardingPlan plan{.rules = c.family->tensor_parallel,
                    .divided = {{c.kv_heads == c.heads ? "heads" : "key-value heads", c.kv_heads},
                                {"MLP features", c.mlp_width}}};
  // A tied table belongs to no stage, so that it has one owner and one gradient. Untied tables are
  // not read in backward, since the head's gradients are found along with the loss.
  const bool tied = model.head().is_tied();
  if (!tied) plan.stages.push_back({&model.embedding(), false});
  for (Module* block : model.blocks()) plan.stages.push_back({block});
  if (!tied) plan.stages.push_back({&model.head(), false});
  return plan;
}

}  // namespace guardbit
