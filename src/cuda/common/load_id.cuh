#pragma once

#include "core/rows.h"

namespace linfuse::cuda {

/// From L2, as a kernel may not have waited yet, and so may still find old lines in L1.
__device__ __forceinline__ std::int64_t load_id(const Rows& ids, std::int64_t token,
                                                int column = 0) {
  const std::int64_t index = token * ids.stride + column;
  if (ids.dtype == DType::kInt32) return __ldcg(static_cast<const std::int32_t*>(ids.data) + index);
  return __ldcg(static_cast<const std::int64_t*>(ids.data) + index);
}

}  // namespace linfuse::cuda
