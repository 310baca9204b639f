// Int4 in the layout of formats/code_layout.h, converted exactly with two instructions a pair.
#pragma once

#include "cuda/formats/grouped.cuh"
#include "cuda/ptx/bits.cuh"
#include "cuda/ptx/mma.cuh"

namespace linfuse::cuda {

/// As in int8.cuh, with u = code + 8. A byte's high half is masked where it lies, which saves a
/// shift, and so reads as 16 u.
template <class T>
struct Int4Codes {
  using Element = T;
  static constexpr int kSteps = 4;
  static constexpr bool kHasZeros = true;
  static constexpr bool kHalf = std::is_same_v<T, Half>;
  static constexpr float kUnit = kHalf ? 1 : 64;

  static constexpr std::uint32_t kLow = 0x000F000F;
  static constexpr std::uint32_t kHigh = 0x00F000F0;

  /// By row, for the low and the high half of a byte. In bf16 those are the same.
  std::uint32_t offsets[2][kHalf ? 2 : 1];

  __device__ __forceinline__ void set_zero(int row, float zero) {
    const float offset = fmaf(zero, -1 / kUnit, kHalf ? -1032.0F : -8 / kUnit);
    offsets[row][0] = pack_pair<T>(offset, offset);
    if constexpr (kHalf) offsets[row][1] = pack_pair<T>(-72.0F - zero, -72.0F - zero);
  }

  /// The codes of `step`, under the masks kLow and kHigh.
  __device__ __forceinline__ static std::uint32_t nibbles_of(const std::uint32_t (&packed)[4],
                                                             int step, int row) {
    return packed[step / 2 * 2 + row] >> (step % 2 * 8);
  }

  __device__ __forceinline__ void fragment(std::uint32_t (&a)[4], const std::uint32_t (&packed)[4],
                                           int step) const {
    constexpr std::uint32_t kExponents = kHalf ? 0x64006400 : 0;
    constexpr std::uint32_t kLowFactor = kHalf ? 0x3C003C00 : 0x7F007F00;   // 1 or 2^127
    constexpr std::uint32_t kHighFactor = kHalf ? 0x2C002C00 : 0x7D007D00;  // a 16th of that
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const std::uint32_t codes = nibbles_of(packed, step, row);
      a[row] = fma_pairs<T>(and_or(codes, kLow, kExponents), kLowFactor, offsets[row][0]);
      a[row + 2] =
          fma_pairs<T>(and_or(codes, kHigh, kExponents), kHighFactor, offsets[row][kHalf ? 1 : 0]);
    }
  }
};

template <class T>
using Int4 = ByRow<Int4Codes<T>>;
template <class T>
using Int4Groups = Grouped<Int4Codes<T>, float, kBlockInputs>;
template <class T>
using Int4ShortGroups = Grouped<Int4Codes<T>, T, kBlockInputs>;
template <class T>
using Int4LongGroups = Grouped<Int4Codes<T>, T, kLongGroup>;

}  // namespace linfuse::cuda
