// Single instructions that the compiler does not find in the C++ for them.
#pragma once

#include <cstdint>

namespace linfuse::cuda {

/// (value & mask) | bits
__device__ __forceinline__ std::uint32_t and_or(std::uint32_t value, std::uint32_t mask,
                                                std::uint32_t bits) {
  std::uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(value), "r"(mask), "r"(bits));
  return result;
}

/// Two of a word's bytes, as a pair of 16-bit signed integers.
template <int kLow, int kHigh>
__device__ __forceinline__ std::uint32_t sign_extended(std::uint32_t bytes) {
  std::uint32_t pair;
  asm("prmt.b32 %0, %1, 0, %2;"
      : "=r"(pair)
      : "r"(bytes), "n"(0x8080 | kLow * 0x11 | kHigh * 0x1100));
  return pair;
}

/// In both halves of a register, which packed arithmetic reads at no cost.
__device__ __forceinline__ std::uint32_t twice(std::uint16_t half) {
  std::uint32_t pair;
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(half));
  return pair;
}

}  // namespace linfuse::cuda
