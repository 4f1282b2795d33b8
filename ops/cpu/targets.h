#pragma once

// Include this before any Highway header. Kernels are built for targets with a true FMA, and for
// plain scalars, which get theirs from the C library.
#define HWY_DISABLED_TARGETS (~(HWY_AVX3 | HWY_AVX2 | HWY_NEON | HWY_SCALAR))
#define HWY_BROKEN_EMU128 1
