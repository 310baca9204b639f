// Conversions of e4m3, which has instructions from sm_89.
#pragma once

#include <cstdint>

#include "core/fp8.h"
#include "cuda/ptx/bits.cuh"

namespace linfuse::cuda {

struct E4M3 {
  std::uint8_t bits;
};

/// Bytes 2 * kPair and 2 * kPair + 1 of `codes`, as two fp16.
template <int kPair>
__device__ __forceinline__ std::uint32_t widen_e4m3(std::uint32_t codes) {
  std::uint32_t pair;
#if __CUDA_ARCH__ >= 890
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;"
      : "=r"(pair)
      : "h"(static_cast<std::uint16_t>(codes >> 16 * kPair)));
#else
  const std::uint32_t fields = sign_extended<2 * kPair, 2 * kPair + 1>(codes) << 7 & 0xBF80BF80;
  const std::uint32_t nans = (fields + 0x00800080) & 0x40004000;  // a carry out of seven ones
  asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(fields | nans), "r"(0x5C005C00));  // 256
#endif
  return pair;
}

/// As `float_to_fp8`, into the low 16 bits.
__device__ __forceinline__ std::uint32_t round_to_e4m3(float low, float high) {
#if __CUDA_ARCH__ >= 890
  std::uint16_t codes;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
  return codes;
#else
  return float_to_fp8(low, DType::kFloat8E4M3) | float_to_fp8(high, DType::kFloat8E4M3) << 8;
#endif
}

}  // namespace linfuse::cuda
