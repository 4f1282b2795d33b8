// From a file to its rows.

#include <algorithm>
#include <random>

#include "tests/train/examples.h"
#include "train/data/read_text.h"

namespace guardbit::testing {
namespace {

TEST_CASE("text is cut into windows that share their edge tokens") {
  const Dataset data = load("a.txt", "abcd\r\nef", {.seq_len = 3});
  CHECK(show(data) == Lines{"a[bcd]", "d[\r\ne]", "e[f]"});
  CHECK(data.facts().has_documents);
  CHECK(data.tokens() == 7);
  CHECK(data.longest() == 3);
  CHECK(data.facts().largest_id == 'f');
  CHECK(load("a.txt", "abcdefg", {.seq_len = 3}).size() == 2);
  CHECK(load("a.txt", "abc").longest() == 2);
  CHECK_THAT(fault("a.txt", "a"), Contains("a.txt") && Contains("1 tokens"));
  CHECK_THAT(fault("a.json", " \n"), Contains("empty"));
}

TEST_CASE("windows hold the text's ids whatever the vocabulary's size") {
  std::mt19937 random(5);
  std::string text;
  while (text.size() < 10000) text += random() % 3 == 0 ? "<x>" : "é";
  for (const int last_id : {256, 65535, 65536, 151668}) {
    const Tokenizer tokenizer =
        Tokenizer::load(TokenizerParts{.vocab = testing::byte_vocabulary(),
                                       .added_tokens = testing::added_tokens(last_id, {"<x>"})}
                            .write(Scratch()));
    const Dataset data = load("a.txt", text, {.seq_len = 37}, tokenizer);
    Ids ids{data[0].inputs[0]};
    for (int64_t i = 0; i < data.size(); ++i) {
      for (const int32_t id : data[i].targets) ids.push_back(id);
    }
    CHECK((tokenizer.decode(ids) == text));
    CHECK(data.facts().largest_id == last_id);
  }
}

TEST_CASE("a .bin file holds little-endian 16-bit ids") {
  const Dataset data = load("train.BIN", "\x05\x00\x50\xC4\x07\x01\x02\x00"s, {.seq_len = 2});
  CHECK(data[0].inputs == Ids{5, 50256});
  CHECK(data[0].targets == Ids{50256, 263});
  CHECK(data[1].targets == Ids{2});
  CHECK(data.facts().largest_id == 50256);
  CHECK_THAT(fault("a.bin", "12345"), Contains("5 bytes") && Contains("16-bit"));
  std::string wide;
  for (int i = 0; i < 50; ++i) wide += "\x50\xC4\x00\x00"s;
  CHECK_THAT(fault("a.bin", wide), Contains("wider ids"));
  std::string letters;  // A vocabulary of characters, as int64.
  for (char id = 0; id < 50; ++id) letters += id + std::string(7, '\0');
  CHECK_THAT(fault("a.bin", letters), Contains("wider ids"));
  CHECK_THAT(fault("a.bin", "\x93NUMPY\1\0"s), Contains("numpy.save"));
  CHECK_THAT(fault("a.bin", "PK\3\4\0\0"s), Contains("torch.save"));
}

TEST_CASE("other encodings are read only when named") {
  const Scratch folder;
  const auto read = [&](const std::string& content, std::string_view encoding) {
    return read_text(folder.write("a.txt", content), encoding);
  };
  CHECK(read("\xEF\xBB\xBFHi", "utf-8") == "Hi");
  CHECK(read("\xFF\xFEH\0i\0"s, "utf-16") == "Hi");
  CHECK(read("\xFF\xFEH\0i\0"s, "UTF-16LE") == "Hi");
  CHECK(read("\xD6\xD0\xCE\xC4", "gbk") == "中文");
  CHECK(read(std::string(100000, '\xE9'), "latin1").size() == 200000);
  CHECK_THAT(fault("a.txt", "\xFF\xFEH\0i\0"s), Contains("offset 0") && Contains("--encoding"));
  CHECK_THAT(fault("a.txt", "ab\xD6\xD0\xCE\xC4"), Contains("offset 2") && Contains("--encoding"));
  CHECK_THAT(fault("a.txt", "H\0i\0"s), Contains("offset 1") && Contains("--encoding"));
  CHECK_THAT(refusal([&] { read("ab\xD6", "gbk"); }), Contains("gbk") && Contains("offset 2"));
  CHECK_THAT(refusal([&] { read("ab", "utf-9"); }), Contains("utf-9"));

  // The second byte of this character is a backslash, which would escape the closing quote.
  CHECK(show(load("a.json", "{\"prompt\": \"q\", \"completion\": \"\x9C\x5C\"}",
                  {.encoding = "gbk", .layout = {"none"}, .seq_len = 9})) == Lines{"q[淺$]"});
}

TEST_CASE("every layout, under any name and with or without a BOM, gives the same rows") {
  const Lines contents{
      R"([{"prompt": "问,", "completion": "a\nb"}, {"prompt": "c ", "completion": "5\" d"}])"s +
          "\n\n",
      R"({"prompt": "问,", "completion": "a\nb"})"s + "\n\n" +
          R"({"Completion ": "5\" d", "PROMPT": "c "})" + "\r\n\r\n",
      "[\r\n\t{\r\n\t\t\"instruction\": \"\\u95ee,\",\r\n\t\t\"output\": \"a\\nb\"\r\n\t},\r\n"s +
          "\t{\"instruction\": \"c \", \"input\": \"\", \"output\": \"5\\\" d\"}\r\n]",
      "prompt,completion\n\"问,\",\"a\nb\"\nc ,\"5\"\" d\"\n",
      "prompt,completion\r\n\"问,\",\"a\r\nb\"\r\nc ,5\" d",
      "prompt,completion\r\"问,\",\"a\rb\"\r\rc ,5\" d\r",
      "Instruction;Input;Output\n问,;;\"a\nb\"\n;;\n \nc ;;5\" d\n",
      "completion\tprompt\n\"a\nb\"\t问,\n5\" d\tc \n",
      "\"My rows, \"\"v2\"\"\",,\n,,\nPrompt ,COMPLETION,\n\"问,\",\"a\nb\",\nc ,5\" d,\n",
      ",prompt,completion\n0,\"问,\",\"a\nb\"\n,prompt,completion\n1,c ,5\" d\n",
      "prompt, completion\n\"问,\", \"a\nb\"\n\"c \", 5\" d\n",
  };
  for (const std::string& content : contents) {
    for (const char* name : {"a.json", "a.jsonl", "a.csv", "a.TSV", "a.txt", "a"}) {
      CAPTURE(content, name);
      CHECK(rows(name, content) == Lines{"问,[a\nb$]", "c [5\" d$]"});
      CHECK(rows(name, "\xEF\xBB\xBF" + content) == rows(name, content));
    }
  }
}

TEST_CASE("any text survives being a quoted cell") {
  std::mt19937 random(3);
  const Lines pieces{",", ";", "\t", "|", "\"", "\n", " ", "a", "é", "{"};
  for (const char separator : {',', ';', '\t', '|'}) {
    std::string content = "prompt"s + separator + "completion\n";
    Lines expected;
    for (int row = 0; row < 100; ++row) {
      std::string text, cell;
      for (int i = 0; i < 6; ++i) {
        const std::string& piece = pieces[i == 3 ? 7 : random() % pieces.size()];
        text += piece;
        cell += piece == "\"" ? "\"\"" : piece;
      }
      content += fmt::format("q{}\"{}\"\n", separator, cell);
      expected.push_back("q[" + text + "$]");
    }
    CHECK(rows("a.csv", content) == expected);
  }
}

TEST_CASE("cells need no quotes in a single column, or in TSV that a script wrote") {
  CHECK(rows("a.csv", "Text\nab, c; d\n\"e\nf\"\n") == Lines{"a[b, c; d$]", "e[\nf$]"});
  CHECK(rows("a.tsv", "prompt\tcompletion\nq\t\"Hi,\" she said\nr\t\"No\"\n") ==
        Lines{"q[\"Hi,\" she said$]", "r[\"No\"$]"});
}

TEST_CASE("the rule under the header of a Markdown table is no row") {
  CHECK(rows("a.md", "| prompt | completion |\n|---|:-:|\n| a | b |\n| - | - |\n") ==
        Lines{"a[b$]", "-[-$]"});
}

TEST_CASE("prose is never taken for rows") {
  for (const char* prose :
       {"[1] A note, first.\n[2] Another, then.\n", "{Aside} he said.\n", "[\"Hello\"] she wrote",
        "Text\nIt was late.\nWe left.\n", "text, images, sound\nand, after, that\n",
        "Give it an\ninstruction, input, output\nand the rest follows.\n", "a,b\n1,2\n3,4\n"}) {
    CAPTURE(prose);
    CHECK(load("a.txt", prose).tokens() + 1 == int64_t(std::strlen(prose)));
  }
  CHECK(load("a.txt", "It was late.").facts().notes.empty());
  CHECK_THAT(load("a.txt", "Title\nprompt,completion\na\n").facts().notes.at(0),
             Contains("line 2"));
}

TEST_CASE("a broken file of rows is refused with the place, never taken for prose") {
  const std::string good = "{\"prompt\": \"a\", \"completion\": \"b\"}";
  const std::vector<std::array<std::string, 3>> faults{
      {"a.txt", "[" + good + ",\n{\"prompt\": \"c", "cut short"},
      {"a.txt", "[" + good, "cut short"},
      {"a.txt", "[" + good + "\n" + good + "]", "line 2"},
      {"a.txt", good + "\r" + good + "\roops", "line 3"},
      {"a.txt", "[{'prompt': 'a'}]", "line 1"},
      {"a.json", "Once upon a time", "not valid JSON"},
      {"a.txt", "```json\n" + good + "\n```", "\"```json\""},
      {"a.txt", "// Monday\n" + good, "\"// Monday\""},
      {"a.json", "[" + good + ",\n]", "last comma"},
      {"a.json", "[]", "no rows"},
      {"a.json", "[\"a\"]", "row 1"},
      {"a.json", "{\"data\": [" + good + ", ", "cut short"},
      {"a.json", "{\"data\": [" + good + "]", "cut short"},
      {"a.json", "{\"train\": [" + good + "], \"test\": [" + good + "]}", "\"train\" and \"test\""},
      {"a.json", R"({"prompt": {"0": "a", "1": "b"}, "completion": {"1": "c"}})", "same rows"},
      {"a.json", R"({"prompt": {"0": "a"}, "completion": {"0": "c", "1": "d"}})", "first column"},
      {"a.json", R"({"prompt": "a", "completion": NaN})", "is null"},
      {"a.tsv", "prompt\tcompletion\na\t\"b\nc\td\ne\tf\"\n", "ambiguous"},
      {"a.json", good + "\n\n{\"prompt\": \"a\"}", "row 2 (line 3): \"completion\" is missing"},
      {"a.json", R"({"instruction": "a", "output": null})", "row 1 (line 1): \"output\" is null"},
      {"a.json", good + R"({"instruction": "a", "output": {}})",
       "row 2 (line 1): \"output\" is an object"},
      {"a.json", R"({"text": "a", "Text": "b"})", "two fields"},
      {"a.json", R"({"messages": [{"role": "tool", "content": "a"}]})", "\"tool\""},
      {"a.json", R"({"messages": true})", "a list"},
      {"a.json", "{\"text\": " + std::string(100, '['), "limit"},
      {"a.json", "{\"text\": \"" + std::string(9 << 20, 'a') + "\"}", "limit"},
      {"a.csv", "id;en;fr\n1;a;b\n", "--columns prompt=en,completion=fr"},
      {"a.json", R"({"query": "a", "answer": "b"})", "--columns prompt=query,completion=answer"},
      {"a.json", R"({"id": 1, "chat": [{"role": "user"}]} {})", "--columns messages=chat"},
      {"a.json", R"({"body": "a"})", "--columns text=body"},
      {"a.txt", "instruction,answer\na,b\n", "\"output\" is missing"},
      {"a.txt", "prompt,completion\na,b\nc\n", "line 3"},
      {"a.csv", "prompt,completion\n\"a\n\",b\nc,d, e\n", "line 4: cell 3"},
      {"a.csv", "prompt,completion,\na,b, c,\n", "line 2: cell 3"},
      {"a.csv", "prompt,completion\na,\"b\nc,d\n", "line 2: a quote opens"},
      {"a.csv", "prompt,completion\na,\"b\" c\nd,\"e\"\n", "line 2: text follows"},
      {"a.csv", "prompt,completion\na," + std::string(9 << 20, 'b'), "limit"},
      {"a.csv", "prompt,completion\n", "no rows"},
  };
  for (const auto& [name, content, expected] : faults) {
    CHECK_THAT(fault(name, content), Contains(name) && Contains(expected));
  }
}

TEST_CASE("a number is trained on as it was written") {
  std::string content;
  for (const char* output : {"\"4\"", "0", "1.50", "9007199254740993", "true"}) {
    content += fmt::format("{{\"instruction\": \"q\", \"output\": {}}}\n", output);
  }
  CHECK(rows("a.jsonl", content) ==
        Lines{"q[4$]", "q[0$]", "q[1.50$]", "q[9007199254740993$]", "q[true$]"});
}

}  // namespace
}  // namespace guardbit::testing
