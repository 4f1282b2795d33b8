#pragma once

#include "ops/cuda/stream.h"

/// The module's one export: the device for a card, which lasts until the process ends. Refuses a
/// card that the machine lacks.
extern "C" __attribute__((visibility("default"))) guardbit::Device* guardbit_open_cuda(int card);

namespace guardbit::detail::cuda {

/// The queue of a device that this module opened. Collectives go on it too, so that they run in
/// order with the kernels and with the reuse of memory.
Stream& stream_of(Device& device);

}  // namespace guardbit::detail::cuda
