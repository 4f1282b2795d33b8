#pragma once

#include <fmt/format.h>

#include <stdexcept>
#include <utility>

namespace guardbit {

/// Something the caller supplied cannot be used. The command line exits 2.
struct InputError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// A run reached a NaN or an infinity that loss scaling cannot cure. The command line exits 3.
struct Diverged : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// The host has too little memory for a tensor. Python raises MemoryError.
struct OutOfMemory : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// Throws an InputError. The message names the thing, the value and the fix.
template <class... Args>
[[noreturn]] void refuse(fmt::format_string<Args...> message, Args&&... args) {
  throw InputError(fmt::format(message, std::forward<Args>(args)...));
}

/// Throws for a fault of the machine, such as a full disk. The command line exits 1.
template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) {
  throw std::runtime_error(fmt::format(message, std::forward<Args>(args)...));
}

}  // namespace guardbit
