// The loader warpgroup. Its first warp streams W and x, its second meanwhile lists the tile's
// adapters, and then all four copy those.
#pragma once

#include "cuda/formats/format.cuh"
#include "cuda/prefill/adapter_stages.cuh"
#include "cuda/ptx/overlap.cuh"
#include "cuda/ptx/tensor_copy.cuh"

namespace linfuse::cuda::prefill {

/// A box of weights, in the part of W that holds it.
struct WeightBox {
  const CUtensorMap* map;
  int row;

  __device__ __forceinline__ WeightBox(const GemmParams& params, int first_row)
      : map(params.weights), row(first_row) {
    const WeightData& weight = params.problem.weight;
    // A box past the end reads the first rows, which is quicker than zeros.
    if (first_row >= static_cast<int>(params.problem.n)) row = first_row = 0;
#pragma unroll 1
    for (int part = 0; part + 1 < weight.part_count; ++part) {
      if (first_row < weight.parts[part].end_row) break;
      ++map;
      row = first_row - static_cast<int>(weight.parts[part].end_row);
    }
  }
};

/// If `waits`, x may not be read before the predecessor has ended.
template <WeightFormat F>
__device__ __forceinline__ void load_base(const GemmParams& params, const Tile& tile,
                                          Stages& stages, bool waits) {
  const Geometry& geometry = params.geometry;
  const WeightBox boxes[2] = {{params, tile.first_row(0)}, {params, tile.first_row(1)}};
  const bool is_last =
      tile.first_token + geometry.tokens >= static_cast<int>(params.problem.tokens);
  const CUtensorMap& x = is_last ? params.last_x : params.x;
  const int box_tokens = is_last ? params.last_box_tokens : geometry.box_tokens();
  const int panels = panels_for(F::kSteps, geometry.tokens);
  const int row_bytes = panels * kPanelBytes / F::kSteps;
  const int bytes =
      kept(geometry.weight_bytes() + panels * box_tokens * geometry.sharers() * kPanelBytes);
  const auto load_weights = [&](const Stages& at, int stage) {
    arrive_expecting(at.full(), bytes);
#pragma unroll
    for (int box = 0; box < 2; ++box) {
      load_box(at.address() + box * (geometry.weight_bytes() / 2), *boxes[box].map, boxes[box].row,
               stage * row_bytes, at.full());
    }
  };

  int weights_loaded = tile.first_stage;
  if (waits) {
    // Any more would hold up x in the blocks that start last.
    const int early =
        params.problem.weight.owned() ? min(tile.first_stage + kMinStages, tile.end_stage) : 0;
#pragma unroll 1
    for (Stages ahead = stages; weights_loaded < early; ++weights_loaded, ahead.advance()) {
      if (elect_one()) load_weights(ahead, weights_loaded);
    }
    wait_for_predecessor();
  }

  const int my_tokens = geometry.shared_inputs ? rank_in_cluster() * box_tokens : 0;
#pragma unroll 1
  for (int stage = tile.first_stage; stage < tile.end_stage; ++stage, stages.advance()) {
    const SharedAddress inputs =
        stages.wait_until_empty() + geometry.weight_bytes() + my_tokens * kPanelBytes;
    if (elect_one()) {
      if (stage >= weights_loaded) load_weights(stages, stage);
      const int token = tile.first_token + my_tokens;
      const int byte = stage * panels * kPanelBytes;
      if (geometry.shared_inputs) {
        load_box_for_pair(inputs, x, token, byte, stages.full());
      } else {
        load_box(inputs, x, token, byte, stages.full());
      }
      if (panels == 2) {
        load_box(inputs + geometry.tokens * kPanelBytes, x, token, byte + kPanelBytes,
                 stages.full());
      }
      arrive_for(stages.full(), kCopyingLanes, params.problem.has_adapters());
    }
  }
}

/// With adapters the predecessor is the shrink, which has done the waiting for the caller's
/// tensors.
template <WeightFormat F>
__device__ __forceinline__ void load_all(const GemmParams& params, Header& header, int warp) {
  const bool adapted = params.problem.has_adapters();
  if (warp != 0 && !adapted) return;
  Stages stages(params, header);
  bool waits = !adapted;
  for (int index = cluster_index(); index < params.tiles(); index += cluster_count()) {
    const Tile tile(params, index);
    if (warp == 0) {
      load_base<F>(params, tile, stages, waits);
      waits = false;
    } else {
      stages.skip(tile.end_stage - tile.first_stage);
    }
    if (!adapted) continue;
    if (warp == 1) list_ids(params, tile, header);
    sync_loaders();  // all wait for the list, and for the first warp to reach this stage
    wait_for_predecessor();
    constexpr int kRowBytes = kPanelBytes / F::kSteps;
    if (panels_for(F::kSteps, params.geometry.tokens) == 1) {
      AdapterLoader<kRowBytes>(params, tile, header, stages, warp).load();
    } else if constexpr (panels_for(F::kSteps, kMinTokens) == 2) {
      AdapterLoader<2 * kRowBytes>(params, tile, header, stages, warp).load();
    }
    sync_loaders();  // the next list, and the next stages, wait for every warp's copies
  }

  // The other block's math warps arrive on this one's barriers, which must outlive that.
  if (warp != 0 || !params.geometry.shared_inputs) return;
  for (int stage = 0; stage < params.stages; ++stage, stages.advance()) stages.wait_until_empty();
}

}  // namespace linfuse::cuda::prefill
