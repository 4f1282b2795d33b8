#pragma once

// Finds the rows in a file of JSON, JSONL, CSV or TSV.

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "io/files.h"
#include "train/data/layouts.h"
#include "train/data/table.h"

namespace guardbit::detail {

/// A data file's text, which is rows or else prose.
///
/// The content decides which. The file's name only settles doubt: text that shows no layout is an
/// InputError under a name such as `.json` or `.csv`, and prose under any other.
class DataFile {
 public:
  /// `how_to_prepare` ends the message that refuses a Parquet file.
  DataFile(const fs::path& path, std::string_view encoding, const ReadOptions& options,
           std::string_view how_to_prepare);
  DataFile(const DataFile&) = delete;
  DataFile& operator=(const DataFile&) = delete;

  const std::string& where() const { return where_; }
  const std::string& text() const { return text_; }
  bool has_rows() const { return is_json_ || table_; }
  /// Visits each row's fields, as the file names them, with its first line.
  void for_each_row(const std::function<void(const Json& fields, int64_t line)>& visit) const;
  /// What the user should hear about how the file was read.
  const std::vector<std::string>& notes() const { return notes_; }

 private:
  std::string where_, text_;
  std::function<bool(const std::string&)> is_field_;
  bool is_json_ = false;
  std::optional<Table> table_;
  std::vector<std::string> notes_;
};

}  // namespace guardbit::detail
