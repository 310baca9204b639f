// Which variant of formats/formats.def reads a weight, and the sizes that follow from its format.
#pragma once

#include <bit>
#include <optional>

#include "core/problem.h"
#include "cuda/formats/group_tables.h"
#include "formats/code_layout.h"

namespace linfuse::cuda {

/// The kernels are compiled for each.
enum class Variant : std::uint8_t {
#define LINFUSE_CUDA_VARIANT(Name, ...) k##Name,
#include "formats/formats.def"
};

inline std::optional<Variant> variant_of(const Problem& problem) {
  const WeightData& w = problem.weight;
  const DType x = problem.x.dtype;
#define LINFUSE_CUDA_VARIANT(Name, header, FormatName, condition) \
  if (w.format == Format::k##FormatName && (condition)) return Variant::k##Name;
#include "formats/formats.def"
  return std::nullopt;
}

/// Why the tensor-core mainloops cannot read the problem's weight, or null.
inline const char* untuned_format(const Problem& problem) {
  constexpr std::int64_t kMaxPlaces = 1 << 29;
  const WeightData& weight = problem.weight;
  if (weight.format == Format::kInt8 && weight.quantizes_inputs && problem.k >= kInt32Products) {
    return "needs K below 2^17 to sum int8 in int32";
  }
  if (!variant_of(problem)) return "is not compiled for this format and group_size";
  if (!weight.grouped()) return nullptr;
  if ((problem.scaled_weights_overflow() && !weight.quantizes_inputs) ||
      (weight.format == Format::kMxfp4 && weight.exceeds_float16)) {
    return "needs weights that float16 holds";
  }
  if (!std::has_single_bit(static_cast<unsigned>(weight.group_size))) {
    return "needs a group_size that is a power of two";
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
  return weight.quantizes_inputs ? 1 : 16 / info_of(weight.format).bits;
}

inline bool has_fp8_inputs(const WeightData& weight) {
  return weight.quantizes_inputs && weight.format == Format::kFp8;
}

/// Whether x has scales in groups too.
inline bool has_input_groups(const WeightData& weight) {
  return weight.quantizes_inputs && weight.grouped();
}

/// Of a row of W.
inline int weight_row_bytes(const Problem& problem) {
  const WeightData& weight = problem.weight;
  if (weight.format == Format::kDense) return static_cast<int>(2 * problem.k);
  return static_cast<int>(
      weight.borrowed ? problem.k
                      : code_row_bytes(weight.format, weight.grouped(), weight.depth(problem.k)));
}

/// A part of W as TMA reads it, in bytes.
inline Rows rows_of_part(const Problem& problem, int part) {
  const WeightData::Part& data = problem.weight.parts[part];
  return {const_cast<std::byte*>(data.data), data.stride_bytes, DType::kInt8};
}

/// Of a token, as the base product reads it.
inline int input_row_bytes(const Problem& problem) {
  const WeightData& weight = problem.weight;
  return static_cast<int>(weight.quantizes_inputs ? round_up(problem.k, kRunBytes)
                                                  : 2 * weight.depth(problem.k));
}

}  // namespace linfuse::cuda
