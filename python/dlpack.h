#pragma once

// What NumPy and nanobind leave out of DLPack.

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include "engine/tensor.h"

namespace guardbit::python {

/// An array of bf16 or 8-bit floats, as fp32.
Tensor copy_in_narrow(const nanobind::ndarray<nanobind::ro, nanobind::device::cpu>& array);

/// Sets DLPack 1.0's flag that tells the consumer that no one else holds the memory.
void mark_as_copy(nanobind::handle capsule);

}  // namespace guardbit::python
