// What few tiles need, an element at a time: the adapters' spilled values, gains and biases.
#pragma once

#include "adapters/adjustment.h"
#include "core/epilogue.h"
#include "cuda/lora/segmented/ids.cuh"
#include "cuda/lora/segmented/spilled.cuh"
#include "cuda/ptx/overlap.cuh"
#include "cuda/sm90/mainloop.cuh"

namespace linfuse::cuda::sm90 {

/// Waits for the shrink. Some lane gets other than 0 if a window of the tile's tokens has spilled.
__device__ __forceinline__ std::uint32_t spill_flags_of(const GemmParams& params,
                                                        const Tile& tile) {
  const int last = min(tile.first_token + params.geometry.tokens, params.shrunk.tokens) - 1;
  const int first_window = params.window_tokens.divide(tile.first_token);
  const int last_window = params.window_tokens.divide(last);
  wait_for_predecessor();
  // Several windows have over 128 tokens each, so a tile meets three at most.
  return segmented::load_spill_flags(params.shrunk, first_window) |
         segmented::load_spill_flags(params.shrunk, (first_window + last_window) / 2) |
         segmented::load_spill_flags(params.shrunk, last_window);
}

/// Each part of a split K gets the gain. The first has the layer's bias, which must not, and so
/// takes the adapter's too, and the spilled values.
template <class T, int kMaxTokens>
__device__ __forceinline__ void adjust(Sums<kMaxTokens>& sums, const GemmParams& params,
                                       const Tile& tile, int warp, bool spilled) {
  const Problem& problem = params.problem;
#pragma unroll 1
  for (int index = 0; index < params.geometry.tokens / 2; ++index) {
    const int token = tile.first_token + index / 4 * 8 + lane_index() % 4 * 2 + index % 2;
    const int id = segmented::id_of(problem, token);
    const int row = tile.row(place_of(params, warp, lane_index() / 4 + index % 4 / 2 * 8));
    const bool exists =
        id != segmented::kNoAdapter && id < problem.adapters.slots && row < problem.n;
    const Adjustment* adjustment = exists ? adjustment_of(problem, id, row) : nullptr;
    const bool first = adjustment != nullptr && tile.first_stage == 0;
    const float bias = first ? bias_of(problem, row) : 0.0F;
    const float gain = adjustment != nullptr && !isinf(bias) ? adjustment->gain : 1.0F;
    float offset = first && !isinf(bias) ? (1.0F - gain) * bias + adjustment->bias : 0.0F;
    if (lora::kMaySpill<T> && spilled && exists && tile.first_stage == 0) {
      offset +=
          gain * segmented::scalar_product<true>(problem.adapters, params.shrunk, id, token, row);
    }
#pragma unroll
    for (int i = 0; i < kMaxTokens / 2; ++i) {
      if (i == index) sums[i / 4][i % 4] = fmaf(sums[i / 4][i % 4], gain, offset);
    }
  }
}

}  // namespace linfuse::cuda::sm90
