#include <iconv.h>

#include <array>
#include <cerrno>
#include <memory>

#include "engine/error.h"
#include "models/unicode.h"
#include "train/data.h"

namespace guardbit {
namespace {

[[noreturn]] void undecodable(const fs::path& path, std::string_view encoding,
                              std::string_view bytes, size_t offset) {
  refuse(
      "{} is not {} text: it has the byte 0x{:02X} at offset {}. Name its encoding, as in "
      "--encoding utf-16, gbk or cp1252. Save a spreadsheet, Parquet or compressed file as CSV, "
      "JSONL or text first.",
      path.string(), encoding, static_cast<uint8_t>(bytes[offset]), offset);
}

std::string to_utf8(std::string bytes, const std::string& encoding, const fs::path& path) {
  iconv_t handle = iconv_open("UTF-8", encoding.c_str());
  if (reinterpret_cast<intptr_t>(handle) == -1) {
    refuse(
        "there is no encoding \"{}\". Give --encoding a name that `iconv -l` lists, such as "
        "utf-8, utf-16, gbk, latin1 or cp1252.",
        encoding);
  }
  const std::unique_ptr<void, decltype(&iconv_close)> converter(handle, iconv_close);

  std::string text;
  text.reserve(bytes.size() * 3 / 2);
  std::array<char, 1 << 16> piece{};
  char* in = bytes.data();
  size_t in_left = bytes.size();
  // The last call, which has no input, releases a character held back to see if an accent follows.
  for (bool is_last = false; !is_last;) {
    is_last = in_left == 0;
    char* out = piece.data();
    size_t out_left = piece.size();
    if (iconv(handle, is_last ? nullptr : &in, &in_left, &out, &out_left) == size_t(-1) &&
        errno != E2BIG) {
      undecodable(path, encoding, bytes, bytes.size() - in_left);
    }
    text.append(piece.data(), out);
  }
  return text;
}

}  // namespace

std::string read_text(const fs::path& path, std::string_view encoding) {
  std::string text = read_file(path);
  if (encoding != "utf-8") text = to_utf8(std::move(text), std::string(encoding), path);
  if (const auto bad = detail::find_bad_utf8(text)) undecodable(path, encoding, text, *bad);
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  return text;
}

}  // namespace guardbit
