#include "io/unicode.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstdlib>

#include "engine/error.h"

namespace guardbit::detail {
namespace {

const uint8_t* bytes_of(std::string_view text) {
  return reinterpret_cast<const uint8_t*>(text.data());
}

bool is_ascii(char byte) { return static_cast<uint8_t>(byte) < 0x80; }
bool continues_character(char byte) { return (static_cast<uint8_t>(byte) & 0xC0) == 0x80; }

// The bytes of the first character if it is white space, else 0.
size_t leading_space(std::string_view text) {
  int32_t code = 0;
  const auto length = utf8proc_iterate(bytes_of(text), std::ssize(text), &code);
  if (length <= 0) return 0;
  const utf8proc_category_t category = utf8proc_category(code);
  const bool is_separator = category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP;
  return is_separator || (code >= '\t' && code <= '\r') || code == 0x85 ? length : 0;
}

// PCRE2 counts U+180E as a space. Unicode, and so the `tokenizers` library, does not.
std::string with_unicode_spaces(std::string_view expression) {
  std::string result;
  while (!expression.empty()) {
    const std::string_view item = expression.substr(0, expression[0] == '\\' ? 2 : 1);
    result += item == "\\s" ? "\\p{White_Space}" : item == "\\S" ? "\\P{White_Space}" : item;
    expression.remove_prefix(item.size());
  }
  return result;
}

// Normalising sorts the accents on a letter, in quadratic time.
void check_accents(std::string_view text) {
  constexpr size_t limit = 256;
  if (text.size() <= limit) return;
  for (size_t at = 0, accents = 0; at < text.size();) {
    int32_t code = 0;
    at += utf8proc_iterate(bytes_of(text) + at, text.size() - at, &code);
    const utf8proc_category_t category = utf8proc_category(code);
    accents =
        category == UTF8PROC_CATEGORY_MN || category == UTF8PROC_CATEGORY_MC ? accents + 1 : 0;
    if (accents > limit) {
      refuse("the text \"{}\" has more than the limit of {} combining marks in a row.",
             excerpt(text), limit);
    }
  }
}

std::string describe(int pcre2_error) {
  std::array<char, 256> message{};
  pcre2_get_error_message(pcre2_error, reinterpret_cast<uint8_t*>(message.data()), message.size());
  return message.data();
}

}  // namespace

std::optional<size_t> find_bad_utf8(std::string_view text) {
  for (size_t at = 0; at < text.size();) {
    int32_t code = 0;
    const auto length =
        is_ascii(text[at]) ? 1 : utf8proc_iterate(bytes_of(text) + at, text.size() - at, &code);
    if (length < 0) return at;
    at += length;
  }
  return std::nullopt;
}

std::string to_nfc(std::string_view text) {
  std::string result;
  result.reserve(text.size());
  // Nothing combines with what precedes an ASCII character, so each run of other characters is
  // normalised alone, with the one before it. utf8proc needs four bytes a character.
  for (auto at = text.begin(); at != text.end();) {
    auto run = std::find_if_not(at, text.end(), is_ascii);
    const auto end = std::find_if(run, text.end(), is_ascii);
    if (run != at) --run;
    result.append(at, run);
    check_accents({run, end});
    uint8_t* normal = nullptr;
    const auto length = utf8proc_map(bytes_of({run, end}), end - run, &normal,
                                     utf8proc_option_t(UTF8PROC_STABLE | UTF8PROC_COMPOSE));
    const std::unique_ptr<uint8_t, decltype(&std::free)> owner(normal, std::free);
    if (length < 0) fail("cannot normalise text: {}", utf8proc_errmsg(length));
    result.append(reinterpret_cast<const char*>(normal), length);
    at = end;
  }
  return result;
}

std::string_view trim_front(std::string_view text) {
  while (const size_t length = leading_space(text)) text.remove_prefix(length);
  return text;
}

std::string_view trim_back(std::string_view text) {
  while (!text.empty()) {
    size_t last = text.size() - 1;
    while (last > 0 && continues_character(text[last])) --last;
    if (leading_space(text.substr(last)) == 0) break;
    text = text.substr(0, last);
  }
  return text;
}

std::string printable(std::string_view bytes) {
  std::string text;
  while (!bytes.empty()) {
    int32_t code = 0;
    const auto length = utf8proc_iterate(bytes_of(bytes), std::ssize(bytes), &code);
    const bool is_safe = length > 0 && (code == '\n' || code == '\t' ||
                                        utf8proc_category(code) != UTF8PROC_CATEGORY_CC);
    text += is_safe ? std::string(bytes.substr(0, length))
                    : fmt::format("\\x{:02x}", static_cast<uint8_t>(bytes[0]));
    bytes.remove_prefix(is_safe ? length : 1);
  }
  return text;
}

std::string excerpt(std::string_view text) {
  const std::string_view start = text.substr(0, 60);
  size_t length = std::min(start.size(), start.find_first_of("\r\n"));
  if (length == text.size()) return std::string(text);
  while (length > 0 && continues_character(text[length])) --length;
  return std::string(text.substr(0, length)) + "...";
}

Pattern::Pattern(std::string_view expression, std::string_view where) {
  const std::string source = with_unicode_spaces(expression);
  int error = 0;
  size_t offset = 0;
  code_.reset(
      pcre2_compile(bytes_of(source), source.size(),
                    PCRE2_UTF | PCRE2_UCP | PCRE2_NEVER_BACKSLASH_C, &error, &offset, nullptr),
      pcre2_code_free);
  if (!code_) {
    refuse("{}: the pattern \"{}\" cannot be used: {}.", where, excerpt(expression),
           describe(error));
  }
  // Where the system allows no JIT, matching gives the same result more slowly.
  pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE);
}

std::optional<std::string_view> Pattern::find(std::string_view text, size_t from) const {
  if (from >= text.size()) return std::nullopt;
  thread_local const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> match(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  // PCRE2's own check would read the rest of the text again for every match.
  const int status = pcre2_match(code_.get(), bytes_of(text), text.size(), from,
                                 PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY, match.get(), nullptr);
  if (status == PCRE2_ERROR_NOMATCH) return std::nullopt;
  if (status < 0) {
    refuse("the tokenizer's pattern cannot split the text at \"{}\": {}.",
           excerpt(text.substr(from)), describe(status));
  }
  const size_t* bounds = pcre2_get_ovector_pointer(match.get());
  return text.substr(bounds[0], bounds[1] - bounds[0]);
}

void Pattern::split(std::string_view text,
                    const std::function<void(std::string_view)>& visit) const {
  size_t at = 0;
  while (const auto match = find(text, at)) {
    const size_t start = match->data() - text.data();
    if (start > at) visit(text.substr(at, start - at));
    visit(*match);
    at = start + match->size();
  }
  if (at < text.size()) visit(text.substr(at));
}

}  // namespace guardbit::detail
