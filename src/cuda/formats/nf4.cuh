// NF4 in the layout of formats/code_layout.h. Its table lies across a warp's lanes, twice over, so
// a shuffle looks a code up whatever bit lies above it.
#pragma once

#include "cuda/common/warp.cuh"
#include "cuda/formats/int4.cuh"

namespace linfuse::cuda {

/// A value times its scale is rounded once, as bitsandbytes rounds it.
template <class T>
struct Nf4 {
  struct Codes {
    static constexpr bool kHasZeros = false;
  };
  using Element = T;
  using Operand = T;
  static constexpr int kSteps = 4;
  static constexpr int kSpan = kBlockInputs;
  static constexpr bool kHasLongGroups = false;
  static constexpr float kUnit = 1;

  float own_value;
  float scales[2];

  __device__ __forceinline__ static Nf4 for_rows(const WeightData&, std::int64_t, std::int64_t) {
    Nf4 format{};
#pragma unroll
    for (int bits = 0; bits < 16; ++bits) {
      if (lane_index() % 16 == bits) format.own_value = nf4_value(bits);
    }
    return format;
  }

  __device__ __forceinline__ static float scale(const WeightData&, std::int64_t) { return 1.0F; }

  __device__ __forceinline__ void read_scale(int row, const GroupTables& tables,
                                             SharedAddress address) {
    scales[row] = read_float(address, tables.scale_dtype);
  }

  __device__ __forceinline__ void fragment(std::uint32_t (&a)[4], const std::uint32_t (&packed)[4],
                                           int step) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const std::uint32_t codes = Int4Codes<T>::nibbles_of(packed, step, i % 2) >> i / 2 * 4;
      a[i] = pack_pair<T>(__shfl_sync(kAllLanes, own_value, codes) * scales[i % 2],
                          __shfl_sync(kAllLanes, own_value, codes >> 16) * scales[i % 2]);
    }
  }
};

}  // namespace linfuse::cuda
