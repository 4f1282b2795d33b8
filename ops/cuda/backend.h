#pragma once

#include "ops/cuda/stream.h"

/// The module's one export: the device for a card, which lasts until the process ends. Refuses a
/// card that the machine lacks.
extern "C" __attribute__((visibility("default"))) guardbit::Device* guardbit_open_cuda(int card);
