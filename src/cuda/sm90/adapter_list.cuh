// The planes of B that a tile needs. One warp lists them while the base product runs.
#pragma once

#include "cuda/common/warp.cuh"
#include "cuda/lora/segmented/ids.cuh"
#include "cuda/sm90/stages.cuh"
#include "cuda/sm90/tile.cuh"

namespace linfuse::cuda::sm90 {

/// Gives each token its leader, and returns the number of leaders that have an adapter.
__device__ __forceinline__ int list_leaders(const GemmParams& params, const Tile& tile,
                                            AdapterList& list) {
  const int lane = fresh_lane();
  const int tokens = params.geometry.tokens;
#pragma unroll 4
  for (int token = lane; token < round_up(tokens, 32); token += 32) {
    list.ids.of_token[token] = token < tile.tokens
                                   ? segmented::id_of(params.problem, tile.first_token + token)
                                   : segmented::kNoAdapter;
  }
  int count = 0;
#pragma unroll 1
  for (int first = 0; first < tokens; first += 32) {
    const int id = list.ids.of_token[first + lane];
    int known = -1;
#pragma unroll 4
    for (int i = 0; i < count; ++i) known = list.ids.of_leader[i] == id ? i : known;
    const int first_alike = first + __ffs(__match_any_sync(kAllLanes, id)) - 1;
    const int leader = known >= 0 ? list.leaders[known] : first_alike;
    list.leader_of[lane][first / 32] = leader;
    const bool leads = leader == first + lane && id != segmented::kNoAdapter;
    const unsigned added = __ballot_sync(kAllLanes, leads);
    __syncwarp();  // all have searched the list
    if (leads) {
      const int place = count + __popc(added & lanes_below(lane));
      list.leaders[place] = leader;
      list.ids.of_leader[place] = id;
    }
    count += __popc(added);
    __syncwarp();
  }
  return count;
}

/// What a tile has in common with a slice. Without factors it has no rows.
__device__ __forceinline__ Plane plane_of(const Tile& tile, const segmented::SliceRows& rows,
                                          bool has_b) {
  Plane plane{};
#pragma unroll
  for (int box = 0; box < 2; ++box) {
    const auto in_box = [&](int row) {
      return min(max(row - tile.first_row(box), 0), tile.box_rows());
    };
    plane.first_rows[box] = in_box(rows.begin);
    plane.row_counts[box] = has_b ? in_box(rows.end) - in_box(rows.begin) : 0;
  }
  return plane;
}

/// Counts all the planes, and lists as many as fit from number `first` on. Blocks that share x also
/// share their ring's pace, so they visit the same slices.
__device__ __forceinline__ void list_planes(const GemmParams& params, const Tile& tile,
                                            AdapterList& list, int leaders, int first) {
  const AdapterData& adapters = params.problem.adapters;
  // Planes of zeros stay wherever the list is padded.
#pragma unroll 1
  for (int place = fresh_lane(); place < kListedPlanes; place += 32) {
    list.planes[place] = {.leader = kWideTokens};
  }
  __syncwarp();
  int total = 0;
  bool adjusted = false;
#pragma unroll 1
  for (int known = lane_index(); known < round_up(leaders, 32); known += 32) {
    const int leader = known < leaders ? list.leaders[known] : 0;
    const int id = segmented::id_of(params.problem, tile.first_token + leader);
#pragma unroll 1
    for (int slice = 0; slice < adapters.slices; ++slice) {
      const SliceEntry entry =
          known < leaders ? segmented::entry_of(adapters, id, slice) : SliceEntry{.rank = 0};
      const segmented::SliceRows rows(adapters, slice);
      if (!tile.strip_meets(rows.begin, rows.end)) continue;
      adjusted |= entry.adjusted;
      const int count = ceil_div<int>(entry.rank, segmented::kPlaneRanks);
      // One product sums two planes. Which two must not depend on the adapters before.
      const int padding = count & static_cast<int>(params.problem.batch_invariant);
      const int end = total + inclusive_sum(count + padding);
      total = __shfl_sync(kAllLanes, end, 31);
      const int start = end - count;

      Plane plane = plane_of(tile, rows, entry.b != nullptr);
      plane.leader = leader;
#pragma unroll 1
      for (int number = max(start, first); number < min(end, first + kListedPlanes); ++number) {
        plane.b = rows.in_plane(entry.b, number - start, 0);
        plane.shrunk_plane = slice * params.shrunk.slice_planes + number - start;
        list.planes[number - first] = plane;
      }
    }
  }
  adjusted = __any_sync(kAllLanes, adjusted);
  const int at_once = min(kPlanesAtOnce, params.stage_planes);
  const int padded = (total + at_once - 1) & -at_once;
  if (lane_index() == 0) {
    list.plane_count = padded;
    list.adjusted = adjusted;
  }
}

}  // namespace linfuse::cuda::sm90
