#include <dlfcn.h>

#include <charconv>

#include "engine/device.h"
#include "engine/error.h"
#include "engine/profile.h"
#include "ops/kernels/plugins.h"

namespace guardbit {

int gpu_index(std::string_view name) {
  if (name == "cpu") return -1;
  if (name == "cuda") return 0;
  int gpu = -1;
  if (constexpr std::string_view prefix = "cuda:"; name.starts_with(prefix)) {
    const char* end = name.data() + name.size();
    if (std::from_chars(name.data() + prefix.size(), end, gpu).ptr != end) gpu = -1;
  }
  if (gpu < 0) refuse("there is no device \"{}\". Use cpu, cuda, or cuda:N for GPU N.", name);
  return gpu;
}

Device& open_device(std::string_view name, bool exact) {
  const int gpu = gpu_index(name);
  if (gpu < 0) return cpu();
  // The driver first: it is quick to look for, and the plugin's libraries take hundreds of MB.
  if (dlopen("libcuda.so.1", RTLD_LAZY) == nullptr) {
    refuse("--device {} needs the NVIDIA driver, and {}. Install it, or use --device cpu.", name,
           dlerror());
  }
  Device& device = *reinterpret_cast<Device* (*)(int)>(detail::load_plugin("cuda"))(gpu);
  detail::Profile::follow(device);
  return exact ? device.exact() : device;
}

}  // namespace guardbit
