#pragma once

// The names of a row's fields: those that Guardbit knows, and those that the user maps to them.

#include <map>
#include <string>
#include <vector>

#include "io/json.h"

namespace guardbit::detail {

/// Which of a file's fields stands for each of Guardbit's: `--columns`.
class Columns {
 public:
  /// Each entry is `NAME=FIELD`, or `NAME=` to leave the file's own field of that name unread.
  explicit Columns(const std::vector<std::string>& entries = {});

  /// Whether a header cell or a key, as `field_name` gives it, can be part of a row's layout.
  bool is_field(const std::string& name, bool as_version_1) const;
  /// By Guardbit's name.
  const std::map<std::string, std::string>& sources() const { return sources_; }
  /// The row with its fields under Guardbit's names.
  Json renamed(const Json& row) const;

 private:
  std::map<std::string, std::string> sources_;
};

/// A sentence that gives the `--columns` which would read a row like this one.
std::string suggest_columns(const Json& row);

using Names = std::initializer_list<std::string_view>;
bool is_among(std::string_view name, Names names);

/// Whether a field holds messages, as a list or as the JSON text of one.
bool is_list_of_messages(const Json& value);

}  // namespace guardbit::detail
