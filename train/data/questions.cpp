#include "train/data/questions.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "engine/error.h"
#include "io/unicode.h"
#include "train/data/examples.h"
#include "train/data/read_text.h"

namespace guardbit {
namespace {

using detail::DataFile;
using detail::FileReader;

// The answer is the last stretch of tokens that count.
Question question_in_ids(const Row& row, const Tokenizer& tokenizer, const ChatTemplate& layout) {
  const auto& [ids, counts] = row.tokens;
  const auto last = std::find(counts.rbegin(), counts.rend(), true);
  int64_t end = counts.rend() - last, begin = counts.rend() - std::find(last, counts.rend(), false);
  if (row.prompt_length) begin = end = *row.prompt_length;
  if (begin == 0) begin = end = std::ssize(ids);
  Question question{{ids.begin(), ids.begin() + begin}};
  if (begin == end) return question;
  if (tokenizer.is_special(ids[end - 1]) || ids[end - 1] == layout.text_end()) --end;
  question.answer = tokenizer.decode(std::span(ids).subspan(begin, end - begin));
  return question;
}

Question question_in(const Row& row, const Tokenizer& tokenizer, const ChatTemplate& layout) {
  if (row.kind == Row::Kind::document) {
    return {ChatTemplate(tokenizer, {"none"}).prompt({{Turn::Role::user, row.text}})};
  }
  if (row.kind != Row::Kind::chat) return question_in_ids(row, tokenizer, layout);
  Question question{layout.prompt(row.turns)};
  if (row.turns.empty() || row.turns.back().role != Turn::Role::answer) return question;
  std::string_view answer = detail::trim_both(row.turns.back().text);
  const std::string end = tokenizer.decode(std::array{layout.answer_end().value_or(-1)});
  if (answer.ends_with(end)) answer.remove_suffix(end.size());
  if (!answer.empty()) question.answer = answer;
  return question;
}

Json as_ids(const RowTokens& tokens, bool has_labels) {
  Json row{{"input_ids", tokens.ids}};
  for (size_t i = 0; has_labels && i < tokens.ids.size(); ++i) {
    row["labels"].push_back(tokens.counts[i] ? tokens.ids[i] : -100);
  }
  return row;
}

Json as_plain(const Row& row, const ChatTemplate& layout) {
  if (row.kind == Row::Kind::document) return as_ids(layout.encode_document(row.text), false);
  if (row.kind != Row::Kind::chat) {
    Json plain = as_ids(row.tokens, row.kind == Row::Kind::labelled);
    if (row.prompt_length) plain["prompt_length"] = *row.prompt_length;
    return plain;
  }
  if (layout.is_own()) return detail::as_messages(row);
  if (!row.needs_jinja.empty()) {
    refuse("it has {}, for which the template {} has no place. Use a model whose own has.",
           row.needs_jinja, layout.choice().name);
  }
  RowTokens tokens = layout.encode(row.turns);
  if (!row.turns.empty() && row.turns.back().role == Turn::Role::answer)
    return as_ids(tokens, true);
  tokens.ids = layout.prompt(row.turns);
  tokens.counts.resize(tokens.ids.size(), false);
  Json plain = as_ids(tokens, true);
  plain["prompt_length"] = tokens.ids.size();
  return plain;
}

std::unique_ptr<DataFile> open_rows(const FileReader& reader, const fs::path& path) {
  std::unique_ptr<DataFile> file = extension_of(path) == ".bin" ? nullptr : reader.open(path);
  if (!file || !file->has_rows()) {
    refuse("{} is one long text, not rows. train and eval take it as it is.", path.string());
  }
  return file;
}

}  // namespace

std::vector<Question> read_questions(std::span<const fs::path> files, const Tokenizer& tokenizer,
                                     const DataOptions& options,
                                     const std::optional<std::string>& system,
                                     std::vector<std::string>& notes) {
  FileReader reader(tokenizer, options, true);
  std::vector<Question> questions;
  for (const fs::path& path : files) {
    const std::unique_ptr<DataFile> file = open_rows(reader, path);
    reader.for_each_row(*file, [&](Row& row, int64_t /*line*/) {
      reader.require_plain(row);
      if (system && row.kind != Row::Kind::chat) {
        refuse("it is laid out already, and has no place for --system. Drop the flag.");
      }
      if (system && (row.turns.empty() || row.turns[0].role != Turn::Role::system)) {
        row.turns.insert(row.turns.begin(), {Turn::Role::system, *system});
      }
      questions.push_back(question_in(row, tokenizer, reader.layout()));
      const std::vector<int32_t>& ids = questions.back().prompt;
      if (ids.empty() || std::ssize(ids) > options.row_limit) {
        refuse("its prompt has {} tokens, and the model was made for 1 to {}.", ids.size(),
               options.row_limit);
      }
      if (const int32_t id = *std::max_element(ids.begin(), ids.end()); id >= options.vocabulary) {
        refuse("it has the token id {}, but the model knows only {} tokens.", id,
               options.vocabulary);
      }
    });
  }
  notes = std::move(reader).finish().notes;
  if (questions.empty()) refuse("{} has no rows to answer.", files.front().string());
  return questions;
}

bool is_exact_match(std::string_view answer, std::string_view expected) {
  return detail::trim_both(without_thinking(answer)) ==
         detail::trim_both(without_thinking(expected));
}

int64_t for_each_plain_row(std::span<const fs::path> files, const Tokenizer& tokenizer,
                           const DataOptions& options, std::vector<std::string>& notes,
                           const std::function<void(const Json&)>& visit) {
  FileReader reader(tokenizer, options, true);
  int64_t rows = 0;
  for (const fs::path& path : files) {
    int64_t number = 0;
    reader.for_each_row(*open_rows(reader, path), [&](const Row& row, int64_t line) {
      Json plain = as_plain(row, reader.layout());
      ++number;
      if (plain.contains("messages")) {
        plain["place"] = fmt::format("{}, row {} (line {})", path.string(), number, line);
      }
      visit(plain);
    });
    rows += number;
  }
  notes = std::move(reader).finish().notes;
  return rows;
}

}  // namespace guardbit
