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
#define LINFUSE_REGS_48 LINFUSE_REGS_32 ",%21,%22,%23,%24,%25,%26,%27,%28"
#define LINFUSE_REGS_64 LINFUSE_REGS_48 ",%29,%30,%31,%32,%33,%34,%35,%36"
#define LINFUSE_REGS_80 LINFUSE_REGS_64 ",%37,%38,%39,%40,%41,%42,%43,%44"
#define LINFUSE_REGS_96 LINFUSE_REGS_80 ",%45,%46,%47,%48,%49,%50,%51,%52"
#define LINFUSE_REGS_112 LINFUSE_REGS_96 ",%53,%54,%55,%56,%57,%58,%59,%60"
#define LINFUSE_REGS_128 LINFUSE_REGS_112 ",%61,%62,%63,%64,%65,%66,%67,%68"
#define LINFUSE_REGS_144 LINFUSE_REGS_128 ",%69,%70,%71,%72,%73,%74,%75,%76"
#define LINFUSE_REGS_160 LINFUSE_REGS_144 ",%77,%78,%79,%80,%81,%82,%83,%84"
#define LINFUSE_REGS_176 LINFUSE_REGS_160 ",%85,%86,%87,%88,%89,%90,%91,%92"
#define LINFUSE_REGS_192 LINFUSE_REGS_176 ",%93,%94,%95,%96,%97,%98,%99,%100"
#define LINFUSE_REGS_208 LINFUSE_REGS_192 ",%101,%102,%103,%104,%105,%106,%107,%108"
#define LINFUSE_REGS_224 LINFUSE_REGS_208 ",%109,%110,%111,%112,%113,%114,%115,%116"
#define LINFUSE_REGS_240 LINFUSE_REGS_224 ",%117,%118,%119,%120,%121,%122,%123,%124"
#define LINFUSE_REGS_256 LINFUSE_REGS_240 ",%125,%126,%127,%128,%129,%130,%131,%132"
#define LINFUSE_SUMS_8(t) "+f"(sums[t][0]), "+f"(sums[t][1]), "+f"(sums[t][2]), "+f"(sums[t][3])
#define LINFUSE_SUMS_16 LINFUSE_SUMS_8(0), LINFUSE_SUMS_8(1)
#define LINFUSE_SUMS_32 LINFUSE_SUMS_16, LINFUSE_SUMS_8(2), LINFUSE_SUMS_8(3)
#define LINFUSE_SUMS_48 LINFUSE_SUMS_32, LINFUSE_SUMS_8(4), LINFUSE_SUMS_8(5)
#define LINFUSE_SUMS_64 LINFUSE_SUMS_48, LINFUSE_SUMS_8(6), LINFUSE_SUMS_8(7)
#define LINFUSE_SUMS_80 LINFUSE_SUMS_64, LINFUSE_SUMS_8(8), LINFUSE_SUMS_8(9)
#define LINFUSE_SUMS_96 LINFUSE_SUMS_80, LINFUSE_SUMS_8(10), LINFUSE_SUMS_8(11)
#define LINFUSE_SUMS_112 LINFUSE_SUMS_96, LINFUSE_SUMS_8(12), LINFUSE_SUMS_8(13)
#define LINFUSE_SUMS_128 LINFUSE_SUMS_112, LINFUSE_SUMS_8(14), LINFUSE_SUMS_8(15)
#define LINFUSE_SUMS_144 LINFUSE_SUMS_128, LINFUSE_SUMS_8(16), LINFUSE_SUMS_8(17)
#define LINFUSE_SUMS_160 LINFUSE_SUMS_144, LINFUSE_SUMS_8(18), LINFUSE_SUMS_8(19)
#define LINFUSE_SUMS_176 LINFUSE_SUMS_160, LINFUSE_SUMS_8(20), LINFUSE_SUMS_8(21)
#define LINFUSE_SUMS_192 LINFUSE_SUMS_176, LINFUSE_SUMS_8(22), LINFUSE_SUMS_8(23)
#define LINFUSE_SUMS_208 LINFUSE_SUMS_192, LINFUSE_SUMS_8(24), LINFUSE_SUMS_8(25)
#define LINFUSE_SUMS_224 LINFUSE_SUMS_208, LINFUSE_SUMS_8(26), LINFUSE_SUMS_8(27)
#define LINFUSE_SUMS_240 LINFUSE_SUMS_224, LINFUSE_SUMS_8(28), LINFUSE_SUMS_8(29)
#define LINFUSE_SUMS_256 LINFUSE_SUMS_240, LINFUSE_SUMS_8(30), LINFUSE_SUMS_8(31)

#define LINFUSE_WGMMA(tokens, type)                                                      \
  LINFUSE_WGMMA_ASM("wgmma.mma_async.sync.aligned.m64n" #tokens "k16.f32." type "." type \
                    " {" LINFUSE_REGS_##tokens "}, {%0,%1,%2,%3}, %4, 1, 1, 1, 0;"       \
                    : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3]), "+l"(x),           \
                      LINFUSE_SUMS_##tokens)

#define LINFUSE_WGMMA_IF(tokens)                                                            \
  if constexpr (kTokens == tokens && std::is_same_v<T, Half>) LINFUSE_WGMMA(tokens, "f16"); \
  if constexpr (kTokens == tokens && std::is_same_v<T, BFloat16>) LINFUSE_WGMMA(tokens, "bf16")

template <class T, int kTiles>
__device__ __forceinline__ void wgmma(float (&sums)[kTiles][4], std::uint32_t (&a)[4],
                                      std::uint64_t x) {
  constexpr int kTokens = 8 * kTiles;
  static_assert(kTokens % 16 == 0 && kTokens >= 32 && kTokens <= 256);
  LINFUSE_WGMMA_IF(32);
  LINFUSE_WGMMA_IF(48);
  LINFUSE_WGMMA_IF(64);
  LINFUSE_WGMMA_IF(80);
  LINFUSE_WGMMA_IF(96);
  LINFUSE_WGMMA_IF(112);
  LINFUSE_WGMMA_IF(128);
  LINFUSE_WGMMA_IF(144);
  LINFUSE_WGMMA_IF(160);
  LINFUSE_WGMMA_IF(176);
  LINFUSE_WGMMA_IF(192);
  LINFUSE_WGMMA_IF(208);
  LINFUSE_WGMMA_IF(224);
  LINFUSE_WGMMA_IF(240);
  LINFUSE_WGMMA_IF(256);
}

/// A whole warpgroup gives registers back to its block, or waits to take more.
template <int kRegisters>
__device__ __forceinline__ void shrink_registers_to() {
  LINFUSE_WGMMA_ASM("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void grow_registers_to() {
  LINFUSE_WGMMA_ASM("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace linfuse::cuda
