#include <numeric>

#include "engine/tape.h"
#include "models/generate.h"
#include "models/lora.h"
#include "ops/ops.h"
#include "tests/models/helpers.h"

using namespace guardbit;
using namespace guardbit::testing;
using Catch::Contains;
using Catch::WithinAbs;

namespace {

std::unique_ptr<Transformer> disturbed(ModelType family, std::string_view extra = {}) {
  auto model = describe(small_spec(family, extra), Seed{1});
  disturb(*model, Seed{2});
  return model;
}

// Row `row` of a log-softmax over 260 classes.
Values log_probabilities(const Values& logits, size_t row) {
  Values out(logits.begin() + 260 * long(row), logits.begin() + 260 * long(row + 1));
  double total = 0;
  for (const double logit : out) total += std::exp(logit);
  for (double& logit : out) logit -= std::log(total);
  return out;
}

double deviation_of(const Parameter& parameter) {
  const Values values = source_of(parameter).to_vector<double>();
  return std::sqrt(std::inner_product(values.begin(), values.end(), values.begin(), 0.0) /
                   double(values.size()));
}

int64_t parameter_count(Module& model) {
  int64_t count = 0;
  for (const Parameter* parameter : model.parameters()) count += parameter->count();
  return count;
}

const Ids some_targets{-1, -1, 108, 111, 256, -1, 33, 7, 9};

}  // namespace

TEST_CASE("real shapes have their published parameter counts, and take no memory") {
  const auto count = [](std::string_view json) {
    Transformer model(parse_config(json, "config.json"), Seed{});
    CHECK(!model.head().weight->value);
    return parameter_count(model);
  };
  CHECK(count(R"({"model_type": "gpt2", "vocab_size": 50257, "n_embd": 768, "n_layer": 12,
                  "n_head": 12})") == 124'439'808);
  CHECK(count(R"({"model_type": "llama", "vocab_size": 128256, "hidden_size": 4096,
                  "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32,
                  "num_key_value_heads": 8})") == 8'030'261'248);
  const auto tiny = describe(find_model("tiny"));
  CHECK(parameter_count(*tiny) / 100'000 == 10);
  CHECK(tiny->config().kv_heads == 4);
  CHECK(tiny->head().weight == tiny->embedding().weight);
  CHECK(tiny->blocks().back()->path() == "model.layers.3");
}

TEST_CASE("fresh weights follow transformers, the seed and nothing else") {
  const auto model = describe(small_spec(ModelType::gpt2), Seed{1});
  // The deviation of n normal draws is within 5 / sqrt(2 n) of the true one, relatively.
  CHECK_THAT(deviation_of(named(*model, "transformer.h.0.mlp.c_fc.weight")) / 0.1,
             WithinAbs(1, 5 / std::sqrt(2 * 32 * 48)));
  CHECK_THAT(deviation_of(named(*model, "transformer.h.0.mlp.c_proj.weight")) / 0.05,
             WithinAbs(1, 5 / std::sqrt(2 * 32 * 48)));
  CHECK(deviation_of(named(*model, "transformer.ln_f.weight")) == 1);
  CHECK(deviation_of(named(*model, "transformer.h.1.attn.c_attn.bias")) == 0);

  const auto drawn = [](std::string_view extra, uint64_t seed, std::string_view layer) {
    const auto other = describe(small_spec(ModelType::gpt2, extra), Seed{seed});
    return source_of(named(*other, fmt::format("transformer.h.{}.mlp.c_fc.weight", layer)))
        .to_vector<double>();
  };
  CHECK(drawn("", 1, "0") == drawn(R"("vocab_size": 300)", 1, "0"));
  CHECK(drawn("", 1, "0") != drawn("", 2, "0"));
  CHECK(drawn("", 1, "0") != drawn("", 1, "1"));
}

TEST_CASE("the loss is that of the logits, over the counted tokens") {
  const auto model = disturbed(GENERATE(from_range(families)));
  const Values logits = logits_of(*model);
  Values expected;
  for (size_t i = 0; i < some_ids.size(); ++i) {
    if (some_targets[i] >= 0) expected.push_back(-log_probabilities(logits, i)[some_targets[i]]);
  }
  const Recipe recipe("fp64");
  const Context context(recipe);
  const Loss loss = model->loss(some_ids, some_targets, Rows({9}), 0.25);
  CHECK(largest_difference(loss.per_token.to_vector<double>(), expected) <= reordering);
  CHECK_THAT(loss.total.item<double>(),
             WithinAbs(std::accumulate(expected.begin(), expected.end(), 0.0) / 4, 2 * reordering));
  CHECK_THAT(refusal([&] { model->loss(some_ids, Ids(9, -1), Rows({9})); }), Contains("0 count"));
}

TEST_CASE("a row's result does not depend on its neighbours") {
  const auto model = disturbed(GENERATE(from_range(families)));
  const Recipe recipe(GENERATE("fp32", "bf16-mixed", "fp16-mixed", "int8"));
  const Values alone = logits_of(*model, Ids(some_ids.begin() + 4, some_ids.end()), recipe.text());
  const Context context(recipe);
  const Tensor both = model->logits(model->hidden(some_ids, Rows({4, 5})));
  CHECK(both.sliced(0, 4, 9).to_vector<double>() == alone);
}

TEST_CASE("every parameter's gradient is the slope of the loss") {
  const ModelType family = GENERATE(from_range(families));
  const auto model = disturbed(family, R"("tie_word_embeddings": true)");
  const Recipe recipe("fp64");
  fill(*model, recipe);
  const Context context(recipe);
  const auto loss = [&] { return model->loss(some_ids, some_targets, Rows({4, 5})).total; };
  {
    Tape tape;
    tape.backward(loss());
  }
  // A central difference errs by step^2 times the third derivative, and by the loss's own error
  // over the step. Along a unit direction both are below 1e-6.
  constexpr double step = 1e-5;
  for (const Parameter* parameter : model->parameters()) {
    const Tensor start = parameter->value.clone();
    const Tensor direction = normal(parameter->shape, 1 / std::sqrt(double(parameter->count())),
                                    Seed{5}.with(parameter->name));
    const auto loss_at = [&](double distance) {
      parameter->value.assign(start + direction * distance);
      return loss().item<double>();
    };
    const double slope = (loss_at(step) - loss_at(-step)) / (2 * step);
    parameter->value.assign(start);
    INFO(parameter->name);
    CHECK_THAT(sum(parameter->gradient.reshaped(parameter->shape) * direction).item<double>(),
               WithinAbs(slope, 1e-6));
  }
}

TEST_CASE("recomputing blocks changes no bit of a gradient") {
  const ModelType family = GENERATE(from_range(families));
  const Recipe recipe("bf16-mixed");
  const auto gradients = [&](bool recompute) {
    const auto model = disturbed(family);
    for (Module* block : model->blocks()) block->recompute = recompute;
    fill(*model, recipe);
    const Context context(recipe);
    Tape tape;
    tape.backward(model->loss(some_ids, some_targets, Rows({4, 5})).total);
    std::vector<Values> all;
    for (const Parameter* p : model->parameters()) all.push_back(p->gradient.to_vector<double>());
    return all;
  };
  CHECK(gradients(true) == gradients(false));
}

TEST_CASE("the padding token's row starts at zero and learns nothing from being looked up") {
  const auto model = describe(small_spec(ModelType::llama, R"("pad_token_id": 108)"), Seed{1});
  const Recipe recipe("fp32");
  fill(*model, recipe);
  const Context context(recipe);
  Tape tape;
  tape.backward(model->loss(some_ids, some_targets, Rows({9})).total);
  const Parameter& table = *model->embedding().weight;
  for (const Tensor& matrix : {table.value, table.gradient.reshaped(table.shape)}) {
    CHECK(matrix.sliced(0, 108, 109).to_vector<double>() == Values(32, 0));
    CHECK(matrix.sliced(0, 111, 112).to_vector<double>() != Values(32, 0));
  }
}

TEST_CASE("int8 reaches the blocks' linear layers, and the head only by name") {
  const auto model = disturbed(ModelType::qwen2);
  for (Parameter* parameter : model->parameters()) parameter->trainable = false;
  resolve(*model, Recipe("int8"));
  for (const Parameter* parameter : model->parameters()) {
    CHECK(parameter->value_format() == (parameter->name.ends_with("_proj.weight") ? int8 : bf16));
  }
  resolve(*model, Recipe("int8,lm_head:frozen=int8,model.layers:frozen=fp16"));
  CHECK(model->head().weight->value_format() == int8);
  CHECK(named(*model, "model.layers.1.mlp.up_proj.weight").value_format() == fp16);
}

TEST_CASE("greedy generation with a cache is what the whole row would give") {
  const auto model = disturbed(GENERATE(from_range(families)));
  const Recipe recipe("fp64");
  fill(*model, recipe);
  const Context context(recipe);
  Ids row{72, 101, 108};
  const Generation result =
      generate(*model, Ids(row), {.max_tokens = 30}, [&](int32_t id) { row.push_back(id); });
  REQUIRE(result.ids == Ids(row.begin() + 3, row.end()));
  REQUIRE(result.ids.size() == 30);
  CHECK(result.end == Generation::End::max_tokens);

  const Values logits = logits_of(*model, row);
  for (size_t i = 0; i < 30; ++i) {
    const Values expected = log_probabilities(logits, i + 2);
    CHECK(result.ids[i] == std::max_element(expected.begin(), expected.end()) - expected.begin());
    CHECK_THAT(result.logprobs[i], WithinAbs(expected[result.ids[i]], reordering));
  }
}

TEST_CASE("a decoded token has the loss that training gives it, alone or among other rows") {
  const std::string text = GENERATE(
      "fp64", "fp32", "tf32", "bf16-mixed", "fp16-mixed", "bf16-true", "fp16-true", "int8", "nf4",
      "w8a8", "w4a8", "mxfp8", "mxfp4", "fp16-mixed,scores=fp16,logits=fp16", "fp32,matmul=int8",
      "fp32,lm_head:compute=fp64", "bf16-mixed,accumulate=h100", "bf16-mixed,cache=e4m3",
      "fp32,cache.key=nvfp4,cache.value=int4/zeropoint", "fp32,cache=fp16");
  const auto model = disturbed(GENERATE(from_range(families)), R"("num_hidden_layers": 1)");
  CAPTURE(text, model->config().family->body);
  add_lora(*model, {.rank = 2}, Seed{1});
  disturb(*model, Seed{2});
  const Recipe recipe(text);
  fill(*model, recipe);
  const Context context(recipe);
  const Generation result = generate(*model, Ids{72, 101}, {.max_tokens = 40, .temperature = 1});

  for (const int32_t others : {0, 7}) {
    Ids inputs(others, 5), targets(others, 6);
    inputs.insert(inputs.end(), {72, 101});
    inputs.insert(inputs.end(), result.ids.begin(), result.ids.end() - 1);
    targets.push_back(-1);
    targets.insert(targets.end(), result.ids.begin(), result.ids.end());
    const Rows rows(others > 0 ? Ids{others, 41} : Ids{41}, cpu());
    const Tensor losses = model->loss(inputs, targets, rows).per_token;
    Values logprobs = losses.sliced(0, others, others + 40).to_vector<double>();
    for (double& each : logprobs) each = -each;
    CHECK(logprobs == result.logprobs);
  }
}

TEST_CASE(
    "attention gives a token the same bits alone, in a row so long that its sums are halved") {
  constexpr int32_t length = 2120;
  const auto drawn = [](uint64_t seed) { return normal({length, 4}, 1, Seed{seed}).to(fp32); };
  const Tensor q = drawn(1), k = drawn(2), v = drawn(3);
  const Tensor all = causal_attention(q, k, v, Rows({length}, cpu()), 4);
  for (int32_t i = 2030; i < length; ++i) {
    const Tensor alone = causal_attention(q.sliced(0, i, i + 1), k.sliced(0, 0, i + 1),
                                          v.sliced(0, 0, i + 1), Rows({1}, cpu(), i), 4);
    CHECK(alone.to_vector<float>() == all.sliced(0, i, i + 1).to_vector<float>());
  }
}

TEST_CASE("samples follow the tempered distribution over the tokenizer's ids") {
  const auto model = disturbed(ModelType::llama, R"("num_hidden_layers": 1)");
  const Values logprobs = log_probabilities(logits_of(*model, {72}), 0);
  const Recipe recipe("fp64");
  const Context context(recipe);
  constexpr int draws = 1000;
  std::array<int, 4> counts{};
  Sampling sampling{.max_tokens = 1, .temperature = 0.5, .tokenizer_size = 4};
  for (int draw = 0; draw < draws; ++draw) {
    sampling.seed = Seed{7}.with(draw);
    ++counts.at(generate(*model, Ids{72}, sampling).ids[0]);
  }
  double total = 0;
  for (int id = 0; id < 4; ++id) total += std::exp(2 * logprobs[id]);
  for (int id = 0; id < 4; ++id) {
    const double p = std::exp(2 * logprobs[id]) / total;
    CHECK_THAT(counts[id], WithinAbs(draws * p, 4 * std::sqrt(draws * p * (1 - p))));
  }

  sampling = {.max_tokens = 10, .temperature = 1e-300};
  CHECK(generate(*model, Ids{72}, sampling).ids == generate(*model, Ids{72}, {10}).ids);
}

TEST_CASE("generation ends at a stop token and at GPT-2's last position") {
  const auto model = disturbed(ModelType::gpt2);
  const Recipe recipe("fp32");
  fill(*model, recipe);
  const Context context(recipe);
  const Generation full = generate(*model, Ids(60, 5), {.max_tokens = 100});
  CHECK(full.ids.size() == 5);
  CHECK(full.end == Generation::End::position_limit);

  const Generation stopped = generate(*model, Ids(60, 5), {.stop = {full.ids[0]}},
                                      [](int32_t /*id*/) { FAIL("a stop token was streamed"); });
  CHECK(stopped.ids == Ids{full.ids[0]});
  CHECK(stopped.end == Generation::End::stop_token);

  CHECK_THAT(refusal([&] { generate(*model, Ids(65, 5), {}); }), Contains("only 64 positions"));
  CHECK_THAT(refusal([&] { model->hidden(Ids(65, 5), Rows({65})); }), Contains("only 64"));
  CHECK_THAT(refusal([&] { generate(*model, Ids{}, {}); }), Contains("empty"));
  CHECK_THAT(refusal([&] { generate(*model, Ids{1}, {.temperature = -1}); }), Contains("-1"));

  named(*model, "transformer.ln_f.bias").source = constant_source(NAN);
  fill(*model, recipe);
  CHECK_THROWS_AS(generate(*model, Ids{1}, {}), Diverged);
}
