#include "models/json.h"

#include <nlohmann/json.hpp>
#include <unordered_map>
#include <vector>

#include "engine/error.h"

namespace guardbit {
namespace {

// The library's own builder searches an ordered object for every new key, which takes minutes on a
// vocabulary. This one looks keys up in a hash map, and bounds the depth.
class Builder {
 public:
  explicit Builder(std::string_view where) : where_(where) {}

  Json take() { return std::move(root_); }

  bool null() { return add(nullptr); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(int64_t value) { return add(value); }
  bool number_unsigned(uint64_t value) { return add(value); }
  bool number_float(double value, const std::string& /*text*/) { return add(value); }
  bool string(std::string& value) { return add(value); }
  bool binary(Json::binary_t& /*value*/) { return false; }
  bool start_object(size_t /*size*/) { return open(true); }
  bool start_array(size_t /*size*/) { return open(false); }

  bool key(std::string& name) {
    Container& object = open_.back();
    const auto [place, is_new] = object.places.try_emplace(name, object.values.size());
    if (is_new) {
      object.keys.push_back(name);
      object.values.emplace_back();
    }
    object.current = place->second;
    return true;
  }

  bool end_object() {
    Container& object = open_.back();
    Json::object_t members;
    members.reserve(object.keys.size());
    for (size_t i = 0; i < object.keys.size(); ++i) {
      members.emplace_back(std::move(object.keys[i]), std::move(object.values[i]));
    }
    open_.pop_back();
    return add(std::move(members));
  }

  bool end_array() {
    Json::array_t values = std::move(open_.back().values);
    open_.pop_back();
    return add(std::move(values));
  }

  bool parse_error(size_t /*byte*/, const std::string& /*token*/, const std::exception& error) {
    std::string_view cause = error.what();
    cause.remove_prefix(cause.find("] ") + 2);
    refuse("{} is not valid JSON: {}. Correct it, or fetch it again if it was cut short.", where_,
           cause.substr(0, cause.find("; last read")));
  }

 private:
  struct Container {
    bool is_object;
    Json::array_t values;
    std::vector<std::string> keys;
    std::unordered_map<std::string, size_t> places;
    size_t current = 0;
  };

  bool open(bool is_object) {
    if (open_.size() == json_nesting_limit) {
      refuse("{} nests lists and objects more than {} deep, which is the limit.", where_,
             json_nesting_limit);
    }
    open_.push_back({.is_object = is_object});
    return true;
  }

  bool add(Json value) {
    if (open_.empty()) {
      root_ = std::move(value);
    } else if (Container& parent = open_.back(); parent.is_object) {
      parent.values[parent.current] = std::move(value);
    } else {
      parent.values.push_back(std::move(value));
    }
    return true;
  }

  std::string_view where_;
  std::vector<Container> open_;
  Json root_;
};

}  // namespace

Json parse_json(std::string_view text, std::string_view where) {
  if (text.size() > json_size_limit) {
    refuse("{} has {} bytes of JSON, and the limit is {}.", where, text.size(), json_size_limit);
  }
  Builder builder(where);
  Json::sax_parse(text, &builder);
  return builder.take();
}

Json read_json(const fs::path& path) {
  return parse_json(read_file(path, json_size_limit), path.string());
}

void write_json(const fs::path& path, const Json& value) {
  write_file(path, value.dump(2, ' ', false, Json::error_handler_t::replace) + "\n");
}

}  // namespace guardbit
