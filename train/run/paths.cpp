#include "train/run/paths.h"

#include <nlohmann/json.hpp>

#include "io/unicode.h"

namespace guardbit {
namespace {

constexpr const char* key = "relative_paths";

// As a JSON key has it: with U+FFFD for bytes that are not UTF-8.
std::string as_key(const fs::path& path) {
  return Json::parse(Json(path.string()).dump(-1, ' ', false, Json::error_handler_t::replace));
}

// Links are kept: a model's files are found beside the link, not beside its target. Only "link/.."
// has to be followed, since it is not the folder that holds the link.
fs::path absolute_path(const fs::path& name) {
  fs::path path;
  for (const fs::path& part : fs::absolute(name)) {
    if (part == "..") path = fs::weakly_canonical(path).parent_path();
    if (part != ".." && part != "." && !part.empty()) path /= part;
  }
  return path;
}

}  // namespace

fs::path anchored(const fs::path& name) {
  std::error_code unreadable;
  return fs::exists(name, unreadable) ? absolute_path(name) : name;
}

Json text_to_json(const std::string& text) {
  if (!detail::find_bad_utf8(text)) return text;
  return {{"bytes", std::vector<uint8_t>(text.begin(), text.end())}};
}

std::string text_from_json(const Json& json) {
  if (!json.contains("bytes")) return json.get<std::string>();
  std::string text;
  for (const Json& byte : json["bytes"]) {
    if (!byte.is_number_unsigned()) throw Json::type_error::create(302, "no byte", &byte);
    text += char(byte.get<uint8_t>());
  }
  return text;
}

RelativePaths::RelativePaths(const Json& file, const fs::path& folder) {
  if (!file.contains(key)) return;
  for (const auto& [path, relative] : file[key].items()) {
    moved_[path] = (absolute_path(folder / ".") / text_from_json(relative)).lexically_normal();
  }
}

void RelativePaths::add(Json& file, const fs::path& path, const fs::path& folder) {
  if (!path.is_absolute()) return;
  file[key][as_key(path)] = text_to_json(path.lexically_relative(absolute_path(folder / ".")));
}

fs::path RelativePaths::find(const fs::path& path) const {
  const auto found = moved_.find(as_key(path));
  std::error_code unreadable;
  return found != moved_.end() && fs::exists(found->second, unreadable) ? found->second : path;
}

}  // namespace guardbit
