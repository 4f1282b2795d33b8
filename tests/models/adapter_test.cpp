#include "models/adapter.h"

#include <set>

#include "engine/tape.h"
#include "models/merge.h"
#include "tests/models/helpers.h"

using namespace guardbit;
using namespace guardbit::testing;
using Catch::Contains;

namespace {

using Names = std::set<std::string>;

Names trainable_names(Module& model) {
  Names names;
  for (const Parameter* parameter : model.parameters()) {
    if (parameter->trainable) names.insert(parameter->name);
  }
  return names;
}

// A base model in "base", and an adapter with nonzero factors for it in "adapter".
struct Adapted : Scratch {
  Adapted(ModelType family, const LoraOptions& options, std::string_view extra = {})
      : spec(find_model(write_small_model(*this / "base", family, fp32, extra))),
        model(describe(spec)) {
    add_lora(*model, options, Seed{3});
    disturb(*model, Seed{4});
    save_adapter(*model, options, spec, *this / "adapter", source_of);
  }

  std::unique_ptr<Transformer> load() const {
    auto loaded = describe(spec);
    load_adapter(*loaded, *this / "adapter");
    return loaded;
  }

  fs::path config() const { return *this / "adapter/adapter_config.json"; }
  fs::path tensors() const { return *this / "adapter/adapter_model.safetensors"; }

  ModelSpec spec;
  std::unique_ptr<Transformer> model;
};

// Merges into the attention output of a model of width 2. Matrices are [out, in], and the result
// is as the file holds it.
struct Merged : Scratch {
  Merged(ModelType family, const Values& w, const Values& a, const Values& b,
         std::string_view recipe, const Format& format) {
    const bool gpt2 = family == ModelType::gpt2;
    const std::string layer =
        gpt2 ? "transformer.h.0.attn.c_proj" : "model.layers.0.self_attn.o_proj";
    const ModelSpec fresh = small_spec(family, R"("hidden_size": 2, "num_attention_heads": 1,
                                                  "num_key_value_heads": 1, "head_dim": 2)");
    const auto model = describe(fresh);
    set_values(*model, layer + ".weight", w);
    save_model(*model, fresh, Tokenizer::bytes(), *this / "base", source_of);
    const LoraOptions options{.rank = 1, .alpha = 1, .targets = {layer}};
    add_lora(*model, options, Seed{});
    set_values(*model, layer + ".lora_A.weight", a);
    set_values(*model, layer + ".lora_B.weight", b);
    save_adapter(*model, options, fresh, *this / "adapter", source_of);

    const ModelSpec base = find_model(*this / "base");
    const auto adapted = describe(base);
    load_adapter(*adapted, *this / "adapter");
    report = merge(*adapted, base, Tokenizer::bytes(), Recipe(recipe), format, *this / "out");
    const Safetensors file(*this / "out/model.safetensors");
    CHECK(*file.find(layer + ".weight")->format == format);
    stored = file.at(layer + ".weight", {2, 2}).read().to_vector<double>();
  }

  MergeReport report;
  Values stored;
};

}  // namespace

TEST_CASE("fresh LoRA freezes the base, leaves out the head and changes no logit") {
  const ModelType family = GENERATE(from_range(families));
  const auto model = describe(small_spec(family));
  const Values before = logits_of(*describe(small_spec(family)));
  add_lora(*model, {}, Seed{3});
  CHECK(logits_of(*model) == before);
  CHECK(trainable_names(*model).size() == (family >= ModelType::gpt2 ? 4 : 7) * 2 * 2);
  CHECK(model->head().lora_a == nullptr);
  for (const Parameter* parameter : model->parameters()) {
    if (!parameter->name.ends_with("lora_A.weight")) continue;
    const Values a = source_of(*parameter).to_vector<double>();
    const double reach = *std::max_element(a.begin(), a.end()) * std::sqrt(parameter->shape[1]);
    CHECK((reach > 0.9 && reach <= 1));
  }
}

TEST_CASE("targets are whole parts of a path, and mistakes are refused with the choices") {
  const auto adapting = [](const LoraOptions& options) {
    const auto model = describe(small_spec(ModelType::qwen3));
    add_lora(*model, options, Seed{});
    return trainable_names(*model);
  };
  CHECK(adapting({.targets = {"1.mlp.up_proj"}}) ==
        Names{"model.layers.1.mlp.up_proj.lora_A.weight",
              "model.layers.1.mlp.up_proj.lora_B.weight"});
  const Names saved = adapting({.modules_to_save = {"0.mlp", "norm"}});
  CHECK(saved.contains("model.layers.0.mlp.up_proj.weight"));
  CHECK(!saved.contains("model.layers.0.mlp.up_proj.lora_A.weight"));
  CHECK(saved.contains("model.layers.1.input_layernorm.weight"));

  const std::vector<std::pair<LoraOptions, std::string>> mistakes{
      {{.targets = {"q_proj", "c_attn"}}, "k_proj, lm_head, o_proj"},
      {{.targets = {"proj"}}, "\"proj\" is not in"},
      {{.targets = {""}}, "is not in"},
      {{.targets = {"embed_tokens"}}, "--modules-to-save"},
      {{.targets = {"q_proj"}, .modules_to_save = {"self_attn"}}, "no layer to adapt"},
      {{.modules_to_save = {"wte"}}, "embed_tokens"},
      {{.modules_to_save = {"layers"}}, "is a list"},
      {{.modules_to_save = {"mlp", "up_proj"}}, "inside another"},
      {{.modules_to_save = {"n_proj"}}, "in full"},
      {{.rank = 0}, "rank"},
      {{.alpha = NAN}, "alpha"},
      {{.dropout = 1}, "dropout"},
  };
  for (const auto& mistake : mistakes) {
    CHECK_THAT(refusal([&] { adapting(mistake.first); }), Contains(mistake.second));
  }
}

TEST_CASE("a saved head or embedding is untied, and trains in fp32 on any base") {
  const std::string name = GENERATE("lm_head", "wte");
  const Recipe recipe(GENERATE("fp16-mixed", "bf16-mixed", "int8,*:frozen=int8"));
  const auto model = describe(small_spec(ModelType::gpt2));
  add_lora(*model, {.modules_to_save = {name}}, Seed{});
  const Parameter* saved = model->head().weight;
  const Parameter* other = model->embedding().weight;
  if (name == "wte") std::swap(saved, other);
  CHECK((saved->trainable && !other->trainable));
  CHECK(source_of(*saved).to_vector<double>() == source_of(*other).to_vector<double>());

  fill(*model, recipe);
  CHECK(saved->master.format() == fp32);
  const Context context(recipe);
  Tape tape;
  tape.backward(model->loss(some_ids, some_ids, Rows({9})).total);
  const double size = largest_difference(saved->gradient.to_vector<double>(), Values(260 * 32, 0));
  CHECK((size > 0 && std::isfinite(size)));
  CHECK(!other->gradient);
}

TEST_CASE("LoRA's dropout acts only while a tape records") {
  const Adapted with(ModelType::llama, {.dropout = 0.5}), without(ModelType::llama, {});
  const Values expected = logits_of(*without.model);
  CHECK(logits_of(*with.model) == expected);
  const Tape tape;
  CHECK(logits_of(*with.model) != expected);
}

TEST_CASE("an adapter has PEFT's names and shapes") {
  const Adapted adapted(ModelType::gpt2,
                        {.rank = 2, .targets = {"c_attn"}, .modules_to_save = {"lm_head", "c_fc"}});
  const Safetensors file(adapted.tensors());
  CHECK_NOTHROW(file.at("base_model.model.transformer.h.0.attn.c_attn.lora_A.weight", {2, 32}));
  CHECK_NOTHROW(file.at("base_model.model.transformer.h.0.attn.c_attn.lora_B.weight", {96, 2}));
  CHECK_NOTHROW(file.at("base_model.model.transformer.h.1.mlp.c_fc.weight", {32, 48}));
  CHECK_NOTHROW(file.at("base_model.model.lm_head.weight", {260, 32}));
  CHECK(file.tensors().size() == 9);
}

TEST_CASE("an adapter gives the same model when loaded, saved again or merged") {
  const ModelType family = GENERATE(from_range(families));
  const std::string embedding = std::string(small_spec(family).config.family->embedding);
  const std::string down = family == ModelType::gpt2       ? "1.mlp.c_proj"
                           : family == ModelType::gpt_neox ? "1.mlp.dense_4h_to_h"
                                                           : "1.mlp.down_proj";
  const std::vector<LoraOptions> kinds{
      {.rank = 4, .alpha = 6.5},
      {.rank = 3, .targets = {down, "lm_head"}, .rank_stabilised = true},
      {.modules_to_save = {"lm_head", "0.mlp"}},
      {.modules_to_save = {embedding}},
  };
  const size_t kind = GENERATE(0, 1, 2, 3);
  const Adapted adapted(family, kinds[kind], R"("tie_word_embeddings": true)");
  const Values expected = logits_of(*adapted.model);
  CHECK(expected != logits_at(adapted / "base"));

  const auto loaded = describe(adapted.spec);
  const LoraOptions options = load_adapter(*loaded, adapted / "adapter");
  CHECK(logits_of(*loaded) == expected);
  save_adapter(*loaded, options, adapted.spec, adapted / "again", source_of);
  CHECK(read_file(adapted / "again/adapter_config.json") == read_file(adapted.config()));
  CHECK(hash_file(adapted / "again/adapter_model.safetensors") == hash_file(adapted.tensors()));

  const MergeReport report = merge(*adapted.load(), adapted.spec, Tokenizer::bytes(),
                                   Recipe("fp64"), fp64, adapted / "merged");
  CHECK(largest_difference(logits_at(adapted / "merged"), expected) <= reordering);
  CHECK(report.error == 0);
  CHECK(report.untied == (kind > 0));
}

TEST_CASE("PEFT's ways of selecting layers are honoured") {
  const Adapted adapted(ModelType::llama,
                        {.targets = {"1.self_attn.q_proj", "1.self_attn.v_proj"}});
  const char* settings = GENERATE(
      R"("target_modules": ".*\\.1\\..*[qv]_proj")",
      R"("target_modules": null, "layers_to_transform": 1)",
      R"("target_modules": ["q_proj", "v_proj", "c_attn"], "layers_to_transform": [1, 10],
         "layers_pattern": "layers", "modules_to_save": ["score"])",
      R"x("target_modules": "all-linear", "exclude_modules": ".*(\\.0\\..*|mlp.*|[ko]_proj)")x",
      R"("use_dora": false, "rank_pattern": {}, "init_lora_weights": "gaussian", "new_key": 1)");
  edit_json(adapted.config(), settings);
  CHECK(logits_of(*adapted.load()) == logits_of(*adapted.model));
}

TEST_CASE("a PEFT option that would change the result is refused by name") {
  const Adapted adapted(ModelType::llama, {}, R"("tie_word_embeddings": true)");
  const std::string original = read_file(adapted.config());
  for (const std::string_view setting :
       {R"("peft_type": "IA3")", R"("task_type": "SEQ_CLS")", R"("use_dora": true)",
        R"("bias": "all")", R"("lora_bias": true)", R"("rank_pattern": {"(": 4})",
        R"("a_future_config": {"on": 1})", R"("init_lora_weights": "pissa")",
        R"("layer_replication": [[0, 2], [1, 2]])", R"("trainable_token_indices": [1])",
        R"("ensure_weight_tying": true, "modules_to_save": ["embed_tokens"])", R"("r": 0)",
        R"("target_modules": "[")", R"("target_modules": ["embed_tokens"])",
        R"("target_modules": ["c_attn"])"}) {
    write_file(adapted.config(), original);
    edit_json(adapted.config(), setting);
    CHECK_THAT(refusal([&] { adapted.load(); }),
               Contains("adapter_config.json") &&
                   Contains(std::string(setting.substr(0, setting.find(':')))));
  }
}

TEST_CASE("an adapter whose tensors do not all land is an error") {
  const Adapted adapted(ModelType::llama, {.targets = {"q_proj", "lm_head"}});
  const auto loading = [&] { return refusal([&] { logits_of(*adapted.load()); }); };
  SECTION("another prefix") {
    edit_tensors(adapted.tensors(), [](TensorMap& tensors) {
      TensorMap renamed;
      for (const auto& [name, tensor] : tensors) renamed[name.substr(17)] = tensor;
      tensors = renamed;
    });
    CHECK_THAT(loading(), Contains("no tensor \"base_model.model.model.layers.0"));
  }
  SECTION("a layer that the settings leave out") {
    edit_json(adapted.config(), R"("target_modules": ["q_proj"])");
    CHECK_THAT(loading(), Contains("lm_head.lora_A") && Contains("no place"));
  }
  SECTION("another rank") {
    edit_json(adapted.config(), R"("r": 4)");
    CHECK_THAT(loading(), Contains("[8, 32]") && Contains("[4, 32]"));
  }
  SECTION("but for PEFT's copy of the head, which replaces the base's") {
    const auto add_copy = [&](const Tensor& copy) {
      edit_tensors(adapted.tensors(),
                   [&](TensorMap& t) { t["base_model.model.lm_head.base_layer.weight"] = copy; });
    };
    add_copy(source_of(*adapted.model->head().weight));
    CHECK(logits_of(*adapted.load()) == logits_of(*adapted.model));
    add_copy(Tensor::zeros({260, 32}, fp32));
    CHECK(source_of(*adapted.load()->head().weight).to_vector<double>() == Values(260 * 32, 0));
  }
}

TEST_CASE("what torch.compile and DistributedDataParallel add to names is passed over") {
  const Adapted adapted(ModelType::llama, {});
  const std::string prefix = GENERATE("_orig_mod.", "module.", "module._orig_mod.");
  const Values expected = logits_of(*adapted.model);
  for (const fs::path& file : {adapted.tensors(), adapted / "base/model.safetensors"}) {
    edit_tensors(file, [&](TensorMap& tensors) {
      TensorMap renamed;
      for (const auto& [name, tensor] : tensors) renamed[prefix + name] = tensor;
      tensors = renamed;
    });
  }
  const auto model = describe(find_model(adapted / "base"));
  load_adapter(*model, adapted / "adapter");
  CHECK(logits_of(*model) == expected);
}

TEST_CASE("no weight that is not finite is written, whatever made it") {
  const auto merging = [](const Values& w, const Values& b, const Format& format) {
    return refusal([&] { Merged(ModelType::llama, w, {1, 0}, b, "fp32", format); });
  };
  CHECK_THAT(merging({1, 1, 1, 1}, {NAN, 0}, fp32), Contains("o_proj.lora_B.weight"));
  CHECK_THAT(merging({1, INFINITY, 1, 1}, {0, 0}, fp32), Contains("o_proj.weight"));
  CHECK_THAT(merging({6e4, 1, 1, 1}, {6e3, 0}, fp16),
             Contains("o_proj.weight") && Contains("--dtype fp32"));
}

TEST_CASE("merging rounds once, and reports an update that rounding swallows") {
  const Values ones{1, 1, 1, 1};
  const Merged once(ModelType::llama, ones, {0x1p-8 + 0x1p-17, 0}, {1, 0}, "bf16-mixed", bf16);
  CHECK(once.stored == Values{1.0078125, 1, 1, 1});
  CHECK(once.report.vanished == 0);
  // Through fp32, this would become a tie and round down.
  CHECK(Merged(ModelType::llama, ones, {0x1p-8 + 0x1p-40, 0}, {1, 0}, "fp32", bf16).stored[0] ==
        1.0078125);

  const Merged lost(ModelType::llama, ones, {0.003, 0}, {1, 0}, "bf16-mixed", bf16);
  CHECK(lost.stored == ones);
  CHECK(lost.report.vanished == 1);
  CHECK_THAT(lost.report.error, Catch::WithinAbs(1, unit_roundoff(fp64) / 0.003));
  const Merged kept(ModelType::llama, ones, {0.003, 0}, {1, 0}, "bf16-mixed", fp32);
  CHECK(kept.stored[0] == double(1.003F));
  CHECK(kept.report.error <= unit_roundoff(fp32) / 0.003);
}

TEST_CASE("an adapter trained on int8 merges onto the weights that it saw") {
  const Values w{127, 10.25, 127, 10.25};
  const Merged merged(ModelType::llama, w, {0, 0.25}, {1, 0}, "int8", fp32);
  CHECK(merged.stored == Values{127, 10.25, 127, 10});
  CHECK(merged.report.dequantised == 14);
  CHECK(Merged(ModelType::llama, w, {127, 0}, {1, 0}, "int8", fp32).stored ==
        Values{254, 10, 127, 10});
  CHECK(Merged(ModelType::llama, w, {0, 0.25}, {1, 0}, "fp32", fp32).stored[1] == 10.5);
  CHECK_THAT(refusal([&] { Merged(ModelType::llama, w, {0, 1}, {1, 0}, "int8", int8); }),
             Contains("Write fp32"));
}

TEST_CASE("an update to GPT-2's square Conv1D is stored transposed") {
  CHECK(Merged(ModelType::gpt2, {0, 0, 0, 0}, {1, 0}, {0, 2}, "fp32", fp32).stored ==
        Values{0, 2, 0, 0});
}

TEST_CASE("merging never overwrites the base") {
  const Adapted adapted(ModelType::llama, {});
  CHECK_THAT(refusal([&] {
               merge(*adapted.load(), adapted.spec, Tokenizer::bytes(), Recipe("fp32"), fp32,
                     adapted / "adapter/../base");
             }),
             Contains("overwrite"));
}
