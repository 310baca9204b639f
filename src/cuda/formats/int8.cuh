// Int8 in the layout of formats/code_layout.h, converted exactly with two instructions a pair.
#pragma once

#include "cuda/formats/grouped.cuh"
#include "cuda/ptx/mma.cuh"

namespace linfuse::cuda {

/// A stored byte u is code + 128. In fp16, u under the exponent of 1024 reads as 1024 + u. In bf16,
/// u alone reads as u * 2^-133, across the edge of the subnormals; 2^127 is the most that one
/// multiplication can give back, so the fragments are 64 times too small and the scale makes up.
template <class T>
struct Int8Codes {
  using Element = T;
  static constexpr int kSteps = 2;
  static constexpr bool kHasZeros = true;
  static constexpr bool kHalf = std::is_same_v<T, Half>;
  static constexpr float kUnit = kHalf ? 1 : 64;

  /// What rows g and g + 8 add to remove the 128 and the zero point, in both halves of a register.
  std::uint32_t offsets[2];

  __device__ __forceinline__ void set_zero(int row, float zero) {
    const float offset = fmaf(zero, -1 / kUnit, kHalf ? -1152.0F : -128 / kUnit);
    offsets[row] = pack_pair<T>(offset, offset);
  }

  __device__ __forceinline__ void fragment(std::uint32_t (&a)[4], const std::uint32_t (&packed)[4],
                                           int step) const {
    constexpr std::uint32_t kHighBytes = kHalf ? 0x64646464 : 0;
    constexpr std::uint32_t kFactor = kHalf ? 0x3C003C00 : 0x7F007F00;  // 1 or 2^127
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const std::uint32_t bytes = packed[2 * step + row];
      a[row] = fma_pairs<T>(__byte_perm(bytes, kHighBytes, 0x4240), kFactor, offsets[row]);
      a[row + 2] = fma_pairs<T>(__byte_perm(bytes, kHighBytes, 0x4341), kFactor, offsets[row]);
    }
  }
};

template <class T>
using Int8 = ByRow<Int8Codes<T>>;
template <class T>
using Int8Groups = Grouped<Int8Codes<T>, float, kBlockInputs>;

}  // namespace linfuse::cuda
