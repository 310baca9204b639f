#pragma once

#include "core/problem.h"
#include "cuda/common/warp.cuh"
#include "formats/codes.h"

namespace linfuse::cuda {

/// What W8A8 divides a token's inputs by. A whole warp calls this.
__device__ __forceinline__ float input_scale(const Problem& problem, std::int64_t token) {
  if (problem.weight.input_scale > 0) return problem.weight.input_scale;
  float largest = 0.0F;
  for (std::int64_t k = lane_index(); k < problem.k; k += 32) {
    largest = fmaxf(largest, fabsf(problem.x.load(token, k)));
  }
  return symmetric_scale(problem.weight.format, warp_max(largest));
}

}  // namespace linfuse::cuda
