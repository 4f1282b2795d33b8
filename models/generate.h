#pragma once

#include <functional>
#include <limits>
#include <span>
#include <vector>

#include "models/transformer.h"

namespace guardbit {

struct Sampling {
  int64_t max_tokens = 64;
  /// 0 takes the likeliest token, and the lowest id of equals.
  double temperature = 0;
  Seed seed;
  /// Tokens that end the text.
  std::vector<int32_t> stop;
  /// Only ids below this are chosen: a model may have more rows than its tokenizer has tokens.
  int32_t tokenizer_size = std::numeric_limits<int32_t>::max();
};

struct Generation {
  enum class End { max_tokens, stop_token, position_limit };

  /// The new tokens, with the stop token if one came.
  std::vector<int32_t> ids;
  /// Each one's log-probability under the model itself, whatever the temperature.
  std::vector<double> logprobs;
  End end = End::max_tokens;
};

/// Continues a prompt of at least one token, with a key-value cache. Call it inside a `Context`.
/// `on_token` sees each token but a stop token as it comes. Non-finite logits throw `Diverged`.
Generation generate(const Transformer& model, std::span<const int32_t> prompt,
                    const Sampling& sampling, const std::function<void(int32_t)>& on_token = {});

}  // namespace guardbit
