#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace guardbit::detail {

using Cells = std::vector<std::string>;

/// How a CSV or TSV file is written, and where its header is.
struct Table {
  /// NUL for a single column, in which nothing needs quotes but a line end.
  char separator = ',';
  /// Whether spaces around cells are layout, as they are if the header has them.
  bool is_padded = false;
  /// As `field_name` gives them.
  Cells columns;
  /// Lines above the header that are not empty.
  int64_t title_lines = 0;
  int64_t header_line = 0;
  /// The text below the header, and the number of its first line.
  std::string_view body;
  int64_t body_line = 0;
};

/// A header cell or a key, without regard to letter case or the spaces around it.
std::string field_name(std::string_view text);

/// Looks in the first lines for the one in which a separator yields the most known names.
std::optional<Table> find_table(std::string_view text,
                                const std::function<bool(const std::string& name)>& is_known);

/// Whether the first records all have as many cells as the header, which prose does not manage.
bool is_regular(const Table& table);

/// Visits each record that is not empty, with its first line. A line end in a cell becomes LF.
/// Stray or ambiguous quotes, cells beyond the header and records over `row_limit` bytes are
/// InputErrors.
void for_each_record(const Table& table, std::string_view where, size_t row_limit,
                     const std::function<void(Cells& cells, int64_t line)>& visit);

}  // namespace guardbit::detail
