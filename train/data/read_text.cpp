#include "train/data/read_text.h"

#include <archive.h>
#include <iconv.h>
#include <zlib.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <functional>
#include <memory>

#include "engine/error.h"
#include "engine/text.h"
#include "io/unicode.h"

namespace guardbit {
namespace {

// Less than a plain file may have, so that one past it is found out in about a second.
constexpr uint64_t unpacked_limit = uint64_t{1} << 30;

[[noreturn]] void damaged(const fs::path& path, std::string_view fault) {
  refuse("{} cannot be unpacked: {}. Fetch or compress it again.", path.string(), fault);
}

// Hands over the file's content a piece at a time, if it is compressed. Returns libarchive's code
// for how, which may be ARCHIVE_FILTER_NONE.
int unpack(const fs::path& path, std::string_view bytes,
           const std::function<void(std::string_view)>& receive) {
  const std::unique_ptr<archive, decltype(&archive_read_free)> reader(archive_read_new(),
                                                                      archive_read_free);
  archive_read_support_filter_gzip(reader.get());
  archive_read_support_filter_zstd(reader.get());
  archive_read_support_format_raw(reader.get());
  archive_read_support_format_empty(reader.get());
  const auto check = [&](int status) {
    const char* fault = archive_error_string(reader.get());
    if (status < ARCHIVE_OK) damaged(path, fault != nullptr ? fault : "it is cut short");
    return status;
  };
  check(archive_read_open_memory(reader.get(), bytes.data(), bytes.size()));
  const int filter = archive_filter_code(reader.get(), 0);
  if (archive_filter_count(reader.get()) > 2) damaged(path, "it is compressed twice");
  archive_entry* entry = nullptr;
  if (filter == ARCHIVE_FILTER_NONE ||
      check(archive_read_next_header(reader.get(), &entry)) == ARCHIVE_EOF) {
    return filter;
  }
  const void* piece = nullptr;
  size_t size = 0;
  la_int64_t offset = 0;
  while (check(archive_read_data_block(reader.get(), &piece, &size, &offset)) != ARCHIVE_EOF) {
    receive({static_cast<const char*>(piece), size});
  }
  return filter;
}

// libarchive does not check gzip's trailer, which has the CRC and the size of the last member.
bool has_gzip_checksum(std::string_view packed, std::string_view content) {
  std::array<uint32_t, 2> trailer{};
  std::memcpy(trailer.data(), packed.data() + packed.size() - sizeof trailer, sizeof trailer);
  const auto [crc, size] = trailer;
  return size <= content.size() &&
         crc32_z(0, reinterpret_cast<const Bytef*>(content.data() + content.size() - size), size) ==
             crc;
}

std::string read_unpacked(const fs::path& path) {
  std::string bytes = read_file(path);
  // Measured first, so that a small file cannot fill memory on its way to the limit.
  uint64_t size = 0;
  const int filter = unpack(path, bytes, [&](std::string_view piece) {
    size += piece.size();
    if (size <= unpacked_limit) return;
    refuse("{} expands past the limit of {} bytes for a compressed file. Unpack it, or split it.",
           path.string(), unpacked_limit);
  });
  if (filter == ARCHIVE_FILTER_NONE) return bytes;
  std::string content;
  content.reserve(size);
  unpack(path, bytes, [&](std::string_view piece) { content += piece; });
  if (filter == ARCHIVE_FILTER_GZIP && !has_gzip_checksum(bytes, content)) {
    damaged(path, "its checksum does not match");
  }
  return content;
}

[[noreturn]] void undecodable(const fs::path& path, std::string_view encoding,
                              std::string_view bytes, size_t offset) {
  refuse(
      "{} is not {} text: it has the byte 0x{:02X} at offset {}. Name its encoding, as in "
      "--encoding utf-16, gbk or cp1252. Save a spreadsheet as CSV first, and unpack any "
      "archive but gzip and zstd.",
      path.string(), encoding, static_cast<uint8_t>(bytes[offset]), offset);
}

auto open_converter(const std::string& encoding) {
  iconv_t handle = iconv_open("UTF-8", encoding.c_str());
  if (reinterpret_cast<intptr_t>(handle) == -1) {
    refuse(
        "there is no encoding \"{}\". Give --encoding a name that `iconv -l` lists, such as "
        "utf-8, utf-16, gbk, latin1 or cp1252.",
        encoding);
  }
  return std::unique_ptr<void, decltype(&iconv_close)>(handle, iconv_close);
}

std::string to_utf8(std::string bytes, const std::string& encoding, const fs::path& path) {
  const auto converter = open_converter(encoding);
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
    if (iconv(converter.get(), is_last ? nullptr : &in, &in_left, &out, &out_left) == size_t(-1) &&
        errno != E2BIG) {
      undecodable(path, encoding, bytes, bytes.size() - in_left);
    }
    text.append(piece.data(), out);
  }
  return text;
}

}  // namespace

std::string read_text(const fs::path& path, std::string_view encoding) {
  std::string text = read_unpacked(path);
  if (encoding != "utf-8") text = to_utf8(std::move(text), std::string(encoding), path);
  if (const auto bad = detail::find_bad_utf8(text)) undecodable(path, encoding, text, *bad);
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  return text;
}

void check_encoding(const std::string& encoding) { open_converter(encoding); }

std::string extension_of(const fs::path& path) {
  const std::string last = lower_case(path.extension().string());
  const bool is_packed = last == ".gz" || last == ".zst" || last == ".zstd";
  return is_packed ? lower_case(path.stem().extension().string()) : last;
}

}  // namespace guardbit
