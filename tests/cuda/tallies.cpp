// The launches of each kernel, and the bytes of the arrays that it is given.

#include <cstring>
#include <regex>
#include <vector>

#include "tests/cuda/simulator.h"

namespace guardbit::simulator {
namespace {

struct Known {
  std::map<const char*, int64_t> arrays;
  std::map<const char*, std::vector<char>> uploads;
};

Known& known() {
  static Known only;
  return only;
}

// Any word that points into the GPU's memory is taken for an array, which runs to the end of its
// allocation. A table that was just uploaded is searched for more. Its padding may hold pieces of
// old pointers, so there only the start of an array counts.
int64_t bytes_behind(const void* words, size_t size, bool is_table = false) {
  int64_t bytes = 0;
  for (size_t at = 0; at + sizeof(char*) <= size; at += sizeof(char*)) {
    const char* data = nullptr;
    std::memcpy(static_cast<void*>(&data), static_cast<const char*>(words) + at, sizeof data);
    const auto array = known().arrays.find(data);
    if (array != known().arrays.end()) {
      bytes += array->second;
    } else if (bytes_from(data) > 0 && (!is_table || bytes_from(data - 1) == 0)) {
      bytes += bytes_from(data);
    }
    if (const auto table = known().uploads.extract(data))
      bytes += bytes_behind(table.mapped().data(), table.mapped().size(), true);
  }
  return bytes;
}

}  // namespace

std::map<std::string, Tally>& tallies() {
  static auto& only = *new std::map<std::string, Tally>;
  return only;
}

Tally& tally_for(const std::string& signature) {
  static const std::regex noise(R"(.*Kernel = |\]$|\w+::|\{anonymous\}::)");
  return tallies()[std::regex_replace(signature, noise, "")];
}

void count_arrays(Tally& tally, const void* argument, size_t size) {
  if (options().only_counts) tally.bytes += bytes_behind(argument, size);
}

void count_as_array(const void* data, int64_t bytes) {
  known().arrays[static_cast<const char*>(data)] = bytes;
}

void note_upload(const void* to, const void* from, size_t bytes) {
  const auto* const first = static_cast<const char*>(from);
  known().uploads[static_cast<const char*>(to)] = {first, first + bytes};
}

}  // namespace guardbit::simulator
