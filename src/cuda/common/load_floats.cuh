#pragma once

#include "core/rows.h"

namespace linfuse::cuda {

/// Elements `index_of(i)` of a vector. With the branch on its type outside the loop, the loads are
/// in flight together; `Rows::load` would finish each before it starts the next.
template <int kCount, class IndexOf>
__device__ __forceinline__ void load_floats(float (&values)[kCount], const Rows& vector,
                                            const IndexOf& index_of) {
  if (vector.dtype == DType::kFloat32) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = static_cast<float*>(vector.data)[index_of(i)];
    return;
  }
  std::uint16_t bits[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) bits[i] = static_cast<std::uint16_t*>(vector.data)[index_of(i)];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    values[i] =
        vector.dtype == DType::kBFloat16 ? bfloat16_to_float(bits[i]) : float16_to_float(bits[i]);
  }
}

}  // namespace linfuse::cuda
