// What a tensor-core mainloop needs to know about a weight format.
#pragma once

#include <concepts>
#include <cstdint>

#include "core/problem.h"

namespace linfuse::cuda {

/// A mainloop reads 32 bytes of 16 rows with one `ldmatrix`: rows g and g + 8 of the first 16
/// bytes, then of the second. The format turns that into the A fragments of `kSteps` products of 16
/// inputs each, before any scale. A format object holds what it needs to know of those two rows.
template <class F>
concept WeightFormat = requires(const F format, const WeightData& weight, std::int64_t row,
                                const std::uint32_t (&packed)[4], std::uint32_t (&a)[4]) {
  typename F::Element;
  { F::kSteps } -> std::convertible_to<int>;
  /// Whether linfuse owns the weights, so that they may be read before the predecessor ends.
  { F::kPrivate } -> std::convertible_to<bool>;
  { F::for_rows(weight, row, row) } -> std::same_as<F>;
  { F::scale(weight, row) } -> std::same_as<float>;
  format.fragment(a, packed, 0);
};

}  // namespace linfuse::cuda
