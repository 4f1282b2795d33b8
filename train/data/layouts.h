#pragma once

// From a row's fields, under the names that its publisher gave them, to a Row.

#include <set>
#include <string>
#include <vector>

#include "train/data/columns.h"
#include "train/data/row.h"

namespace guardbit::detail {

struct ReadOptions {
  Columns columns;
  /// Whether a row may be a prompt alone.
  bool answers_are_optional = false;
  /// As runs of format version 1 read rows: blind to weights, thinking, tools and Dolly's context.
  bool as_version_1 = false;
};

/// Reads the rows of one file in turn, and remembers the fields that played no part.
class RowReader {
 public:
  RowReader(std::string where, ReadOptions options)
      : where_(std::move(where)), options_(std::move(options)) {}

  /// A row that cannot be read, or has a field that would change what is learnt and is not obeyed,
  /// is an InputError.
  Row read(const Json& row, int64_t line);

  /// "FILE, row 3 (line 7)", for the last row read.
  std::string place() const;
  const std::vector<std::string>& unused_fields() const { return unused_; }
  /// Those of the fields that `--columns` names which a row has had.
  const std::set<std::string>& sources_seen() const { return sources_seen_; }

 private:
  class OneRow;

  std::string where_;
  ReadOptions options_;
  int64_t number_ = 0, line_ = 0;
  std::vector<std::string> unused_;
  std::set<std::string> sources_seen_;
};

/// A chat as transformers' `apply_chat_template` takes it: `messages`, with a `weight` of 0 on
/// those that do not count, and the row's other fields.
Json as_messages(const Row& row);

}  // namespace guardbit::detail
