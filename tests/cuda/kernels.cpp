// The real kernels, compiled for the host against host/ops/cuda/hardware.h.

#include "ops/cuda/kernels.cu"
