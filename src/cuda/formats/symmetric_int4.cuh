// Int4 in groups without zero points, with scales of x's type.
#pragma once

#include "cuda/formats/grouped.cuh"
#include "cuda/formats/int4.cuh"
#include "formats/code_layout.h"

namespace linfuse::cuda {

template <class T>
struct SymmetricInt4Codes : Int4Codes<T> {
  static constexpr bool kHasZeros = false;
};

template <class T, int kLeastGroup>
struct SymmetricGroups : Grouped<SymmetricInt4Codes<T>, T, kLeastGroup> {
  using Plain = Grouped<SymmetricInt4Codes<T>, T, kLeastGroup>;

  __device__ __forceinline__ static SymmetricGroups for_rows(const WeightData& weight,
                                                             std::int64_t upper,
                                                             std::int64_t lower) {
    return {Plain::for_rows(weight, upper, lower)};
  }
};

/// 8 times a scale is exact, so the scale joins the conversion's factor and offset. That rounds
/// alike, for scales above 2^-112, with a third fewer instructions. fp16 lacks the range for it.
template <int kLeastGroup>
struct SymmetricGroups<BFloat16, kLeastGroup>
    : Grouped<SymmetricInt4Codes<BFloat16>, BFloat16, kLeastGroup> {
  using Codes = SymmetricInt4Codes<BFloat16>;
  using Plain = Grouped<Codes, BFloat16, kLeastGroup>;
  /// The factors then stay finite for every scale that is kept in bfloat16.
  static constexpr float kHeadroom = info_of(Format::kInt4).bfloat16_scale_limit / 2;
  static constexpr float kUnit = Codes::kUnit * kHeadroom;

  struct Conversion {
    std::uint32_t low_factor;
    std::uint32_t high_factor;
    std::uint32_t offset;
  } of_row[2];

  __device__ __forceinline__ static SymmetricGroups for_rows(const WeightData& weight,
                                                             std::int64_t upper,
                                                             std::int64_t lower) {
    return {Plain::for_rows(weight, upper, lower)};
  }

  __device__ __forceinline__ void read_scale(int row, const GroupTables& tables,
                                             SharedAddress address) {
    Plain::read_scale(row, tables, address);
    const auto scale_times = [&](float power_of_two) {
      const std::uint32_t bits = __float_as_uint(power_of_two);
      return multiply_pairs<BFloat16>(twice(this->scales[row]), bits | bits >> 16);
    };
    of_row[row] = {scale_times(0x1p127F / kHeadroom), scale_times(0x1p123F / kHeadroom),
                   scale_times(-8 / kUnit)};
  }

  [[nodiscard]] __device__ __forceinline__ float group_scale(int row) const {
    return Plain::group_scale(row) * (1 / kHeadroom);
  }

  __device__ __forceinline__ void fragment(std::uint32_t (&a)[4], const std::uint32_t (&packed)[4],
                                           int step) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const auto [low_factor, high_factor, offset] = of_row[row];
      const std::uint32_t nibbles = Codes::nibbles_of(packed, step, row);
      a[row] = fma_pairs<BFloat16>(nibbles & Codes::kLow, low_factor, offset);
      a[row + 2] = fma_pairs<BFloat16>(nibbles & Codes::kHigh, high_factor, offset);
    }
  }
};

template <class T>
using SymmetricInt4 = SymmetricGroups<T, kLongGroup>;

template <class T>
struct SymmetricShortInt4 : SymmetricGroups<T, kBlockInputs> {
  static constexpr bool kHasLongGroups = false;

  __device__ __forceinline__ static SymmetricShortInt4 for_rows(const WeightData& weight,
                                                                std::int64_t upper,
                                                                std::int64_t lower) {
    return {SymmetricGroups<T, kBlockInputs>::for_rows(weight, upper, lower)};
  }

  /// Scaling the sums of groups this short would save nothing.
  float group_scale(int row) const = delete;
};

}  // namespace linfuse::cuda
