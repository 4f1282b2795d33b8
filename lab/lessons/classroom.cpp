#include "lab/lessons/classroom.h"

#include <cmath>

#include "engine/parallel.h"
#include "engine/text.h"

namespace guardbit::lesson {
namespace {

constexpr std::string_view alphabet = "abcdefghijklmnopqrstuvwxyz .";
constexpr int32_t row_length = 32;

constexpr std::string_view config = R"({
  "model_type": "llama", "vocab_size": 32, "hidden_size": 64, "intermediate_size": 96,
  "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2,
  "max_position_embeddings": 32, "initializer_range": 0.1, "tie_word_embeddings": false})";

// A sentence takes one phrase from each part.
constexpr std::string_view grammars[] = {
    "the fox,an owl,the hen,a frog,the seal,a wasp / eats,hunts,finds,wants,sees / "
    "mice.,seeds.,flies.,fish.,plums.,roots.",
    "the mate,a cook,the diver,a pilot,the crew,a boy / hauls,mends,drops,folds,ties / "
    "ropes.,sails.,nets.,flags.,chains.,maps."};

TokenBatch write_rows(Topic topic, Seed seed, int rows) {
  TokenBatch batch;
  for (uint64_t draws = 0; rows > 0; --rows) {
    std::string text;
    while (text.size() <= row_length) {
      for (const std::string_view part : split(grammars[size_t(topic)], '/')) {
        const std::vector<std::string_view> phrases = split(part, ',');
        text.append(phrases[seed.bits(draws++) % phrases.size()]).append(" ");
      }
    }
    std::vector<int32_t> ids(row_length + 1);
    for (size_t i = 0; i < ids.size(); ++i) ids[i] = int32_t(alphabet.find(text[i]));
    batch.add({{ids.begin(), ids.end() - 1}, {ids.begin() + 1, ids.end()}});
  }
  return batch;
}

Transformer& prepare(Transformer& model, const Setup& setup) {
  auto next = setup.start.begin();
  for (Parameter* p : model.parameters()) {
    if (setup.start.empty()) break;
    p->source = tensor_source(Tensor::from({next, next + p->count()}, p->shape, fp64));
    next += p->count();
  }
  if (setup.lora) add_lora(model, *setup.lora, Seed{2});
  return model;
}

}  // namespace

double relative_error(const Numbers& x, const Numbers& exact) {
  double error = 0, size = 0;
  for (size_t i = 0; i < x.size(); ++i) {
    error += (x[i] - exact[i]) * (x[i] - exact[i]);
    size += exact[i] * exact[i];
  }
  return std::sqrt(error / size);
}

double share_equal(const Numbers& a, const Numbers& b) {
  double equal = 0;
  for (size_t i = 0; i < a.size(); ++i) equal += a[i] == b[i];
  return equal / double(a.size());
}

double share_lost(const Numbers& x, const Numbers& exact) {
  double lost = 0, there = 0;
  for (size_t i = 0; i < x.size(); ++i) {
    there += exact[i] != 0;
    lost += exact[i] != 0 && x[i] == 0;
  }
  return lost / there;
}

Student::Student(const Setup& setup)
    : recipe(setup.recipe),
      model(parse_config(config, "the lessons' model"), Seed{1}),
      shards(prepare(model, setup), sharding_plan(model), recipe, cpu(), setup.mesh),
      optimizer(model, {.schedule = {.peak = setup.lr}, .eps = setup.eps, .rule = setup.rule},
                LossScaler(recipe.loss_scaling())),
      topic_(setup.topic) {}

std::vector<TokenBatch> Student::next_batches() {
  const Seed seed = Seed{3}.with(steps_++);
  return {write_rows(topic_, seed.with(0), 2), write_rows(topic_, seed.with(1), 2)};
}

void Student::backward(const std::vector<TokenBatch>& batches, double factor) {
  const double weight = factor / double(std::ssize(batches) * batches[0].counted());
  shards.backward(std::ssize(batches), [&](int64_t j) {
    const Context context(recipe);
    return batches[j].loss(model, weight);
  });
}

StepRecord Student::step() {
  const std::vector<TokenBatch> batches = next_batches();
  return train_step(recipe, shards, optimizer,
                    std::array{batches[0].on(model), batches[1].on(model)}, Seed{4}.with(steps_));
}

Student& Student::train(int steps) {
  for (int i = 0; i < steps; ++i) step();
  return *this;
}

Student& Student::train(int steps, Picture& picture, std::string_view curve) {
  for (int done = 0; done <= steps; ++done) {
    if (done > 0) step();
    if (done % ceil_div(steps, 10) != 0 && done != steps) continue;
    const double loss = held_out_loss();
    if (shards.mesh().leads()) picture.add(curve, done, loss);
  }
  return *this;
}

double Student::held_out_loss() {
  const TokenBatch text = write_rows(topic_, Seed{5}, 32);
  double loss = 0;
  shards.forward(shards.mesh().data.size(), [&](int64_t) {
    const Context context(recipe);
    loss = text.loss(model).total.item<double>();
  });
  return loss / double(text.counted());
}

Numbers Student::features() {
  const TokenBatch text = write_rows(topic_, Seed{5}, 8);
  Numbers features;
  shards.forward(shards.mesh().data.size(), [&](int64_t) {
    const Context context(recipe);
    features = model.hidden(text.inputs, Rows(text.lengths, cpu())).to_vector<double>();
  });
  return features;
}

Numbers Student::gathered(Tensor Parameter::* member) {
  Numbers all;
  for (const Parameter* p : model.parameters()) {
    if (!p->trainable) continue;
    const Numbers own = shards.whole(*p, p->*member).to_vector<double>();
    all.insert(all.end(), own.begin(), own.end());
  }
  return all;
}

Numbers Student::weights() { return gathered(&Parameter::master); }

Numbers Student::gradient(double factor) {
  backward(next_batches(), factor);
  Numbers all = gathered(&Parameter::gradient);
  for (double& value : all) value /= factor;
  return all;
}

Numbers pretrained(const Format& format) {
  const Numbers weights = Student({}).train(60).weights();
  return Tensor::from(weights, {std::ssize(weights)}, format).to_vector<double>();
}

Format with_fraction_bits(int bits) {
  return bits == bf16.grid.fraction_bits ? bf16 : parse_format(fmt::format("e8m{}", bits));
}

}  // namespace guardbit::lesson
