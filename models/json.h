#pragma once

#include <functional>
#include <nlohmann/json_fwd.hpp>
#include <string_view>

#include "engine/files.h"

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

namespace detail {

/// Visits each value of a top-level list, or of a run of values as in JSONL, with its first line.
/// Only one value is in memory at a time, and one over `row_limit` bytes is refused. Numbers arrive
/// as strings, spelled as in the text.
void for_each_json_row(std::string_view text, std::string_view where, size_t row_limit,
                       const std::function<void(const Json& row, int64_t line)>& visit);

}  // namespace detail
}  // namespace guardbit
