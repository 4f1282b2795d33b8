#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>

namespace guardbit {

namespace fs = std::filesystem;

/// Like `fs::exists`, but false for a name that cannot be looked up, such as one that is too long.
inline bool is_there(const fs::path& path) {
  std::error_code unreadable;
  return fs::exists(path, unreadable);
}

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

/// A write that the system refused, as on a full disk.
struct WriteError : std::runtime_error {
  WriteError(const fs::path& path, const std::error_code& cause);
  using std::runtime_error::runtime_error;
};

/// A file that appears under its name only once it is whole and on disk. Without `commit`, what
/// was there before stays. Until then it is a draft, which one writer at a time can hold.
class OutputFile {
 public:
  enum class IfBusy { wait, refuse };

  explicit OutputFile(fs::path path, IfBusy if_busy = IfBusy::wait);
  ~OutputFile();
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;

  /// The name is fixed, so that the next writer takes over a draft that a kill has left.
  static fs::path draft_of(const fs::path& path) { return path.string() + ".guardbit.partial"; }

  void write(std::string_view bytes);
  /// Replaces bytes that were already written.
  void overwrite(uint64_t offset, std::string_view bytes);
  void commit();

 private:
  fs::path path_;
  fs::path draft_;
  int descriptor_ = -1;
  bool is_committed_ = false;
};

/// Renames a file or folder so that the new name outlives a power cut. What it replaces passes its
/// permissions on.
void move_into_place(const fs::path& draft, const fs::path& path);

/// The bytes of a file. One larger than `limit` is refused unread.
std::string read_file(const fs::path& path, uint64_t limit = uint64_t{1} << 32);

/// Replaces a file atomically.
void write_file(const fs::path& path, std::string_view bytes);

/// 32 hex digits that identify a file's content.
std::string hash_file(const fs::path& path);
/// The same for several, in their order.
std::string hash_files(std::span<const fs::path> files);

}  // namespace guardbit
