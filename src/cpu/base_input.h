// x as the base product multiplies it, where that is not x itself: in the order of the weight's
// codes, or quantised. The adapters always read x.
#pragma once

#include <cstdint>

#include "core/problem.h"
#include "cpu/tile.h"

namespace linfuse::cpu {

inline bool rewrites_input(const WeightData& weight) {
  return weight.places != nullptr || weight.quantizes_inputs;
}

inline bool has_integer_product(const WeightData& weight) {
  return weight.quantizes_inputs && weight.format == Format::kInt8;
}

/// Writes the weight's `depth` of values, and returns the scale that they lack. `values` has room
/// for whole vectors. No int8 code can hold a NaN, so it goes into the scale. The scales of groups
/// go into the values.
float write_base_input(const Problem& problem, std::int64_t token, float* values);

/// What W8A8 divides these inputs of a token by.
float input_scale(const Problem& problem, std::int64_t token, Range inputs);

}  // namespace linfuse::cpu
