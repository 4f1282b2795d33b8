#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

namespace guardbit {

namespace fs = std::filesystem;

/// A file open for reading. Every failure is an InputError that names it.
class InputFile {
 public:
  explicit InputFile(fs::path path);
  ~InputFile();
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;

  const fs::path& path() const { return path_; }
  uint64_t size() const { return size_; }
  /// Safe to call from several threads. Refuses a file that was written to since it was opened.
  void read(uint64_t offset, void* to, uint64_t bytes) const;

 private:
  fs::path path_;
  int descriptor_;
  uint64_t size_ = 0;
  int64_t written_at_ = 0;
};

/// A file that appears under its name only once it is whole and on disk. Without `commit`, what
/// was there before stays.
class OutputFile {
 public:
  explicit OutputFile(fs::path path);
  ~OutputFile();
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;

  void write(std::string_view bytes);
  /// Replaces bytes that were already written.
  void overwrite(uint64_t offset, std::string_view bytes);
  void commit();

 private:
  fs::path path_;
  fs::path draft_;
  int descriptor_;
};

/// The same for a folder: fill `path()`, and `commit` puts it in the place of whatever was there.
class OutputFolder {
 public:
  explicit OutputFolder(fs::path path);
  ~OutputFolder();
  OutputFolder(const OutputFolder&) = delete;
  OutputFolder& operator=(const OutputFolder&) = delete;

  const fs::path& path() const { return draft_; }
  /// The same, for other processes that help to fill it.
  static fs::path draft_of(const fs::path& path) { return path.string() + ".partial"; }
  void commit();

 private:
  fs::path path_;
  fs::path draft_;
};

/// The bytes of a file. One larger than `limit` is refused unread.
std::string read_file(const fs::path& path, uint64_t limit = uint64_t{1} << 32);

/// Replaces a file atomically.
void write_file(const fs::path& path, std::string_view bytes);

/// 32 hex digits that identify a file's content.
std::string hash_file(const fs::path& path);

}  // namespace guardbit
