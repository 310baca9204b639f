// The list of weight formats. cuda.cmake compiles the kernels of each by its name here.
#pragma once

#include "core/code_layout.h"
#include "cuda/formats/dense.cuh"
#include "cuda/formats/fp8.cuh"
#include "cuda/formats/grouped.cuh"
#include "cuda/formats/int4.cuh"
#include "cuda/formats/int8.cuh"
#include "cuda/formats/symmetric_int4.cuh"
#include "cuda/formats/w8a8.cuh"

namespace linfuse::cuda {

// clang-format off
template <class T> using Int8 = ByRow<Int8Codes<T>>;
template <class T> using Int4 = ByRow<Int4Codes<T>>;
template <class T> using Fp8 = ByRow<Fp8Codes<T>>;
template <class T> using Int8Groups = Grouped<Int8Codes<T>, float, kBlockInputs>;
template <class T> using Int4Groups = Grouped<Int4Codes<T>, float, kBlockInputs>;
template <class T> using Int4ShortGroups = Grouped<Int4Codes<T>, T, kBlockInputs>;
template <class T> using Int4LongGroups = Grouped<Int4Codes<T>, T, kLongGroup>;
template <class T> using Fp8Groups = Grouped<Fp8Codes<T>, float, kLongGroup>;
template <class T> using Int8Inputs = EightBit<T, std::int8_t>;
template <class T> using Fp8Inputs = EightBit<T, E4M3>;
// clang-format on

template <class T, class Visit>
void with_format_for(const Problem& problem, const Visit& visit) {
  const auto as = [&]<class F>(F /*tag*/) { visit.template operator()<F>(); };
  const WeightData& weight = problem.weight;
  switch (weight.format) {
    case Format::kDense: return as(Dense<T>{});
    case Format::kInt8:
      if (weight.quantizes_inputs) return as(Int8Inputs<T>{});
      return weight.grouped() ? as(Int8Groups<T>{}) : as(Int8<T>{});
    case Format::kFp8:
      if (weight.quantizes_inputs) return as(Fp8Inputs<T>{});
      return weight.grouped() ? as(Fp8Groups<T>{}) : as(Fp8<T>{});
    case Format::kInt4:
      if (!weight.grouped()) return as(Int4<T>{});
      if (weight.scales.dtype != problem.x.dtype) return as(Int4Groups<T>{});
      if (weight.group_size < kLongGroup) return as(Int4ShortGroups<T>{});
      return weight.zeros.data != nullptr ? as(Int4LongGroups<T>{}) : as(SymmetricInt4<T>{});
  }
}

/// Calls `visit.template operator()<F>()` with the format of the problem's weight and x.
template <class Visit>
void with_format(const Problem& problem, const Visit& visit) {
  if (problem.x.dtype == DType::kFloat16) {
    with_format_for<Half>(problem, visit);
  } else {
    with_format_for<BFloat16>(problem, visit);
  }
}

}  // namespace linfuse::cuda
