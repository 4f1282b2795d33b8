// From a row to its tokens.

#include <algorithm>

#include "tests/train/examples.h"
#include "train/data/questions.h"

namespace guardbit::testing {
namespace {

// Bytes, with the markers of both chat templates as tokens.
Tokenizer chat_tokenizer(const std::string& chat_template, TokenizerParts parts = {}) {
  const Scratch folder;
  parts.vocab = testing::byte_vocabulary();
  parts.added_tokens = testing::added_tokens(
      256, {"<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|begin_of_text|>", "<|eot_id|>"});
  folder.write("chat_template.jinja", chat_template);
  return Tokenizer::load(parts.write(folder));
}

Ids prompt_ids(const Tokenizer& tokenizer, const std::string& name, const std::string& prompt) {
  return ChatTemplate(tokenizer, {name}).prompt({{Turn::Role::user, prompt}});
}

Lines rows_under(const std::string& name, std::string_view content) {
  const Tokenizer tokenizer = chat_tokenizer("");
  return show(load("a.jsonl", content, {.layout = {name}, .seq_len = 1000}, tokenizer), tokenizer);
}

TEST_CASE("an absent, null or empty input gives Alpaca's shorter prompt") {
  const Lines lines = show(load("a.jsonl", R"({"instruction": "I", "output": "O"}
      {"instruction": "I", "input": null, "output": "O"}
      {"instruction": "I", "input": "", "output": "O"}
      {"instruction": "I", "input": "X", "output": "O"})",
                                {.seq_len = 1000}));
  const std::string shorter =
      "Below is an instruction that describes a task. Write a response that appropriately "
      "completes the request.\n\n### Instruction:\nI\n\n### Response:\n[O$]";
  const std::string longer =
      "Below is an instruction that describes a task, paired with an input that provides further "
      "context. Write a response that appropriately completes the request.\n\n"
      "### Instruction:\nI\n\n### Input:\nX\n\n### Response:\n[O$]";
  CHECK(lines == Lines{shorter, shorter, shorter, longer});
}

TEST_CASE("each answer of a chat counts, with its end token and nothing else") {
  const std::string chat = R"({"messages": [{"role": "system", "content": "S"},
      {"role": "user", "content": "U"}, {"role": "assistant", "content": "A"},
      {"role": "User", "content": "V"}, {"role": "assistant", "content": "B"},
      {"role": "user", "content": "W"}]})";
  const auto laid_out = [&](const std::string& name) {
    const Tokenizer tokenizer = chat_tokenizer("");
    return show(load("a.json", chat, {.layout = {name}, .seq_len = 1000}, tokenizer), tokenizer)
        .at(0);
  };
  CHECK(laid_out("chatml") ==
        "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nU<|im_end|>\n"
        "<|im_start|>assistant\n[A<|im_end|>]\n<|im_start|>user\nV<|im_end|>\n"
        "<|im_start|>assistant\n[B<|im_end|>]");
  CHECK(laid_out("llama3") ==
        "<|begin_of_text|><|start_header_id|>system<|end_header_id|>\n\nS<|eot_id|>"
        "<|start_header_id|>user<|end_header_id|>\n\nU<|eot_id|>"
        "<|start_header_id|>assistant<|end_header_id|>\n\n[A<|eot_id|>]"
        "<|start_header_id|>user<|end_header_id|>\n\nV<|eot_id|>"
        "<|start_header_id|>assistant<|end_header_id|>\n\n[B<|eot_id|>]");
  CHECK(laid_out("") ==
        "S\n\n### Instruction:\nU\n\n### Response:\n[A$]"
        "\n\n### Instruction:\nV\n\n### Response:\n[B$]");
  CHECK(rows("a.csv",
             "messages\n"
             R"("[{""role"": ""user"", ""content"": ""U""},
      {""role"": ""assistant"", ""content"": ""A""}]")") == Lines{"U[A$]"});
  CHECK_THAT(refusal([] { ChatTemplate(bytes(), {"vicuna"}); }), Contains("vicuna"));
}

TEST_CASE("the end token is masked by its place, not by its id") {
  const Example example = load("a.json", R"({"prompt": "a<|endoftext|>", "completion": "b"})")[0];
  CHECK(example.inputs == Ids{'a', 256, 'b'});
  CHECK(example.targets == Ids{-1, 'b', 256});
  CHECK(load("a.json", R"({"text": "\u0005\u0006"})")[0].targets == Ids{6, 256});
  CHECK(rows("a.json", R"({"text": "ab<|endoftext|>"})") == Lines{"a[b$]"});
}

TEST_CASE("a token counts if any of it is answer") {
  const Tokenizer tokenizer = Tokenizer::load(
      TokenizerParts{.vocab = testing::byte_vocabulary() + R"(, "Ġy": 257, "ĊĊ": 258)",
                     .merges = R"("Ġ y", "Ċ Ċ")",
                     .added_tokens = testing::added_tokens(256, {"<|endoftext|>"}),
                     .normalizer = R"({"type": "NFC"})"}
          .write(Scratch()));
  const Dataset data = load("a.jsonl", R"({"prompt": "e\u0301: ", "completion": "yes"}
      {"prompt": "Q\n\n", "completion": "no"})",
                            bare, tokenizer);
  CHECK(show(data, tokenizer) == Lines{"é:[ yes$]", "Q\n\n[no$]"});

  // Generation starts from the ids that training saw, and stops at the token that it taught.
  for (const Tokenizer& model : {tokenizer, chat_tokenizer("")}) {
    for (const char* name : {"alpaca", "chatml", "llama3", "none"}) {
      Example row = load("a.json", R"({"instruction": "Hi.", "output": "no"})",
                         {.layout = {name}, .seq_len = 1000}, model)[0];
      row.inputs.resize(std::count(row.targets.begin(), row.targets.end(), -1) + 1);
      CHECK(prompt_ids(model, name, "Hi.") == row.inputs);
      CHECK(ChatTemplate(model, {name}).answer_end() == row.targets.back());
    }
  }
  CHECK(prompt_ids(bytes(), "none", "") == Ids{256});
}

TEST_CASE("a model that expects BOS gets it once") {
  const Tokenizer tokenizer = chat_tokenizer("", {.post_processor = R"({
      "type": "TemplateProcessing", "single": [{"SpecialToken": {"id": "<|begin_of_text|>"}}]})"});
  CHECK(prompt_ids(tokenizer, "none", "a") == Ids{259, 'a'});
  const Ids ids = prompt_ids(tokenizer, "llama3", "a");
  CHECK(std::count(ids.begin(), ids.end(), 259) == 1);
}

TEST_CASE("rows that are cut or dropped, and fields that are not used, are reported") {
  const DataOptions eight{.layout = {"none"}, .seq_len = 8};
  const Dataset data =
      load("a.csv", "prompt,completion,id\n12345678,ab,1\n123456,abc,2\n1,,3\n1,a,4\n", eight);
  CHECK(show(data) == Lines{"123456[ab]", "1[a$]"});
  CHECK(data.facts().cut_rows == 1);
  CHECK(data.facts().dropped_rows == 2);
  CHECK(data.tokens() == 9);
  CHECK(data.longest() == 7);
  CHECK(data.facts().largest_id == 256);
  REQUIRE(data.facts().notes.size() == 4);
  CHECK_THAT(data.facts().notes[0], Contains("not used: id"));
  CHECK_THAT(data.facts().notes[1], Contains("dropped 1 of 4 rows") && Contains("line 4"));
  CHECK_THAT(data.facts().notes[2], Contains("dropped 1 of 4 rows") && Contains("--seq-len 8"));
  CHECK_THAT(data.facts().notes[3], Contains("cut 1 of 4 rows") && Contains("11 tokens"));
  CHECK_THAT(load("a.csv", "prompt,completion\n,ab\n").facts().notes.at(0),
             Contains("empty instruction"));
  CHECK_THAT(fault("a.csv", "prompt,completion\n12345678,ab\n", eight),
             Contains("raise --seq-len"));
}

TEST_CASE("published layouts and containers give the rows of their plain twin") {
  for (const char* content : {
           R"({"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]})",
           R"({"instruction": "q", "context": "", "response": "a", "category": "open"})",
           R"({"question": "q", "answer": "a"})",
           R"({"input": "q", "output": "a"})",
           R"({"prompt": "q", "response": "a"})",
           R"({"prompt": [{"role": "user", "content": "q"}],
               "completion": [{"role": "assistant", "content": "a"}]})",
           R"({"messages": [{"role": "user", "content": [{"type": "text", "text": "q"}]},
               {"role": "assistant", "content": "a", "tool_calls": null}], "tools": []})",
           R"({"instruction": "q", "input": NaN, "output": "a"})",
           R"({"version": 1, "data": [{"prompt": "q", "completion": "a"}], "n": {"a": "]"}})",
           R"({"prompt": {"7": "q"}, "n": {"7": 5}, "completion": {"7": "a"}})",
           R"({"input_ids": [113, 97, 256, 9], "labels": [-100, 97, 256, -100]})",
           R"({"input_ids": [0, 113, 97, 256], "attention_mask": [0, 1, 1, 1],
               "completion_mask": [0, 0, 1, 1]})",
           "Question;Answer\nq;a\n",
           "input_ids,labels\n\"[113, 97, 256]\",\"[-100, 97, 256]\"\n",
       }) {
    CAPTURE(content);
    CHECK(rows("a", content) == Lines{"q[a$]"});
  }
  CHECK(rows("a", R"({"instruction": "q", "context": "c", "response": "NaN"})") ==
        Lines{"q\n\nc[NaN$]"});
  CHECK(rows("a", R"({"prompt": {"0": 1, "1": "b"}, "completion": {"0": 1.50, "1": 2}})") ==
        Lines{"1[1.50$]", "b[2$]"});
  CHECK(rows("a.tsv", "prompt\tcompletion\nq\t\"a\nr\tb\n") == Lines{"q[\"a$]", "r[b$]"});
}

TEST_CASE("--columns names the fields, and wins over those that a row has") {
  const auto read = [](const Lines& columns, std::string_view content) {
    return show(load("a", content, {.columns = columns, .layout = {"none"}, .seq_len = 99}));
  };
  const std::string row =
      R"({"instruction": "x", "output": "y", "EN": "q", "fr": "a", "weight": 3})";
  CHECK(read({"prompt=en", "completion=FR", "weight="}, row) == Lines{"q[a$]"});
  CHECK(read({"output=fr", "weight="}, row) == Lines{"x[a$]"});
  CHECK(read({"completion=fr", "weight="}, row) == Lines{"x[a$]"});
  CHECK(read({"instruction=output", "output=instruction", "weight="}, row) == Lines{"y[x$]"});
  CHECK(read({"text=fr"}, "en,fr\nq,ab\n") == Lines{"a[b$]"});
  CHECK_THAT(refusal([&] { read({"system=sytem", "weight="}, row); }), Contains("sytem"));
  CHECK_THAT(refusal([&] { read({"en=prompt"}, row); }), Contains("before the ="));
  CHECK_THAT(refusal([&] { read({"prompt"}, row); }), Contains("NAME=FIELD"));
}

TEST_CASE("a field that changes what is learnt is obeyed, or the row is refused") {
  const auto chat = [](std::string_view on_answer, std::string_view on_row = "") {
    return fmt::format(R"({{"messages": [{{"role": "user", "content": "2+2?"}},
        {{"role": "assistant", "content": "It is 5."{}}}, {{"role": "user", "content": "Try again."}},
        {{"role": "assistant", "content": "4"}}]{}}})",
                       on_answer, on_row);
  };
  for (const char* off : {R"(, "weight": 0)", R"(, "weight": 0.0)", R"(, "train": false)",
                          R"(, "loss": false)", R"(, "masked": true)"}) {
    CHECK(rows("a", chat(off)) == Lines{"2+2?It is 5.$Try again.[4$]"});
  }
  CHECK(rows("a", chat(R"(, "weight": 1)")) == Lines{"2+2?[It is 5.$]Try again.[4$]"});
  CHECK(rows("a", R"({"instruction": "q", "output": "a", "history": [["p", "b"]]})") ==
        Lines{"p[b$]q[a$]"});
  CHECK(rows("a",
             R"({"prompt": [{"role": "user", "content": "p"}, {"role": "assistant", "content": "b"},
      {"role": "user", "content": "q"}], "completion": [{"role": "assistant", "content": "a"}]})") ==
        Lines{"pb$q[a$]"});

  for (const std::string field : {R"("weight": 0.5)", R"("tool_calls": [{}])",
                                  R"("function_call": {"name": "f"})", R"("train_detail": [1])"}) {
    CHECK_THAT(fault("a", chat(", " + field)), Contains(field.substr(0, field.find(':'))));
  }
  for (const std::string field : {R"("tools": [{}])", R"("images": ["a.png"])", R"("label": false)",
                                  R"("weight": 2)", R"("chat_template_kwargs": {"a": 1})"}) {
    CHECK_THAT(fault("a", chat("", ", " + field)), Contains(field.substr(0, field.find(':'))));
  }
  CHECK_THAT(fault("a", R"({"messages": [{"role": "user", "content": [{"type": "image"}]}]})"),
             Contains("\"image\""));
  CHECK_THAT(fault("a", R"({"input_ids": [1, 2, 3], "labels": [2, 3, -100]})"), Contains("shift"));
  CHECK_THAT(fault("a", R"({"input_ids": [1, 2], "labels": [1]})"), Contains("one for each"));
  CHECK_THAT(fault("a", R"({"input_ids": [1, 2, 3], "position_ids": [0, 1, 0]})"),
             Contains("packed"));
}

TEST_CASE("a template that is not known is never guessed at") {
  const std::string row = R"({"prompt": "q", "completion": "a"})";
  for (const char* source : {"<|user|>{{ m }}<|assistant|>", "<|im_start|>user\n{{ m | upper }}"}) {
    const Tokenizer tokenizer = chat_tokenizer(source);
    const DataOptions own{.layout = {.how_to_prepare = "Run it."}, .seq_len = 99};
    CHECK_THAT(refusal([&] { load("a", row, own, tokenizer); }),
               Contains("Run it.") && Contains("--template"));
    CHECK(load("a", row, bare, tokenizer).size() == 1);
    CHECK(load("a", R"({"text": "ab"})", own, tokenizer).size() == 1);
  }
}

TEST_CASE("Qwen3 keeps only the last answer's thinking, and Llama 3 trims") {
  const auto chat = [](std::string_view last) {
    return rows_under("qwen3", fmt::format(R"({{"messages": [{{"role": "user", "content": "U"}},
        {{"role": "assistant", "content": "<think>\nT\n</think>\n\nA"}},
        {{"role": "user", "content": "V"}}, {{"role": "assistant", {}}}]}})",
                                           last))
        .at(0);
  };
  const std::string start =
      "<|im_start|>user\nU<|im_end|>\n<|im_start|>assistant\n[A<|im_end|>]\n"
      "<|im_start|>user\nV<|im_end|>\n<|im_start|>assistant\n";
  CHECK(chat(R"("content": "B")") == start + "[<think>\n\n</think>\n\nB<|im_end|>]");
  CHECK(chat(R"("content": "B", "reasoning_content": "R")") ==
        start + "[<think>\nR\n</think>\n\nB<|im_end|>]");
  CHECK(
      rows_under("llama3", R"({"prompt": "Name a red fruit.\n", "completion": " A cherry.\n"})") ==
      rows_under("llama3", R"({"prompt": "Name a red fruit.", "completion": "A cherry."})"));
}

TEST_CASE("text that is already laid out gets no marker a second time") {
  const auto row = [](std::string_view prompt, std::string_view answer) {
    return rows_under("smollm2",
                      fmt::format(R"({{"prompt": "{}", "completion": "{}"}})", prompt, answer));
  };
  const std::string asked = R"(<|im_start|>user\nU<|im_end|>\n)",
                    header = R"(<|im_start|>assistant\n)";
  const Lines once{"<|im_start|>user\nU<|im_end|>\n<|im_start|>assistant\n[A<|im_end|>]"};
  CHECK(row(asked + header, "A") == once);
  CHECK(row(asked + header, "A<|im_end|>") == once);
  CHECK_THAT(refusal([&] { row(asked, header + "A"); }), Contains("--template none"));
  CHECK_THAT(refusal([&] { row("<|begin_of_text|>U", "A"); }), Contains("--template none"));
}

TEST_CASE("by default a document is split into windows, and an answer is never cut") {
  const DataOptions fitted{.layout = {"none"}, .seq_len = 3, .row_limit = 9};
  const Dataset data =
      load("a", R"({"text": "abcdefg"} {"prompt": "12345", "completion": "abc"})", fitted);
  CHECK(show(data) == Lines{"a[bcd]", "d[efg]", "g[$]", "12345[abc$]"});
  CHECK(data.facts().cut_rows == 0);
  CHECK_THAT(fault("a", R"({"prompt": "12345", "completion": "abcd"})", fitted),
             Contains("row 1") && Contains("10 tokens") && Contains("--seq-len"));
}

TEST_CASE("a split holds out its share of whole rows, and saves them as they load") {
  const Scratch folder;
  std::string table = "en;fr\n", documents;
  for (int i = 0; i < 30; ++i) table += fmt::format("q{};{}\n", i, i % 7 == 0 ? "" : "1.50");
  for (int i = 0; i < 10; ++i)
    documents += fmt::format(R"({{"text": "{0}{0}{0}{0}{0}{0}{0}{0}{0}"}})", i);
  const std::array files{folder.write("a.csv", table), folder.write("b.jsonl", documents),
                         folder.write("c.txt", "abcdefghijklmnopqrstuvwxyzABCDE")};
  DataOptions options{
      .columns = {"prompt=en", "completion=fr"}, .layout = {"none"}, .seq_len = 6, .row_limit = 99};
  const Dataset all = Dataset::load(files, bytes(), options);
  options.columns.clear();
  const auto sorted = [](Lines lines) {
    std::sort(lines.begin(), lines.end());
    return lines;
  };
  std::set<Lines> choices;
  for (uint64_t seed = 0; seed < 20; ++seed) {
    const auto [trained, held_out] = all.split(0.25, Seed{seed});
    held_out.save(folder / "held.jsonl");
    const std::string saved = read_file(folder / "held.jsonl");
    CHECK(std::count(saved.begin(), saved.end(), '\n') == (25 + 10 + 5) / 4);
    CHECK(show(load("a.jsonl", saved, options)) == show(held_out));
    Lines both = show(trained);
    for (const std::string& line : show(held_out)) both.push_back(line);
    CHECK(sorted(both) == sorted(show(all)));
    choices.insert(show(held_out));
  }
  CHECK(choices.size() == 20);
  CHECK_THAT(refusal([&] { load("a", R"({"text": "ab"})").split(0.1, {}); }),
             Contains("none to train on"));
}

TEST_CASE("a question has the ids that training has before the answer") {
  const Tokenizer tokenizer = chat_tokenizer("");
  const Scratch folder;
  const std::array file{folder.write("a.jsonl", R"({"instruction": "I", "input": "X", "output": "O"}
      {"instruction": "I", "output": "O", "system": "S", "history": [["p", "b"]]}
      {"input_ids": [1, 2, 79, 256], "labels": [-100, -100, 79, 256]})")};
  for (const char* name : {"alpaca", "none", "smollm2", "qwen3", "llama3.1"}) {
    const DataOptions options{.layout = {name}, .seq_len = 9, .row_limit = 999};
    Lines notes;
    const std::vector<Question> questions = read_questions(file, tokenizer, options, {}, notes);
    const Dataset data = Dataset::load(file, tokenizer, options);
    for (int i = 0; i < 3; ++i) {
      Example row = data[i];
      while (row.targets.back() >= 0) row.targets.pop_back();
      row.inputs.resize(row.targets.size() + 1);
      CHECK(questions.at(i).prompt == row.inputs);
      CHECK(is_exact_match("<think>\nso\n</think>\n\n O\n", questions[i].answer.value()));
      CHECK(!is_exact_match("o", questions[i].answer.value()));
    }
  }
}

}  // namespace
}  // namespace guardbit::testing
