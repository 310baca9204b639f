// The Highway targets that the kernels are compiled for. It comes before any Highway header.
#pragma once

// Highway 1.0 has no name for this one.
#define LINFUSE_NEON_WITHOUT_AES (1LL << 29)

// The other x86 targets add no instruction that the kernels use, or are too old to be worth their
// compile time. Scalable vectors (SVE, RVV) cannot be held in arrays.
#define HWY_DISABLED_TARGETS                                                             \
  (~(HWY_AVX3 | HWY_AVX2 | HWY_SSE4 | HWY_NEON | LINFUSE_NEON_WITHOUT_AES | HWY_EMU128 | \
     HWY_SCALAR))
