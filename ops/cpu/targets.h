#pragma once

// A kernel file includes this first. Highway then compiles that file once for each instruction set.

// Kernels are built for targets with a true FMA, and for plain scalars, which get theirs from the C
// library.
#define HWY_DISABLED_TARGETS (~(HWY_AVX3 | HWY_AVX2 | HWY_NEON | HWY_SCALAR))
#define HWY_BROKEN_EMU128 1

// The file that the compiler was given. In a unity build, that one includes all the kernel files.
#define HWY_TARGET_INCLUDE __BASE_FILE__
#include <hwy/foreach_target.h>
