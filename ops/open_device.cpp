#include <dlfcn.h>

#include <charconv>
#include <filesystem>

#include "engine/device.h"
#include "engine/error.h"

namespace guardbit {
namespace {

int card_number(std::string_view name) {
  if (name == "cuda") return 0;
  int card = -1;
  if (constexpr std::string_view prefix = "cuda:"; name.starts_with(prefix)) {
    const char* end = name.data() + name.size();
    if (std::from_chars(name.data() + prefix.size(), end, card).ptr != end) card = -1;
  }
  if (card < 0) refuse("there is no device \"{}\". Use cpu, cuda, or cuda:N for card N.", name);
  return card;
}

std::filesystem::path find_module() {
  const auto program = std::filesystem::read_symlink("/proc/self/exe").parent_path();
  // In an installation or a bundle, then in a build folder.
  for (const char* folder : {"../lib/guardbit", "ops/cuda"}) {
    const auto module = program / folder / "libguardbit-cuda.so";
    if (std::filesystem::exists(module)) return module;
  }
  refuse(
      "this build has no CUDA back end: there is no libguardbit-cuda.so for {}. Install the CUDA "
      "Toolkit and build again, or use --device cpu.",
      program.string());
}

}  // namespace

Device& open_device(std::string_view name) {
  if (name == "cpu") return cpu();
  const int card = card_number(name);
  // The driver first: it is quick to look for, and the module's libraries take hundreds of MB.
  if (dlopen("libcuda.so.1", RTLD_LAZY) == nullptr) {
    refuse("--device {} needs the NVIDIA driver, and {}. Install it, or use --device cpu.", name,
           dlerror());
  }
  void* module = dlopen(find_module().c_str(), RTLD_NOW);
  void* open = module == nullptr ? nullptr : dlsym(module, "guardbit_open_cuda");
  if (open == nullptr) {
    refuse(
        "the CUDA back end does not load: {}. Put the CUDA Toolkit's libraries on "
        "LD_LIBRARY_PATH, or use --device cpu.",
        dlerror());
  }
  return *reinterpret_cast<Device* (*)(int)>(open)(card);
}

}  // namespace guardbit
