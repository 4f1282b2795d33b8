#include "models/tokenizer/tokenizer.h"

#include <algorithm>
#include <catch2/catch.hpp>
#include <nlohmann/json.hpp>
#include <random>

#include "io/json.h"
#include "tests/support/refusal.h"
#include "tests/support/small_tokenizer.h"

namespace guardbit {
namespace {

using Catch::Contains;
using testing::added_tokens;
using testing::byte_vocabulary;
using testing::refusal;
using testing::Scratch;
using testing::TokenizerParts;
using Ids = std::vector<int32_t>;

Tokenizer make(const TokenizerParts& parts) { return Tokenizer::load(parts.write(Scratch())); }

std::string then_byte_level(const std::string& step) {
  return R"({"type": "Sequence", "pretokenizers": [)" + step +
         R"(, {"type": "ByteLevel", "use_regex": false}]})";
}

TEST_CASE("JSON keeps its key order and its numbers, after a BOM") {
  const Json json = parse_json("\xEF\xBB\xBF{\"b\": 1, \"a\": [-2, 0.5, null], \"b\": 3}", "text");
  CHECK(json.dump() == R"({"b":3,"a":[-2,0.5,null]})");
  const Scratch folder;
  write_json(folder / "copy.json", json);
  CHECK(read_json(folder / "copy.json").dump() == json.dump());
}

TEST_CASE("broken JSON is refused with its place") {
  const auto message = [](const std::string& text) {
    return refusal([&] { parse_json(text, "config.json"); });
  };
  CHECK_THAT(message("{\r\n\"a\": x}"), Contains("config.json") && Contains("line 2, column 6"));
  CHECK_THAT(message("{\"a\": [1,"), Contains("cut short"));
  CHECK_THAT(message(""), Contains("not valid JSON"));
  CHECK_THAT(message("{} {}"), Contains("not valid JSON"));
  CHECK_THAT(message(std::string("{}\0junk", 7)), Contains("not valid JSON"));
  CHECK_THAT(message(std::string(100000, '[')), Contains("limit of 64"));
}

TEST_CASE("the limits on JSON count no mark inside a string") {
  const std::string commas(size_t{1} << 22, ',');
  CHECK_THAT(refusal([&] { parse_json("[" + commas, "a"); }), Contains("limit of 4194304"));
  const std::string marks = R"(\\\")" + std::string(100, '[');
  CHECK(parse_json(fmt::format(R"(["\\", "{}"])", marks), "a").size() == 2);
  CHECK(parse_json(std::string(64, '[') + std::string(64, ']'), "a").is_array());
}

TEST_CASE("the byte tokenizer gives each byte its value, and survives saving") {
  const Scratch folder;
  Tokenizer::bytes().save(folder.path());
  std::string text = "é中😀";
  for (int byte = 0; byte < 128; ++byte) text += static_cast<char>(byte);
  Ids expected;
  for (const uint8_t byte : text) expected.push_back(byte);

  for (const Tokenizer& tokenizer : {Tokenizer::bytes(), Tokenizer::load(folder.path())}) {
    CHECK(tokenizer.encode(text) == expected);
    CHECK(tokenizer.decode(expected) == text);
    CHECK(tokenizer.encode("a<|endoftext|>") == Ids{97, 256});
    CHECK(tokenizer.size() == 257);
    CHECK(tokenizer.eos() == 256);
    CHECK(tokenizer.decode(Ids{-1, 0xE4, 257}) == "\xE4");
  }
  CHECK_THAT(refusal([] { Tokenizer::bytes().encode("ab\xFF"); }), Contains("offset 2"));
}

TEST_CASE("a merge may be a string or a pair") {
  CHECK(make({.merges = R"("a b")"}).encode("ab") == Ids{2});
  CHECK(make({.merges = R"(["a", "b"])"}).encode("ab") == Ids{2});
}

TEST_CASE("ignore_merges looks a whole word up before merging") {
  TokenizerParts parts{.vocab = R"("a": 0, "b": 1, "c": 2, "ab": 3, "abc": 4)",
                       .merges = R"("a b")"};
  CHECK(make(parts).encode("abc abc") == Ids{3, 2, 3, 2});
  CHECK(make(parts).encode("abc.abc") == Ids{3, 2, 3, 2});
  parts.model_options = R"("ignore_merges": true)";
  CHECK(make(parts).encode("abc") == Ids{4});
}

TEST_CASE("a byte that the vocabulary lacks is left out") {
  const Tokenizer tokenizer = make({.merges = R"("a b")"});
  CHECK(tokenizer.encode("a\x04"
                         "b") == Ids{0, 1});
  CHECK(tokenizer.encode("acb") == Ids{2});
  CHECK(tokenizer.encode("c").empty());
}

TEST_CASE("merging equals joining the best-ranked, leftmost pair until none is left") {
  std::mt19937 random(11);
  std::vector<std::string> tokens{"a", "b", "c"};
  std::vector<std::pair<std::string, std::string>> merges;
  TokenizerParts parts{.vocab = R"("a": 0, "b": 1, "c": 2)"};
  while (merges.size() < 40) {
    const std::pair merge{tokens[random() % tokens.size()], tokens[random() % tokens.size()]};
    const std::string joined = merge.first + merge.second;
    if (joined.size() > 4 || std::count(merges.begin(), merges.end(), merge) > 0) continue;
    parts.merges +=
        fmt::format(R"({}"{} {}")", merges.empty() ? "" : ",", merge.first, merge.second);
    merges.push_back(merge);
    if (std::count(tokens.begin(), tokens.end(), joined) > 0) continue;
    parts.vocab += fmt::format(R"(, "{}": {})", joined, tokens.size());
    tokens.push_back(joined);
  }
  const Tokenizer tokenizer = make(parts);

  for (int trial = 0; trial < 500; ++trial) {
    std::string word;
    std::vector<std::string> pieces(1 + random() % 12);
    for (std::string& piece : pieces) word += piece = tokens[random() % 3];
    for (size_t rank = 0; rank < merges.size();) {
      const auto left = std::adjacent_find(pieces.begin(), pieces.end(), [&](auto& a, auto& b) {
        return a == merges[rank].first && b == merges[rank].second;
      });
      rank = left == pieces.end() ? rank + 1 : 0;
      if (rank > 0) continue;
      *left += left[1];
      pieces.erase(left + 1);
    }
    Ids expected;
    for (const std::string& piece : pieces) {
      expected.push_back(std::find(tokens.begin(), tokens.end(), piece) - tokens.begin());
    }
    REQUIRE(tokenizer.encode(word) == expected);
  }
}

TEST_CASE("a word of a million letters is merged, and one past the limit is refused") {
  const Tokenizer tokenizer = make({.vocab = R"("a": 0, "aa": 1)", .merges = R"("a a")"});
  CHECK((tokenizer.encode(std::string(1000000, 'a')) == Ids(500000, 1)));
  CHECK_THAT(refusal([&] { tokenizer.encode(std::string(5 << 20, 'a')); }), Contains("limit"));
}

TEST_CASE("merges stay within the words that the pre-tokenizer makes") {
  TokenizerParts parts{.vocab = byte_vocabulary() + R"(, "11": 256, "ĠĠ": 257, "Ġa": 258)",
                       .merges = R"("1 1", "Ġ Ġ", "Ġ a")"};
  CHECK(make(parts).encode("a   a1111") == Ids{'a', 257, 258, 256, 256});
  // U+180E is no space to Unicode, so the spaces before it split as they do before a letter.
  CHECK(make(parts).encode("  \u180E") == Ids{' ', ' ', 0xE1, 0xA0, 0x8E});

  parts.pre_tokenizer = then_byte_level(R"({"type": "Digits", "individual_digits": true})");
  CHECK(make(parts).encode("11  a") == Ids{'1', '1', 257, 'a'});

  parts.pre_tokenizer = then_byte_level(
      R"({"type": "Split", "pattern": {"Regex": "\\p{N}{1,3}"}, "behavior": "Isolated"})");
  CHECK(make(parts).encode("1111") == Ids{256, '1', '1'});

  parts.pre_tokenizer = R"({"type": "ByteLevel", "add_prefix_space": true})";
  CHECK(make(parts).encode("a") == Ids{258});
  CHECK(make(parts).encode(" a") == Ids{258});
}

TEST_CASE("NFC joins a letter and its accent") {
  const Tokenizer tokenizer =
      make({.vocab = byte_vocabulary(), .normalizer = R"({"type": "NFC"})"});
  CHECK(tokenizer.encode("e\u0301") == Ids{0xC3, 0xA9});
  CHECK(tokenizer.decode(tokenizer.encode("\u0301 ae\u0301e \u1112\u1161\u11AB.")) ==
        "\u0301 a\u00E9e \uD55C.");
  std::string pile = "e";
  for (int i = 0; i < 200; ++i) pile += "\u0301\u0323";
  CHECK_THAT(refusal([&] { tokenizer.encode(pile); }), Contains("combining marks"));
}

TEST_CASE("added tokens match longest first, and may take the spaces beside them") {
  const Tokenizer tokenizer =
      make({.vocab = byte_vocabulary(),
            .added_tokens = added_tokens(256, {"<a>", "<a>>", "<é>"}) +
                            R"(, {"id": 300, "content": "<m>", "lstrip": true, "rstrip": true})"});
  CHECK(tokenizer.encode("<<a>>> <a><a") == Ids{'<', 257, '>', ' ', 256, '<', 'a'});
  CHECK(tokenizer.encode("x \u00A0<m>\n y") == Ids{'x', 300, 'y'});
  CHECK(tokenizer.decode(Ids{258, 299}) == "<é>");
  CHECK(tokenizer.find("<a>>") == 257);
  CHECK(tokenizer.find(" ") == ' ');
  CHECK(!tokenizer.find("<b>"));
  CHECK(tokenizer.size() == 301);
}

TEST_CASE("the tokenizer's own files name BOS and EOS before config.json does") {
  const Scratch folder, copy;
  TokenizerParts{.added_tokens = added_tokens(3, {"<s>", "</s>", "<end>"})}.write(folder);
  CHECK(!Tokenizer::load(folder.path()).eos());

  folder.write("config.json", R"({"bos_token_id": 3, "eos_token_id": [50256, 4, 5]})");
  CHECK(Tokenizer::load(folder / "tokenizer.json").bos() == 3);
  CHECK(Tokenizer::load(folder.path()).eos() == 4);

  folder.write("special_tokens_map.json", R"({"eos_token": {"content": "<end>"}})");
  CHECK(Tokenizer::load(folder.path()).eos() == 5);

  folder.write("tokenizer_config.json", R"({"eos_token": "</s>", "chat_template": "old"})");
  CHECK(Tokenizer::load(folder.path()).chat_template() == "old");
  folder.write("chat_template.jinja", "new");

  Tokenizer::load(folder.path()).save(copy.path());
  const Tokenizer saved = Tokenizer::load(copy.path());
  CHECK(saved.bos() == 3);
  CHECK(saved.eos() == 4);
  CHECK(saved.chat_template() == "new");
}

TEST_CASE(
    "a character with no token falls back to its bytes, and a text of any length is cut safely") {
  std::string vocabulary = R"("▁": 256, "a": 257, "b": 258, "▁a": 259, "▁ab": 260, "▁▁": 261)";
  for (int byte = 0; byte < 256; ++byte) vocabulary += fmt::format(R"(, "<0x{0:02X}>": {0})", byte);
  const Tokenizer tokenizer = make({.vocab = vocabulary,
                                    .merges = R"("▁ a", "▁a b", "▁ ▁")",
                                    .model_options = R"("byte_fallback": true)",
                                    .normalizer = R"({"type": "Sequence", "normalizers": [
                                        {"type": "Prepend", "prepend": "▁"},
                                        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]})",
                                    .pre_tokenizer = "null"});
  const Ids ids = tokenizer.encode("ab   aé\n");
  CHECK(ids == Ids{260, 261, 259, 0xC3, 0xA9, '\n'});
  CHECK(tokenizer.decode(ids) == " ab   aé\n");
  // With no pre-tokenizer this is one word, and past the limit for one.
  std::string text = "ab";
  for (int i = 1; i < 900'000; ++i) text += " ab";
  CHECK((tokenizer.encode(text) == Ids(900'000, 260)));
}

TEST_CASE("another kind of tokenizer, or a damaged one, is refused by name") {
  const std::vector<std::pair<TokenizerParts, std::string>> faults{
      {{.model_options = R"("type": "WordPiece")"}, "WordPiece"},
      {{.model_options = R"("byte_fallback": true)"}, "byte_fallback"},
      {{.model_options = R"("dropout": 0.1)"}, "dropout"},
      {{.model_options = R"("unk_token": "a")"}, "unk_token"},
      {{.normalizer = R"({"type": "Lowercase"})"}, "Lowercase"},
      {{.pre_tokenizer = R"({"type": "Metaspace"})"}, "Metaspace"},
      {{.pre_tokenizer = then_byte_level(R"({"type": "Punctuation"})")}, "Punctuation"},
      {{.pre_tokenizer = then_byte_level(
            R"({"type": "Split", "pattern": {"Regex": "(a"}, "behavior": "Isolated"})")},
       "(a"},
      {{.vocab = ""}, "model.vocab"},
      {{.vocab = R"("a": -1)"}, "-1"},
      {{.vocab = R"("a": 4000000000)"}, "limit"},
      {{.vocab = R"("a": 0, "b": 0)"}, "two tokens have the id 0"},
      {{.merges = R"("b a")"}, "b a"},
      {{.merges = "7"}, "merge 7"},
      {{.added_tokens = added_tokens(1, {"<s>"})}, "two tokens have the id 1"},
      {{.added_tokens = added_tokens(3, {""})}, "no content"},
      {{.added_tokens = added_tokens(3, {std::string(1025, 'a')})}, "limit of 1024 bytes"},
  };
  for (const auto& fault : faults) {
    CHECK_THAT(refusal([&] { make(fault.first); }),
               Contains("tokenizer.json") && Contains(fault.second));
  }
  CHECK_THAT(refusal([] { Tokenizer::load(Scratch().path()); }), Contains("--tokenizer"));
}

}  // namespace
}  // namespace guardbit
