#include "train/data/table.h"

#include <algorithm>

#include "engine/error.h"
#include "engine/text.h"
#include "io/unicode.h"

namespace guardbit::detail {
namespace {

constexpr int header_search_lines = 20;
constexpr size_t header_limit = size_t{1} << 20;
constexpr size_t column_limit = 16384;

// Removes the first line and returns it without its LF, CRLF or CR.
std::string_view take_line(std::string_view& text) {
  const auto end =
      std::find_if(text.begin(), text.end(), [](char c) { return c == '\n' || c == '\r'; });
  const std::string_view line(text.begin(), end);
  text.remove_prefix(line.size());
  if (!text.empty()) text.remove_prefix(text.starts_with("\r\n") ? 2 : 1);
  return line;
}

bool is_blank(const std::string& cell) { return trim_front(cell).empty(); }

// Markdown draws "|---|:-:|" under a table's header.
bool is_rule(std::string_view line) {
  return line.find_first_not_of("|-: \t") == line.npos && line.find('-') != line.npos;
}

// RFC 4180 records, each with its line number. No CSV library is in both Debian and conda-forge.
class Records {
 public:
  enum class Status { record, end, stray_quote, open_quote, too_long };

  Records(const Table& table, size_t row_limit, bool has_quotes = true)
      : rest_(table.body),
        next_line_(table.body_line),
        row_limit_(row_limit),
        separator_(table.separator),
        padding_(!table.is_padded ? "" : (separator_ == '\t' ? " " : " \t")),
        has_quotes_(has_quotes) {}

  // Skips empty records.
  Status next() {
    while (!rest_.empty()) {
      const Status status = read_record();
      if (status != Status::record || !std::all_of(cells.begin(), cells.end(), is_blank)) {
        return status;
      }
    }
    return Status::end;
  }

  Cells cells;
  int64_t line = 0;

 private:
  Status read_record() {
    cells.clear();
    line = next_line_;
    size_ = 0;
    for (load_line(); size_ <= row_limit_ && cells.size() < column_limit; text_.remove_prefix(1)) {
      skip_padding();
      // A quote in a cell that did not open with one is text, as in `a 5" nail`.
      if (has_quotes_ && text_.starts_with('"')) {
        const Status status = read_quoted(cells.emplace_back());
        if (status != Status::record) return status;
      } else {
        const std::string_view cell = text_.substr(0, text_.find(separator_));
        cells.emplace_back(cell.substr(0, cell.find_last_not_of(padding_) + 1));
        text_.remove_prefix(cell.size());
      }
      if (text_.empty()) return Status::record;
    }
    return Status::too_long;
  }

  Status read_quoted(std::string& cell) {
    text_.remove_prefix(1);
    while (size_ <= row_limit_) {
      const size_t quote = text_.find('"');
      cell += text_.substr(0, quote);
      if (quote == text_.npos) {
        if (rest_.empty()) return Status::open_quote;
        cell += '\n';
        load_line();
      } else if (text_.substr(quote).starts_with("\"\"")) {
        cell += '"';
        text_.remove_prefix(quote + 2);
      } else {
        text_.remove_prefix(quote + 1);
        skip_padding();
        return text_.empty() || text_[0] == separator_ ? Status::record : Status::stray_quote;
      }
    }
    return Status::too_long;
  }

  void load_line() {
    text_ = take_line(rest_);
    size_ += text_.size() + 1;
    ++next_line_;
  }

  void skip_padding() {
    text_.remove_prefix(std::min(text_.find_first_not_of(padding_), text_.size()));
  }

  std::string_view rest_;
  int64_t next_line_;
  size_t row_limit_;
  char separator_;
  std::string_view padding_;
  bool has_quotes_;
  // What is left of the current line, and the record's bytes so far.
  std::string_view text_;
  size_t size_ = 0;
};

Cells split_header(std::string_view line, char separator) {
  Records records({.separator = separator, .is_padded = true, .body = line}, header_limit);
  if (records.next() != Records::Status::record) return {};
  for (std::string& cell : records.cells) cell = field_name(cell);
  return std::move(records.cells);
}

// Spreadsheets quote TSV cells as in CSV. Scripts just join them with tabs, and then a cell may
// open with a quote that is part of its text. Such a file is a perfect grid without its quotes.
bool has_quoted_cells(const Table& table, std::string_view where, size_t row_limit) {
  if (table.separator != '\t') return true;
  Records quoted(table, row_limit), plain(table, row_limit, false);
  while (plain.next() == Records::Status::record) {
    if (plain.cells.size() != table.columns.size()) return true;
  }
  int64_t first_joined = 0;
  Records::Status status = quoted.next();
  for (; status == Records::Status::record; status = quoted.next()) {
    const auto has_line_end = [](const std::string& cell) { return cell.find('\n') != cell.npos; };
    const bool joins_lines = std::any_of(quoted.cells.begin(), quoted.cells.end(), has_line_end);
    if (joins_lines && first_joined == 0) first_joined = quoted.line;
  }
  if (status != Records::Status::end) return status == Records::Status::too_long;
  if (first_joined == 0) return true;
  refuse(
      "{}, line {}: a cell opens with a quote, and the next quote is on a later line. That is "
      "ambiguous: one row with line ends in a cell, or several rows with quotes in their text. "
      "Save the file as CSV or JSONL, which leave no doubt.",
      where, first_joined);
}

}  // namespace

std::string field_name(std::string_view text) {
  // Files that were joined end to end keep their BOMs.
  if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);
  return lower_case(trim_both(text));
}

std::optional<Table> find_table(std::string_view text,
                                const std::function<bool(const std::string&)>& is_known) {
  std::optional<Table> best;
  int64_t best_known = 0;
  for (int64_t number = 1, titles = 0; !text.empty() && titles < header_search_lines; ++number) {
    const std::string_view line = take_line(text);
    if (line.find_first_not_of(" \t,;|\"") == line.npos) continue;
    for (const char separator : {',', '\t', ';', '|'}) {
      Cells columns = split_header(line, separator);
      const int64_t known = std::count_if(columns.begin(), columns.end(), is_known);
      // "text<TAB>" is a header under any separator, and the tab tells which is meant.
      const bool is_wider = best && best->title_lines == titles && known == best_known &&
                            columns.size() > best->columns.size();
      if (known <= best_known && !is_wider) continue;
      best_known = known;
      best = Table{.separator = columns.size() == 1 ? '\0' : separator,
                   .is_padded = line.find(std::string{separator, ' '}) != line.npos,
                   .columns = std::move(columns),
                   .title_lines = titles,
                   .header_line = number,
                   .body = text,
                   .body_line = number + 1};
    }
    ++titles;
  }
  if (best && best->separator == '|') {
    if (std::string_view rest = best->body; is_rule(take_line(rest))) {
      best->body = rest;
      ++best->body_line;
    }
  }
  return best;
}

bool is_regular(const Table& table) {
  Records records(table, header_limit);
  int count = 0;
  for (; count < header_search_lines && records.next() == Records::Status::record; ++count) {
    if (records.cells.size() != table.columns.size()) return false;
  }
  return count > 0;
}

void for_each_record(const Table& table, std::string_view where, size_t row_limit,
                     const std::function<void(Cells&, int64_t)>& visit) {
  Records records(table, row_limit, has_quoted_cells(table, where, row_limit));
  const auto is_heading = [](const std::string& cell, const std::string& column) {
    return field_name(cell) == column;
  };
  while (true) {
    switch (records.next()) {
      case Records::Status::record: break;
      case Records::Status::end: return;
      case Records::Status::stray_quote:
        refuse(
            "{}, line {}: text follows the closing quote of a cell. Put the whole cell in "
            "quotes, and double each quote inside it.",
            where, records.line);
      case Records::Status::open_quote:
        refuse(
            "{}, line {}: a quote opens a cell and nothing closes it. Close it, or save the "
            "file again if it was cut short.",
            where, records.line);
      case Records::Status::too_long:
        refuse(
            "{}, line {}: the row is past the limit of {} bytes or {} cells. Look for a quote "
            "that is not closed.",
            where, records.line, row_limit, column_limit);
    }
    Cells& cells = records.cells;
    for (size_t i = 0; i < cells.size(); ++i) {
      // Rows may end in separators, and so may the header. A first column often has no name.
      const bool is_spare =
          i >= table.columns.size() || (i + 1 == table.columns.size() && table.columns[i].empty());
      if (is_spare && !is_blank(cells[i])) {
        refuse(
            "{}, line {}: cell {}, \"{}\", lies beyond the header's columns. Put quotes around "
            "a cell that holds the separator.",
            where, records.line, i + 1, excerpt(cells[i]));
      }
    }
    const bool repeats_header =
        cells.size() > 1 && std::equal(cells.begin(), cells.end(), table.columns.begin(),
                                       table.columns.end(), is_heading);
    if (!repeats_header) visit(cells, records.line);
  }
}

}  // namespace guardbit::detail
