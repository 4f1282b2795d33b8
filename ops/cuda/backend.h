#pragma once

#include "ops/cuda/stream.h"

/// The plugin's one export: the device for a GPU, which lasts until the process ends. Refuses a
/// GPU that the machine lacks.
extern "C" __attribute__((visibility("default"))) guardbit::Device* guardbit_open_cuda(int gpu);
