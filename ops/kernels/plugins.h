#pragma once

// Plugins are shared libraries beside the program, loaded only by the runs that need them.

#include <string>
#include <string_view>

/// A checksum of the headers that the program and the CUDA plugin must agree on. The build writes
/// it, and each of the two has a copy.
extern "C" const char guardbit_interface[];

namespace guardbit::detail {

/// The file of the plugin "cuda", "mpi" or "nccl". A build without it is refused, with what to
/// install.
std::string find_plugin(std::string_view name);

/// Loads the plugin for good, and returns its function `guardbit_open_NAME`.
void* load_plugin(std::string_view name);
bool can_load_plugin(std::string_view name);

}  // namespace guardbit::detail
