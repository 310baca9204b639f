#pragma once

#include <algorithm>

#include "core/problem.h"
#include "cuda/common/warp.cuh"
#include "formats/codes.h"

namespace linfuse::cuda {

/// What W8A8 divides a token's inputs from `first` to `end` by. A whole warp calls this.
__device__ __forceinline__ float input_scale(const Problem& problem, std::int64_t token,
                                             std::int64_t first, std::int64_t end) {
  if (problem.weight.input_scale > 0) return problem.weight.input_scale;
  float largest = 0.0F;
  for (std::int64_t k = first + lane_index(); k < end; k += 32) {
    largest = fmaxf(largest, fabsf(problem.x.load(token, k)));
  }
  return symmetric_scale(problem.weight.format, warp_max(largest));
}

/// Calls `visit(input, code, scale)` for a warp's share of a token.
template <class Visit>
__device__ __forceinline__ void for_each_code(const Problem& problem, std::int64_t token,
                                              const Visit& visit) {
  const std::int64_t span = problem.weight.input_span(problem.k);
  for (std::int64_t first = 0; first < problem.k; first += span) {
    const std::int64_t end = std::min(first + span, problem.k);
    const float scale = input_scale(problem, token, first, end);
    for (std::int64_t k = first + lane_index(); k < end; k += 32) {
      visit(k, nearest_code(problem.weight.format, problem.x.load(token, k) / scale), scale);
    }
  }
}

}  // namespace linfuse::cuda
