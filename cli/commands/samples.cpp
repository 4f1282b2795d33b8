// The command samples.

#include <cstring>
#include <nlohmann/json.hpp>

#include "cli/console.h"
#include "cli/options.h"
#include "cli/samples.h"
#include "engine/error.h"

namespace guardbit::cli {

int samples_command(Options& o) {
  const fs::path folder = o.out.empty() ? "samples" : o.out;
  if (is_there(folder) && !fs::is_directory(folder))
    refuse("{} is not a folder. Name another with --out.", folder.string());
  for (const auto& [name, text] : sample_files) {
    const fs::path path = folder / name;
    if (is_there(path) && (fs::file_size(path) != std::strlen(text) || read_file(path) != text))
      refuse("{} is there, and is not the sample. Name another folder with --out.", path.string());
  }
  fs::create_directories(folder);
  Json written;
  for (const auto& [name, text] : sample_files) {
    if (!is_there(folder / name)) write_file(folder / name, text);
    written["files"].push_back((folder / name).string());
    if (!o.json) fmt::print("{}\n", (folder / name).string());
  }
  if (o.json) print_json(written);
  return 0;
}

}  // namespace guardbit::cli
