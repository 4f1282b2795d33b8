#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

struct pcre2_real_code_8;

namespace guardbit::detail {

/// The offset of the first byte that is not UTF-8. All else in this file takes checked text.
std::optional<size_t> find_bad_utf8(std::string_view text);

std::string to_nfc(std::string_view text);

/// These remove Unicode's white space, which includes no-break and ideographic spaces.
std::string_view trim_front(std::string_view text);
std::string_view trim_back(std::string_view text);
inline std::string_view trim_both(std::string_view text) { return trim_back(trim_front(text)); }

/// Any bytes, safe to print: control characters but line ends and tabs, and bytes that are not
/// UTF-8, are written like `\x1b`.
std::string printable(std::string_view bytes);

/// The start of a text, short enough to quote in a message.
std::string excerpt(std::string_view text);

/// A regular expression over Unicode characters. Safe to use from several threads.
class Pattern {
 public:
  /// One that does not compile is an InputError that starts with `where`.
  Pattern(std::string_view expression, std::string_view where);

  /// The first match that is not empty and starts at or after `from`.
  std::optional<std::string_view> find(std::string_view text, size_t from = 0) const;

  /// Visits the matches and the stretches between them, in order.
  void split(std::string_view text, const std::function<void(std::string_view)>& visit) const;

 private:
  std::shared_ptr<pcre2_real_code_8> code_;
};

}  // namespace guardbit::detail
