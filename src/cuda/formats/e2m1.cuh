// MXFP4 and NVFP4 in the layout of formats/code_layout.h, converted exactly by moving bits.
#pragma once

#include "cuda/formats/fp8.cuh"
#include "cuda/formats/int4.cuh"

namespace linfuse::cuda {

/// A code's fields, moved into T's, read 2^14 or 2^126 times too small. The multiplication by its
/// scale gives back as much of that as the largest scale allows, and `kUnit` is the rest. A
/// mainloop reads the scales of all four steps at once.
template <class T>
struct E2M1 {
  struct Codes {
    static constexpr bool kHasZeros = false;
  };
  using Element = T;
  using Operand = T;
  static constexpr int kSteps = 4;
  static constexpr int kSpan = 2 * kBlockInputs;
  static constexpr bool kHasLongGroups = false;
  static constexpr bool kHalf = std::is_same_v<T, Half>;

  __device__ __forceinline__ static std::uint32_t times_half(std::uint32_t values,
                                                             std::uint32_t factors, int half) {
    return multiply_pairs<T>(values, twice(static_cast<std::uint16_t>(factors >> 16 * half)));
  }

  /// Register `index` of a fragment.
  __device__ __forceinline__ static std::uint32_t fields(const std::uint32_t (&packed)[4], int step,
                                                         int index) {
    const std::uint32_t codes = Int4Codes<T>::nibbles_of(packed, step, index % 2);
    const int first = index / 2 * 4;
    if constexpr (kHalf) {
      return and_or(codes << (9 - first), 0x0E000E00, codes << (12 - first) & 0x80008000);
    } else {
      // One multiplication puts a copy of the code under the sign, and one at the exponent's end.
      return (codes & 0x000F000F << first) * (0x1040 >> first) & 0x81C081C0;
    }
  }
};

/// The weights must fit fp16, so a group whose scale is larger than kLargest has only zeros. In
/// bf16, they are exact for scales above 2^-111. fp16 lacks the range to do with one factor.
template <class T>
struct Mxfp4 : E2M1<T> {
  using E2M1<T>::kHalf;
  static constexpr int kLargest = 127 + 16;
  static constexpr float kUnit = kHalf ? 1 : 0x1p15F;

  /// By row, with those of two groups in each. fp16's two are the high bytes of their halves.
  std::uint32_t factors[2];

  __device__ __forceinline__ static Mxfp4 for_rows(const WeightData&, std::int64_t, std::int64_t) {
    return {};
  }

  __device__ __forceinline__ static float scale(const WeightData&, std::int64_t) { return 1.0F; }

  __device__ __forceinline__ void read_scale(int row, const GroupTables& /*tables*/,
                                             SharedAddress address) {
    constexpr unsigned kBoth = 0x10001;
    const unsigned exponents =
        __vminu2(__byte_perm(shared_at<std::uint16_t>(address), 0, 0x4140), kLargest * kBoth);
    if constexpr (kHalf) {
      // The exponent whose factor would be fp16's 2^-15. Any less rounds to 0.
      constexpr unsigned kFloor = 127 - 14 - 15;
      const unsigned biased = __vmaxu2(exponents, (kFloor + 1) * kBoth) - kFloor * kBoth;
      factors[row] = __vminu2(biased, 30 * kBoth) << 2 | (__vmaxu2(biased, 30 * kBoth) - 15 * kBoth)
                                                             << 10;
    } else {
      factors[row] = (exponents + (254 - kLargest) * kBoth) << 7;
    }
  }

  __device__ __forceinline__ void fragment(std::uint32_t (&a)[4], const std::uint32_t (&packed)[4],
                                           int step) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      a[i] = E2M1<T>::fields(packed, step, i);
      if constexpr (kHalf) {
#pragma unroll
        for (int byte = step / 2 * 2; byte < step / 2 * 2 + 2; ++byte) {
          a[i] = multiply_pairs<T>(a[i], __byte_perm(factors[i % 2], 0, 0x0404 + 0x1010 * byte));
        }
      } else {
        a[i] = E2M1<T>::times_half(a[i], factors[i % 2], step / 2);
      }
    }
  }
};

/// A code times its scale is exact in T. The global scale is the row's.
template <class T>
struct Nvfp4 : E2M1<T> {
  using E2M1<T>::kHalf;
  static constexpr float kUnit = kHalf ? 0x1p7F : 0x1p8F;

  std::uint32_t factors[2][2];

  __device__ __forceinline__ static Nvfp4 for_rows(const WeightData&, std::int64_t, std::int64_t) {
    return {};
  }

  __device__ __forceinline__ static float scale(const WeightData& weight, std::int64_t row) {
    const float* pair = weight.global_scales + 2 * row;
    return __fdividef(pair[0], pair[1]);
  }

  __device__ __forceinline__ void read_scale(int row, const GroupTables& /*tables*/,
                                             SharedAddress address) {
    constexpr std::uint32_t kFactor = kHalf ? 0x78007800 : 0x7A807A80;  // 2^15 or 2^118
    const auto scales = shared_at<std::uint32_t>(address);
    factors[row][0] = multiply_pairs<T>(Fp8Codes<T>::widen(sign_extended<0, 1>(scales)), kFactor);
    factors[row][1] = multiply_pairs<T>(Fp8Codes<T>::widen(sign_extended<2, 3>(scales)), kFactor);
  }

  __device__ __forceinline__ void fragment(std::uint32_t (&a)[4], const std::uint32_t (&packed)[4],
                                           int step) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      a[i] =
          E2M1<T>::times_half(E2M1<T>::fields(packed, step, i), factors[i % 2][step / 2], step % 2);
    }
  }
};

}  // namespace linfuse::cuda
