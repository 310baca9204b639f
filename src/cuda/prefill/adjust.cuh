// The adapters' gains and biases, applied to a thread's sums.
#pragma once

#include "core/epilogue.h"
#include "cuda/prefill/ids.cuh"
#include "cuda/prefill/mainloop.cuh"
#include "lora/adjustment.h"

namespace linfuse::cuda::prefill {

/// Each part of a split K gets the gain. The first has the layer's bias, which must not, and so
/// takes the adapter's too.
template <int kMaxTokens>
__device__ __forceinline__ void adjust(Sums<kMaxTokens>& sums, const GemmParams& params,
                                       const Tile& tile, int warp) {
  const Problem& problem = params.problem;
#pragma unroll 1
  for (int index = 0; index < params.geometry.tokens / 2; ++index) {
    const int id =
        id_of(problem, tile.first_token + index / 4 * 8 + lane_index() % 4 * 2 + index % 2);
    const int row = tile.row(place_of(params, warp, lane_index() / 4 + index % 4 / 2 * 8));
    const bool exists = id != kNoAdapter && id < problem.adapters.slots && row < problem.n;
    const Adjustment* adjustment = exists ? adjustment_of(problem, id, row) : nullptr;
    const bool first = adjustment != nullptr && tile.first_stage == 0;
    const float bias = first ? bias_of(problem, row) : 0.0F;
    const float gain = adjustment != nullptr && !isinf(bias) ? adjustment->gain : 1.0F;
    const float offset = first && !isinf(bias) ? (1.0F - gain) * bias + adjustment->bias : 0.0F;
#pragma unroll
    for (int i = 0; i < kMaxTokens / 2; ++i) {
      if (i == index) sums[i / 4][i % 4] = fmaf(sums[i / 4][i % 4], gain, offset);
    }
  }
}

}  // namespace linfuse::cuda::prefill
