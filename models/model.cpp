#include "models/model.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "engine/error.h"
#include "engine/formats/packing.h"
#include "io/json.h"
#include "models/compressed/matrices.h"
#include "models/compressed/schemes.h"
#include "models/stored_tensors.h"

namespace guardbit {
namespace {

constexpr uint64_t config_size_limit = uint64_t{16} << 20;
const std::string head_name = "lm_head.weight";

// The throwing forms would turn a name that is too long, say, into an internal error.
fs::file_type type_of(const fs::path& path) {
  std::error_code ignored;
  return fs::status(path, ignored).type();
}
bool is_folder(const fs::path& path) { return type_of(path) == fs::file_type::directory; }
bool is_file(const fs::path& path) { return type_of(path) == fs::file_type::regular; }

ModelConfig tiny_config(const Tokenizer& tokenizer) {
  const auto id = [](std::optional<int32_t> token) { return token ? Json(*token) : Json(); };
  const Json file{{"model_type", "llama"},
                  {"vocab_size", tokenizer.size()},
                  {"hidden_size", 128},
                  {"intermediate_size", 512},
                  {"num_hidden_layers", 4},
                  {"num_attention_heads", 4},
                  {"num_key_value_heads", 4},
                  {"max_position_embeddings", 2048},
                  {"rms_norm_eps", 1e-5},
                  {"rope_theta", 1e4},
                  {"tie_word_embeddings", true},
                  {"bos_token_id", id(tokenizer.bos())},
                  {"eos_token_id", id(tokenizer.eos())}};
  return parse_config(file.dump(), "tiny");
}

void read_config(ModelSpec& spec, const fs::path& path) {
  spec.files = {path};
  spec.config = parse_config(read_file(path, config_size_limit), path.string());
  if (auto found = detail::read_compression(spec.config, path.string())) {
    spec.compression = std::make_shared<detail::Compression>(std::move(*found));
  }
}

// The folder of what is neither a file nor a folder here. `kind` is "model" or "tokenizer".
fs::path fetch_named(const std::string& name, Fetch what, std::string_view kind,
                     std::string_view choices) {
  require_hub_id(name, kind, choices);
  return fetch_model(name, what);
}

void require_config(const fs::path& folder) {
  if (is_file(folder / "config.json")) return;
  std::string fix = "Name a folder that transformers' save_pretrained wrote.";
  if (is_file(folder / "model" / "config.json")) {
    fix = fmt::format("The run's model is {}.", (folder / "model").string());
  }
  for (const fs::path& place : {folder, folder / "adapter"}) {
    if (!is_file(place / "adapter_config.json")) continue;
    fix = fmt::format("Pass {} as --adapter, and its base model as --model.", place.string());
  }
  refuse("{} is not a model: it has no config.json. {}", folder.string(), fix);
}

Safetensors open_weights(const fs::path& folder) {
  for (const char* name : {"model.safetensors", "model.safetensors.index.json"}) {
    if (is_file(folder / name)) return detail::open_unwrapped(folder / name);
  }
  if (is_file(folder / "pytorch_model.bin") || is_file(folder / "pytorch_model.bin.index.json")) {
    refuse(
        "{} has its weights as pytorch_model.bin, and only safetensors are read. Load it in "
        "transformers and call save_pretrained.",
        folder.string());
  }
  refuse(
      "{} has no model.safetensors or model.safetensors.index.json. Add the weights, or name {} "
      "to start from random ones.",
      folder.string(), (folder / "config.json").string());
}

// The name that the checkpoint has a parameter under, or else the parameter's own. A model saved
// without its head has no "model." or "transformer." in its names, and of two tied tensors either
// may be the one that was kept.
std::string stored_name(const ModelSpec& spec, const std::string& name) {
  const std::string embedding = spec.config.family->embedding_path() + ".weight";
  const bool shared = spec.config.tied && (name == embedding || name == head_name);
  const std::string& own = shared ? embedding : name;
  const std::string headless = own == head_name ? own : own.substr(own.find('.') + 1);
  for (const std::string& spelling : {own, headless, shared ? head_name : own}) {
    if (spec.weights->find(spelling) != nullptr) return spelling;
  }
  return name;
}

const StoredTensor* find_stored(const ModelSpec& spec, const std::string& name) {
  return spec.weights->find(stored_name(spec, name));
}

// Null unless the checkpoint has this module's matrix as codes and scales.
const Format* quantised_format(const ModelSpec& spec, const std::string& module) {
  if (!spec.compression) return nullptr;
  const auto found = spec.compression->weights.find(module);
  return found == spec.compression->weights.end() ? nullptr : &found->second;
}

const Format* quantised_format(const ModelSpec& spec, const Parameter& parameter) {
  return parameter.shape.size() == 2 ? quantised_format(spec, parameter.module) : nullptr;
}

// As in transformers, a stored head that differs from the embedding overrules the config.
bool has_own_head(const ModelSpec& spec) {
  const StoredTensor* head = spec.weights->find(head_name);
  if (quantised_format(spec, "lm_head") != nullptr) return true;
  if (quantised_format(spec, spec.config.family->embedding_path()) != nullptr)
    return head != nullptr;
  const StoredTensor* embedding = find_stored(spec, head_name);
  if (head == nullptr || head == embedding) return false;
  if (head->shape != embedding->shape) return true;
  constexpr int64_t piece = 1 << 20;
  for (int64_t at = 0, count = element_count(head->shape); at < count; at += piece) {
    const int64_t end = std::min(count, at + piece);
    if (!detail::same_values(embedding->source()(at, end), head->source()(at, end))) return true;
  }
  return false;
}

// Older checkpoints hold masks and RoPE tables, and some hold heads for other tasks.
bool may_go_unused(std::string_view name) {
  for (const char* end : {".attn.bias", ".attention.bias", ".masked_bias", "rotary_emb.inv_freq"}) {
    if (name.ends_with(end)) return true;
  }
  return name == head_name || name.starts_with("v_head.") || name.starts_with("score.");
}

// Calibrated scales of activations, in whose place a recipe has to name a format.
bool is_activation_scale(std::string_view name) {
  return std::ranges::any_of(std::array{".input_scale", ".input_zero_point", ".input_global_scale",
                                        ".k_scale", ".k_zero_point", ".v_scale", ".v_zero_point"},
                             [&](const char* end) { return name.ends_with(end); });
}

void attach_weights(Transformer& model, const ModelSpec& spec) {
  std::set<std::string> used;
  for (Parameter* parameter : model.parameters()) {
    const std::string name = stored_name(spec, parameter->name);
    used.insert(name);
    const bool is_table = parameter == model.embedding().weight || parameter == model.head().weight;
    if (!spec.is_resized || !is_table) {
      if (const Format* format = quantised_format(spec, *parameter)) {
        detail::attach_compressed(*parameter, *format, *spec.weights, used);
      } else {
        parameter->source = detail::stored_source(model, *parameter, *spec.weights, name);
      }
      continue;
    }
    // `load_adapter` replaces this source, if the adapter is whole.
    parameter->source = [name](int64_t /*begin*/, int64_t /*end*/) -> Tensor {
      refuse(
          "the adapter has another vocabulary than its base, but no \"{}\" to match. Save it in "
          "PEFT with save_embedding_layers=True.",
          name);
    };
  }
  for (const auto& [name, tensor] : spec.weights->tensors()) {
    if (used.contains(name) || may_go_unused(name)) continue;
    if (spec.compression && !spec.compression->activations.empty() && is_activation_scale(name))
      continue;
    refuse(
        "{} has a tensor \"{}\", for which the model of config.json has no place. Check that "
        "the two files are of the same model.",
        tensor.file->path().string(), tensor.name);
  }
}

bool is_factor(const Parameter& parameter) {
  return parameter.name.ends_with(".lora_A.weight") || parameter.name.ends_with(".lora_B.weight");
}

}  // namespace

void ModelSpec::add_end_token(int32_t id) {
  for (std::vector<int32_t>* ids : {&config.eos, &generation.eos}) {
    // First, since some tools read only one.
    if (std::count(ids->begin(), ids->end(), id) == 0) ids->insert(ids->begin(), id);
  }
}

ModelSpec find_model(const std::string& name, Fetch what) {
  ModelSpec spec{.name = name};
  if (name == "tiny") {
    spec.config = tiny_config(Tokenizer::bytes());
    return spec;
  }
  if (is_file(name)) {
    for (const char* end : {".safetensors", ".safetensors.index.json", ".bin", ".gguf", ".pt"}) {
      if (!name.ends_with(end)) continue;
      refuse("{} is not a whole model. Name a folder with config.json and safetensors.", name);
    }
    read_config(spec, name);
    if (spec.compression) {
      refuse(
          "{} has a \"quantization_config\", but weights that are drawn have no codes. Name the "
          "model's folder, or remove that key.",
          name);
    }
    spec.generation.eos = spec.config.eos;
    return spec;
  }

  spec.folder = is_folder(name)
                    ? fs::path(name)
                    : fetch_named(name, Fetch::config, "model", "tiny, a folder, a config.json");
  require_config(spec.folder);
  read_config(spec, spec.folder / "config.json");
  // Only now, so that an architecture is refused before its weights are downloaded.
  if (!is_folder(name)) {
    spec.commit = spec.folder.filename();
    fetch_model(name.substr(0, name.find('@')) + "@" + spec.commit, what);
  }
  spec.generation = GenerationConfig::read(spec.folder, spec.config);
  try {
    spec.weights = open_weights(spec.folder);
  } catch (const InputError&) {
    // A plan can be made before the weights have arrived.
    if (what == Fetch::all) throw;
    return spec;
  }
  spec.weights->rename([&](const std::string& stored) {
    // The names of a quantised head's tensors all start with that of its weight.
    const std::string_view head = spec.config.family->stored_head;
    return stored.starts_with(head) ? head_name + stored.substr(head.size()) : stored;
  });
  spec.files.insert(spec.files.end(), spec.weights->files().begin(), spec.weights->files().end());
  if (spec.config.tied && has_own_head(spec)) spec.config.tied = false;
  return spec;
}

Tokenizer find_tokenizer(ModelSpec& spec, const std::string& choice, Tokenizer::Declared declared) {
  fs::path place = choice.empty() ? spec.folder : "";
  if (!choice.empty() && choice != "bytes") {
    place = is_file(choice) || is_folder(choice)
                ? fs::path(choice)
                : fetch_named(choice, Fetch::tokenizer, "tokenizer",
                              "bytes, a folder, a tokenizer.json");
  } else if (!place.empty() && !is_file(place / "tokenizer.json")) {
    // Bytes would feed a trained model ids that mean something else to it.
    return Tokenizer::missing(fmt::format(
        "{} has trained weights and no tokenizer.json. Name the tokenizer that it was trained "
        "with, as --tokenizer FOLDER, a hub id or bytes. If it has tokenizer.model or vocab.json, "
        "transformers' save_pretrained writes one from them.",
        spec.name));
  }

  ModelConfig& config = spec.config;
  const bool tiny = spec.name == "tiny";
  Tokenizer::Options options{.declared = declared};
  if (!tiny) options.bos = config.bos;
  if (!tiny && !config.eos.empty()) options.eos = config.eos.front();
  Tokenizer tokenizer = place.empty() ? Tokenizer::bytes() : Tokenizer::load(place, options);
  if (tiny) {
    config = tiny_config(tokenizer);
  } else if (tokenizer.ordinary_size() > config.vocabulary) {
    // An added token past the last row, such as a padding token, does no harm until a text has it.
    refuse(
        "the tokenizer ({}) has {} ids, but the model {} has only {}. Name the model's own with "
        "--tokenizer.",
        place.empty() ? "bytes" : place.string(), tokenizer.size(), spec.name, config.vocabulary);
  }
  // The model's own files cannot know of another tokenizer's end token.
  const bool is_own = !spec.folder.empty() && place == spec.folder;
  if (const auto eos = tokenizer.eos(); eos && *eos < config.vocabulary && !is_own) {
    spec.add_end_token(*eos);
  }
  return tokenizer;
}

std::unique_ptr<Transformer> describe(const ModelSpec& spec, Seed seed) {
  auto model = std::make_unique<Transformer>(spec.config, seed.with("weights"));
  if (spec.has_weights()) {
    attach_weights(*model, spec);
  } else if (!spec.folder.empty()) {
    // Random weights must never stand in for a checkpoint's.
    for (Parameter* parameter : model->parameters()) {
      parameter->source = [name = spec.name](int64_t /*begin*/, int64_t /*end*/) -> Tensor {
        refuse("{} was found without its weights. Find it with Fetch::all to load them.", name);
      };
      // A plan counts the matrices as they would be packed.
      if (const Format* format = quantised_format(spec, *parameter)) {
        parameter->codes_format =
            detail::with_scales_in(*format, spec.config.declared_format.value_or(fp32));
        parameter->read_codes = [read = parameter->source] {
          return detail::Quantised{read(0, 0)};
        };
      }
    }
  }
  return model;
}

std::optional<Format> stored_format(const ModelSpec& spec, const Parameter& parameter) {
  if (spec.folder.empty() || is_factor(parameter)) return {};
  if (!spec.has_weights()) return spec.config.declared_format;
  const StoredTensor* tensor = find_stored(spec, parameter.name);
  return tensor != nullptr ? tensor->format : std::nullopt;
}

void save_model(Transformer& model, const ModelSpec& spec, const Tokenizer& tokenizer,
                const fs::path& folder, const Whole& whole,
                const std::optional<Format>& quantised) {
  if (quantised && spec.config.family->stores_transposed) {
    refuse(
        "{} cannot be written as {}: in transformers its layers are Conv1D, and "
        "compressed-tensors quantises only Linear. Write it unquantised.",
        spec.name, quantised->name);
  }
  // transformers loads every tensor in the config's dtype, so that must hold them all.
  std::optional<Format> common;
  const Whole noting = [&](const Parameter& parameter) {
    Tensor tensor = whole(parameter);
    const Format format = tensor.format();
    if (!common || holds(format, *common)) {
      common = format;
    } else if (!holds(*common, format)) {
      common = fp32;
    }
    return tensor;
  };
  std::vector<TensorEntry> entries;
  for (const Parameter* parameter : model.parameters()) {
    if (is_factor(*parameter)) continue;
    if (quantised && parameter->reach == Reach::always) {
      std::ranges::move(detail::compressed_entries(*parameter, *quantised, whole),
                        std::back_inserter(entries));
      continue;
    }
    const std::string name(parameter->name == head_name ? spec.config.family->stored_head
                                                        : parameter->name);
    entries.push_back(detail::stored_entry(model, *parameter, name, noting));
  }

  detail::make_folder(folder);
  write_safetensors(folder / "model.safetensors", entries);
  tokenizer.save(folder);
  if (!spec.generation.json.empty()) spec.generation.save(folder);
  // Last, so that a new folder is not taken for a model until it is whole.
  ModelConfig config = spec.config;
  config.tied = model.head().is_tied();
  const std::string json = config_json(config, *common);
  write_file(folder / "config.json",
             quantised ? detail::with_compression(json, *config.family, *quantised) : json);
}

}  // namespace guardbit
