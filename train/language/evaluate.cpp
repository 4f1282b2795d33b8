#include "train/language/evaluate.h"

#include <numeric>

#include "engine/context.h"
#include "ops/ops.h"
#include "train/language/token_batch.h"

namespace guardbit {
namespace {

std::vector<double> token_losses(const Runnable& r, const TokenBatch& batch) {
  const Context context(r.recipe);
  return batch.loss(r.model).per_token.to_vector<double>();
}

// The final hidden states of the counted tokens.
Tensor counted_states(const Runnable& r, const TokenBatch& batch) {
  std::vector<int32_t> places;
  for (int32_t i = 0; i < std::ssize(batch.targets); ++i) {
    if (batch.targets[i] >= 0) places.push_back(i);
  }
  const Context context(r.recipe);
  return take_rows(r.model.hidden(batch.inputs, Rows(batch.lengths, r.model.device())), places);
}

Tensor logits_of(const Runnable& r, const Tensor& states) {
  const Context context(r.recipe);
  return r.model.logits(states);
}

// Adds to the sum of the tokens' divergences, and returns their losses.
std::vector<double> compare(const Runnable& subject, const Runnable& reference,
                            const TokenBatch& batch, double& divergence) {
  constexpr int64_t chunk = 64;
  const Tensor ours = counted_states(subject, batch);
  const Tensor theirs = counted_states(reference, batch);
  std::vector<int32_t> targets = batch.targets;
  std::erase_if(targets, [](int32_t id) { return id < 0; });

  std::vector<double> losses;
  for (int64_t begin = 0; begin < ours.size(0); begin += chunk) {
    const int64_t end = std::min(ours.size(0), begin + chunk);
    const Tensor logits = logits_of(subject, ours.sliced(0, begin, end));
    const Tensor log_p = log_softmax(logits_of(reference, theirs.sliced(0, begin, end)).to(fp64));
    divergence += sum(exp(log_p) * (log_p - log_softmax(logits.to(fp64)))).item<double>();
    const Context context(subject.recipe);
    const Tensor own = subject.model.losses(logits, std::span(targets).subspan(begin, end - begin));
    for (const double each : own.to_vector<double>()) losses.push_back(each);
  }
  return losses;
}

void gathered(const Runnable& r, const std::function<void()>& work) {
  r.shards == nullptr ? work()
                      : r.shards->forward(r.shards->mesh().data.size(), [&](int64_t) { work(); });
}

// The sum of a micro-batch's divergences, and then its tokens' losses.
std::vector<double> measure(const Runnable& subject, const std::optional<Runnable>& reference,
                            const TokenBatch& batch) {
  std::vector<double> losses;
  double divergence = 0;
  gathered(subject, [&] {
    if (!reference) {
      losses = token_losses(subject, batch);
    } else {
      gathered(*reference, [&] { losses = compare(subject, *reference, batch, divergence); });
    }
  });
  losses.insert(losses.begin(), divergence);
  return losses;
}

}  // namespace

Evaluation evaluate(const Runnable& subject, const Dataset& data, const EvalOptions& options) {
  const Group ranks = subject.shards != nullptr ? subject.shards->mesh().data : Group();
  double total = 0;
  double divergence = 0;
  Evaluation result;
  for (int64_t done = 0; done < data.size();) {
    std::vector<TokenBatch> batches;
    for (int64_t i = 0; i < std::min(data.size() - done, ranks.size() * options.micro_batch); ++i) {
      if (i % options.micro_batch == 0) batches.emplace_back();
      batches.back().add(data[done + i]);
    }
    int64_t room = 0;
    for (const TokenBatch& batch : batches) room = std::max(room, 1 + batch.counted());

    // A rank without a micro-batch repeats the last: two models' gathers have no one list to
    // follow.
    const size_t own = std::min<size_t>(ranks.rank(), batches.size() - 1);
    std::vector<double> found = measure(subject, options.reference, batches[own]);
    found.resize(room);
    found = ranks.gather(found);
    for (size_t j = 0; j < batches.size(); ++j) {
      const auto losses = std::span(found).subspan(j * room + 1, batches[j].counted());
      divergence += found[j * room];
      total = std::accumulate(losses.begin(), losses.end(), total);
      result.tokens += std::ssize(losses);
      done += std::ssize(batches[j].lengths);
      if (options.on_batch) options.on_batch(done, losses);
    }
  }
  result.loss = total / double(result.tokens);
  if (options.reference) result.kl = divergence / double(result.tokens);
  return result;
}

}  // namespace guardbit
