// The loader warpgroup. One warp streams W and one x, a third meanwhile lists the tile's adapters,
// and then all four copy those.
#pragma once

#include "cuda/ptx/opaque.cuh"
#include "cuda/sm90/adapter_stages.cuh"
#include "cuda/sm90/start.cuh"

namespace linfuse::cuda::sm90 {

/// A box of weights, in the part of W that holds it.
struct WeightBox {
  const CUtensorMap* map;
  int row;

  __device__ __forceinline__ WeightBox(const GemmParams& params, const Tile& tile, int box)
      : map(params.weights) {
    const WeightData& weight = params.problem.weight;
    // A box past the end reads the first rows, which is quicker than zeros.
    const bool exists = tile.first_row(box) < static_cast<int>(params.problem.n);
    const int first_row = row = tile.weight_row(exists ? tile.first_row(box) : 0);
#pragma unroll 1
    for (int part = 0; part + 1 < weight.part_count; ++part) {
      if (first_row < weight.parts[part].end_row) break;
      ++map;
      row = first_row - static_cast<int>(weight.parts[part].end_row);
    }
  }
};

/// The tile's boxes of x. Blocks that share them load half of each.
struct InputBox {
  const CUtensorMap* map;
  int tokens;

  __device__ __forceinline__ InputBox(const GemmParams& params, const Tile& tile) {
    const bool is_last =
        tile.first_token + params.geometry.tokens >= static_cast<int>(params.problem.tokens);
    map = is_last ? &params.last_x : &params.x;
    tokens = is_last ? params.last_box_tokens : params.geometry.box_tokens();
  }
};

/// It also tells each stage's barrier how many bytes of x to expect. `start()` waits for the block.
template <bool kInputGroups, class Start>
__device__ __forceinline__ void load_weights(const GemmParams& params, const Tile& tile,
                                             Stages& stages, const Start& start) {
  const Geometry& geometry = params.geometry;
  const WeightBox boxes[2] = {{params, tile, 0}, {params, tile, 1}};
  const int input_rows = geometry.panels * InputBox(params, tile).tokens * geometry.sharers();
  const int bytes = in_uniform_register(params.weight_bytes + input_rows * kPanelBytes +
                                        (kInputGroups ? 4 * geometry.tokens : 0));
  const std::uint64_t policy = cache_policy(params.streams_weights);
  start();
#pragma unroll 1
  for (int stage = tile.first_stage; stage < tile.end_stage; ++stage, stages.advance()) {
    const SharedAddress weights = stages.wait_until_empty();
    if (!elect_one()) continue;
    arrive_expecting(stages.full(), bytes);
#pragma unroll
    for (int box = 0; box < 2; ++box) {
      load_box(weights + box * (params.weight_bytes >> 1), *boxes[box].map, boxes[box].row,
               stage * geometry.weight_row_bytes, stages.full(), policy);
    }
  }
}

template <bool kInputGroups, class Start>
__device__ __forceinline__ void load_inputs(const GemmParams& params, const Tile& tile,
                                            Stages& stages, const Start& start) {
  const Geometry& geometry = params.geometry;
  const InputBox box(params, tile);
  const int skipped = geometry.multicast ? rank_in_cluster() * box.tokens : 0;
  const int token = opaque(tile.first_token + skipped);
  start();
#pragma unroll 1
  for (int stage = tile.first_stage; stage < tile.end_stage; ++stage, stages.advance()) {
    const SharedAddress inputs =
        stages.wait_until_empty() + params.weight_bytes + skipped * kPanelBytes;
    if (!elect_one()) continue;
    const int byte = stage * geometry.panels * kPanelBytes;
    if (geometry.multicast) {
      load_box_for_pair(inputs, *box.map, token, byte, stages.full());
    } else {
      load_box(inputs, *box.map, token, byte, stages.full());
    }
    if constexpr (kInputGroups) {
      const Rows& scales = params.problem.base.scales;
      load_run(stages.input_scales(params),
               static_cast<const float*>(scales.data) + stage * scales.stride + (token - skipped),
               4 * geometry.tokens, stages.full());
    } else if (geometry.panels == 2) {
      load_box(inputs + geometry.tokens * kPanelBytes, *box.map, token, byte + kPanelBytes,
               stages.full());
    }
    // In the place of the threads that copy adapters.
    arrive_for(stages.full(), kWarpgroupThreads, params.problem.has_adapters());
  }
}

template <Scheduler S, int kMaxTokens, bool kInputGroups>
__device__ __forceinline__ void load_all(const GemmParams& params, Header& header, int warp) {
  const bool adapted = params.problem.has_adapters();
  Stages stages(params, header);
  S place(params);
  const auto start = [&] {
    if (!place.is_first()) return;
    wait_for_set_up(params.geometry);
    if (warp == kWeightWarp && params.problem.weight.owned()) return;
    wait_for_inputs(params, header, warp == kInputWarp);
  };
  if (warp > kInputWarp && !adapted) return wait_for_set_up(params.geometry);

  do {
    const Tile tile(params, place.work());
    if (warp == kWeightWarp) {
      load_weights<kInputGroups>(params, tile, stages, start);
    } else if (warp == kInputWarp) {
      load_inputs<kInputGroups>(params, tile, stages, start);
    } else {
      start();
      stages.skip(tile.end_stage - tile.first_stage);
    }
    if (adapted) AdapterLoader<kMaxTokens>(params, tile, header.adapters, stages, warp).load();
  } while ((place = place.next()).has_work());

  if (warp != kWeightWarp) return;
  wait_for_predecessor();  // even if no token has an adapter, or the call could end before its
                           // shrink
  lower(params.go);
  // The other block's math warps arrive on this one's barriers, which must outlive that.
  if (!params.geometry.multicast) return;
  for (int stage = 0; stage < params.stages; ++stage, stages.advance()) stages.wait_until_empty();
}

}  // namespace linfuse::cuda::sm90
