// A window of tokens, sorted into segments that share an adapter. Every block of the shrink and of
// the expand works this out for itself, which is sooner than waiting for another to.
#pragma once

#include "cuda/common/warp.cuh"
#include "cuda/lora/segmented/ids.cuh"
#include "cuda/lora/segmented/shrunk.h"

namespace linfuse::cuda::lora::segmented {

/// A block has a thread for each token that a window can have.
inline constexpr int kWindowWarps = kWindowTokens / 32;

__device__ __forceinline__ int first_token_of(Windows windows) {
  return blockIdx.y * windows.tokens;
}

__device__ __forceinline__ int id_of_thread(const Problem& problem, Windows windows) {
  return threadIdx.x < windows.tokens ? id_of(problem, first_token_of(windows) + threadIdx.x)
                                      : kNoAdapter;
}

struct Segment {
  int id;
  std::uint8_t first;  ///< in `Routing::tokens`
  std::uint8_t count;
};

struct Routing {
  Segment segments[kWindowTokens];
  std::uint8_t tokens[kWindowTokens];  ///< counted from the start of the window
  int segment_count;
};

/// A hash table of the window's ids. Where an id lands depends on timing, and the result does not.
class Router {
  static constexpr int kBuckets = 2 * kWindowTokens;

 public:
  /// Needs no ids, so it can come before the wait for them. A block-wide barrier must follow.
  __device__ __forceinline__ void clear() {
    for (int bucket = threadIdx.x; bucket < kBuckets; bucket += kWindowTokens) {
      ids_[bucket] = kNoAdapter;
      counts_[bucket] = 0;
    }
  }

  /// Segments have at most `1 << segment_shift` tokens, and come in the order that their ids
  /// appear. Some thread calls `visit` with each id, early enough to hide a load.
  template <class Visit>
  __device__ __forceinline__ void route(Routing& routing, int id, int segment_shift,
                                        const Visit& visit) {
    const int warp = threadIdx.x / 32;
    const bool adapted = id != kNoAdapter;
    const unsigned alike = __match_any_sync(kAllLanes, id);
    const int before = __popc(alike & lanes_below(lane_index()));
    int bucket = 0;
    if (adapted && before == 0) {
      bucket = claim(id);
      reinterpret_cast<std::uint8_t*>(&counts_[bucket])[warp] = __popc(alike);
      visit(id);
    }
    bucket = __shfl_sync(kAllLanes, bucket, __ffs(alike) - 1);
    __syncthreads();  // all wait for every warp's counts

    // An id's first token claims room for all of them: tokens in the low half, segments in the
    // high.
    const std::uint64_t counts = counts_[bucket];
    const int total = sum_of_bytes(counts);
    const int position = before + sum_of_bytes(counts & ((std::uint64_t{1} << 8 * warp) - 1));
    const bool is_first = adapted && position == 0;
    const int room = is_first ? total + ((((total - 1) >> segment_shift) + 1) << 16) : 0;
    int end = inclusive_sum(room);
    if (lane_index() == 31) warp_room_[warp] = end;
    __syncthreads();  // all wait for every warp's claim

#pragma unroll
    for (int other = 0; other + 1 < kWindowWarps; ++other) {
      if (other < warp) end += warp_room_[other];
    }
    if (is_first) ids_[bucket] = end - room;
    if (threadIdx.x == kWindowTokens - 1) routing.segment_count = end >> 16;
    __syncthreads();  // an id's tokens wait for their first one

    if (adapted) {
      const int start = ids_[bucket];
      const int place = (start & 0xFFFF) + position;
      routing.tokens[place] = threadIdx.x;
      if (position % (1U << segment_shift) == 0) {
        routing.segments[(start >> 16) + (position >> segment_shift)] = {
            id, static_cast<std::uint8_t>(place),
            static_cast<std::uint8_t>(min(total - position, 1 << segment_shift))};
      }
    }
    __syncthreads();  // all wait for the result
  }

 private:
  __device__ __forceinline__ int claim(int id) {
    for (unsigned bucket = id;; ++bucket) {
      const int found = atomicCAS(&ids_[bucket % kBuckets], kNoAdapter, id);
      if (found == kNoAdapter || found == id) return bucket % kBuckets;
    }
  }

  __device__ __forceinline__ static int sum_of_bytes(std::uint64_t bytes) {
    return __dp4a(static_cast<unsigned>(bytes), 0x01010101U,
                  __dp4a(static_cast<unsigned>(bytes >> 32), 0x01010101U, 0U));
  }

  std::uint64_t counts_[kBuckets];  ///< a byte for each warp
  int ids_[kBuckets];               ///< once all are claimed, where each id's tokens start
  int warp_room_[kWindowWarps];
};

}  // namespace linfuse::cuda::lora::segmented
