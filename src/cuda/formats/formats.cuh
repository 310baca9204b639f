// The list of weight formats.
#pragma once

#include "cuda/formats/dense.cuh"
#include "cuda/formats/int8.cuh"

namespace linfuse::cuda {

/// Calls `visit.template operator()<F>()` with the format of `weight` for activations of type T.
template <class T, class Visit>
void with_format(const WeightData& weight, const Visit& visit) {
  if (weight.format == Format::kDense) {
    visit.template operator()<Dense<T>>();
  } else {
    visit.template operator()<Int8<T>>();
  }
}

}  // namespace linfuse::cuda
