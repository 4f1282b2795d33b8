#include "train/data/columns.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "engine/error.h"
#include "engine/text.h"
#include "io/unicode.h"
#include "train/data/table.h"

namespace guardbit::detail {
namespace {

// Those of format version 1 come first.
const std::vector<std::string> layout_fields{
    "instruction", "input",    "output", "prompt",  "completion",    "messages",  "text",  "system",
    "response",    "question", "answer", "context", "conversations", "input_ids", "labels"};
constexpr size_t fields_of_version_1 = 8;

bool opens_layout(std::string_view name) {
  return is_among(name, {"messages", "instruction", "prompt", "text", "conversations", "question",
                         "input_ids"});
}

}  // namespace

bool is_among(std::string_view name, Names names) {
  return std::find(names.begin(), names.end(), name) != names.end();
}

bool is_list_of_messages(const Json& value) {
  static const Pattern opening(R"(\A\s*+\[\s*+\{\s*+["'](?:role|content|from)["']\s*+:)", "rows");
  return value.is_string() ? opening.find(value.get_ref<const std::string&>()).has_value()
                           : value.is_array() && !value.empty() && value[0].is_object();
}

Columns::Columns(const std::vector<std::string>& entries) {
  for (const std::string& entry : entries) {
    const size_t equals = entry.find('=');
    if (equals == entry.npos || find_bad_utf8(entry)) {
      refuse("--columns has {:?}. Write NAME=FIELD, as in prompt=question,completion=answer.",
             entry);
    }
    const std::string name = field_name(entry.substr(0, equals));
    const std::string source = field_name(entry.substr(equals + 1));
    const bool is_known = std::count(layout_fields.begin(), layout_fields.end(), name) > 0 ||
                          is_among(name, {"history", "tools"});
    if (!is_known && !source.empty()) {
      refuse("--columns: \"{}\" is none of Guardbit's names, which go before the =. {}", name,
             choices(name, layout_fields));
    }
    if (!sources_.emplace(name, source).second) refuse("--columns names \"{}\" twice.", name);
  }
}

bool Columns::is_field(const std::string& name, bool as_version_1) const {
  const auto end = as_version_1 ? layout_fields.begin() + fields_of_version_1 : layout_fields.end();
  return std::find(layout_fields.begin(), end, name) != end ||
         std::any_of(sources_.begin(), sources_.end(),
                     [&](const auto& entry) { return !name.empty() && entry.second == name; });
}

Json Columns::renamed(const Json& row) const {
  if (!row.is_object()) return row;
  Json::object_t fields;
  std::set<std::string> taken;
  bool names_layout = false;
  for (const auto& [key, value] : row.get_ref<const Json::object_t&>()) {
    for (const auto& [name, source] : sources_) {
      if (source.empty() || source != field_name(key)) continue;
      fields.emplace_back(name, value);
      taken.insert({name, source});
      names_layout |= opens_layout(name);
    }
  }
  for (const auto& [key, value] : row.get_ref<const Json::object_t&>()) {
    const std::string name = field_name(key);
    // What the user has named is the row's layout, whatever others it has too.
    const bool is_rival = names_layout && opens_layout(name);
    const bool is_hidden = sources_.contains(name) && sources_.at(name).empty();
    if (!taken.contains(name) && !is_rival && !is_hidden) fields.emplace_back(key, value);
  }
  return fields;
}

std::string suggest_columns(const Json& row) {
  std::vector<std::string> texts;
  std::string line;
  for (const auto& [key, value] : row.items()) {
    const std::string name = field_name(key);
    const bool is_label = name.empty() || name == "id" || name.ends_with("_id") ||
                          is_among(name, {"idx", "index", "system", "unnamed: 0"});
    if (line.empty() && is_list_of_messages(value)) line = "messages=" + excerpt(name);
    if (value.is_primitive() && !is_label) texts.push_back(excerpt(name));
  }
  const auto take = [&](Names likely) {
    auto found = std::find_first_of(texts.begin(), texts.end(), likely.begin(), likely.end());
    return found == texts.end() ? std::string() : std::string(std::exchange(*found, ""));
  };
  if (line.empty() && texts.size() > 1) {
    std::string prompt = take({"instruction", "prompt", "question", "input"});
    std::string answer = take({"output", "completion", "response", "answer"});
    std::erase(texts, "");
    if (answer.empty()) answer = texts.at(prompt.empty() ? 1 : 0);
    line = fmt::format("prompt={},completion={}", prompt.empty() ? texts.at(0) : prompt, answer);
  }
  if (line.empty()) line = "text=" + (texts.empty() ? "FIELD" : texts[0]);
  return fmt::format("Say which field is which, as in --columns {}.", shell_word(line));
}

}  // namespace guardbit::detail
