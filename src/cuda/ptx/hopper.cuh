#pragma once

/// An instruction that older cards lack. The kernels that reach one never run there.
#if __CUDA_ARCH__ >= 900
#define LINFUSE_HOPPER_ASM(...) asm volatile(__VA_ARGS__)
#else
#define LINFUSE_HOPPER_ASM(...) __trap()
#endif
