// Grid-stride loops for the plain kernels.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/portable.h"
#include "cuda/common/runtime.h"

namespace linfuse::cuda {

inline constexpr int kPlainThreads = 256;

inline LaunchShape plain_shape(std::int64_t threads) {
  constexpr std::int64_t kMaxBlocks = 1 << 20;
  const std::int64_t blocks =
      std::clamp<std::int64_t>(ceil_div(threads, kPlainThreads), 1, kMaxBlocks);
  return {dim3(static_cast<unsigned>(blocks)), kPlainThreads};
}

/// Calls `visit(row, column)` for a whole matrix, in teams of `kTeam` neighbouring threads.
template <int kTeam = 1, class Visit>
__device__ __forceinline__ void for_each_element(std::int64_t rows, std::int64_t columns,
                                                 const Visit& visit) {
  const std::int64_t teams = std::int64_t{gridDim.x} * kPlainThreads / kTeam;
  for (std::int64_t index = (std::int64_t{blockIdx.x} * kPlainThreads + threadIdx.x) / kTeam;
       index < rows * columns; index += teams) {
    visit(index / columns, index % columns);
  }
}

}  // namespace linfuse::cuda
