#include "train/run/machine.h"

#include <fmt/format.h>
#include <sys/utsname.h>

#include <fstream>
#include <nlohmann/json.hpp>

#include "engine/text.h"

namespace guardbit {
namespace {

// Linux has no such line for most Arm CPUs, which then go by their architecture.
std::string cpu_name(const utsname& system) {
  std::ifstream cpus("/proc/cpuinfo");
  for (std::string line; std::getline(cpus, line);) {
    if (line.starts_with("model name")) return std::string(trim(line.substr(line.find(':') + 1)));
  }
  return system.machine;
}

}  // namespace

// No host or user name: results are passed around.
void add_version_and_machine(Json& result, std::string_view device) {
  utsname system{};
  uname(&system);
  result["version"] = GUARDBIT_VERSION;
  result["machine"] = {
      {"cpu", cpu_name(system)},
      {"device", device},
      {"system", fmt::format("{} {} {}", system.sysname, system.release, system.machine)}};
}

}  // namespace guardbit
