// Which weights the tensor-core mainloops of formats.cuh can read.
#pragma once

#include "core/problem.h"

namespace linfuse::cuda {

/// Why they cannot read `weight`, or null.
inline const char* untuned_format(const WeightData& weight) {
  if (weight.quantizes_inputs) return "does not quantise activations";
  if (weight.format == Format::kDense || weight.is_int8_by_row()) return nullptr;
  return "needs dense weights, or int8 with one scale a row";
}

}  // namespace linfuse::cuda
