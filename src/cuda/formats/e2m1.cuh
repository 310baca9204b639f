// MXFP4 and NVFP4 in the layout of formats/code_layout.h, converted exactly by moving bits.
#pragma once

#include "cuda/formats/fp8.cuh"
#include "cuda/formats/int4.cuh"

namespace linfuse::cuda {

/// A code's fields, moved into T's, read 2^14 or 2^126 times too small.
template <class T>
struct E2M1Codes {
  using Element = T;
  static constexpr int kSteps = 4;
  static constexpr bool kHasZeros = false;
  static constexpr bool kHalf = std::is_same_v<T, Half>;
  static constexpr float kUnit = 1;

  __device__ __forceinline__ void set_zero(int /*row*/, float /*zero*/) {}

  __device__ __forceinline__ void fragment(std::uint32_t (&a)[4], const std::uint32_t (&packed)[4],
                                           int step) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const std::uint32_t codes = Int4Codes<T>::nibbles_of(packed, step, row);
      a[row] = widen<0>(codes);
      a[row + 2] = widen<4>(codes);
    }
  }

 private:
  /// The two codes that start at bits `kFirst` and 16 + `kFirst`.
  template <int kFirst>
  __device__ __forceinline__ static std::uint32_t widen(std::uint32_t codes) {
    if constexpr (kHalf) {
      const std::uint32_t signs = codes << (12 - kFirst) & 0x80008000;
      return multiply_pairs<T>(and_or(codes << (9 - kFirst), 0x0E000E00, signs), 0x74007400);
    } else {
      // One multiplication puts a copy of the code under the sign, and one at the exponent's end.
      const std::uint32_t copies = (codes & 0x000F000F << kFirst) * (0x1040 >> kFirst);
      return multiply_pairs<T>(copies & 0x81C081C0, 0x7E807E80);
    }
  }
};

/// fp16 lacks the range of its scales.
template <class T>
using Mxfp4Groups =
    Grouped<E2M1Codes<T>, std::conditional_t<std::is_same_v<T, Half>, float, T>, kBlockInputs>;

template <class T>
struct Mxfp4 : Mxfp4Groups<T> {
  static constexpr bool kHasLongGroups = false;

  __device__ __forceinline__ static Mxfp4 for_rows(const WeightData&, std::int64_t, std::int64_t) {
    return {};
  }

  __device__ __forceinline__ void read_scale(int row, const GroupTables& /*tables*/,
                                             SharedAddress address) {
    constexpr std::uint32_t kLeast = 0x0040;  // 2^-127, a subnormal bf16
    const std::uint32_t bits = max(std::uint32_t{shared_at<std::uint8_t>(address)} << 7, kLeast);
    if constexpr (Mxfp4::kInFloat) {
      this->scales[row] = __uint_as_float(bits << 16);
    } else {
      this->scales[row] = static_cast<std::uint16_t>(bits);
    }
  }

  /// Scaling the sums of groups this short would save nothing, and spills registers.
  float group_scale(int row) const = delete;
};

/// A mainloop reads the scales of two groups at once, and a code times its scale is exact in T. The
/// global scale is the row's.
template <class T>
struct Nvfp4 {
  using Codes = E2M1Codes<T>;
  using Element = T;
  using Operand = T;
  static constexpr int kSteps = Codes::kSteps;
  static constexpr int kSpan = kBlockInputs;
  static constexpr bool kHasLongGroups = false;
  static constexpr float kUnit = Fp8Codes<T>::kUnit;

  std::uint32_t scale_pairs[2];

  __device__ __forceinline__ static Nvfp4 for_rows(const WeightData&, std::int64_t, std::int64_t) {
    return {};
  }

  __device__ __forceinline__ static float scale(const WeightData& weight, std::int64_t row) {
    const float* pair = weight.global_scales + 2 * row;
    return __fdividef(pair[0], pair[1]);
  }

  __device__ __forceinline__ void read_scale(int row, const GroupTables& /*tables*/,
                                             SharedAddress address) {
    scale_pairs[row] = Fp8Codes<T>::widen(sign_extended<0, 1>(shared_at<std::uint16_t>(address)));
  }

  __device__ __forceinline__ void fragment(std::uint32_t (&a)[4], const std::uint32_t (&packed)[4],
                                           int step) const {
    Codes().fragment(a, packed, step);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const std::uint32_t scale =
          __byte_perm(scale_pairs[i % 2], 0, step % 2 == 0 ? 0x1010 : 0x3232);
      a[i] = multiply_pairs<T>(a[i], scale);
    }
  }
};

}  // namespace linfuse::cuda
