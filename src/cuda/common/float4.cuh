#pragma once

namespace linfuse::cuda {

/// Four neighbouring fp32 values, which move to and from memory as one vector.
struct alignas(16) Float4 {
  float values[4];

  __device__ __forceinline__ static Float4 at(const float* aligned) {
    const float4 vector = *reinterpret_cast<const float4*>(aligned);
    return {vector.x, vector.y, vector.z, vector.w};
  }
  __device__ __forceinline__ void store(float* aligned) const {
    *reinterpret_cast<float4*>(aligned) = {values[0], values[1], values[2], values[3]};
  }

  __device__ __forceinline__ float& operator[](int i) { return values[i]; }
  __device__ __forceinline__ float operator[](int i) const { return values[i]; }

  __device__ __forceinline__ void operator+=(const Float4& other) {
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] += other[i];
  }
  __device__ __forceinline__ void operator*=(const Float4& other) {
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] *= other[i];
  }
};

}  // namespace linfuse::cuda
