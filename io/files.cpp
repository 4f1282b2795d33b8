#include "io/files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "engine/error.h"
#include "io/hash.h"

namespace guardbit {
namespace {

[[noreturn]] void write_failed(const fs::path& path) {
  throw WriteError(path, {errno, std::generic_category()});
}

void copy_permissions(const fs::path& from, const fs::path& to) {
  if (struct stat old{}; stat(from.c_str(), &old) == 0) chmod(to.c_str(), old.st_mode & 07777);
}

bool is_named(int descriptor, const fs::path& path) {
  struct stat opened{}, named{};
  return fstat(descriptor, &opened) == 0 && stat(path.c_str(), &named) == 0 &&
         opened.st_ino == named.st_ino;
}

// Renaming a file onto a device or a pipe would put an end to that.
fs::path replaceable(fs::path path) {
  std::error_code absent;
  const fs::file_status status = fs::status(path, absent);
  if (fs::exists(status) && !fs::is_regular_file(status)) {
    refuse("cannot write {}: it is a folder, pipe or device. Name an ordinary file.",
           path.string());
  }
  return path;
}

int64_t nanoseconds_of(const timespec& time) {
  return int64_t(uint64_t(time.tv_sec) * 1'000'000'000 + time.tv_nsec);
}

}  // namespace

WriteError::WriteError(const fs::path& path, const std::error_code& cause)
    : runtime_error(
          fmt::format("cannot write {}: {}. Check the folder's free space and permissions.",
                      path.string(), cause.message())) {}

// Until its folder is synced, a new name may not outlive a power cut, although the removal of an
// older checkpoint does. Some file systems cannot sync a folder, so failing is no error.
void move_into_place(const fs::path& draft, const fs::path& path) {
  copy_permissions(path, draft);
  if (rename(draft.c_str(), path.c_str()) != 0) write_failed(path);
  const int folder = open((path.parent_path() / ".").c_str(), O_RDONLY | O_CLOEXEC);
  if (folder < 0) return;
  fsync(folder);
  close(folder);
}

// O_NONBLOCK: opening a named pipe would otherwise wait for a writer before it can be refused.
InputFile::InputFile(fs::path path)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  if (descriptor_ < 0) refuse("cannot read {}: {}.", path_.string(), std::strerror(errno));
  struct stat status{};
  if (fstat(descriptor_, &status) != 0 || !S_ISREG(status.st_mode)) {
    close(descriptor_);
    refuse("cannot read {}: it is a folder, pipe or device. Name an ordinary file.",
           path_.string());
  }
  size_ = status.st_size;
  written_at_ = nanoseconds_of(status.st_mtim);
}

InputFile::~InputFile() { close(descriptor_); }

void InputFile::read(uint64_t offset, void* to, uint64_t bytes) const {
  uint64_t done = 0;
  ssize_t got = 1;
  while (done < bytes && (got > 0 || (got < 0 && errno == EINTR))) {
    got = pread(descriptor_, static_cast<char*>(to) + done, bytes - done, off_t(offset + done));
    done += std::max<ssize_t>(got, 0);
  }
  const int error = errno;
  // Asked afterwards, so that no byte of a change can have been read unnoticed.
  if (struct stat now{};
      fstat(descriptor_, &now) == 0 &&
      (uint64_t(now.st_size) != size_ || nanoseconds_of(now.st_mtim) != written_at_)) {
    refuse("{} has changed while it was in use. Put it back, and run the command again.",
           path_.string());
  }
  if (done < bytes) {
    refuse("cannot read {} at byte {}: {}.", path_.string(), offset + done,
           got == 0 ? "the file ends there" : std::strerror(error));
  }
}

OutputFile::OutputFile(fs::path path, IfBusy if_busy)
    : path_(replaceable(std::move(path))), draft_(draft_of(path_)) {
  // The writer that held the lock may have renamed or removed the draft. Then a new one is needed.
  do {
    if (descriptor_ >= 0) close(descriptor_);
    descriptor_ = open(draft_.c_str(), O_WRONLY | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666);
    if (descriptor_ < 0) write_failed(path_);
    const int mode = if_busy == IfBusy::wait ? LOCK_EX : LOCK_EX | LOCK_NB;
    if (TEMP_FAILURE_RETRY(flock(descriptor_, mode)) != 0 && errno == EWOULDBLOCK) {
      close(descriptor_);
      refuse("another process is writing {}. Wait for it, or name another file.", path_.string());
    }
  } while (!is_named(descriptor_, draft_));
  // Before the first byte, so that the draft of a private file is private too.
  copy_permissions(path_, draft_);
  if (ftruncate(descriptor_, 0) != 0) write_failed(path_);
}

OutputFile::~OutputFile() {
  if (!is_committed_) unlink(draft_.c_str());
  close(descriptor_);
}

void OutputFile::write(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t put = ::write(descriptor_, bytes.data(), bytes.size());
    if (put < 0 && errno == EINTR) continue;
    if (put < 0) write_failed(path_);
    bytes.remove_prefix(put);
  }
}

void OutputFile::overwrite(uint64_t offset, std::string_view bytes) {
  if (lseek(descriptor_, off_t(offset), SEEK_SET) < 0) write_failed(path_);
  write(bytes);
  if (lseek(descriptor_, 0, SEEK_END) < 0) write_failed(path_);
}

void OutputFile::commit() {
  if (fsync(descriptor_) != 0) write_failed(path_);
  move_into_place(draft_, path_);
  is_committed_ = true;
}

std::string read_file(const fs::path& path, uint64_t limit) {
  const InputFile file(path);
  if (file.size() > limit) {
    refuse("{} has {} bytes, and the limit for this kind of file is {}.", path.string(),
           file.size(), limit);
  }
  std::string bytes(file.size(), '\0');
  file.read(0, bytes.data(), bytes.size());
  return bytes;
}

void write_file(const fs::path& path, std::string_view bytes) {
  OutputFile file(path);
  file.write(bytes);
  file.commit();
}

std::string hash_file(const fs::path& path) {
  const InputFile file(path);
  Hash hash;
  std::string piece;
  for (uint64_t at = 0; at < file.size(); at += piece.size()) {
    piece.resize(std::min<uint64_t>(1 << 20, file.size() - at));
    file.read(at, piece.data(), piece.size());
    hash.add(piece);
  }
  return hash.hex();
}

std::string hash_files(std::span<const fs::path> files) {
  if (files.size() == 1) return hash_file(files[0]);
  Hash hash;
  for (const fs::path& file : files) hash.add(hash_file(file));
  return hash.hex();
}

}  // namespace guardbit
