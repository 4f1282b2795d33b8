#pragma once

#include "engine/tensor.h"

namespace guardbit::detail {

/// A floating matrix on the CPU as integer codes, with the scale absmax / largest code for each
/// row. A row that holds a NaN or an infinity gets a NaN scale, so that the fault is not hidden.
Tensor quantise(const Tensor& matrix, const Format& format);

/// code * scale, exactly, as fp64 on the CPU.
Tensor dequantise(const Tensor& matrix);

}  // namespace guardbit::detail
