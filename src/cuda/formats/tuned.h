// What the host knows of the formats in formats.cuh.
#pragma once

#include <bit>

#include "core/code_layout.h"
#include "core/problem.h"
#include "cuda/formats/group_tables.h"

namespace linfuse::cuda {

/// Why the tensor-core mainloops cannot read the problem's weight, or null.
inline const char* untuned_format(const Problem& problem) {
  constexpr std::int64_t kMaxPlaces = 1 << 29;
  const WeightData& weight = problem.weight;
  if (weight.format == Format::kInt8 && weight.quantizes_inputs && problem.k >= kInt32Products) {
    return "needs K below 2^17 to sum int8 in int32";
  }
  if (!weight.grouped()) return nullptr;
  if (problem.scaled_weights_overflow()) return "needs weights that float16 holds";
  if (!std::has_single_bit(static_cast<unsigned>(weight.group_size))) {
    return "needs a group_size that is a power of two";
  }
  if (weight.format == Format::kFp8 && weight.group_size < kLongGroup) {
    return "needs fp8 in groups of at least 128";
  }
  if (weight.place_count > kMaxPlaces) return "needs groups with room for at most 2^29 inputs";
  const bool readable_zeros =
      weight.zeros.data == nullptr ||
      (weight.zeros.aligned_to(16) && weight.zeros.dtype == DType::kBFloat16);
  return weight.scales.aligned_to(16) && readable_zeros ? nullptr
                                                        : "needs tables as pack makes them";
}

/// Products with 32 bytes of x, for each 32 bytes of weights.
inline int steps_of(const WeightData& weight) {
  if (weight.format == Format::kDense || weight.quantizes_inputs) return 1;
  return weight.format == Format::kInt4 ? 4 : 2;
}

/// Of a row of W.
inline int weight_row_bytes(const Problem& problem) {
  const WeightData& weight = problem.weight;
  if (weight.format == Format::kDense) return static_cast<int>(2 * problem.k);
  return static_cast<int>(
      weight.borrowed ? problem.k
                      : code_row_bytes(weight.format, weight.grouped(), weight.depth(problem.k)));
}

/// Of a token, as the base product reads it.
inline int input_row_bytes(const Problem& problem) {
  const WeightData& weight = problem.weight;
  return static_cast<int>(weight.quantizes_inputs ? round_up(problem.k, kRunBytes)
                                                  : 2 * weight.depth(problem.k));
}

}  // namespace linfuse::cuda
