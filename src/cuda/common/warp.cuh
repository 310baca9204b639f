// Small warp-wide operations.
#pragma once

namespace linfuse::cuda {

inline constexpr unsigned kAllLanes = 0xFFFFFFFF;

__device__ __forceinline__ int lane_index() { return threadIdx.x % 32; }

/// The shuffle tells the compiler that branches on the result do not diverge.
__device__ __forceinline__ int warp_index() { return __shfl_sync(kAllLanes, threadIdx.x / 32, 0); }

__device__ __forceinline__ unsigned lanes_below(int lane) { return (1U << lane) - 1; }

__device__ __forceinline__ int inclusive_sum(int value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int below = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value += below;
  }
  return value;
}

/// Every lane gets the same bits.
__device__ __forceinline__ float warp_sum(float value) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

/// It passes over NaNs.
__device__ __forceinline__ float warp_max(float value) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) {
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

}  // namespace linfuse::cuda
