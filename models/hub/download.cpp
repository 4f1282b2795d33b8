#include "models/hub/download.h"

#include <fcntl.h>
#include <fmt/ranges.h>
#include <openssl/evp.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <memory>
#include <vector>

#include "engine/error.h"

namespace guardbit::detail {
namespace {

constexpr int attempt_limit = 5;

// Unlike an OutputFile, it keeps what it holds if the program stops.
class KeptFile {
 public:
  explicit KeptFile(fs::path path)
      : path_(std::move(path)),
        descriptor_(open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666)) {
    check(descriptor_ >= 0);
  }
  ~KeptFile() { close(descriptor_); }
  KeptFile(const KeptFile&) = delete;
  KeptFile& operator=(const KeptFile&) = delete;

  uint64_t size() const { return fs::file_size(path_); }
  void clear() { check(ftruncate(descriptor_, 0) == 0); }
  void sync() { check(fsync(descriptor_) == 0); }

  // Some network file systems have no locks. The checksum still guards the result there.
  void lock() {
    while (flock(descriptor_, LOCK_EX) != 0 && errno == EINTR) {
    }
  }

  void write(uint64_t offset, std::string_view bytes) {
    while (!bytes.empty()) {
      const ssize_t put = pwrite(descriptor_, bytes.data(), bytes.size(), off_t(offset));
      if (put < 0 && errno == EINTR) continue;
      check(put > 0);
      bytes.remove_prefix(put);
      offset += put;
    }
  }

 private:
  void check(bool succeeded) const {
    if (succeeded) return;
    fail(
        "cannot write {}: {}. Check its free space and permissions, or set HF_HOME to another "
        "folder.",
        path_.string(), std::strerror(errno));
  }

  fs::path path_;
  int descriptor_;
};

class ProgressBar {
 public:
  explicit ProgressBar(const Download& file)
      : file_(file), is_shown_(file.show_progress && isatty(STDERR_FILENO) == 1) {}
  ~ProgressBar() {
    if (is_drawn_) std::fputc('\n', stderr);
  }

  void show(uint64_t done, uint64_t just_received) {
    received_ += just_received;
    const double seconds = std::chrono::duration<double>(Clock::now() - start_).count();
    if (!is_shown_ || (seconds < next_draw_ && done < file_.size)) return;
    next_draw_ = seconds + 0.1;
    is_drawn_ = true;
    constexpr int width = 20;
    const double total = double(file_.size), rate = double(received_) / seconds;
    fmt::print(stderr, "\r{} [{:<{}}] {:.1f}/{:.1f} MB, {:.1f} MB/s, {:.0f} s left\x1b[K",
               fs::path(file_.label).filename().string(),
               std::string(size_t(width * double(done) / total), '='), width, double(done) / 1e6,
               total / 1e6, rate / 1e6, double(file_.size - done) / rate);
  }

 private:
  using Clock = std::chrono::steady_clock;

  const Download& file_;
  bool is_shown_;
  bool is_drawn_ = false;
  Clock::time_point start_ = Clock::now();
  double next_draw_ = 0;
  uint64_t received_ = 0;
};

bool has_checksum(const fs::path& path, const std::string& checksum) {
  const InputFile file(path);
  const bool is_git_blob = checksum.size() == 40;
  const std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> hash(EVP_MD_CTX_new(),
                                                                     EVP_MD_CTX_free);
  if (EVP_DigestInit_ex(hash.get(), is_git_blob ? EVP_sha1() : EVP_sha256(), nullptr) != 1) {
    fail("cannot verify {}: OpenSSL does not offer its hash function.", path.string());
  }
  std::string piece = is_git_blob ? fmt::format("blob {}", file.size()) + '\0' : "";
  EVP_DigestUpdate(hash.get(), piece.data(), piece.size());
  for (uint64_t at = 0; at < file.size(); at += piece.size()) {
    piece.resize(std::min<uint64_t>(1 << 20, file.size() - at));
    file.read(at, piece.data(), piece.size());
    EVP_DigestUpdate(hash.get(), piece.data(), piece.size());
  }
  std::vector<uint8_t> digest(checksum.size() / 2);
  EVP_DigestFinal_ex(hash.get(), digest.data(), nullptr);
  return fmt::format("{:02x}", fmt::join(digest, "")) == checksum;
}

// Asks again for as long as each attempt gets further.
void complete(const HttpClient& client, const Download& file, KeptFile& draft) {
  ProgressBar bar(file);
  const auto receive = [&](uint64_t offset, std::string_view bytes) {
    if (offset + bytes.size() > file.size) {
      draft.clear();
      fail("cannot download {}: the server sent more than the {} bytes that it announced.",
           file.label, file.size);
    }
    draft.write(offset, bytes);
    if (!bytes.empty()) bar.show(offset + bytes.size(), bytes.size());
  };
  for (int attempt = 1; draft.size() < file.size; ++attempt) {
    const uint64_t before = draft.size();
    const HttpResponse response = client.get(file.url, before, receive);
    const uint64_t after = draft.size();
    if (after == before || (after < file.size && attempt == attempt_limit)) {
      fail(
          "the download of {} stopped at byte {} of {} ({}). Run the command again to carry on "
          "from there.",
          file.label, after, file.size,
          response.error.empty() ? fmt::format("HTTP {}", response.status) : response.error);
    }
  }
}

}  // namespace

void download(const HttpClient& client, const Download& file) {
  KeptFile guard(file.lock);
  guard.lock();
  if (fs::exists(file.destination)) return;

  const fs::path draft_path = file.destination.string() + ".incomplete";
  KeptFile draft(draft_path);
  // A mismatch may be the fault of what an earlier run left, so that earns a second try.
  for (int tries = draft.size() > 0 ? 2 : 1; tries > 0; --tries) {
    complete(client, file, draft);
    if (has_checksum(draft_path, file.checksum)) {
      draft.sync();
      fs::rename(draft_path, file.destination);
      return;
    }
    draft.clear();
  }
  fs::remove(draft_path);
  fail("{} arrived damaged: it does not have the checksum {}. Run the command again.", file.label,
       file.checksum);
}

}  // namespace guardbit::detail
