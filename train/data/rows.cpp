#include "train/data/rows.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "engine/error.h"
#include "io/unicode.h"
#include "train/data/read_text.h"

namespace guardbit::detail {
namespace {

constexpr size_t row_limit = size_t{8} << 20;

// Prose may open with a bracket, but not with a quoted key and a colon. A code fence or comments
// before it, and Python's single quotes, count too: such a file is refused, not taken for prose.
bool opens_like_json(std::string_view text) {
  static const Pattern opening(R"(\A\s*+(?:```\w*+|(?:(?://|#)[^\r\n]*+\s*+){1,20}+)?)"
                               R"([\s\[]*+\{\s*+["'][^"'\r\n]*+["']\s*+:)",
                               "rows");
  return opening.find(text).has_value();
}

// Prose can have a line such as "text, images, sound". Without a telling file name, a header must
// be the first line and name a whole layout, or stand above regular records.
bool is_surely_table(const Table& table, const Columns& columns) {
  const auto has = [&](std::string_view name) {
    return std::count(table.columns.begin(), table.columns.end(), name) > 0;
  };
  const auto& sources = columns.sources();
  const bool is_named = std::any_of(sources.begin(), sources.end(), [&](const auto& entry) {
    return !entry.second.empty() && has(entry.second);
  });
  const bool names_pair = ((has("instruction") || has("input")) && has("output")) ||
                          (has("prompt") && has("completion")) ||
                          (has("question") && has("answer"));
  if (is_named || names_pair) return table.title_lines == 0 || is_regular(table);
  const bool names_layout = has("instruction") || has("prompt") || has("messages") || has("text") ||
                            has("conversations") || has("input_ids");
  return names_layout && table.columns.size() > 1 && !table.is_padded && is_regular(table);
}

bool is_parquet(const fs::path& path) {
  const InputFile file(path);
  std::string start(4, '\0'), end = start;
  if (file.size() < 12) return false;
  file.read(0, start.data(), start.size());
  file.read(file.size() - end.size(), end.data(), end.size());
  return start == "PAR1" && end == start;
}

// For a table in which no line has a known name: what its first line would be as a header.
Json first_line_as_row(std::string_view text) {
  text = trim_front(text);
  const auto table = find_table(text.substr(0, text.find_first_of("\r\n")),
                                [](const std::string& name) { return !name.empty(); });
  Json::object_t row;
  for (const std::string& name : table ? table->columns : Cells()) row.emplace_back(name, "");
  return row;
}

}  // namespace

DataFile::DataFile(const fs::path& path, std::string_view encoding, const ReadOptions& options,
                   std::string_view how_to_prepare)
    : where_(path.string()), is_field_([options](const std::string& name) {
        return options.columns.is_field(field_name(name), options.as_version_1);
      }) {
  if (is_parquet(path)) {
    refuse("{} is a Parquet file, which only Python reads. {}", where_, how_to_prepare);
  }
  text_ = read_text(path, encoding);
  if (trim_front(text_).empty()) refuse("{} is empty. Add text or rows.", where_);
  // UTF-16 without a BOM, and many binary files, pass as UTF-8.
  if (const size_t nul = text_.find('\0'); nul != text_.npos) {
    refuse(
        "{} has a NUL byte at offset {}. If the file is UTF-16, pass --encoding utf-16le or "
        "utf-16be; if it holds token ids, name it .bin; else remove the byte.",
        where_, nul);
  }

  const std::string extension = extension_of(path);
  const bool named_json = extension == ".json" || extension == ".jsonl" || extension == ".ndjson";
  const bool named_table = extension == ".csv" || extension == ".tsv";
  is_json_ = opens_like_json(text_);
  const std::optional<Table> table = is_json_ ? std::nullopt : find_table(text_, is_field_);
  if (table && (named_table || is_surely_table(*table, options.columns))) {
    table_ = table;
    if (table->title_lines == 0) return;
    notes_.push_back(fmt::format("{}: the header is on line {}, and what is above it is not used.",
                                 where_, table->header_line));
  } else if (is_json_ || named_json) {
    is_json_ = true;
    replace_nan(text_);
  } else if (named_table) {
    refuse(
        "{} starts with \"{}\", and has no header with names that are known. {} If the file is "
        "plain text, name it .txt.",
        where_, excerpt(trim_front(text_)), suggest_columns(first_line_as_row(text_)));
  } else if (table) {
    notes_.push_back(fmt::format(
        "{} is read as plain text. If line {} is the header of a table, name the file .csv.",
        where_, table->header_line));
  }
}

void DataFile::for_each_row(const std::function<void(const Json&, int64_t)>& visit) const {
  if (is_json_) return for_each_json_row(text_, where_, row_limit, is_field_, visit);
  for_each_record(*table_, where_, row_limit, [&](Cells& cells, int64_t line) {
    Json::object_t row;
    row.reserve(cells.size());
    for (size_t i = 0; i < std::min(cells.size(), table_->columns.size()); ++i) {
      row.emplace_back(table_->columns[i], std::move(cells[i]));
    }
    visit(Json(std::move(row)), line);
  });
}

}  // namespace guardbit::detail
