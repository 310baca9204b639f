// Codes with a scale for each group of inputs.
#pragma once

#include "cuda/formats/format.cuh"
#include "cuda/formats/group_tables.h"
#include "cuda/ptx/bits.cuh"
#include "cuda/ptx/shared.cuh"
#include "formats/format_info.h"

namespace linfuse::cuda {

__device__ __forceinline__ float read_float(SharedAddress address, DType dtype) {
  return load_shared_float(address, dtype == DType::kFloat32, dtype == DType::kFloat16);
}

/// `fragment` puts the scale into the weights. `Scale` is the element type if the table has that
/// too, which takes one multiplication a pair. As float, it reads any table and takes five. Both
/// round (code - zero) * scale to nearest. A group has at least `kLeastGroup` inputs.
template <class GroupCodes, class Scale, int kLeastGroup>
struct Grouped {
  using Codes = GroupCodes;
  using Element = typename Codes::Element;
  using Operand = Element;
  static constexpr int kSteps = Codes::kSteps;
  static constexpr int kSpan = kLeastGroup;
  static constexpr bool kInFloat = std::is_same_v<Scale, float>;
  static constexpr float kUnit = kInFloat ? 1 : Codes::kUnit;

  Codes codes;
  std::conditional_t<kInFloat, float, std::uint16_t> scales[2];

  __device__ __forceinline__ static Grouped for_rows(const WeightData&, std::int64_t,
                                                     std::int64_t) {
    Grouped format{};
    format.codes.set_zero(0, 0.0F);
    format.codes.set_zero(1, 0.0F);
    return format;
  }

  __device__ __forceinline__ static float scale(const WeightData&, std::int64_t) { return 1.0F; }

  /// Of row g or g + 8.
  __device__ __forceinline__ void read_scale(int row, const GroupTables& tables,
                                             SharedAddress address) {
    if constexpr (kInFloat) {
      scales[row] = read_float(address, tables.scale_dtype) * Codes::kUnit;
    } else {
      scales[row] = shared_at<std::uint16_t>(address);
    }
  }

  /// Long groups have a format for each case. Short ones share theirs.
  __device__ __forceinline__ static bool has_zeros(const GroupTables& tables) {
    return Codes::kHasZeros && (kSpan == kLongGroup || tables.zeros.bytes != 0);
  }

  /// Without zero points, it multiplies what it reads away: a branch would end the stretch of code
  /// that the compiler can interleave.
  __device__ __forceinline__ void read_zero(int row, const GroupTables& tables,
                                            SharedAddress address) {
    const std::uint32_t widening = has_zeros(tables) ? 1 << 16 : 0;
    codes.set_zero(row, __uint_as_float(shared_at<std::uint16_t>(address) * widening));
  }

  /// For a mainloop that takes the fragments of `codes`, and scales each group's sums.
  [[nodiscard]] __device__ __forceinline__ float group_scale(int row) const {
    if constexpr (kInFloat) {
      return scales[row];
    } else {
      return unpack_pair<Element>(scales[row]).x;
    }
  }

  __device__ __forceinline__ void fragment(std::uint32_t (&a)[4], const std::uint32_t (&packed)[4],
                                           int step) const {
    codes.fragment(a, packed, step);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (kInFloat) {
        const float2 pair = unpack_pair<Element>(a[i]);
        a[i] = pack_pair<Element>(pair.x * scales[i % 2], pair.y * scales[i % 2]);
      } else {
        a[i] = multiply_pairs<Element>(a[i], twice(scales[i % 2]));
      }
    }
  }
};

}  // namespace linfuse::cuda
