#pragma once

#include "cuda/formats/format.cuh"

namespace linfuse::cuda {

template <class T>
struct Dense {
  using Element = T;
  using Operand = T;
  static constexpr int kSteps = 1;
  static constexpr float kUnit = 1;

  __device__ __forceinline__ static Dense for_rows(const WeightData&, std::int64_t, std::int64_t) {
    return {};
  }

  __device__ __forceinline__ static float scale(const WeightData&, std::int64_t) { return 1.0F; }

  __device__ __forceinline__ void fragment(std::uint32_t (&a)[4], const std::uint32_t (&packed)[4],
                                           int /*step*/) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) a[i] = packed[i];
  }
};

}  // namespace linfuse::cuda
