#pragma once

#include "cuda/common/load_id.cuh"
#include "cuda/common/warp.cuh"
#include "cuda/lora/small_batch/routing.h"

namespace linfuse::cuda::lora::small_batch {

/// The number of K chunks that lets the busiest block finish first; each lane rates one.
__device__ __forceinline__ Chunks choose_chunks(int units, const Shrunk& shrunk) {
  const unsigned chunks = lane_index() + 1;
  const unsigned stages = ceil_div<unsigned>(shrunk.k_stages, chunks);
  const unsigned rounds = ceil_div<unsigned>(units * chunks, shrunk.blocks);
  // An item's reduction costs about half a stage. No chunk may be empty.
  const unsigned cost = min(rounds * (2 * stages + 1), 1U << 24);
  const bool usable = chunks <= shrunk.max_chunks && (chunks - 1) * stages < shrunk.k_stages;
  const int best = __reduce_min_sync(kAllLanes, usable ? cost * 32 + lane_index() : ~0U) % 32;
  return {best + 1, static_cast<int>(__shfl_sync(kAllLanes, stages, best))};
}

/// Copies an adapter's entries, and returns its shrink units or kEmptySlot.
__device__ __forceinline__ int fetch_entries(Segment& segment, const AdapterData& adapters,
                                             int slot) {
  const SliceEntry* entries = slot_entries(adapters, slot);
  int units = 0;
  int largest_rank = kEmptySlot;
  bool adjusted = false;
#pragma unroll 1
  for (int slice = 0; slice < adapters.slices; ++slice) {
    const SliceEntry entry = entries[slice];
    segment.slices[slice] = entry;
    segment.slice_units[slice] = units;
    units += ceil_div<unsigned>(entry.rank, kUnitRanks);
    largest_rank = max(largest_rank, int{entry.rank});
    adjusted |= entry.adjusted;
  }
  segment.adjusted = adjusted;
  segment.largest_rank = max(largest_rank, 0);
  return largest_rank == kEmptySlot ? kEmptySlot : units;
}

/// One warp groups the tokens of the window that starts at `first_token`.
__device__ __forceinline__ void route(Routing& routing, const Problem& problem,
                                      const AdapterData& adapters, std::int64_t first_token) {
  constexpr int kNoAdapter = -1;
  constexpr int kNoToken = -2;
  const int lane = lane_index();
  const bool present = first_token + lane < problem.tokens;
  int slot = present ? kNoAdapter : kNoToken;
  if (present && problem.has_adapters()) {
    const std::int64_t id = load_id(adapters.ids, first_token + lane);
    slot = id < 0 ? kNoAdapter : static_cast<int>(id < adapters.slots ? id : adapters.slots);
  }

  const unsigned peers = __match_any_sync(kAllLanes, slot);
  const int position = __popc(peers & lanes_below(lane));
  const bool leads = present && position % kSegmentTokens == 0;
  const unsigned leaders = __ballot_sync(kAllLanes, leads);
  const int leader = 31 - __clz(leaders & peers & (lanes_below(lane) | 1U << lane));
  Segment& segment = routing.segments[present ? __popc(leaders & lanes_below(leader)) : 0];
  if (present) segment.tokens[position % kSegmentTokens] = lane;

  int units = 0;
  bool base = true;
  if (leads) {
    segment.largest_rank = 0;
    if (slot != kNoAdapter) {
      units = slot < adapters.slots ? fetch_entries(segment, adapters, slot) : kEmptySlot;
    }
    segment.kind = units > 0    ? SegmentKind::kAdapter
                   : units == 0 ? SegmentKind::kBase
                                : SegmentKind::kBadId;
    base = units == 0;
    segment.count = min(__popc(peers) - position, kSegmentTokens);
    segment.units = units = max(units, 0);
  }
  const int units_through = inclusive_sum(units);
  if (leads) segment.first_unit = units_through - units;
  const int total = __shfl_sync(kAllLanes, units_through, 31);
  const bool all_base = __all_sync(kAllLanes, base);
  if (lane == 0) {
    routing.all_base = all_base;
    routing.segment_count = __popc(leaders);
    routing.units = total;
  }
}

}  // namespace linfuse::cuda::lora::small_batch
