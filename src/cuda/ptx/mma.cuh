// The warp-wide tensor-core product, and arithmetic on its packed 16-bit operands.
//
// Lane 4g + t holds, of A: rows g and g + 8, inputs 2t, 2t + 1, 2t + 8 and 2t + 9; of B: column g
// and the same inputs; of the sums: {(g, 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1)}.
// With 8-bit operands, the same bytes hold twice as many inputs.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "cuda/ptx/fp8.cuh"

namespace linfuse::cuda {

using Half = __half;
using BFloat16 = __nv_bfloat16;

template <class Operand>
using SumOf = std::conditional_t<std::is_same_v<Operand, std::int8_t>, std::int32_t, float>;

/// sums [16, 8] += a [16, 32 bytes] · b [32 bytes, 8]
template <class Operand>
__device__ __forceinline__ void mma(SumOf<Operand> (&sums)[4], const std::uint32_t (&a)[4],
                                    std::uint32_t b0, std::uint32_t b1) {
#define LINFUSE_MMA(variant, sum)                                        \
  asm("mma.sync.aligned." variant                                        \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : sum(sums[0]), sum(sums[1]), sum(sums[2]), sum(sums[3])           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<Operand, Half>) {
    LINFUSE_MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
  } else if constexpr (std::is_same_v<Operand, BFloat16>) {
    LINFUSE_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
  } else if constexpr (std::is_same_v<Operand, std::int8_t>) {
    LINFUSE_MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
  } else {
    // As fp16, which is what Hopper's own instruction does, and which sums in full fp32.
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const std::uint32_t upper = a[2 * half];
      const std::uint32_t lower = a[2 * half + 1];
      const std::uint32_t b = half == 0 ? b0 : b1;
      mma<Half>(
          sums,
          {widen_e4m3<0>(upper), widen_e4m3<0>(lower), widen_e4m3<1>(upper), widen_e4m3<1>(lower)},
          widen_e4m3<0>(b), widen_e4m3<1>(b));
    }
  }
#undef LINFUSE_MMA
}

/// sums [16, 8] += a [16, 8] · b [8, 8] in tf32, which has fp16's precision and fp32's range. A
/// lane has two inputs of each: of row g in `upper`, of row g + 8 in `lower`, and of column g in
/// `b`.
__device__ __forceinline__ void mma_tf32(float (&sums)[4], float2 upper, float2 lower, float2 b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(__float_as_uint(upper.x)), "r"(__float_as_uint(lower.x)), "r"(__float_as_uint(upper.y)),
        "r"(__float_as_uint(lower.y)), "r"(__float_as_uint(b.x)), "r"(__float_as_uint(b.y)));
}

/// The tensor cores would cut it.
__device__ __forceinline__ float round_to_tf32(float value) {
  std::uint32_t bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return __uint_as_float(bits);
}

/// Rounds two values into one register, `low` in its low half.
template <class T>
__device__ __forceinline__ std::uint32_t pack_pair(float low, float high) {
  std::uint32_t pair;
  if constexpr (std::is_same_v<T, Half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <class T>
__device__ __forceinline__ std::uint32_t multiply_pairs(std::uint32_t a, std::uint32_t b) {
#if __CUDA_ARCH__ >= 900
  if constexpr (std::is_same_v<T, BFloat16>) {
    asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
  }
#endif
  if constexpr (std::is_same_v<T, Half>) {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(0x80008000));
  }
  return a;
}

/// a * b + c in both halves. Subnormals are kept.
template <class T>
__device__ __forceinline__ std::uint32_t fma_pairs(std::uint32_t a, std::uint32_t b,
                                                   std::uint32_t c) {
  std::uint32_t result;
  if constexpr (std::is_same_v<T, Half>) {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  }
  return result;
}

/// The inverse of `pack_pair`.
template <class T>
__device__ __forceinline__ float2 unpack_pair(std::uint32_t pair) {
  if constexpr (std::is_same_v<T, Half>) {
    return __half22float2(*reinterpret_cast<const __half2*>(&pair));
  } else {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
  }
}

}  // namespace linfuse::cuda
