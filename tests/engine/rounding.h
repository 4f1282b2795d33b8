#pragma once

#include "engine/formats/quantise.h"
#include "tests/support/tensors.h"

namespace guardbit::testing {

/// One row of numbers, held in `from` and rounded to the format of that name.
inline Values round_all(const Values& x, std::string_view format, const Format& from = fp64) {
  return values(rounded(Tensor::from(x, {std::ssize(x)}, from), parse_format(format)));
}

}  // namespace guardbit::testing
