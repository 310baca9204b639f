// A block's pairs and their adapters. These may be read before the PDL wait, and so come from L2.
#pragma once

#include <bit>

#include "adapters/pool_table.h"
#include "cuda/common/load_id.cuh"
#include "cuda/sm80/params.h"

namespace linfuse::cuda::sm80 {

using experts::Member;
using experts::TokenTile;

/// One of `moe`'s, alone.
__device__ __forceinline__ TokenTile tile_of_pair(const Pairs& pairs, int pair) {
  const std::int64_t expert = load_id(pairs.expert_ids, pair / pairs.choices, pair % pairs.choices);
  return {static_cast<int>(expert), pair, expert >= 0 && expert < pairs.experts ? 1 : 0};
}

__device__ __forceinline__ TokenTile tile_at(const Pairs& pairs, int index) {
  if (index >= pairs.tile_count) return {};
  if (pairs.tiles != nullptr) {
    const int4 fields = __ldcg(reinterpret_cast<const int4*>(pairs.tiles + index));
    return {fields.x, fields.y, fields.z};
  }
  if (pairs.expert_ids.data == nullptr) {
    const int first = index * pairs.tile_tokens;
    return {0, first, min(pairs.count - first, pairs.tile_tokens)};
  }
  return tile_of_pair(pairs, index);
}

/// A tile, and this thread's token of it. Neither load waits for the other.
struct OwnToken {
  TokenTile tile;
  Member member;

  __device__ __forceinline__ OwnToken(const Pairs& pairs, int index) {
    if (pairs.members != nullptr && index < pairs.tile_count && threadIdx.x < pairs.tile_tokens) {
      const int2 fields = __ldcg(
          reinterpret_cast<const int2*>(pairs.members + index * pairs.tile_tokens + threadIdx.x));
      member = {fields.x, fields.y};
    }
    tile = tile_at(pairs, index);
    if (pairs.members == nullptr && threadIdx.x < tile.count)
      member.pair = tile.first + threadIdx.x;
  }

  [[nodiscard]] __device__ __forceinline__ int slot(const Params& params) const {
    if (params.pairs.members != nullptr || member.pair < 0) return member.slot;
    return experts::slot_of(
        load_id(params.problem.adapters.ids, member.pair / params.pairs.choices), tile.expert,
        params.pairs.experts);
  }
};

__device__ __forceinline__ SliceEntry load_entry(const AdapterData& adapters, int slot, int slice) {
  const auto* words = reinterpret_cast<const std::uint64_t*>(slot_entries(adapters, slot) + slice);
  return std::bit_cast<SliceEntry>(std::array{__ldcg(words), __ldcg(words + 1), __ldcg(words + 2)});
}

struct PairAdapter {
  static constexpr std::uint8_t kBadId = 1;
  static constexpr std::uint8_t kAdjusted = 2;  ///< some slice has a gain or a bias

  int slot = -1;  ///< negative unless it is loaded
  std::uint8_t flags = 0;

  __device__ __forceinline__ static PairAdapter of(const Params& params, int slot) {
    const AdapterData& adapters = params.problem.adapters;
    if (slot < 0) return {};
    if (slot >= adapters.slots) return {-1, kBadId};
    // Experts have no adjustments.
    const int slices = params.pairs.experts > 1 ? 1 : adapters.slices;
    bool adjusted = false;
    bool is_empty = false;
    constexpr int kAtOnce = 3;  // q, k and v
#pragma unroll 1
    for (int first = 0; first < slices; first += kAtOnce) {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const SliceEntry entry = load_entry(adapters, slot, min(first + i, slices - 1));
        is_empty |= entry.rank == kEmptySlot;
        adjusted |= entry.adjusted;
      }
    }
    if (is_empty) return {-1, kBadId};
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

__device__ __forceinline__ int slot_of(const Segments& segments, Segments::Segment segment) {
  return segments.slots[segments.sorted[segment.first]];
}

/// A `member` past the segment's last is that.
__device__ __forceinline__ int pair_of(const Segments& segments, Segments::Segment segment,
                                       int member) {
  return segments.pairs[segments.sorted[segment.first + min(member, segment.count - 1)]];
}

}  // namespace linfuse::cuda::sm80
