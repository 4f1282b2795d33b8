// libFuzzer's entry points. GUARDBIT_FUZZ names the parser. It may accept an input, or throw an
// InputError whose message is UTF-8; anything else is a find.
//
// An input is the text of several files, with a line of "%%" between them. See seeds/.

#include <algorithm>
#include <array>
#include <cstring>
#include <random>

#include "engine/recipe.h"
#include "engine/text.h"
#include "io/safetensors.h"
#include "io/unicode.h"
#include "models/adapter.h"
#include "models/tokenizer/tokenizer.h"
#include "tests/support/scratch.h"
#include "train/data/questions.h"
#include "train/data/read_text.h"
#include "train/run/provenance.h"
#include "train/run/run_folder.h"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t most);

namespace guardbit {
namespace {

using testing::Scratch;

// Removes the next file's text from the input.
std::string_view take(std::string_view& input) {
  constexpr std::string_view mark = "\n%%\n";
  const std::string_view part = input.substr(0, input.find(mark));
  input.remove_prefix(std::min(input.size(), part.size() + mark.size()));
  return part;
}

void take_file(std::string_view& input, const Scratch& folder, std::string_view name) {
  if (const std::string_view text = take(input); !text.empty()) folder.write(name, text);
}

// A header and then the data. A header that opens with a brace is given its length.
fs::path take_tensors(std::string_view& input, const Scratch& folder, std::string_view name) {
  const std::string_view header = take(input), data = take(input);
  const uint64_t length = header.size();
  const std::string prefix(reinterpret_cast<const char*>(&length), header.starts_with('{') ? 8 : 0);
  return folder.write(name, fmt::format("{}{}{}", prefix, header, data));
}

void require(bool holds, std::string_view what) {
  if (!holds) fail("not so: {}", what);
}

void fuzz_safetensors(std::string_view input) {
  const Scratch folder;
  fs::path path = take_tensors(input, folder, "a.safetensors");
  if (!input.empty()) {
    path = folder.write("model.safetensors.index.json", take(input));
    take_tensors(input, folder, "b.safetensors");
  }
  const Safetensors file(path);
  for (const fs::path& part : file.files()) {
    require(part.parent_path() == folder.path(), "a shard lies beside its index");
  }
  for (const auto& [name, stored] : file.tensors()) {
    const Tensor whole = file.at(name, stored.shape).read();
    const int64_t count = whole.count();
    stored.source()(count / 3, count);
    if (whole.rank() != 2) continue;
    const Tensor expected = whole.transposed().reshaped({count}).sliced(0, count / 3, count);
    const Tensor read = stored.transposed_source()(count / 3, count).contiguous();
    require(std::memcmp(read.data(), expected.data(), expected.bytes()) == 0,
            "a transposed read gives the transpose");
  }
}

void fuzz_tokenizer(std::string_view input) {
  const Scratch folder;
  take_file(input, folder, "tokenizer.json");
  const std::string_view text = take(input);
  for (const char* name : {"tokenizer_config.json", "special_tokens_map.json", "config.json",
                           "chat_template.jinja", "added_tokens.json"}) {
    take_file(input, folder, name);
  }
  const Tokenizer tokenizer = Tokenizer::load(folder.path());
  std::vector<int32_t> ids = tokenizer.encode(text);
  for (const auto& special : {tokenizer.bos(), tokenizer.eos()}) {
    if (special) ids.push_back(*special);
  }
  for (const int32_t id : ids) require(id >= 0 && id < tokenizer.size(), "an id is in range");
  tokenizer.decode(ids);
}

// A file's name, its content, a template's name, and `--columns`. The content may be compressed.
void fuzz_rows(std::string_view input) {
  static const Tokenizer tokenizer = Tokenizer::bytes();
  const Scratch folder;
  const std::string_view name = take(input);
  const std::array extensions{"a.json", "a.csv", "a.tsv", "a.txt"};
  const std::array file{folder.write(extensions[name.size() % extensions.size()], take(input))};
  DataOptions options{.layout = {detail::printable(take(input))},
                      .seq_len = 16,
                      .row_limit = 4096,
                      .vocabulary = 257};
  const std::string columns = detail::printable(input);
  for (const std::string_view entry : split(columns, ',')) {
    if (!entry.empty()) options.columns.emplace_back(entry);
  }
  std::vector<std::string> notes;
  read_questions(file, tokenizer, options, {}, notes);
  for_each_plain_row(file, tokenizer, options, notes, [](const Json& /*row*/) {});

  const Dataset data = Dataset::load(file, tokenizer, options);
  for (int64_t i = 0; i < data.size(); ++i) {
    const Example example = data[i];
    require(example.targets.back() >= 0 && std::ssize(example.inputs) <= data.longest(),
            "an example ends in a target that counts");
    require(!detail::find_bad_utf8(shown(example, tokenizer)), "--show prints UTF-8");
  }
  data.split(0.5, Seed{}).second.save(folder / "held_out.jsonl");
}

// The same reader, from seeds that are gzip and zstd.
void fuzz_compressed(std::string_view input) {
  read_text(Scratch().write("a.txt.gz", input), "utf-8");
}

// config.json, generation_config.json, guardbit.json and adapter_config.json.
void fuzz_settings(std::string_view input) {
  const Scratch folder;
  for (const char* name :
       {"config.json", "generation_config.json", "guardbit.json", "adapter_config.json"}) {
    take_file(input, folder, name);
  }
  const ModelConfig config = parse_config(read_file(folder / "config.json"), "config.json");
  const GenerationConfig generation = GenerationConfig::read(folder.path(), config);
  generation.sampling(config, 1, 5);
  generation.suggested_temperature();
  generation.save(folder.path());
  Provenance::read(folder.path());
  base_of_adapter(folder.path());
  take_tensors(input, folder, "adapter_model.safetensors");
  ModelSpec spec{.config = config};
  fit_vocabulary(spec, folder.path());
  if (config.layers <= 4) load_adapter(*describe(spec), folder.path());
}

void fuzz_recipe(std::string_view input) {
  const Recipe recipe(input);
  const Recipe spelled(recipe.spelled_out());
  const std::vector<std::string> paths{"", "lm_head", "model.layers.2", "model.layers.2.mlp",
                                       "model.layers.26.self_attn.q_proj"};
  for (const std::string& path : paths) {
    for (const Reach reach : {Reach::none, Reach::named, Reach::always}) {
      require(recipe.at(path, reach) == spelled.at(path, reach), "spelling out changes nothing");
    }
  }
  recipe.check(paths);
  const Tensor weight = Tensor::from({0, 1, -3.5, 1e-40, 1e38, 0.1}, {2, 3}, fp32);
  weight.to(recipe.at(paths.back(), Reach::always).frozen).to_vector<double>();
}

// No mutation could match a checksum, so "@0" and "@1" in state.json stand for the shards' own.
void fuzz_checkpoint(std::string_view input) {
  const Scratch folder;
  std::string state(take(input));
  take_file(input, folder, "run.json");
  for (const int rank : {0, 1}) {
    const fs::path file = take_tensors(input, folder, fmt::format("rank-{}.safetensors", rank));
    const size_t at = state.find(fmt::format("@{}", rank));
    if (at != state.npos) state.replace(at, 2, hash_file(file));
  }
  folder.write("state.json", state);
  take_file(input, folder, "metrics.jsonl");
  take_file(input, folder, "checksums.txt");

  const Checkpoint checkpoint(folder.path());
  Module model;
  model.add_parameter("w", {2, 4}, constant_source(0));
  model.add_parameter("b", {2}, constant_source(0));
  checkpoint.supply_weights(model);
  const Recipe recipe("fp16-mixed");
  const Shards shards(model, {}, recipe, cpu());
  Optimizer optimizer(model, {}, LossScaler(recipe.loss_scaling()));
  checkpoint.restore(shards, optimizer);
  optimizer.scaler.update(false);
  check(checkpoint.info().settings);
  RunFolder(folder.path()).begin(checkpoint.info(), checkpoint.progress().step);
}

// Changing bytes at random seldom leaves JSON whole. This swaps one value for an awkward one.
std::string with_another_value(std::string text, unsigned seed) {
  // clang-format off
  constexpr std::array awkward{
      "0", "1", "2", "3", "4", "8", "-1", "0.5", "1e300", "-1e300", "65536", "2147483647",
      "2147483648", "4294967296", "4611686018427387904", "9223372036854775807",
      "-9223372036854775808", "18446744073709551615", "true", "false", "null", "[]", "{}", "[0]",
      "[[]]", "[0,0]", "[0,4611686018427387904,4]", "[1,1,1,1,1,1,1]", R"("")", R"("\u0000")",
      R"("é")", R"("\ud83d\ude00")", R"("../a.safetensors")", R"({"":{}})"};
  // clang-format on
  std::minstd_rand random(seed);
  const auto some_value = [&] {
    const size_t start = text.find_first_of(":[,", random() % (text.size() + 1)) + 1;
    size_t end = start;
    for (int depth = 0; end < text.size(); ++end) {
      const char c = text[end];
      if (depth == 0 && (c == ',' || c == ']' || c == '}')) break;
      depth += (c == '[' || c == '{') - (c == ']' || c == '}');
    }
    return std::pair(start, end - start);
  };
  const auto [start, length] = some_value();
  const auto [other, other_length] = some_value();
  const std::string value =
      random() % 4 == 0 ? text.substr(other, other_length) : awkward[random() % awkward.size()];
  return random() % 8 == 0 ? text.insert(start, value + ",") : text.replace(start, length, value);
}

using Parser = void (*)(std::string_view);

Parser chosen_parser() {
  const char* const name = std::getenv("GUARDBIT_FUZZ");
  for (const auto& [known, parser] : {std::pair<std::string_view, Parser>{"recipe", fuzz_recipe},
                                      {"safetensors", fuzz_safetensors},
                                      {"tokenizer", fuzz_tokenizer},
                                      {"rows", fuzz_rows},
                                      {"compressed", fuzz_compressed},
                                      {"settings", fuzz_settings},
                                      {"checkpoint", fuzz_checkpoint}}) {
    if (name != nullptr && known == name) return parser;
  }
  fail("set GUARDBIT_FUZZ to the name of a folder in tests/fuzz/seeds.");
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const Parser parser = chosen_parser();
  try {
    parser({reinterpret_cast<const char*>(data), size});
  } catch (const InputError& error) {
    // A recipe is quoted as it was typed.
    require(parser == fuzz_recipe || !detail::find_bad_utf8(error.what()), error.what());
  }
  return 0;
}

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t most, unsigned seed) {
  if (seed % 2 == 0 || std::count(data, data + size, '{') == 0)
    return LLVMFuzzerMutate(data, size, most);
  const std::string text = with_another_value({data, data + size}, seed / 2);
  return text.copy(reinterpret_cast<char*>(data), most);
}

}  // namespace guardbit
