#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "io/json.h"

namespace guardbit::detail {

// Whether a value is an integer, written as 8 or as 8.0.
bool is_whole(const Json& value);

// Typed reading of a JSON object of settings, which must outlive it. A null counts as absent, and
// a key without a fallback is required. Every refusal names the file, the key and the value.
class JsonObject {
 public:
  JsonObject(const Json& object, std::string where);

  const Json* find(const std::string& key) const;
  // Whether the key is there and null, for the few to which that is not the same as absent.
  bool is_null(const std::string& key) const;
  // Neither null, false nor empty.
  static bool is_on(const Json& value);
  bool is_set(const std::string& key) const;

  bool flag(const std::string& key, bool fallback) const;
  int64_t integer(const std::string& key, int64_t low, int64_t high,
                  std::optional<int64_t> fallback = {}) const;
  double number(const std::string& key, double low, double high,
                std::optional<double> fallback = {}) const;
  std::string text(const std::string& key, const std::optional<std::string>& fallback = {}) const;
  // These take one value or a list.
  std::vector<std::string> texts(const std::string& key) const;
  std::vector<int64_t> integers(const std::string& key) const;
  // An absent one is empty.
  JsonObject object(const std::string& key) const;

  // `reason` is a sentence or two, with the fix.
  [[noreturn]] void reject(const std::string& key, std::string_view reason) const;

 private:
  std::vector<const Json*> list(const std::string& key) const;

  const Json& object_;
  std::string where_;
};

}  // namespace guardbit::detail
