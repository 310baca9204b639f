// Hopper's asynchronous product for a warpgroup of four warps: sums [64, tokens] += a [64, 32
// bytes] · x [tokens, 32 bytes]ᵀ. Each warp holds 16 rows of a and of the sums, laid out as in
// mma.cuh.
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

/// Describes 32 bytes of each row of a box of cuda/common/box.cuh; `address` is that of row 0's,
/// unswizzled. The box starts at a multiple of 1024 bytes. Adding 1 moves on by 16 bytes. This is
/// the low word, and the high one always says "128-byte swizzle, 1024 bytes to the next eight
/// rows".
__device__ __forceinline__ std::uint32_t box_descriptor(SharedAddress address) {
  return (address & 0x3FFFF) / 16;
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

template <int kTiles>
__device__ __forceinline__ void pin(std::int32_t (&sums)[kTiles][4]) {
#pragma unroll
  for (int i = 0; i < 4 * kTiles; ++i) asm volatile("" : "+r"(sums[i / 4][i % 4])::"memory");
}

template <int kTiles>
__device__ __forceinline__ void add_to(float (&sums)[kTiles][4], const float (&more)[kTiles][4]) {
#pragma unroll
  for (int i = 0; i < 4 * kTiles; ++i) sums[i / 4][i % 4] += more[i / 4][i % 4];
}

// Operands 0 to 5 are a, x's descriptor and `adds`, so that the sums are numbered from 6 at every
// width. Outputs come first in an asm statement, which is why those six pose as outputs.
#define LINFUSE_REGS_16 "%6,%7,%8,%9,%10,%11,%12,%13"
#define LINFUSE_REGS_32 LINFUSE_REGS_16 ",%14,%15,%16,%17,%18,%19,%20,%21"
#define LINFUSE_REGS_48 LINFUSE_REGS_32 ",%22,%23,%24,%25,%26,%27,%28,%29"
#define LINFUSE_REGS_64 LINFUSE_REGS_48 ",%30,%31,%32,%33,%34,%35,%36,%37"
#define LINFUSE_REGS_80 LINFUSE_REGS_64 ",%38,%39,%40,%41,%42,%43,%44,%45"
#define LINFUSE_REGS_96 LINFUSE_REGS_80 ",%46,%47,%48,%49,%50,%51,%52,%53"
#define LINFUSE_REGS_112 LINFUSE_REGS_96 ",%54,%55,%56,%57,%58,%59,%60,%61"
#define LINFUSE_REGS_128 LINFUSE_REGS_112 ",%62,%63,%64,%65,%66,%67,%68,%69"
#define LINFUSE_REGS_144 LINFUSE_REGS_128 ",%70,%71,%72,%73,%74,%75,%76,%77"
#define LINFUSE_REGS_160 LINFUSE_REGS_144 ",%78,%79,%80,%81,%82,%83,%84,%85"
#define LINFUSE_REGS_176 LINFUSE_REGS_160 ",%86,%87,%88,%89,%90,%91,%92,%93"
#define LINFUSE_REGS_192 LINFUSE_REGS_176 ",%94,%95,%96,%97,%98,%99,%100,%101"
#define LINFUSE_REGS_208 LINFUSE_REGS_192 ",%102,%103,%104,%105,%106,%107,%108,%109"
#define LINFUSE_REGS_224 LINFUSE_REGS_208 ",%110,%111,%112,%113,%114,%115,%116,%117"
#define LINFUSE_REGS_240 LINFUSE_REGS_224 ",%118,%119,%120,%121,%122,%123,%124,%125"
#define LINFUSE_REGS_256 LINFUSE_REGS_240 ",%126,%127,%128,%129,%130,%131,%132,%133"
#define LINFUSE_SUMS_8(as, t) as(sums[t][0]), as(sums[t][1]), as(sums[t][2]), as(sums[t][3])
#define LINFUSE_SUMS_16(as) LINFUSE_SUMS_8(as, 0), LINFUSE_SUMS_8(as, 1)
#define LINFUSE_SUMS_32(as) LINFUSE_SUMS_16(as), LINFUSE_SUMS_8(as, 2), LINFUSE_SUMS_8(as, 3)
#define LINFUSE_SUMS_48(as) LINFUSE_SUMS_32(as), LINFUSE_SUMS_8(as, 4), LINFUSE_SUMS_8(as, 5)
#define LINFUSE_SUMS_64(as) LINFUSE_SUMS_48(as), LINFUSE_SUMS_8(as, 6), LINFUSE_SUMS_8(as, 7)
#define LINFUSE_SUMS_80(as) LINFUSE_SUMS_64(as), LINFUSE_SUMS_8(as, 8), LINFUSE_SUMS_8(as, 9)
#define LINFUSE_SUMS_96(as) LINFUSE_SUMS_80(as), LINFUSE_SUMS_8(as, 10), LINFUSE_SUMS_8(as, 11)
#define LINFUSE_SUMS_112(as) LINFUSE_SUMS_96(as), LINFUSE_SUMS_8(as, 12), LINFUSE_SUMS_8(as, 13)
#define LINFUSE_SUMS_128(as) LINFUSE_SUMS_112(as), LINFUSE_SUMS_8(as, 14), LINFUSE_SUMS_8(as, 15)
#define LINFUSE_SUMS_144(as) LINFUSE_SUMS_128(as), LINFUSE_SUMS_8(as, 16), LINFUSE_SUMS_8(as, 17)
#define LINFUSE_SUMS_160(as) LINFUSE_SUMS_144(as), LINFUSE_SUMS_8(as, 18), LINFUSE_SUMS_8(as, 19)
#define LINFUSE_SUMS_176(as) LINFUSE_SUMS_160(as), LINFUSE_SUMS_8(as, 20), LINFUSE_SUMS_8(as, 21)
#define LINFUSE_SUMS_192(as) LINFUSE_SUMS_176(as), LINFUSE_SUMS_8(as, 22), LINFUSE_SUMS_8(as, 23)
#define LINFUSE_SUMS_208(as) LINFUSE_SUMS_192(as), LINFUSE_SUMS_8(as, 24), LINFUSE_SUMS_8(as, 25)
#define LINFUSE_SUMS_224(as) LINFUSE_SUMS_208(as), LINFUSE_SUMS_8(as, 26), LINFUSE_SUMS_8(as, 27)
#define LINFUSE_SUMS_240(as) LINFUSE_SUMS_224(as), LINFUSE_SUMS_8(as, 28), LINFUSE_SUMS_8(as, 29)
#define LINFUSE_SUMS_256(as) LINFUSE_SUMS_240(as), LINFUSE_SUMS_8(as, 30), LINFUSE_SUMS_8(as, 31)

#define LINFUSE_WGMMA(tokens, variant, as, weights, options)                         \
  LINFUSE_WGMMA_ASM(                                                                 \
      "{ .reg .b64 w, x; .reg .pred adds; mov.b64 w, {%0, 0x40000040};"              \
      "mov.b64 x, {%4, 0x40000040}; setp.ne.u32 adds, %5, 0;"                        \
      "wgmma.mma_async.sync.aligned.m64n" #tokens variant " {" LINFUSE_REGS_##tokens \
      "}, " weights ", x, " options "; }"                                            \
      : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3]), "+r"(x), "+r"(adds),         \
        LINFUSE_SUMS_##tokens(as))

#define LINFUSE_WGMMA_OF(tokens, weights, transposes)                                  \
  if constexpr (std::is_same_v<Operand, Half>) {                                       \
    LINFUSE_WGMMA(tokens, "k16.f32.f16.f16", "+f", weights, "1, 1, 1, " transposes);   \
  } else if constexpr (std::is_same_v<Operand, BFloat16>) {                            \
    LINFUSE_WGMMA(tokens, "k16.f32.bf16.bf16", "+f", weights, "1, 1, 1, " transposes); \
  } else if constexpr (std::is_same_v<Operand, std::int8_t>) {                         \
    LINFUSE_WGMMA(tokens, "k32.s32.s8.s8", "+r", weights, "1");                        \
  } else {                                                                             \
    LINFUSE_WGMMA(tokens, "k32.f32.e4m3.e4m3", "+f", weights, "adds, 1, 1");           \
  }

#define LINFUSE_WGMMA_IF(tokens)                    \
  if constexpr (kTokens != tokens) {                \
  } else if constexpr (kDescribed) {                \
    LINFUSE_WGMMA_OF(tokens, "w", "0, 0");          \
  } else {                                          \
    LINFUSE_WGMMA_OF(tokens, "{%0,%1,%2,%3}", "0"); \
  }

/// With e4m3 the sums keep only about 14 bits, so a caller starts them afresh (`adds` 0) every
/// 128 inputs, and adds them up itself.
template <class Operand, bool kDescribed = false, int kTiles>
__device__ __forceinline__ void wgmma(SumOf<Operand> (&sums)[kTiles][4], std::uint32_t (&a)[4],
                                      std::uint32_t x, std::uint32_t adds = 1) {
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

/// With the weights in shared memory too, where `weights` describes them as `x` does the tokens.
template <class Operand, int kTiles>
__device__ __forceinline__ void wgmma_in_place(SumOf<Operand> (&sums)[kTiles][4],
                                               std::uint32_t weights, std::uint32_t x,
                                               std::uint32_t adds = 1) {
  std::uint32_t a[4] = {weights};
  wgmma<Operand, true>(sums, a, x, adds);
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
