#include "models/generate.h"

#include <algorithm>
#include <numeric>

#include "engine/context.h"
#include "engine/error.h"
#include "ops/ops.h"

namespace guardbit {
namespace {

struct Choice {
  int32_t id;
  double logprob;
};

// `logits` is [1, vocabulary], and `chance` is in [0, 1).
Choice choose(const Tensor& logits, const Sampling& sampling, double chance) {
  // Choosing is no part of the model, so it is done in fp64 whatever the recipe.
  const detail::Bare bare;
  const Tensor all = log_softmax(logits.to(cpu()).to(fp64));
  const Tensor allowed = all.sliced(1, 0, std::min<int64_t>(all.size(1), sampling.tokenizer_size));
  const std::vector<double> logprobs = allowed.to_vector<double>();
  auto id = std::max_element(logprobs.begin(), logprobs.end()) - logprobs.begin();
  if (!math::is_finite(logprobs[id])) {
    throw Diverged(
        "the model's logits are not finite. Use a recipe with more range, such as bf16-mixed or "
        "fp32; if they stay so, the weights hold a NaN.");
  }
  if (sampling.temperature > 0) {
    std::vector<double> mass =
        exp((allowed - logprobs[id]) / sampling.temperature).to_vector<double>();
    std::partial_sum(mass.begin(), mass.end(), mass.begin());
    id = std::upper_bound(mass.begin(), mass.end() - 1, chance * mass.back()) - mass.begin();
  }
  return {int32_t(id), logprobs[id]};
}

}  // namespace

Generation generate(const Transformer& model, std::span<const int32_t> prompt,
                    const Sampling& sampling, const std::function<void(int32_t)>& on_token) {
  if (prompt.empty()) refuse("the prompt is empty. Give it at least one token.");
  if (!(sampling.temperature >= 0) || !math::is_finite(sampling.temperature)) {
    refuse("the temperature is {}. Use 0 for greedy, or a positive number.", sampling.temperature);
  }
  if (sampling.max_tokens < 0 || sampling.tokenizer_size < 1) {
    refuse("cannot generate {} tokens from a tokenizer of {}.", sampling.max_tokens,
           sampling.tokenizer_size);
  }
  const int64_t limit = model.config().position_limit().value_or(INT32_MAX);
  if (int64_t(prompt.size()) > limit) {
    refuse("the prompt has {} tokens, but this model has only {} positions. Shorten it.",
           prompt.size(), limit);
  }

  Generation result;
  KvCache cache;
  std::vector<int32_t> fresh(prompt.begin(), prompt.end());
  for (int64_t past = 0, step = 0; step < sampling.max_tokens; ++step) {
    const auto count = int64_t(fresh.size());
    if (past + count > limit) {
      result.end = Generation::End::position_limit;
      break;
    }
    const Rows rows({int32_t(count)}, model.device(), int32_t(past));
    const Tensor last = model.hidden(fresh, rows, &cache).sliced(0, count - 1, count);
    const auto [id, logprob] = choose(model.logits(last), sampling, sampling.seed.uniform(step));
    result.ids.push_back(id);
    result.logprobs.push_back(logprob);
    if (std::find(sampling.stop.begin(), sampling.stop.end(), id) != sampling.stop.end()) {
      result.end = Generation::End::stop_token;
      break;
    }
    if (on_token) on_token(id);
    past += count;
    fresh = {id};
  }
  return result;
}

}  // namespace guardbit
