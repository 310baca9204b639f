// A word of global memory through which running kernels talk.
#pragma once

#include <cstdint>

namespace linfuse::cuda {

__device__ __forceinline__ void store_flag(std::uint64_t* word, std::uint64_t value) {
  asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}

/// No later load starts before it, or finds an older line in L1.
__device__ __forceinline__ std::uint64_t acquire_flag(const std::uint64_t* word) {
  std::uint64_t value = 0;
  asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
  return value;
}

}  // namespace linfuse::cuda
