// The instruction sets that CPU kernels are compiled for. Include this before any Highway header.
//
// x86 keeps a baseline, AVX2, AVX-512, and AVX-512 with bfloat16 where Highway has it. Arm keeps
// NEON: scalable vectors cannot sit in arrays, and most cores' are no wider.
#pragma once

#ifndef HWY_DISABLED_TARGETS
#define HWY_DISABLED_TARGETS \
  (HWY_SSSE3 | HWY_SSE4 | HWY_AVX3_DL | HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV)
#endif

#include <hwy/targets.h>
