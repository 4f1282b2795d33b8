// Reads tokenizer.json.

#include <bitset>
#include <nlohmann/json.hpp>

#include "engine/error.h"
#include "io/json.h"
#include "models/tokenizer/state.h"

namespace guardbit::detail {
namespace {

constexpr int64_t id_limit = 1 << 22;
constexpr size_t step_limit = 32, token_limit = 1 << 16;
// Each length of added token costs a look-up at each place in the text.
constexpr size_t added_token_limit = 1024;

// The split that a ByteLevel step stands for.
constexpr std::string_view gpt2_words =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

// The file spells each byte as a visible character: itself where Latin-1 has one, else the next
// free code point from U+0100.
struct Alphabet {
  std::array<int, 256> code_of{};
  std::array<int, 0x800> byte_of{};

  constexpr Alphabet() {
    byte_of.fill(-1);
    for (int byte = 0, spare = 0x100; byte < 256; ++byte) {
      const bool is_visible = (byte > ' ' && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
      code_of[byte] = is_visible ? byte : spare++;
      byte_of[code_of[byte]] = byte;
    }
  }
};
constexpr Alphabet alphabet;

std::string spell(int byte) {
  const int code = alphabet.code_of[byte];
  if (code < 0x80) return {static_cast<char>(code)};
  return {static_cast<char>(0xC0 | code >> 6), static_cast<char>(0x80 | (code & 0x3F))};
}

// Nothing if the spelling has a character outside the alphabet. JSON strings are valid UTF-8.
std::optional<std::string> unspell(std::string_view spelling) {
  std::string bytes;
  for (size_t at = 0; at < spelling.size(); ++at) {
    int code = static_cast<uint8_t>(spelling[at]);
    if (code >= 0xE0) return std::nullopt;
    if (code >= 0x80) code = (code & 0x1F) << 6 | (spelling[++at] & 0x3F);
    if (alphabet.byte_of[code] < 0) return std::nullopt;
    bytes += static_cast<char>(alphabet.byte_of[code]);
  }
  return bytes;
}

std::string_view type_of(const Json& step) { return text_of(member(step, "type")); }

// A step may be missing, single, or a Sequence that lists others under `key`.
void flatten(const Json& step, const char* key, std::vector<const Json*>& steps) {
  if (type_of(step) == "Sequence") {
    for (const Json& inner : member(step, key)) flatten(inner, key, steps);
  } else if (!step.is_null()) {
    steps.push_back(&step);
  }
}

class TokenizerReader {
 public:
  TokenizerReader(TokenizerSteps& steps, std::string where)
      : steps_(steps), where_(std::move(where)) {}

  void read(const Json& root) {
    const Json& model = member(root, "model");
    check_model(model);
    on_characters_ = member(model, "byte_fallback") == true;
    read_normalizer(member(root, "normalizer"));
    read_pre_tokenizer(member(root, "pre_tokenizer"));
    read_vocabulary(model);
    read_merges(member(model, "merges"));
    for (const Json& token : member(root, "added_tokens")) read_added_token(token);
    read_post_processor(member(root, "post_processor"));
  }

 private:
  std::vector<const Json*> steps_of(const Json& step, const char* key) const {
    std::vector<const Json*> steps;
    flatten(step, key, steps);
    if (steps.size() > step_limit) {
      damaged(fmt::format("it has more than the limit of {} {}", step_limit, key));
    }
    return steps;
  }

  [[noreturn]] void unsupported(std::string_view what, std::string_view name) const {
    refuse(
        "{}: the {} \"{}\" is not supported. Use a byte-level BPE tokenizer, as GPT-2, SmolLM2, "
        "Llama 3 and Qwen have, or one that falls back to bytes, as Llama 2 has.",
        where_, what, excerpt(name));
  }

  [[noreturn]] void damaged(std::string_view fault) const {
    refuse("{}: {}. Fetch or save the tokenizer again.", where_, fault);
  }

  void check_model(const Json& model) const {
    // GPT-2's file is older than the field.
    if (!type_of(model).empty() && type_of(model) != "BPE") unsupported("model", type_of(model));
    if (!member(model, "vocab").is_object() || member(model, "vocab").empty()) {
      damaged("it has no model.vocab");
    }
    for (const char* option : {"dropout", "continuing_subword_prefix", "end_of_word_suffix"}) {
      const Json& value = member(model, option);
      const bool is_off = value.is_null() || value == false || value == 0 ||
                          (value.is_string() && text_of(value).empty());
      if (!is_off) unsupported("BPE option", option);
    }
    if (!member(model, "merges").is_array()) unsupported("model", "without merges");
  }

  // SentencePiece's tokenizers write a space as one other character, U+2581.
  const std::string& note_space(std::string_view mark) {
    static const Pattern one_character(R"(\A[^ \\]\z)", "a space");
    if (!one_character.find(mark) || (!space_.empty() && mark != space_)) {
      unsupported("spelling of a space", mark);
    }
    return space_ = mark;
  }

  void read_normalizer(const Json& normalizer) {
    for (const Json* step : steps_of(normalizer, "normalizers")) {
      const std::string_view type = type_of(*step);
      std::vector<Normaliser>& all = steps_.normalisers;
      if (type == "NFC") {
        all.push_back({.nfc = true});
      } else if (type == "Prepend" && on_characters_) {
        all.push_back({.prefix = note_space(text_of(member(*step, "prepend")))});
        steps_.adds_space_in_front = true;
      } else if (type == "Replace" && on_characters_ &&
                 member(member(*step, "pattern"), "String") == " ") {
        // One pass does both this and a Prepend before it, and so spares a copy of the text.
        if (all.empty() || all.back().nfc) all.emplace_back();
        all.back().from = " ";
        all.back().to = note_space(text_of(member(*step, "content")));
      } else {
        unsupported("normalizer", type);
      }
    }
  }

  void read_pre_tokenizer(const Json& pre_tokenizer) {
    const std::vector<const Json*> steps = steps_of(pre_tokenizer, "pretokenizers");
    if (!on_characters_ && steps.empty()) unsupported("pre-tokenizer", "null");
    if (!on_characters_ && type_of(*steps.back()) != "ByteLevel") {
      unsupported("last pre-tokenizer", type_of(*steps.back()));
    }
    for (const Json* step : steps) {
      Splitter& splitter = steps_.splitters.emplace_back();
      if (!on_characters_ && step == steps.back()) {
        if (member(*step, "add_prefix_space") == true) splitter.prefix = Splitter::Prefix::always;
        if (member(*step, "use_regex") != false) splitter.pattern.emplace(gpt2_words, where_);
      } else if (on_characters_ && type_of(*step) == "Metaspace") {
        read_metaspace(*step, splitter);
      } else if (on_characters_ && type_of(*step) == "ByteLevel") {
        unsupported("BPE option", "byte_fallback, with ByteLevel");
      } else {
        splitter.pattern.emplace(pattern_of(*step), where_);
      }
    }
  }

  void read_metaspace(const Json& step, Splitter& splitter) {
    splitter.space = note_space(text_of(member(step, "replacement")));
    const Json& scheme = member(step, "prepend_scheme");
    if (scheme != "never" && member(step, "add_prefix_space") != false) {
      splitter.prefix =
          scheme == "first" ? Splitter::Prefix::first_piece : Splitter::Prefix::always;
      steps_.adds_space_in_front = true;
    }
    if (member(step, "split") == false) return;
    splitter.pattern.emplace(fmt::format(R"(\Q{0}\E[^\Q{0}\E]*+)", space_), where_);
  }

  std::string_view pattern_of(const Json& step) const {
    if (type_of(step) == "Digits") {
      return member(step, "individual_digits") == true ? R"(\p{N})" : R"(\p{N}+)";
    }
    if (type_of(step) != "Split") unsupported("pre-tokenizer", type_of(step));
    const std::string_view behavior = text_of(member(step, "behavior"));
    if (behavior != "Isolated") unsupported("Split behavior", behavior);
    const Json& pattern = member(step, "pattern");
    if (!member(pattern, "Regex").is_string()) unsupported("Split pattern", pattern.dump());
    return text_of(member(pattern, "Regex"));
  }

  // Records what the id decodes to.
  int32_t define(const Json& id, const std::string& text) {
    if (!id.is_number_unsigned() || id.get<uint64_t>() >= id_limit) {
      damaged(
          fmt::format("a token has the id {}, where a whole number below the limit of {} "
                      "belongs",
                      excerpt(id.dump()), id_limit));
    }
    const auto number = id.get<int32_t>();
    if (number >= std::ssize(steps_.texts)) steps_.texts.resize(number + 1);
    if (!steps_.texts[number].empty()) damaged(fmt::format("two tokens have the id {}", number));
    steps_.texts[number] = text;
    return number;
  }

  // The form in which Bpe holds a token: its bytes, or its characters as the file spells them.
  std::optional<std::string> symbols_of(std::string_view spelling) const {
    return on_characters_ ? std::optional(std::string(spelling)) : unspell(spelling);
  }

  std::string decoded(const std::string& spelling) const {
    if (!on_characters_) return unspell(spelling).value_or(spelling);
    if (const auto byte = Bpe::fallback_byte(spelling)) return {*byte};
    std::string text = spelling;
    for (size_t at = 0; !space_.empty() && (at = text.find(space_, at)) != text.npos;) {
      text.replace(at, space_.size(), " ");
    }
    return text;
  }

  void read_vocabulary(const Json& model) {
    const auto& entries = member(model, "vocab").get_ref<const Json::object_t&>();
    TextMap<int32_t> vocabulary(entries.size());
    std::bitset<256> bytes;
    for (const auto& [spelling, id] : entries) {
      if (spelling.size() > token_limit) {
        damaged(fmt::format("a token is longer than the limit of {} bytes", token_limit));
      }
      const std::string text = decoded(spelling);
      const int32_t number = define(id, text);
      if (const auto symbols = symbols_of(spelling)) vocabulary.emplace(*symbols, number);
      if (text.size() == 1) bytes.set(static_cast<uint8_t>(text[0]));
    }
    if (!bytes.all() && !member(model, "unk_token").is_null()) {
      unsupported("BPE option", "unk_token");
    }
    steps_.ordinary_size = static_cast<int32_t>(steps_.texts.size());
    steps_.bpe =
        Bpe(std::move(vocabulary), on_characters_ ? Bpe::Symbols::characters : Bpe::Symbols::bytes,
            member(model, "ignore_merges") == true);
  }

  // A merge is "a b" or, since version 0.20 of the library, ["a", "b"].
  void read_merges(const Json& merges) {
    for (const Json& merge : merges) {
      std::optional<std::string> left, right;
      if (merge.is_array() && merge.size() == 2) {
        left = symbols_of(text_of(merge[0]));
        right = symbols_of(text_of(merge[1]));
      } else if (const std::string_view pair = text_of(merge); pair.starts_with("#version")) {
        continue;
      } else if (const size_t space = pair.find(' '); space != pair.npos) {
        left = symbols_of(pair.substr(0, space));
        right = symbols_of(pair.substr(space + 1));
      }
      if (!left || !right || !steps_.bpe.add_merge(*left, *right)) {
        damaged(fmt::format("the merge {} does not join two tokens of the vocabulary into a third",
                            excerpt(merge.dump())));
      }
    }
  }

  void read_added_token(const Json& token) {
    const std::string text(text_of(member(token, "content")));
    if (text.empty()) damaged("an added token has no content");
    if (text.size() > added_token_limit) {
      damaged(fmt::format("the added token \"{}\" is longer than the limit of {} bytes",
                          excerpt(text), added_token_limit));
    }
    if (member(token, "single_word") == true) unsupported("added-token option", "single_word");
    // It may be in the vocabulary too, where its text was taken for spelled bytes.
    const Json& id = member(token, "id");
    if (id.is_number_unsigned() && id.get<uint64_t>() < steps_.texts.size()) {
      std::string& known = steps_.texts[id.get<size_t>()];
      if (known == text || known == decoded(text)) known.clear();
    }
    const AddedTokens::Token added{.id = define(id, text),
                                   .takes_space_before = member(token, "lstrip") == true,
                                   .takes_space_after = member(token, "rstrip") == true};
    steps_.added[text] = added.id;
    if (member(token, "special") == true) steps_.special.insert(added.id);
    if (member(token, "normalized") == true) {
      steps_.added_after_normalising.add(steps_.normalised(text), added);
    } else {
      steps_.added_before_normalising.add(text, added);
    }
  }

  void read_post_processor(const Json& post_processor) {
    for (const Json* step : steps_of(post_processor, "processors")) {
      const Json& pieces = member(*step, "single");
      if (!pieces.is_array() || pieces.empty()) continue;
      steps_.opening = steps_.find(text_of(member(member(pieces[0], "SpecialToken"), "id")));
    }
  }

  TokenizerSteps& steps_;
  std::string where_;
  bool on_characters_ = false;
  std::string space_;
};

}  // namespace

const Json& member(const Json& object, const char* key) {
  static const Json absent;
  const auto found = object.find(key);
  return found == object.end() ? absent : *found;
}

std::string_view text_of(const Json& value) {
  return value.is_string() ? value.get_ref<const std::string&>() : std::string_view();
}

TokenizerSteps TokenizerSteps::read(std::string json, const Json& file, const std::string& where) {
  TokenizerSteps steps{.json = std::move(json)};
  TokenizerReader(steps, where).read(file);
  return steps;
}

Json byte_tokenizer_file() {
  Json file = parse_json(R"({
    "version": "1.0",
    "added_tokens": [{"id": 256, "content": "<|endoftext|>", "single_word": false, "lstrip": false,
                      "rstrip": false, "normalized": false, "special": true}],
    "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false,
                      "use_regex": false},
    "model": {"type": "BPE", "vocab": {}, "merges": []}
  })",
                         "the byte tokenizer");
  file["decoder"] = member(file, "pre_tokenizer");
  for (int byte = 0; byte < 256; ++byte) file["model"]["vocab"][spell(byte)] = unsigned(byte);
  return file;
}

}  // namespace guardbit::detail
