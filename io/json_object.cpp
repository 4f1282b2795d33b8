#include "io/json_object.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "engine/error.h"

namespace guardbit::detail {

bool is_whole(const Json& value) {
  if (!value.is_number_float()) return value.is_number();
  const auto number = value.get<double>();
  return number == std::floor(number) && std::fabs(number) <= 0x1p53;
}

JsonObject::JsonObject(const Json& object, std::string where)
    : object_(object), where_(std::move(where)) {
  if (!object.is_object()) {
    refuse("{} should be a JSON object of settings, but is a JSON {}.", where_, object.type_name());
  }
}

const Json* JsonObject::find(const std::string& key) const {
  const auto found = object_.find(key);
  return found == object_.end() || found->is_null() ? nullptr : &*found;
}

bool JsonObject::is_null(const std::string& key) const {
  return object_.contains(key) && find(key) == nullptr;
}

bool JsonObject::is_on(const Json& value) {
  return value.is_string() ? !value.get_ref<const std::string&>().empty()
                           : !value.empty() && value != false;
}

bool JsonObject::is_set(const std::string& key) const {
  const Json* value = find(key);
  return value != nullptr && is_on(*value);
}

bool JsonObject::flag(const std::string& key, bool fallback) const {
  const Json* value = find(key);
  if (value == nullptr) return fallback;
  if (!value->is_boolean()) reject(key, "It must be true or false.");
  return value->get<bool>();
}

int64_t JsonObject::integer(const std::string& key, int64_t low, int64_t high,
                            std::optional<int64_t> fallback) const {
  const Json* value = find(key);
  if (value == nullptr && fallback) return *fallback;
  if (value == nullptr || !is_whole(*value) || value->get<double>() < double(low) ||
      value->get<double>() > double(high)) {
    reject(key, fmt::format("It must be a whole number from {} to {}.", low, high));
  }
  return value->get<int64_t>();
}

double JsonObject::number(const std::string& key, double low, double high,
                          std::optional<double> fallback) const {
  const Json* value = find(key);
  if (value == nullptr && fallback) return *fallback;
  if (value == nullptr || !value->is_number() || value->get<double>() < low ||
      value->get<double>() > high) {
    reject(key, fmt::format("It must be a number from {:g} to {:g}.", low, high));
  }
  return value->get<double>();
}

std::string JsonObject::text(const std::string& key,
                             const std::optional<std::string>& fallback) const {
  const Json* value = find(key);
  if (value == nullptr && fallback) return *fallback;
  if (value == nullptr || !value->is_string()) reject(key, "It must be a name in quotes.");
  return value->get<std::string>();
}

std::vector<const Json*> JsonObject::list(const std::string& key) const {
  const Json* value = find(key);
  if (value == nullptr) return {};
  if (!value->is_array()) return {value};
  std::vector<const Json*> items;
  for (const Json& item : *value) items.push_back(&item);
  return items;
}

std::vector<std::string> JsonObject::texts(const std::string& key) const {
  std::vector<std::string> values;
  for (const Json* item : list(key)) {
    if (!item->is_string()) reject(key, "It must be a list of names in quotes.");
    values.push_back(item->get<std::string>());
  }
  return values;
}

std::vector<int64_t> JsonObject::integers(const std::string& key) const {
  std::vector<int64_t> values;
  for (const Json* item : list(key)) {
    if (!is_whole(*item)) reject(key, "It must be a whole number, or a list of them.");
    values.push_back(item->get<int64_t>());
  }
  return values;
}

JsonObject JsonObject::object(const std::string& key) const {
  static const Json empty = Json::object();
  const Json* value = find(key);
  return {value == nullptr ? empty : *value, fmt::format("{}, in \"{}\"", where_, key)};
}

void JsonObject::reject(const std::string& key, std::string_view reason) const {
  constexpr size_t longest = 120;
  const Json* value = find(key);
  std::string shown = value == nullptr ? "missing" : value->dump(-1, ' ', true);
  if (shown.size() > longest) shown = shown.substr(0, longest) + "...";
  refuse("{}: \"{}\" is {}. {}", where_, key, shown, reason);
}

}  // namespace guardbit::detail
