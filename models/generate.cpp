#include "models/generate.h"

#include <algorithm>
#include <chrono>
#include <numeric>
#include <set>

#include "engine/context.h"
#include "engine/error.h"
#include "ops/ops.h"

namespace guardbit {
namespace {

// Sets the mass of each token outside top-k and top-p to zero.
void keep_likeliest(std::vector<double>& mass, const Sampling& sampling) {
  const bool limits_count = sampling.top_k > 0 && sampling.top_k < std::ssize(mass);
  if (!limits_count && sampling.top_p >= 1) return;
  std::vector<double> sorted = mass;
  const auto end = limits_count ? sorted.begin() + sampling.top_k : sorted.end();
  std::partial_sort(sorted.begin(), end, sorted.end(), std::greater{});
  const double wanted = sampling.top_p * std::accumulate(sorted.begin(), end, 0.0);
  auto last = sorted.begin();
  for (double kept = *last; kept < wanted && last + 1 != end;) kept += *++last;
  std::replace_if(mass.begin(), mass.end(), [&](double share) { return share < *last; }, 0.0);
}

// `logits` is [1, vocabulary], `seen` has the text's ids, and `chance` is in [0, 1).
int32_t choose(const Tensor& logits, const std::set<int32_t>& seen, const Sampling& sampling,
               double chance) {
  // Choosing is no part of the model, so it is done in fp64 whatever the recipe.
  const detail::Bare bare;
  std::vector<double> scores = logits.to_vector<double>();
  // Minus infinity only rules a token out.
  const bool are_usable = std::ranges::all_of(scores, [](double x) { return x < INFINITY; });
  for (const int32_t id : seen) {
    const double penalty = sampling.repetition_penalty;
    scores[id] = scores[id] < 0 ? scores[id] * penalty : scores[id] / penalty;
  }
  scores.resize(std::min<size_t>(scores.size(), sampling.tokenizer_size));
  auto id = std::max_element(scores.begin(), scores.end()) - scores.begin();
  if (!are_usable || !math::is_finite(scores[id])) {
    throw Diverged(
        "the model's logits are not finite. Use a recipe with more range, such as bf16-mixed or "
        "fp32; if they stay so, the weights hold a NaN.");
  }
  if (sampling.temperature > 0) {
    const Tensor below_best = Tensor::from(scores, {std::ssize(scores)}, fp64) - scores[id];
    std::vector<double> mass = exp(below_best / sampling.temperature).to_vector<double>();
    keep_likeliest(mass, sampling);
    std::partial_sum(mass.begin(), mass.end(), mass.begin());
    id = std::upper_bound(mass.begin(), mass.end() - 1, chance * mass.back()) - mass.begin();
  }
  return int32_t(id);
}

}  // namespace

Generation generate(const Transformer& model, std::span<const int32_t> prompt,
                    const Sampling& sampling, const std::function<void(int32_t)>& on_token) {
  if (prompt.empty()) refuse("the prompt is empty. Give it at least one token.");
  if (!(sampling.temperature >= 0) || !math::is_finite(sampling.temperature)) {
    refuse("the temperature is {}. Use 0 for greedy, or a positive number.", sampling.temperature);
  }
  if (!(sampling.top_p >= 0 && sampling.top_p <= 1)) {
    refuse("top-p is {}. Use a share from 0 to 1.", sampling.top_p);
  }
  if (!(sampling.repetition_penalty > 0) || !math::is_finite(sampling.repetition_penalty)) {
    refuse("the repetition penalty is {}. Use a positive number; 1 is none.",
           sampling.repetition_penalty);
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

  using Clock = std::chrono::steady_clock;
  Generation result;
  KvCache cache;
  std::vector<int32_t> fresh(prompt.begin(), prompt.end());
  std::set<int32_t> seen;
  for (int64_t past = 0, step = 0; step < sampling.max_tokens; ++step) {
    const Clock::time_point start = Clock::now();
    const auto count = int64_t(fresh.size());
    if (past + count > limit) {
      result.end = Generation::End::position_limit;
      break;
    }
    const Rows rows({int32_t(count)}, model.device(), int32_t(past));
    const Tensor last = model.hidden(fresh, rows, &cache).sliced(0, count - 1, count);
    seen.insert(fresh.begin(), fresh.end());
    const Tensor logits = model.logits(last);
    const int32_t id = choose(logits, seen, sampling, sampling.seed.uniform(step));
    result.ids.push_back(id);
    result.logprobs.push_back(-model.losses(logits, {&id, 1}).item<double>());
    (step == 0 ? result.prompt_seconds : result.decoding_seconds) +=
        std::chrono::duration<double>(Clock::now() - start).count();
    if (std::find(sampling.stop.begin(), sampling.stop.end(), id) != sampling.stop.end()) {
      result.end = Generation::End::stop_token;
      break;
    }
    if (on_token) on_token(id);
    past += count;
    fresh = {id};
  }
  result.cache_bytes = cache.bytes();
  return result;
}

}  // namespace guardbit
