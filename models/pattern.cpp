#include "models/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <memory>

namespace guardbit::detail {

Selector matching(const std::string& pattern, const JsonObject& file, const std::string& key) {
  int error = 0;
  size_t place = 0;
  const std::shared_ptr<pcre2_code> code(
      pcre2_compile(reinterpret_cast<PCRE2_SPTR>(pattern.data()), pattern.size(),
                    PCRE2_ANCHORED | PCRE2_ENDANCHORED, &error, &place, nullptr),
      pcre2_code_free);
  if (!code) file.reject(key, "That is not a valid regular expression.");
  return [code, file, key](const std::string& path) {
    const std::shared_ptr<pcre2_match_data> match(pcre2_match_data_create(1, nullptr),
                                                  pcre2_match_data_free);
    const int result = pcre2_match(code.get(), reinterpret_cast<PCRE2_SPTR>(path.data()),
                                   path.size(), 0, 0, match.get(), nullptr);
    if (result < PCRE2_ERROR_NOMATCH) file.reject(key, "It is too costly to match: use a list.");
    return result >= 0;
  };
}

}  // namespace guardbit::detail
