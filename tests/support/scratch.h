#pragma once

#include <cstdlib>
#include <string>
#include <string_view>

#include "engine/error.h"
#include "io/files.h"

namespace guardbit::testing {

/// An empty folder that is removed with everything in it.
class Scratch {
 public:
  Scratch() {
    std::string pattern = fs::temp_directory_path() / "guardbit-XXXXXX";
    if (mkdtemp(pattern.data()) == nullptr) fail("cannot make {}", pattern);
    path_ = pattern;
  }
  ~Scratch() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  const fs::path& path() const { return path_; }
  fs::path operator/(std::string_view name) const { return path_ / name; }

  fs::path write(std::string_view name, std::string_view bytes) const {
    fs::create_directories((path_ / name).parent_path());
    write_file(path_ / name, bytes);
    return path_ / name;
  }

 private:
  fs::path path_;
};

}  // namespace guardbit::testing
