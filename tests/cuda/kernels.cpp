// The real kernels, compiled for the host against host/ops/cuda/kernels/hardware.h.

#include "ops/cuda/kernels/kernels.cu"
