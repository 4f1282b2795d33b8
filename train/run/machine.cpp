#include "train/run/machine.h"

#include <fmt/format.h>
#include <sys/utsname.h>

#include <nlohmann/json.hpp>

#include "engine/system.h"

namespace guardbit {

// No host or user name: results are passed around.
void add_version_and_machine(Json& result, std::string_view device) {
  utsname system{};
  uname(&system);
  const std::string cpu = detail::cpu_name();
  result["version"] = GUARDBIT_VERSION;
  result["machine"] = {
      {"cpu", cpu.empty() ? system.machine : cpu},
      {"device", device},
      {"system", fmt::format("{} {} {}", system.sysname, system.release, system.machine)}};
}

}  // namespace guardbit
