// One translation unit, because nvcc reads the standard headers again for each architecture.

#include "ops/cuda/kernels/attention_fused.cu"
#include "ops/cuda/kernels/attention_plain.cu"
#include "ops/cuda/kernels/copy.cu"
#include "ops/cuda/kernels/elementwise.cu"
#include "ops/cuda/kernels/exact_attention.cu"
#include "ops/cuda/kernels/exact_products.cu"
#include "ops/cuda/kernels/exact_rows.cu"
#include "ops/cuda/kernels/fp8.cu"
#include "ops/cuda/kernels/optimizer.cu"
#include "ops/cuda/kernels/rows.cu"
#include "ops/cuda/kernels/scaling.cu"
#include "ops/cuda/kernels/sums.cu"
