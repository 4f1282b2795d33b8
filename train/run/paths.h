#pragma once

// Paths in stored files, which must hold from any working folder and after a project is moved.

#include <map>
#include <string>

#include "io/json.h"

namespace guardbit {

/// The absolute path of something that exists. Anything else, such as a hub id, comes back as it
/// is.
fs::path anchored(const fs::path& name);

/// A JSON string, or `{"bytes": [...]}` for text that is not UTF-8, as a file's name need not be.
Json text_to_json(const std::string& text);
std::string text_from_json(const Json& json);

/// Where absolute paths lay, seen from the folder of the file that stores them.
class RelativePaths {
 public:
  RelativePaths() = default;
  /// From the "relative_paths" of a file in `folder`, if it has any.
  RelativePaths(const Json& file, const fs::path& folder);

  static void add(Json& file, const fs::path& path, const fs::path& folder);
  /// What now lies in the same place relative to the folder, or else `path` itself.
  fs::path find(const fs::path& path) const;

 private:
  std::map<std::string, fs::path> moved_;
};

}  // namespace guardbit
