#pragma once

#include <cstdint>
#include <string>

#include "io/files.h"
#include "io/http.h"

namespace guardbit::detail {

struct Download {
  std::string url;
  /// What messages and the progress bar call the file.
  std::string label;
  uint64_t size;
  /// In hex: the SHA-256 of the content, or with 40 digits, its name as a git blob.
  std::string checksum;
  fs::path destination;
  /// Held meanwhile, so that several processes can ask for one file.
  fs::path lock;
  bool show_progress;
};

/// The destination appears only once it is whole and has the checksum. Until then the bytes are in
/// a `.incomplete` file beside it, from which a later call carries on.
void download(const HttpClient& client, const Download& file);

}  // namespace guardbit::detail
