// e4m3 in the layout of formats/code_layout.h, converted exactly by moving its fields into T's.
#pragma once

#include "cuda/formats/grouped.cuh"
#include "cuda/ptx/bits.cuh"
#include "cuda/ptx/mma.cuh"

namespace linfuse::cuda {

/// T's exponent has a larger bias, so the fields read 2^8 or 2^120 times too small. The second is
/// given back at once, as its products would underflow. No code is a NaN.
template <class T>
struct Fp8Codes {
  using Element = T;
  static constexpr int kSteps = 2;
  static constexpr bool kHasZeros = false;
  static constexpr bool kHalf = std::is_same_v<T, Half>;
  static constexpr float kUnit = kHalf ? 256 : 1;

  __device__ __forceinline__ void set_zero(int /*row*/, float /*zero*/) {}

  __device__ __forceinline__ void fragment(std::uint32_t (&a)[4], const std::uint32_t (&packed)[4],
                                           int step) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      a[row] = widen(sign_extended<0, 2>(packed[2 * step + row]));
      a[row + 2] = widen(sign_extended<1, 3>(packed[2 * step + row]));
    }
  }

  /// Two sign-extended codes.
  __device__ __forceinline__ static std::uint32_t widen(std::uint32_t pair) {
    if constexpr (kHalf) return pair << 7 & 0xBF80BF80;
    return multiply_pairs<T>(pair << 4 & 0x87F087F0, 0x7B807B80);
  }
};

template <class T>
using Fp8 = ByRow<Fp8Codes<T>>;
template <class T>
using Fp8Groups = Grouped<Fp8Codes<T>, float, kLongGroup>;

}  // namespace linfuse::cuda
