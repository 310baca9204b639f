// Rounding x · Aᵀ for the tensor cores. A finite value that fp16 can't hold is spilled: it becomes
// -0, which adds nothing, and a slow step later adds its products from the fp32 value.
#pragma once

#include "cuda/ptx/mma.cuh"

namespace linfuse::cuda::lora {

template <class T>
inline constexpr bool kMaySpill = std::is_same_v<T, Half>;

inline constexpr std::uint32_t kSpilled = 0x8000;

/// Returns T's bits. No value but a spilled one gives kSpilled.
template <class T>
__device__ __forceinline__ std::uint32_t round_or_spill(float value) {
  const std::uint32_t bits = pack_pair<T>(value, 0.0F);
  if constexpr (kMaySpill<T>) {
    constexpr std::uint32_t kInfinity = 0x7C00;
    if ((bits & ~kSpilled) == kInfinity && !isinf(value)) return kSpilled;
    if (bits == kSpilled) return 0;
  }
  return bits;
}

}  // namespace linfuse::cuda::lora
