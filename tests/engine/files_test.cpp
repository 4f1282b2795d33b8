#include "io/files.h"

#include <catch2/catch.hpp>

#include "tests/support/scratch.h"

namespace guardbit {
namespace {

using Catch::Contains;

TEST_CASE("a write that is not committed leaves the old file and no draft") {
  const testing::Scratch folder;
  const fs::path path = folder.write("kept", "old");
  {
    OutputFile file(path);
    file.write("new");
  }
  CHECK(read_file(path) == "old");
  CHECK(std::distance(fs::directory_iterator(folder.path()), {}) == 1);
}

TEST_CASE("a missing file, a folder and an oversized file are refused by name") {
  const testing::Scratch folder;
  CHECK_THROWS_WITH(read_file(folder / "absent"), Contains("absent") && Contains("No such file"));
  CHECK_THROWS_WITH(read_file(folder.path()), Contains("folder"));
  CHECK_THROWS_WITH(read_file(folder.write("big", "12345"), 4), Contains("limit"));
}

}  // namespace
}  // namespace guardbit
