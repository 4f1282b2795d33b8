#include <fstream>

#include "tests/models/helpers.h"

using namespace guardbit;
using namespace guardbit::testing;
using Catch::Contains;
using Catch::WithinRel;

namespace {

std::string file_bytes(std::string_view header, size_t data_bytes) {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), 8) + std::string(header) +
         std::string(data_bytes, '\0');
}

TensorEntry entry_of(std::string name, const Tensor& tensor) {
  return {std::move(name), tensor.shape(), {}, [tensor] { return tensor; }};
}

ModelConfig config_with(ModelType family, std::string_view extra) {
  return small_spec(family, extra).config;
}

}  // namespace

TEST_CASE("safetensors are read as the format lays them out") {
  const Scratch scratch;
  // 1 and -2 as little-endian bf16, after an odd byte of a dtype that is only skipped.
  const std::string header = R"({"w":{"dtype":"BF16","shape":[2],"data_offsets":[1,5]},
      "mask":{"dtype":"BOOL","shape":[],"data_offsets":[0,1]},"__metadata__":{"k":"v"},
      "none":{"dtype":"F32","shape":[0,3],"data_offsets":[5,5]}})";
  const Safetensors file(
      scratch.write("a.safetensors", file_bytes(header, 1) + std::string("\x80\x3f\x00\xc0", 4)));
  CHECK(file.at("w", {2}).read().to_vector<double>() == Values{1, -2});
  CHECK(file.at("none", {0, 3}).read().count() == 0);
  CHECK(file.metadata() == Metadata{{"k", "v"}});
  CHECK_THAT(refusal([&] { file.at("mask", {}); }), Contains("stored as BOOL"));
  CHECK_THAT(refusal([&] { file.at("w", {1, 2}); }), Contains("is [2]") && Contains("[1, 2]"));
  CHECK_THAT(refusal([&] { file.at("w", {2}).source()(1, 3); }), Contains("no elements 1 to 3"));
}

TEST_CASE("written tensors come back whole, in slices and transposed") {
  const Format format = GENERATE(fp64, fp32, tf32, fp16, bf16);
  const Scratch scratch;
  Tensor wide = normal({7, 5}, 1, Seed{3});
  const Values expected = wide.to(format).to_vector<double>();
  write_safetensors(scratch / "a.safetensors",
                    {entry_of("odd \"名\"", wide.sliced(0, 0, 1).to(bf16)),
                     {"m", {7, 5}, format, [&] { return wide; }}});

  const Safetensors file(scratch / "a.safetensors");
  CHECK(file.at("odd \"名\"", {1, 5}).dtype == "BF16");
  const StoredTensor& stored = file.at("m", {7, 5});
  CHECK(*stored.format == (format == tf32 ? fp32 : format));
  for (int64_t begin = 0; begin <= 35; ++begin) {
    for (int64_t end = begin; end <= 35; ++end) {
      Values straight, across;
      for (int64_t i = begin; i < end; ++i) {
        straight.push_back(expected[i]);
        across.push_back(expected[i % 7 * 5 + i / 7]);
      }
      REQUIRE(stored.source()(begin, end).to_vector<double>() == straight);
      REQUIRE(stored.transposed_source()(begin, end).to_vector<double>() == across);
    }
  }
}

TEST_CASE("a failed write leaves the earlier file as it was") {
  const Scratch scratch;
  const fs::path path = scratch / "a.safetensors";
  const TensorEntry good = entry_of("x", Tensor::zeros({2, 2}, fp32));
  write_safetensors(path, {good});
  const std::string before = read_file(path);
  CHECK_THROWS(write_safetensors(path, {good, {"y", {1}, {}, []() -> Tensor { fail("gone"); }}}));
  CHECK_THROWS(write_safetensors(path, {{"x", {3}, {}, good.tensor}}));
  CHECK_THROWS(write_safetensors(path, {{"x", {2, 2}, int8, good.tensor}}));
  CHECK_THROWS(write_safetensors(path, {good, good}));
  CHECK(read_file(path) == before);
  CHECK(std::distance(fs::directory_iterator(scratch.path()), {}) == 1);
}

TEST_CASE("a header that lies is refused with the file and the place") {
  const auto one = [](std::string_view fields, size_t bytes) {
    return file_bytes(
        fmt::format(R"({{"w":{{"dtype":"F32","shape":[2],"data_offsets":[0,8]{}}}}})", fields),
        bytes);
  };
  const std::string second = R"(},"x":{"dtype":"F32","shape":[1],"data_offsets":)";
  const std::vector<std::pair<std::string, std::string>> cases{
      {"", "only 0 bytes"},
      {"version https://git-lfs.github.com/spec/v1", "Git LFS"},
      {"<!DOCTYPE html><html>", "the limit is"},
      {file_bytes("{\"w\"", 0), "not valid JSON"},
      {file_bytes("[]", 0), "not a JSON object"},
      {file_bytes(R"({"w":3})", 0), "\"w\" has no dtype"},
      {file_bytes(R"({"__metadata__":{"a":1}})", 0), "__metadata__"},
      {one("", 7), "cut short"},
      {one("", 9), "its tensors end at"},
      {one(R"(,"dtype":"F31")", 8), "unknown dtype \"F31\""},
      {one(R"(,"shape":[3])", 8), "takes 12 bytes"},
      {one(R"(,"shape":[-2,-1])", 8), "list of sizes"},
      {one(R"(,"shape":[2,4611686018427387905])", 8), "too large"},
      {one(R"(,"shape":[0,4611686018427387904,4],"data_offsets":[0,0])", 0), "too large"},
      {one(R"(,"data_offsets":[8,0])", 8), "data_offsets"},
      {one(R"(,"data_offsets":[18446744073709551608,0])", 8), "data_offsets"},
      {one(second + "[4,8]", 8), "\"x\" starts at"},
      {one(second + "[12,16]", 16), "\"x\" starts at"},
  };
  const Scratch scratch;
  CHECK(Safetensors(scratch.write("good.safetensors", one("", 8))).tensors().size() == 1);
  for (const auto& [bytes, expected] : cases) {
    const fs::path path = scratch.write("bad.safetensors", bytes);
    CHECK_THAT(refusal([&] { return Safetensors(path); }),
               Contains(expected) && Contains(path.string()));
  }
}

TEST_CASE("every cut is refused, and a changed header byte is refused or readable") {
  const Scratch scratch;
  const fs::path path = scratch / "a.safetensors";
  write_safetensors(
      path, {entry_of("a", Tensor::zeros({2, 2}, fp16)), entry_of("b", Tensor::zeros({3}, fp32))});
  const std::string whole = read_file(path);
  for (size_t at = 0; at < whole.size(); ++at) {
    std::ofstream(path) << whole.substr(0, at);
    REQUIRE_THROWS_AS(Safetensors(path), InputError);

    std::string changed = whole;
    changed[at] = char(changed[at] ^ (1 << Seed{4}.bits(at) % 7));
    std::ofstream(path) << changed;
    std::optional<Safetensors> file;
    try {
      file.emplace(path);
    } catch (const InputError&) {
      continue;
    }
    for (const auto& item : file->tensors()) {
      if (item.second.format) REQUIRE_NOTHROW(item.second.read());
    }
  }
}

TEST_CASE("a sharded checkpoint is the same model, and its index stays in its folder") {
  const Scratch scratch;
  const fs::path folder = write_small_model(scratch / "m", ModelType::llama);
  const Values expected = logits_at(folder);
  fs::rename(folder / "model.safetensors", scratch / "outside.safetensors");
  const Safetensors whole(scratch / "outside.safetensors");
  std::array<std::vector<TensorEntry>, 2> shards;
  std::string places;
  size_t count = 0;
  for (const auto& [name, tensor] : whole.tensors()) {
    places += fmt::format(R"({}"{}": "{}.safetensors")", count > 0 ? "," : "", name, count % 2);
    shards[count++ % 2].push_back(entry_of(name, tensor.read()));
  }
  write_safetensors(folder / "0.safetensors", shards[0]);
  write_safetensors(folder / "1.safetensors", shards[1]);
  const auto write_index = [&](std::string_view more) {
    scratch.write("m/model.safetensors.index.json",
                  fmt::format(R"({{"weight_map": {{{}{}}}}})", places, more));
  };
  write_index("");
  CHECK(logits_at(folder) == expected);
  CHECK(find_model(folder).files.size() == 4);

  for (const std::string& place :
       {std::string("../outside.safetensors"), whole.path().string(), std::string("..")}) {
    write_index(fmt::format(R"(, "model.norm.weight": "{}")", place));
    CHECK_THAT(refusal([&] { find_model(folder); }), Contains("in its own folder"));
  }
  write_index(R"(, "ghost": "0.safetensors")");
  CHECK_THAT(refusal([&] { find_model(folder); }), Contains("\"ghost\" in 0.safetensors"));
  write_index("");
  fs::remove(folder / "1.safetensors");
  CHECK_THAT(refusal([&] { find_model(folder); }), Contains("1.safetensors"));
}

TEST_CASE("RoPE's theta is read at the top level and from rope_parameters") {
  const char* spelling =
      GENERATE(R"("rope_theta": 500000)", R"("rope_theta": 500000.0, "rope_scaling": null)",
               R"("rope_parameters": {"rope_type": "default", "rope_theta": 500000})",
               R"("rope_theta": 10000, "rope_parameters": {"rope_theta": 500000})");
  const Values frequencies =
      config_with(ModelType::llama, fmt::format(R"("head_dim": 4, {})", spelling)).rope_frequencies;
  REQUIRE(frequencies.size() == 2);
  CHECK(frequencies[0] == 1);
  // exp magnifies the error of its argument, which is about 7.
  CHECK_THAT(frequencies[1], WithinRel(1 / std::sqrt(500000.0), 32 * unit_roundoff(fp64)));
}

TEST_CASE("Llama 3 scaling keeps short wavelengths, stretches long ones and blends between") {
  const char* key = GENERATE("rope_scaling", "rope_parameters");
  const Values frequencies =
      config_with(ModelType::llama, fmt::format(R"("{}": {{"rope_type": "llama3", "factor": 8,
          "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 128}})",
                                                key))
          .rope_frequencies;
  // Unscaled they are 1, 0.1, 0.01 and 0.001, and only 0.1 turns between 1 and 4 times in 128.
  const double smooth = (128 / (2 * M_PI / 0.1) - 1) / 3;
  const Values expected{1, (1 - smooth) * 0.1 / 8 + smooth * 0.1, 0.01 / 8, 0.001 / 8};
  for (size_t i = 0; i < 4; ++i) {
    CHECK_THAT(frequencies[i], WithinRel(expected[i], 64 * unit_roundoff(fp64)));
  }
}

TEST_CASE("a config that would be computed wrongly is refused by name") {
  const std::vector<std::tuple<ModelType, std::string, std::string>> cases{
      {ModelType::llama, R"("model_type": "mistral")", "\"mistral\""},
      {ModelType::llama, R"("model_type": null)", "\"model_type\" is missing"},
      {ModelType::llama, R"("architectures": ["LlamaForTokenClassification"])", "TokenClass"},
      {ModelType::llama, R"("rope_scaling": {"type": "linear", "factor": 2})", "\"linear\""},
      {ModelType::qwen3, R"("rope_parameters": {"rope_type": "yarn"})", "\"yarn\""},
      {ModelType::llama, R"("rope_scaling": {"rope_type": "llama3"})", "\"factor\" is missing"},
      {ModelType::llama, R"("rope_scaling": 2)", "rope_scaling"},
      {ModelType::llama, R"("partial_rotary_factor": 0.5)", "partial_rotary_factor"},
      {ModelType::llama, R"("hidden_act": "relu2")", "\"relu2\""},
      {ModelType::llama, R"("num_key_value_heads": 3)", "divide the 4"},
      {ModelType::llama, R"("head_dim": 7)", "even"},
      {ModelType::llama, R"("head_dim": null, "hidden_size": 30)", "num_attention_heads"},
      {ModelType::llama, R"("hidden_size": "32")", "hidden_size"},
      {ModelType::llama, R"("hidden_size": 0)", "hidden_size"},
      {ModelType::llama, R"("num_hidden_layers": 1000000000)", "num_hidden_layers"},
      {ModelType::llama, R"("vocab_size": 18446744073709551615)", "vocab_size"},
      {ModelType::llama, R"("rms_norm_eps": -1)", "rms_norm_eps"},
      {ModelType::qwen2, R"("use_sliding_window": true, "max_window_layers": 1)", "Sliding"},
      {ModelType::qwen3, R"("layer_types": ["full_attention", "sliding_attention"])", "Sliding"},
      {ModelType::gpt2, R"("quantization_config": {"quant_method": "gptq"})", "gptq"},
      {ModelType::gpt2, R"("activation_function": "gelu")", "\"gelu\""},
      {ModelType::gpt2, R"("scale_attn_by_inverse_layer_idx": true)", "inverse_layer"},
      {ModelType::gpt2, R"("n_head": 5)", "n_head"},
  };
  for (const auto& row : cases) {
    CHECK_THAT(refusal([&] { config_with(std::get<0>(row), std::get<1>(row)); }),
               Contains("config.json") && Contains(std::get<2>(row)));
  }
  CHECK_NOTHROW(
      config_with(ModelType::qwen2, R"("sliding_window": 4, "use_sliding_window": false)"));
  CHECK_NOTHROW(
      config_with(ModelType::qwen2, R"("use_sliding_window": true, "max_window_layers": 2)"));
}

TEST_CASE("a saved model is the same model, and the same bytes each time") {
  const ModelType family = GENERATE(from_range(families));
  const std::string tied = fmt::format(R"("tie_word_embeddings": {})", GENERATE(false, true));
  const Scratch scratch;
  const auto model = describe(small_spec(family, tied), Seed{1});
  disturb(*model, Seed{2});
  CHECK(logits_at(write_small_model(scratch / "a", family, fp32, tied)) == logits_of(*model));
  write_small_model(scratch / "b", family, fp32, tied);
  CHECK(hash_file(scratch / "a/model.safetensors") == hash_file(scratch / "b/model.safetensors"));
}

TEST_CASE("the safetensors header decides storage, whatever the config calls it") {
  const Scratch scratch;
  const fs::path folder = write_small_model(scratch / "m", ModelType::llama, bf16);
  const Values expected = logits_at(folder);
  for (const char* dtype : {"", R"("dtype": "float16")", R"("torch_dtype": "float32")"}) {
    scratch.write("m/config.json", small_config(ModelType::llama, dtype));
    const ModelSpec spec = find_model(folder);
    const auto model = describe(spec);
    CHECK(logits_of(*model) == expected);
    CHECK(stored_format(spec, *model->head().weight) == bf16);
  }
}

TEST_CASE("GPT-2 loads with or without its prefix and its old mask buffers") {
  const Scratch scratch;
  const fs::path folder = write_small_model(scratch / "m", ModelType::gpt2);
  const Values expected = logits_at(folder);
  const std::string prefix = GENERATE("", "transformer.");
  edit_tensors(folder / "model.safetensors", [&](TensorMap& tensors) {
    CHECK(tensors.at("transformer.h.0.attn.c_attn.weight").shape() == Shape{32, 96});
    TensorMap renamed;
    for (const auto& [name, tensor] : tensors) renamed[prefix + name.substr(12)] = tensor;
    renamed[prefix + "h.0.attn.bias"] = Tensor::zeros({1, 1, 64, 64}, fp32);
    renamed[prefix + "h.0.attn.masked_bias"] = Tensor::scalar(-1e4, fp32);
    tensors = renamed;
  });
  CHECK(logits_at(folder) == expected);
}

TEST_CASE("either tied tensor may be stored, and two that differ are untied") {
  const Scratch scratch;
  const fs::path folder = write_small_model(scratch / "m", ModelType::gpt2);
  const Values expected = logits_at(folder);
  const fs::path weights = folder / "model.safetensors";
  edit_tensors(weights, [](TensorMap& t) { t["lm_head.weight"] = t["transformer.wte.weight"]; });
  CHECK(find_model(folder).config.tied);
  SECTION("only the head") {
    edit_tensors(weights, [](TensorMap& t) { t.erase("transformer.wte.weight"); });
    CHECK(logits_at(folder) == expected);
  }
  SECTION("another head") {
    edit_tensors(weights,
                 [](TensorMap& t) { t["lm_head.weight"] = Tensor::zeros({260, 32}, fp32); });
    CHECK(logits_at(folder) == Values(expected.size(), 0));
  }
}

TEST_CASE("a checkpoint that does not fit its config is refused before anything is loaded") {
  const Scratch scratch;
  const fs::path folder = write_small_model(scratch / "m", ModelType::llama);
  const auto with = [&](std::string_view extra) {
    scratch.write("m/config.json", small_config(ModelType::llama, extra));
    return refusal([&] { describe(find_model(folder)); });
  };
  CHECK_THAT(with(R"("num_hidden_layers": 3)"), Contains("no tensor \"model.layers.2."));
  CHECK_THAT(with(R"("num_hidden_layers": 1)"), Contains("layers.1.") && Contains("no place"));
  CHECK_THAT(with(R"("intermediate_size": 40)"), Contains("[48, 32]") && Contains("[40, 32]"));
}

TEST_CASE("a model without its weights can be described but not filled") {
  const Scratch scratch;
  scratch.write("m/config.json", small_config(ModelType::qwen3, R"("torch_dtype": "bfloat16")"));
  CHECK_THAT(refusal([&] { find_model(scratch / "m"); }), Contains("random ones"));
  const ModelSpec spec = find_model(scratch / "m", Fetch::config);
  const auto model = describe(spec);
  CHECK(stored_format(spec, *model->head().weight) == bf16);
  CHECK_THAT(refusal([&] { fill(*model, Recipe("fp32")); }), Contains("without its weights"));
  CHECK(logits_of(*describe(find_model(scratch / "m/config.json"))) ==
        logits_of(*describe(small_spec(ModelType::qwen3))));
}

TEST_CASE("a name that is not a model says what to name") {
  const Scratch scratch;
  const auto finding = [](const fs::path& name) { return refusal([&] { find_model(name); }); };
  CHECK_THAT(finding(scratch / "absent"), Contains("no such file or folder"));
  CHECK_THAT(finding("confg.json"), Contains("no such file or folder"));
  CHECK_THAT(finding(scratch.write("w.safetensors", "")), Contains("Name a folder"));
  scratch.write("run/adapter/adapter_config.json", "{}");
  CHECK_THAT(finding(scratch / "run"), Contains("--adapter"));
  scratch.write("old/config.json", small_config(ModelType::gpt2));
  scratch.write("old/pytorch_model.bin", "");
  CHECK_THAT(finding(scratch / "old"), Contains("save_pretrained"));
}

TEST_CASE("the tokenizer is the chosen one, else the model's, and bytes only for drawn weights") {
  const Scratch scratch;
  const fs::path words = scratch.write("m/tokenizer.json", R"({"model": {"type": "BPE",
      "vocab": {"a": 0, "b": 1, "ab": 2, "c": 3}, "merges": ["a b"]},
      "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false},
      "decoder": {"type": "ByteLevel"}})");
  ModelSpec tiny = find_model("tiny");
  CHECK(find_tokenizer(tiny).size() == 257);
  CHECK(tiny.config.eos == Ids{256});
  CHECK(find_tokenizer(tiny, words).size() == 4);
  CHECK(tiny.config.vocabulary == 4);

  scratch.write("m/config.json", small_config(ModelType::llama, R"("vocab_size": 6,
      "bos_token_id": 1, "eos_token_id": [3, 2])"));
  scratch.write("m/generation_config.json", R"({"eos_token_id": [2, 0]})");
  ModelSpec spec = find_model(scratch / "m", Fetch::tokenizer);
  const Tokenizer own = find_tokenizer(spec);
  CHECK(own.encode("abc") == Ids{2, 3});
  CHECK(own.bos() == 1);
  CHECK(own.eos() == 3);
  CHECK(spec.generation.eos == Ids{2, 0});
  CHECK(find_tokenizer(spec, scratch.write("alone/words.json", read_file(words))).eos() == 3);
  CHECK_THAT(refusal([&] { find_tokenizer(spec, "bytes"); }),
             Contains("257") && Contains("only 6"));

  fs::remove(words);
  const Tokenizer none = find_tokenizer(spec);
  CHECK_THAT(refusal([&] { none.encode("a"); }), Contains("--tokenizer"));
}
