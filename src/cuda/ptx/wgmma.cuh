// Hopper's asynchronous product for a warpgroup of four warps: sums [64, tokens] += a [64, 16] ·
// x [tokens, 16]ᵀ. Each warp holds 16 rows of a and of the sums, laid out as in mma.cuh.
#pragma once

#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/shared.cuh"

namespace linfuse::cuda {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
inline constexpr bool kHasWgmma = true;
#define LINFUSE_WGMMA_ASM(...) asm volatile(__VA_ARGS__)
#else
inline constexpr bool kHasWgmma = false;
#define LINFUSE_WGMMA_ASM(...) __trap()
#endif

/// Describes 16 inputs of a box of cuda/box.cuh; `address` is that of row 0's, unswizzled. The box
/// starts at a multiple of 1024 bytes.
__device__ __forceinline__ std::uint64_t box_descriptor(SharedAddress address) {
  constexpr std::uint64_t kSwizzle128 = std::uint64_t{1} << 62;
  constexpr std::uint64_t kEightRowsApart = std::uint64_t{1024 / 16} << 32;
  return kSwizzle128 | kEightRowsApart | ((address & 0x3FFFF) / 16);
}

/// Comes between writing registers and the products that read them.
__device__ __forceinline__ void wgmma_fence() {
  LINFUSE_WGMMA_ASM("wgmma.fence.sync.aligned;" ::: "memory");
}

/// Closes a group of products.
__device__ __forceinline__ void wgmma_commit() {
  LINFUSE_WGMMA_ASM("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// Waits until at most `kPending` groups are unfinished.
template <int kPending>
__device__ __forceinline__ void wgmma_wait() {
  LINFUSE_WGMMA_ASM("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

/// Keeps the compiler from moving uses of `sums` across a fence or a wait.
template <int kTiles>
__device__ __forceinline__ void pin(float (&sums)[kTiles][4]) {
#pragma unroll
  for (int i = 0; i < 4 * kTiles; ++i) asm volatile("" : "+f"(sums[i / 4][i % 4])::"memory");
}

// Operands 0 to 4 are a and x's descriptor, so that the sums are numbered from 5 at every width.
// Outputs come first in an asm statement, which is why those five pose as outputs.
#define LINFUSE_REGS_16 "%5,%6,%7,%8,%9,%10,%11,%12"
#define LINFUSE_REGS_32 LINFUSE_REGS_16 ",%13,%14,%15,%16,%17,%18,%19,%20"
#define LINFUSE_SUMS_8(t) "+f"(sums[t][0]), "+f"(sums[t][1]), "+f"(sums[t][2]), "+f"(sums[t][3])
#define LINFUSE_SUMS_16(t) LINFUSE_SUMS_8(t), LINFUSE_SUMS_8(t + 1)
#define LINFUSE_SUMS_32(t) LINFUSE_SUMS_16(t), LINFUSE_SUMS_16(t + 2)

#define LINFUSE_WGMMA(tokens, type)                                                      \
  LINFUSE_WGMMA_ASM("wgmma.mma_async.sync.aligned.m64n" #tokens "k16.f32." type "." type \
                    " {" LINFUSE_REGS_##tokens "}, {%0,%1,%2,%3}, %4, 1, 1, 1, 0;"       \
                    : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3]), "+l"(x),           \
                      LINFUSE_SUMS_##tokens(0))

#define LINFUSE_DEFINE_WGMMA(tokens)                                                       \
  template <class T>                                                                       \
  __device__ __forceinline__ void wgmma(float(&sums)[tokens / 8][4], std::uint32_t(&a)[4], \
                                        std::uint64_t x) {                                 \
    if constexpr (std::is_same_v<T, Half>) {                                               \
      LINFUSE_WGMMA(tokens, "f16");                                                        \
    } else {                                                                               \
      LINFUSE_WGMMA(tokens, "bf16");                                                       \
    }                                                                                      \
  }

LINFUSE_DEFINE_WGMMA(16)
LINFUSE_DEFINE_WGMMA(32)

}  // namespace linfuse::cuda
