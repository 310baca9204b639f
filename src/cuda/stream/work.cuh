// The work of one block: its tiles of W, then its items of the shrink. Every warp walks this list.
#pragma once

#include "cuda/common/warp.cuh"
#include "cuda/ptx/shared.cuh"
#include "cuda/stream/params.h"
#include "cuda/stream/tile_rows.cuh"

namespace linfuse::cuda::stream {

/// Boxes along K.
struct StageRange {
  int begin;
  int end;
};

struct BaseTile {
  TileRows rows;
  int split;
  StageRange stages;
};

struct ShrinkItem {
  const small_batch::Segment& segment;
  int unit;  ///< of the segment
  int slice;
  int first_rank;
  int chunk;
  StageRange stages;
};

__device__ __forceinline__ std::int64_t window_start() {
  return std::int64_t{blockIdx.x} * small_batch::kWindowTokens;
}

template <Geometry kGeometry, class Visit>
__device__ __forceinline__ void for_each_tile(const StreamParams& params, const Visit& visit) {
  const int k_stages = ceil_div(params.row_bytes, kGeometry.row_bytes());
  for (unsigned index = blockIdx.y; index < params.tiles.count * params.k_splits;
       index += gridDim.y) {
    const int tile = index / params.k_splits;
    const int split = index - tile * params.k_splits;
    const int begin = split * params.split_stages;
    visit(BaseTile{TileRows(params.problem, params.tiles, tile),
                   split,
                   {begin, min(begin + params.split_stages, k_stages)}});
  }
}

/// Items are dealt from the last block down, as those blocks have the fewest tiles.
template <class Visit>
__device__ __forceinline__ void for_each_item(const StreamParams& params, const Header& header,
                                              const Visit& visit) {
  Barrier(header.routed).wait(0);
  const small_batch::Routing& routing = header.routing;
  const unsigned chunks = header.chunks.count;
  const int chunk_stages = header.chunks.stages;
  const int lane = lane_index();
  const int first_unit =
      lane < routing.segment_count ? routing.segments[lane].first_unit : INT32_MAX;
  for (unsigned index = gridDim.y - 1 - blockIdx.y; index < routing.units * chunks;
       index += gridDim.y) {
    const int unit = index / chunks;
    const int chunk = index - unit * chunks;
    const small_batch::Segment& segment =
        routing.segments[__popc(__ballot_sync(kAllLanes, first_unit <= unit)) - 1];
    const int own = unit - segment.first_unit;
    int slice = params.problem.adapters.slices - 1;
    while (segment.slice_units[slice] > own) --slice;
    const int first_rank = (own - segment.slice_units[slice]) * lora::kUnitRanks;
    const int begin = chunk * chunk_stages;
    visit(ShrinkItem{segment,
                     own,
                     slice,
                     first_rank,
                     chunk,
                     {begin, min(begin + chunk_stages, params.shrunk.k_stages)}});
  }
}

}  // namespace linfuse::cuda::stream
