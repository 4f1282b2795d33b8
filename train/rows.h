#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "engine/files.h"
#include "train/conversation.h"

namespace guardbit::detail {

/// The file name's extension in lower case, with its dot.
std::string extension_of(const fs::path& path);

/// Visits each row of a JSON, JSONL, CSV or TSV file with its first line, and adds to `notes` what
/// it left unread. Returns false, having visited nothing, if the text is prose.
///
/// The content decides the layout. The file's name only settles doubt: text that shows no layout is
/// an InputError under a name such as `.json` or `.csv`, and prose under any other.
bool for_each_row(std::string_view text, const fs::path& path, std::vector<std::string>& notes,
                  const std::function<void(const Conversation& row, int64_t line)>& visit);

}  // namespace guardbit::detail
