#pragma once

#include <string>
#include <string_view>

#include "io/files.h"

namespace guardbit {

/// A file's text as UTF-8, without a BOM. Line ends stay as they are. A file that gzip or zstd has
/// compressed is unpacked. `encoding` is a name that iconv knows; bytes that do not fit it are an
/// InputError with their offset.
std::string read_text(const fs::path& path, std::string_view encoding);

/// Refuses a name that iconv does not know.
void check_encoding(const std::string& encoding);

/// The file name's extension in lower case, with its dot, and before any that compression added.
std::string extension_of(const fs::path& path);

}  // namespace guardbit
