#pragma once

#include <functional>
#include <limits>
#include <span>
#include <vector>

#include "models/transformer.h"

namespace guardbit {

struct Sampling {
  int64_t max_tokens = 128;
  /// 0 takes the likeliest token, and the lowest id of equals.
  double temperature = 0;
  /// A draw is among the `top_k` likeliest tokens, or all if that is not positive, and then among
  /// the fewest of those that have the share `top_p` of their probability.
  int64_t top_k = 0;
  double top_p = 1;
  /// Divides the positive logit of a token that the text already has, and multiplies a negative
  /// one.
  double repetition_penalty = 1;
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
  /// Each one's log-probability under the model itself, however it was chosen: minus the loss
  /// that training gives that token.
  std::vector<double> logprobs;
  End end = End::max_tokens;
  /// The memory of the key-value cache at the end.
  int64_t cache_bytes = 0;
  /// Until the first new token was chosen, and from there to the last.
  double prompt_seconds = 0, decoding_seconds = 0;
};

/// Continues a prompt of at least one token, with a key-value cache. Call it inside a `Context`.
/// `on_token` sees each token but a stop token as it comes. Non-finite logits throw `Diverged`.
Generation generate(const Transformer& model, std::span<const int32_t> prompt,
                    const Sampling& sampling, const std::function<void(int32_t)>& on_token = {});

}  // namespace guardbit
