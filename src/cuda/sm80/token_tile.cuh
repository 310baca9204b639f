// A block's pairs and their adapters. These may be read before the PDL wait, and so come from L2.
#pragma once

#include "adapters/pool_table.h"
#include "cuda/common/load_id.cuh"
#include "cuda/sm80/params.h"

namespace linfuse::cuda::sm80 {

__device__ __forceinline__ TokenTile tile_at(const Routing& routing, int index) {
  if (index >= routing.tile_count) return {};
  if (routing.tiles == nullptr) {
    const int first = index * routing.tile_tokens;
    return {0, first, min(routing.pairs - first, routing.tile_tokens)};
  }
  const int4 fields = __ldcg(reinterpret_cast<const int4*>(routing.tiles + index));
  return {fields.x, fields.y, fields.z};
}

__device__ __forceinline__ int pair_of(const Routing& routing, const TokenTile& tile, int token) {
  return routing.order != nullptr ? __ldcg(routing.order + tile.first + token) : tile.first + token;
}

struct PairAdapter {
  static constexpr std::uint8_t kBadId = 1;
  static constexpr std::uint8_t kAdjusted = 2;  ///< some slice has a gain or a bias

  int slot = -1;  ///< negative unless it is loaded
  std::uint8_t flags = 0;

  __device__ __forceinline__ static PairAdapter of(const Params& params, int pair, int expert) {
    const AdapterData& adapters = params.problem.adapters;
    if (!params.problem.has_adapters()) return {};
    const std::int64_t id = load_id(adapters.ids, pair / params.routing.choices);
    const int slot = adapters.slot(id, expert, params.routing.experts);
    if (slot < 0) return {};
    if (!is_loaded(adapters, slot)) return {-1, kBadId};
    bool adjusted = false;
#pragma unroll 1
    for (int slice = 0; slice < adapters.slices; ++slice) {
      adjusted |= slot_entries(adapters, slot)[slice].adjusted;
    }
    return {slot, adjusted ? kAdjusted : std::uint8_t{0}};
  }
};

/// The whole block calls this, with a thread for each of `count` tokens. It returns the number of
/// segments, which every block of a tile lists alike.
__device__ __forceinline__ int find_segments(Segments& segments, PairAdapter own, int count) {
  const int token = threadIdx.x;
  if (token < count) {
    segments.slots[token] = own.slot;
    segments.flags[token] = own.flags;
  }
  if (__syncthreads_or(own.slot >= 0) == 0) return 0;  // all wait for every token's slot
  int place = 0;
  int length = 0;
  if (token < count) {
    int earlier = 0;
    int same = 0;
#pragma unroll 4
    for (int other = 0; other < count; ++other) {
      const int slot = segments.slots[other];
      place += slot < own.slot;
      same += slot == own.slot;
      earlier += slot == own.slot && other < token;
    }
    place += earlier;
    if (own.slot >= 0 && earlier % 8 == 0) length = min(same - earlier, 8);
    segments.sorted[place] = token;
    segments.lengths[place] = length;
  }
  const int total = __syncthreads_count(length > 0);  // all wait for every segment's start
  if (length > 0) {
    int index = 0;
#pragma unroll 4
    for (int other = 0; other < place; ++other) index += segments.lengths[other] > 0;
    segments.list[index] = {static_cast<std::uint8_t>(place), static_cast<std::uint8_t>(length)};
  }
  __syncthreads();  // all wait for the list
  return total;
}

}  // namespace linfuse::cuda::sm80
