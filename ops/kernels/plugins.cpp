#include "ops/kernels/plugins.h"

#include <dlfcn.h>

#include <filesystem>

#include "engine/error.h"
#include "engine/system.h"

namespace guardbit::detail {
namespace {

// A plugin from other sources would read the kernels' arguments at the wrong offsets.
void refuse_stale(void* plugin, const std::string& path) {
  const auto* theirs = static_cast<const char*>(dlsym(plugin, "guardbit_interface"));
  if (theirs != nullptr && std::string_view(theirs) == guardbit_interface) return;
  refuse(
      "{} was built from other sources than this program. Build or install the two together "
      "(./run build), or use --device cpu.",
      path);
}

}  // namespace

std::string find_plugin(std::string_view name) {
  const auto program = std::filesystem::path(own_path()).parent_path();
  const std::string file = fmt::format("libguardbit-{}.so", name);
  // In an installation or a bundle, in the Python package, and from the places in a build folder.
  for (const char* folder : {"../lib/guardbit", "lib/guardbit", "ops/cuda", "../ops/cuda", "dist",
                             "../dist", "../../dist"}) {
    const auto plugin = program / folder / file;
    if (std::filesystem::exists(plugin)) return plugin;
  }
  const char* const again =
      "`./run build` or `pip install --force-reinstall .` in Guardbit's source folder";
  if (name == "cuda") {
    refuse(
        "this build has no CUDA back end: there is no {} for {}. With the CUDA Toolkit "
        "installed, {} adds it. Or use --device cpu.",
        file, program.string(), again);
  }
  refuse("this build cannot run several ranks on this device. With {} installed, {} adds that.",
         name == "mpi" ? "Open MPI (libopenmpi-dev, openmpi-bin)" : "the CUDA Toolkit and NCCL",
         again);
}

void* load_plugin(std::string_view name) {
  const std::string path = find_plugin(name);
  // Open MPI's own plug-ins look for its symbols among the global ones.
  void* plugin = dlopen(path.c_str(), RTLD_NOW | (name == "mpi" ? RTLD_GLOBAL : RTLD_LOCAL));
  // A wheel may name no library that it does not hold, so its plugin leaves Open MPI's to this.
  if (plugin == nullptr && name == "mpi") {
    if (dlopen("libmpi.so.40", RTLD_NOW | RTLD_GLOBAL) == nullptr)
      refuse(
          "this needs Open MPI, which is not installed. `sudo apt install openmpi-bin` adds it.");
    plugin = dlopen(path.c_str(), RTLD_NOW | RTLD_GLOBAL);
  }
  if (plugin != nullptr && name == "cuda") refuse_stale(plugin, path);
  const std::string symbol = fmt::format("guardbit_open_{}", name);
  void* open = plugin != nullptr ? dlsym(plugin, symbol.c_str()) : nullptr;
  if (open == nullptr) {
    refuse("the {} plugin does not load: {}. Put {} on LD_LIBRARY_PATH.", name, dlerror(),
           name == "cuda" ? "the CUDA Toolkit's libraries" : "its library");
  }
  return open;
}

bool can_load_plugin(std::string_view name) {
  try {
    return load_plugin(name) != nullptr;
  } catch (const InputError&) {
    return false;
  }
}

}  // namespace guardbit::detail
