// Int8 or fp8 weights that go to the 8-bit tensor cores as they are.
#pragma once

#include "cuda/formats/grouped.cuh"
#include "cuda/ptx/opaque.cuh"

namespace linfuse::cuda {

/// Any order of K will do that x has too, so packed weights keep their layout.
template <class T, class Code>
struct EightBit {
  using Element = T;
  using Operand = Code;
  static constexpr int kSteps = 1;
  static constexpr float kUnit = 1;

  /// Takes the 128 off a packed int8.
  std::uint32_t sign_bits;

  __device__ __forceinline__ static EightBit for_rows(const WeightData& weight, std::int64_t,
                                                      std::int64_t) {
    return {weight.borrowed ? 0 : 0x80808080};
  }

  __device__ __forceinline__ static float scale(const WeightData& weight, std::int64_t row) {
    if (!weight.borrowed) return weight.scales.load(0, row);
    return weight.scales.data != nullptr ? weight.scales.load(row, 0) : 1.0F;
  }

  __device__ __forceinline__ void fragment(std::uint32_t (&a)[4], const std::uint32_t (&packed)[4],
                                           int /*step*/) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      // Left to itself, the compiler moves this past the fence of a `wgmma`.
      a[i] = std::is_same_v<Code, E4M3> ? packed[i] : opaque(packed[i] ^ sign_bits);
    }
  }
};

/// A token past the last has the last one's.
__device__ __forceinline__ const float* token_scale_address(const Problem& problem, int token) {
  const Rows& scales = problem.base.scales;
  const int last = static_cast<int>(problem.tokens) - 1;
  return static_cast<const float*>(scales.data) + min(token, last) * scales.stride;
}

__device__ __forceinline__ float token_scale(const Problem& problem, int token) {
  return problem.base.scales.data != nullptr ? *token_scale_address(problem, token) : 1.0F;
}

template <class T>
using Int8Inputs = EightBit<T, std::int8_t>;
template <class T>
using Fp8Inputs = EightBit<T, E4M3>;

/// Weights and x both in groups of kInputGroup.
template <class T>
struct Fp8BlockInputs : Fp8Inputs<T> {
  struct Codes {
    static constexpr bool kHasZeros = false;
  };
  static constexpr int kSpan = kInputGroup;

  float scales[2];

  __device__ __forceinline__ static Fp8BlockInputs for_rows(const WeightData&, std::int64_t,
                                                            std::int64_t) {
    return {};
  }

  __device__ __forceinline__ static float scale(const WeightData&, std::int64_t) { return 1.0F; }

  __device__ __forceinline__ void read_scale(int row, const GroupTables& tables,
                                             SharedAddress address) {
    scales[row] = read_float(address, tables.scale_dtype);
  }

  /// Adds a group's sums for 8 tokens. `tokens` has the scales of this thread's two.
  __device__ __forceinline__ void add_scaled(float (&sums)[4], const float (&of_group)[4],
                                             float2 tokens) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      sums[i] = fmaf(of_group[i], (i % 2 == 0 ? tokens.x : tokens.y) * scales[i / 2], sums[i]);
    }
  }
};

}  // namespace linfuse::cuda
