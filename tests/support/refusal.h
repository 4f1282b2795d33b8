#pragma once

#include <string>

#include "engine/error.h"

namespace guardbit::testing {

/// The message of the InputError that the call throws, or nothing if it returns.
template <class Call>
std::string refusal(const Call& call) {
  try {
    call();
  } catch (const InputError& error) {
    return error.what();
  }
  return {};
}

}  // namespace guardbit::testing
