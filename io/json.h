#pragma once

#include <functional>
#include <nlohmann/json_fwd.hpp>
#include <string_view>

#include "io/files.h"

namespace guardbit {

/// Objects keep the order of their keys, so looking one up takes linear time. Walk a large object
/// with `items()`.
using Json = nlohmann::ordered_json;

inline constexpr uint64_t json_size_limit = uint64_t{128} << 20;
inline constexpr size_t json_nesting_limit = 64;

/// Parses UTF-8 JSON, with or without a BOM, in linear time. Of two equal keys the last wins.
/// A syntax error, or input past the limits above, is an InputError that starts with `where`.
Json parse_json(std::string_view text, std::string_view where);

Json read_json(const fs::path& path);

/// Replaces the file atomically. Bytes that are not UTF-8 are written as U+FFFD.
void write_json(const fs::path& path, const Json& value);

/// A list of objects with the same keys, as a table that no spreadsheet takes a formula from.
std::string as_csv(const Json& rows);

namespace detail {

/// Visits each row with its first line. Rows are the values of a top-level list, or a run of values
/// as in JSONL. A lone object may hold them too: as a list under one key that `is_field` does not
/// know, or as columns, the way pandas writes them.
///
/// Only one row is in memory at a time, and one over `row_limit` bytes is refused. A fraction in a
/// field of the row or of its messages arrives as a string, spelled as in the text.
void for_each_json_row(std::string_view text, std::string_view where, size_t row_limit,
                       const std::function<bool(const std::string&)>& is_field,
                       const std::function<void(const Json& row, int64_t line)>& visit);

/// Turns each bare NaN, which Python writes for a value that is missing, into null.
void replace_nan(std::string& text);

}  // namespace detail
}  // namespace guardbit
