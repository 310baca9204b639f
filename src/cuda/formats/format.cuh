// What a tensor-core mainloop needs to know about a weight format.
#pragma once

#include <concepts>
#include <cstdint>

#include "core/problem.h"
#include "cuda/common/load_floats.cuh"
#include "cuda/ptx/mma.cuh"

namespace linfuse::cuda {

/// A mainloop reads 32 bytes of 16 rows with one `ldmatrix`: rows g and g + 8 of the first 16
/// bytes, then of the second. The format turns that into the A fragments of `kSteps` products, each
/// with 32 bytes of x. A format object holds what it needs to know of those two rows.
template <class F>
concept WeightFormat = requires(const F format, const WeightData& weight, std::int64_t row,
                                const std::uint32_t (&packed)[4], std::uint32_t (&a)[4]) {
  /// The type of the adapters, and that of the base product's operands.
  typename F::Element;
  typename F::Operand;
  { F::kSteps } -> std::convertible_to<int>;
  { F::for_rows(weight, row, row) } -> std::same_as<F>;
  /// A row's sums are still to be multiplied by both. Their product must wait until then: the load
  /// queues behind all the weights that a block has asked for, and its first use stalls the warp.
  { F::scale(weight, row) } -> std::same_as<float>;
  { F::kUnit } -> std::convertible_to<float>;
  format.fragment(a, packed, 0);
};

/// Its scales change along a row, so a mainloop has it read them as it goes.
template <class F>
inline constexpr bool kIsGrouped = requires {
  typename F::Codes;
};

/// A mainloop may take its plain `codes`, and scale each group's sums instead.
template <class F>
inline constexpr bool kMayScaleSums = requires(const F format) {
  format.group_scale(0);
};

/// Its groups are short as a rule, so a mainloop needs no code for long ones.
template <class F>
inline constexpr bool kHasOnlyShortGroups = requires {
  requires !F::kHasLongGroups;
};

/// It multiplies quantised tokens, which have scales of their own.
template <WeightFormat F>
inline constexpr bool kIsEightBit = sizeof(typename F::Operand) == 1;

/// Those scales are for groups too, so each group's sums get both of theirs as they go.
template <WeightFormat F>
inline constexpr bool kHasInputGroups = kIsEightBit<F>&& kIsGrouped<F>;

/// Whether the tensor cores can take the weights as they lie. Packed int8 has 128 added.
template <WeightFormat F>
__device__ __forceinline__ bool needs_no_conversion(const WeightData& weight) {
  return F::kSteps == 1 && (!std::is_same_v<typename F::Operand, std::int8_t> || weight.borrowed);
}

/// A format with one scale and zero point a row. `Codes` converts them, `kUnit` times too small.
template <class Codes>
struct ByRow : Codes {
  using Operand = typename Codes::Element;

  __device__ __forceinline__ static ByRow for_rows(const WeightData& weight, std::int64_t upper,
                                                   std::int64_t lower) {
    float zeros[2] = {};
    if (weight.zeros.data != nullptr) {
      load_floats(zeros, weight.zeros, [&](int i) { return i == 0 ? upper : lower; });
    }
    ByRow format;
    format.set_zero(0, zeros[0]);
    format.set_zero(1, zeros[1]);
    return format;
  }

  __device__ __forceinline__ static float scale(const WeightData& weight, std::int64_t row) {
    return weight.scales.load(0, row);
  }
};

}  // namespace linfuse::cuda
