// Reads and writes a tokenizer's folder: tokenizer.json, and the settings files beside it.

#include <map>
#include <nlohmann/json.hpp>

#include "engine/error.h"
#include "io/hash.h"
#include "models/tokenizer/state.h"

namespace guardbit {
namespace {

using detail::member;
using detail::text_of;
using detail::TokenizerState;
using detail::TokenizerSteps;

Json read_settings(const fs::path& path) {
  if (!fs::exists(path)) return Json::object();
  Json settings = read_json(path);
  if (!settings.is_object()) {
    refuse("{} must hold a JSON object. Fetch or save the tokenizer again.", path.string());
  }
  return settings;
}

// A token is given as its text, or as an object with options.
std::string_view content_of(const Json& token) {
  return text_of(token.is_object() ? member(token, "content") : token);
}

// The list `added_tokens` of a tokenizer.json, which takes those that other files declare. As in
// transformers, a token keeps the id that it has in the vocabulary, or else takes the next.
class AddedTokenList {
 public:
  explicit AddedTokenList(const Json& file)
      : tokens(member(file, "added_tokens").is_array() ? file["added_tokens"] : Json::array()),
        file_(file) {
    for (size_t i = 0; i < tokens.size(); ++i) {
      if (tokens[i].is_object()) places_[std::string(content_of(tokens[i]))] = i;
    }
  }

  // Only a declaration that `overrules` changes the options of a token that is in the list.
  void add(const Json& token, bool special, bool overrules) {
    const std::string text(content_of(token));
    if (text.empty()) return;
    const auto [place, is_new] = places_.emplace(text, tokens.size());
    if (is_new) {
      tokens.push_back({{"id", id_for(text)},
                        {"content", text},
                        {"single_word", false},
                        {"lstrip", false},
                        {"rstrip", false},
                        {"normalized", !special},
                        {"special", special}});
    }
    for (const char* option : {"single_word", "lstrip", "rstrip", "normalized", "special"}) {
      const Json& value = member(token, option);
      if ((is_new || overrules) && value.is_boolean()) tokens[place->second][option] = value;
    }
  }

  Json tokens;

 private:
  uint64_t id_for(std::string_view text) {
    const auto note = [&](std::string_view token, const Json& id) {
      if (!id.is_number_unsigned() || id > INT32_MAX) return;
      ids_[token] = id;
      next_id_ = std::max(next_id_, id.get<uint64_t>() + 1);
    };
    // Most tokenizers never get here, and are spared indexing their vocabulary twice.
    if (const Json& all = member(member(file_, "model"), "vocab");
        next_id_ == 0 && all.is_object()) {
      for (const auto& [token, id] : all.get_ref<const Json::object_t&>()) note(token, id);
      for (const Json& token : member(file_, "added_tokens"))
        note(content_of(token), member(token, "id"));
    }
    const auto known = ids_.find(text);
    return known != ids_.end() ? known->second : next_id_++;
  }

  const Json& file_;
  detail::TextMap<size_t> places_;
  std::unordered_map<std::string_view, uint64_t> ids_;
  uint64_t next_id_ = 0;
};

// The tokens that settings name by their role, as `pad_token` does, or list as special.
std::vector<Json> special_tokens(const Json& settings) {
  std::vector<Json> tokens;
  for (const char* key : {"bos_token", "eos_token", "unk_token", "sep_token", "pad_token"}) {
    tokens.push_back(member(settings, key));
  }
  for (const auto& [key, value] : settings.items()) {
    if (key.ends_with("_token")) tokens.push_back(value);
  }
  for (const char* key : {"additional_special_tokens", "extra_special_tokens"}) {
    for (const Json& token : member(settings, key)) tokens.push_back(token);
  }
  return tokens;
}

// Returns whether `file` has changed.
bool add_declared_tokens(Json& file, const Json& settings, const fs::path& folder) {
  if (!file.is_object()) return false;
  const std::vector<Json> named = special_tokens(settings);
  std::set<std::string_view> is_named;
  for (const Json& token : named) is_named.insert(content_of(token));

  // transformers 4.34 moved these from added_tokens.json into tokenizer_config.json.
  const Json& decoder = member(settings, "added_tokens_decoder");
  const Json older = decoder.is_null() ? read_settings(folder / "added_tokens.json") : Json();
  std::multimap<int64_t, Json> by_id;
  for (const auto& [id, token] : decoder.items()) {
    by_id.emplace(std::strtoll(id.c_str(), nullptr, 10), token);
  }
  for (const auto& [text, id] : older.items()) {
    by_id.emplace(id.is_number_integer() ? id.get<int64_t>() : 0, text);
  }

  AddedTokenList list(file);
  const Json before = list.tokens;
  for (const auto& [id, token] : by_id) {
    list.add(token, is_named.contains(content_of(token)) || member(token, "special") == true, true);
  }
  for (const Json& token : named) list.add(token, true, false);
  if (list.tokens == before) return false;
  file["added_tokens"] = std::move(list.tokens);
  return true;
}

// Returns whether `file` has changed.
bool obey_settings(Json& file, const Json& settings, const fs::path& folder) {
  if (member(settings, "split_special_tokens") == true) {
    refuse(
        "{}: \"split_special_tokens\" is not supported, since a template spells its markers out. "
        "Set it to false.",
        (folder / "tokenizer_config.json").string());
  }
  const Json& step = member(file, "pre_tokenizer");
  const bool lacks_space = member(settings, "add_prefix_space") == true &&
                           member(step, "type") == "ByteLevel" &&
                           member(step, "add_prefix_space") != true;
  if (lacks_space) file["pre_tokenizer"]["add_prefix_space"] = true;
  return add_declared_tokens(file, settings, folder) || lacks_space;
}

// tokenizer_config.json, with what only the older special_tokens_map.json says.
Json gather_settings(const fs::path& folder) {
  Json settings = read_settings(folder / "tokenizer_config.json");
  const Json older = read_settings(folder / "special_tokens_map.json");
  const auto as_text = [](const Json& token) { return Json(content_of(token)); };
  for (const char* key : {"bos_token", "eos_token", "pad_token", "unk_token", "sep_token",
                          "cls_token", "mask_token", "additional_special_tokens"}) {
    const Json& value = member(older, key);
    if (value.is_null() || !member(settings, key).is_null()) continue;
    settings[key] = value.is_array() ? value : as_text(value);
    if (!value.is_array()) continue;
    for (Json& token : settings[key]) token = as_text(token);
  }
  return settings;
}

// `role` is "bos" or "eos".
std::optional<int32_t> special_id(const TokenizerSteps& steps, const std::string& role,
                                  const Json& settings, const fs::path& folder,
                                  std::optional<int32_t> fallback) {
  if (const auto id = steps.find(content_of(member(settings, (role + "_token").c_str()))))
    return id;
  const Json config = read_settings(folder / "config.json");
  // Iterating visits the items of a list, or else the one value.
  for (const Json& id : member(config, (role + "_token_id").c_str())) {
    if (id.is_number_unsigned() && id.get<uint64_t>() < steps.texts.size())
      return id.get<int32_t>();
  }
  return fallback && size_t(*fallback) < steps.texts.size() ? fallback : std::nullopt;
}

std::string read_chat_template(const Json& settings, const fs::path& folder) {
  if (const fs::path file = folder / "chat_template.jinja"; fs::exists(file)) {
    return read_file(file, json_size_limit);
  }
  const Json& stated = member(settings, "chat_template");
  for (const Json& named : stated) {
    if (member(named, "name") == "default") return std::string(text_of(member(named, "template")));
  }
  if (stated.is_array() && !stated.empty()) {
    // Any text will do that is no known template, so that none is taken for this model's.
    return "{{ raise_exception('None of the chat templates is named default.') }}";
  }
  return std::string(text_of(stated));
}

// One file then says all that was gathered from several.
std::string settings_to_save(const TokenizerState& state, Json settings) {
  for (const auto& [key, id] : {std::pair{"bos_token", state.bos}, {"eos_token", state.eos}}) {
    // transformers would turn an ordinary token that is named here into an added one.
    if (id && state.steps->added.contains(state.steps->texts[*id])) {
      settings[key] = state.steps->texts[*id];
    }
  }
  if (!state.chat_template.empty() && !member(settings, "chat_template").is_array()) {
    settings["chat_template"] = state.chat_template;
  }
  if (!settings.contains("tokenizer_class"))
    settings["tokenizer_class"] = "PreTrainedTokenizerFast";
  return settings.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace

Tokenizer Tokenizer::bytes() {
  const Json file = detail::byte_tokenizer_file();
  State state{.steps = std::make_shared<TokenizerSteps>(
                  TokenizerSteps::read(file.dump(2) + "\n", file, "the byte tokenizer")),
              .eos = 256};
  state.settings = settings_to_save(state, Json::object());
  return Tokenizer(std::make_shared<State>(std::move(state)));
}

Tokenizer Tokenizer::load(const fs::path& folder_or_file, const Options& options) {
  const bool is_folder = fs::is_directory(folder_or_file);
  const fs::path path = is_folder ? folder_or_file / "tokenizer.json" : folder_or_file;
  const fs::path folder = path.parent_path();
  if (is_folder && !fs::exists(path)) {
    refuse(
        "{} has no tokenizer.json, and vocab.json or a SentencePiece model cannot stand in. "
        "Write one with transformers' save_pretrained, or name another with --tokenizer.",
        folder.string());
  }
  std::string json = read_file(path, json_size_limit);
  Json file = parse_json(json, path.string());
  Json settings = gather_settings(folder);
  if (options.declared == Declared::anywhere && obey_settings(file, settings, folder)) {
    json = file.dump() + "\n";
  }
  const auto steps =
      std::make_shared<TokenizerSteps>(TokenizerSteps::read(std::move(json), file, path.string()));
  State state{.steps = steps,
              .bos = steps->opening ? steps->opening
                                    : special_id(*steps, "bos", settings, folder, options.bos),
              .eos = special_id(*steps, "eos", settings, folder, options.eos),
              .chat_template = read_chat_template(settings, folder),
              .folder = folder.empty() ? "." : folder};
  state.settings = settings_to_save(state, std::move(settings));
  return Tokenizer(std::make_shared<State>(std::move(state)));
}

Tokenizer Tokenizer::missing(std::string message) {
  return Tokenizer(std::make_shared<State>(State{.absence = std::move(message)}));
}

Tokenizer Tokenizer::ending_with(int32_t eos) const {
  State state = *state_;
  state.eos = eos;
  state.settings = settings_to_save(state, parse_json(state.settings, "the tokenizer's settings"));
  return Tokenizer(std::make_shared<State>(std::move(state)));
}

std::string Tokenizer::hash() const {
  Hash hash;
  if (is_missing()) return hash.hex();
  hash.add(state_->steps->json);
  hash.add(fmt::format("{} {} {}", bos().value_or(-1), eos().value_or(-1), chat_template()));
  return hash.hex();
}

void Tokenizer::save(const fs::path& folder) const {
  if (is_missing()) return;
  write_file(folder / "tokenizer.json", state_->steps->json);
  write_file(folder / "tokenizer_config.json", state_->settings);
}

}  // namespace guardbit
