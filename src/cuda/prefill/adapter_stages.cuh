// The expand, as more stages of a tile's K loop. Each plane of B (8 ranks of one adapter and slice)
// takes the place of 16 bytes of the weights' rows. In x's place go the same ranks of the shrunk
// tokens, with zeros for those of another adapter.
#pragma once

#include "cuda/prefill/ids.cuh"
#include "cuda/prefill/stages.cuh"
#include "cuda/prefill/tile.cuh"
#include "cuda/ptx/tensor_copy.cuh"

namespace linfuse::cuda::prefill {

__device__ __forceinline__ void sync_loaders() { sync_threads<1>(kGroupThreads); }

/// One warp lists a tile's ids, and the different ones in the order that they first appear.
__device__ __forceinline__ void list_ids(const GemmParams& params, const Tile& tile,
                                         Header& header) {
  const int lane = lane_index();
  const int tokens = params.geometry.tokens;
#pragma unroll 4
  for (int token = lane; token < round_up(tokens, 32); token += 32) {
    header.token_ids[token] =
        token < tokens ? id_of(params.problem, tile.first_token + token) : kNoAdapter;
  }
  int count = 0;
  for (int first = 0; first < tokens; first += 32) {
    const int id = header.token_ids[first + lane];
    bool is_new = (__match_any_sync(kAllLanes, id) & lanes_below(lane)) == 0 && id != kNoAdapter;
#pragma unroll 4
    for (int known = 0; known < count; ++known) is_new &= header.distinct_ids[known] != id;
    const unsigned added = __ballot_sync(kAllLanes, is_new);
    if (is_new) header.distinct_ids[count + __popc(added & lanes_below(lane))] = id;
    count += __popc(added);
    __syncwarp();
  }
  if (lane == 0) header.distinct_count = count;
  __syncwarp();
}

/// The same warp starts the tile's rows of B on their way, a lane for each adapter.
__device__ __forceinline__ void prefetch_b(const GemmParams& params, const Tile& tile,
                                           const Header& header) {
  const AdapterData& adapters = params.problem.adapters;
  for (int slice = 0; slice < adapters.slices; ++slice) {
    const SliceRows rows(adapters, slice);
    if (!tile.strip_meets(rows.begin, rows.end)) continue;
    for (int known = lane_index(); known < header.distinct_count; known += 32) {
      const SliceEntry entry = entry_of(adapters, header.distinct_ids[known], slice);
      for (int box = 0; box < 2 && entry.b != nullptr; ++box) {
        const int begin = max(tile.first_row(box), rows.begin);
        const int end = min(tile.first_row(box) + tile.box_rows(), rows.end);
        for (int plane = 0; begin < end && plane * kPlaneRanks < entry.rank; ++plane) {
          prefetch_run_to_l2(rows.in_plane(entry.b, plane, begin), 16 * (end - begin));
        }
      }
    }
  }
}

/// The loader warpgroup's copies for one tile. A stage has as many planes as fit a row of weights.
template <int kRowBytes>
class AdapterLoader {
  static constexpr int kPlanes = kRowBytes / 16;
  static constexpr int kPlaneThreads = kGroupThreads / kPlanes;

  /// A plane without `b` holds zeros, and one whose `id` is kUnused matches no token.
  struct Plane {
    const std::byte* b;
    int id;
    int index;
  };
  static constexpr int kUnused = -2;

 public:
  __device__ __forceinline__ AdapterLoader(const GemmParams& params, const Tile& tile,
                                           Header& header, Stages& stages)
      : params_(params), tile_(tile), header_(header), stages_(stages) {}

  /// Blocks that share x also share their ring's pace, so they visit the same slices.
  __device__ __forceinline__ void load() {
    const AdapterData& adapters = params_.problem.adapters;
    for (int slice = 0; slice < adapters.slices && header_.distinct_count > 0; ++slice) {
      const SliceRows rows(adapters, slice);
      if (!tile_.strip_meets(rows.begin, rows.end)) continue;
      for (int first = 0; first < header_.distinct_count; first += 32) {
        load_adapters(first, slice, rows);
      }
    }
    stages_.wait_until_empty();
    post(0);
  }

 private:
  /// Up to 32 adapters, of which each lane of every warp looks up one.
  __device__ __forceinline__ void load_adapters(int first, int slice, const SliceRows& rows) {
    const int known = first + lane_index();
    const int id = known < header_.distinct_count ? header_.distinct_ids[known] : kUnused;
    const SliceEntry entry =
        id != kUnused ? entry_of(params_.problem.adapters, id, slice) : SliceEntry{.rank = 0};
    const int planes = ceil_div(entry.rank, kPlaneRanks);
    const int end = inclusive_sum(planes);
    const int total = __shfl_sync(kAllLanes, end, 31);

    // Blocks that split K take turns.
    const int turns = params_.geometry.splits_k() ? 2 : 1;
    for (int start = rank_in_pair() % turns * kPlanes; start < total; start += turns * kPlanes) {
      const int mine = start + column();
      int owner = 0;  // the number of adapters that end by this thread's plane
#pragma unroll
      for (int part = 0; part < 32 / kPlaneThreads; ++part) {
        const int plane = __shfl_sync(kAllLanes, mine, part * kPlaneThreads);
        const int ended = __popc(__ballot_sync(kAllLanes, end <= plane));
        if (plane == mine) owner = ended;
      }
      Plane plane{reinterpret_cast<const std::byte*>(
                      __shfl_sync(kAllLanes, reinterpret_cast<std::uint64_t>(entry.b), owner)),
                  __shfl_sync(kAllLanes, id, owner),
                  mine - __shfl_sync(kAllLanes, end - planes, owner)};
      if (mine >= total) plane = {nullptr, kUnused, 0};

      const SharedAddress stage = stages_.wait_until_empty();
      copy_b(stage, plane, rows);
      copy_shrunk(stage + params_.geometry.weight_bytes(), plane, slice);
      hold_for_copies(stages_.full());
      post(ceil_div(min(total - start, kPlanes), 2));
    }
  }

  __device__ __forceinline__ void copy_b(SharedAddress boxes, const Plane& plane,
                                         const SliceRows& rows) const {
    SharedAddress destination = boxes + swizzled<kRowBytes>(first_place(), column());
#pragma unroll
    for (int box = 0; box < 2; ++box) {
      int row = tile_.first_row(box) + first_place();
      const std::byte* source = rows.in_plane(plane.b, plane.index, row);
#pragma unroll 1
      for (int done = 0; done < tile_.box_rows(); done += 32) {
#pragma unroll
        for (int i = 0; i < 32 / kPlaneThreads; ++i) {
          copy_async(destination, source, 1, plane.b == nullptr || !rows.has(row));
          destination += kPlaneThreads * kRowBytes;
          source += kPlaneThreads * 16;
          row += kPlaneThreads;
        }
      }
    }
  }

  __device__ __forceinline__ void copy_shrunk(SharedAddress box, const Plane& plane,
                                              int slice) const {
    const Shrunk& shrunk = params_.shrunk;
    SharedAddress destination = box + swizzled<kInputRowBytes>(first_place(), column());
    const std::uint16_t* source =
        shrunk.at(tile_.first_token + first_place(), slice, plane.index * kPlaneRanks);
    // Four ids at a time, as a copy keeps the next load from starting early.
#pragma unroll 1
    for (int first = first_place(); first < params_.geometry.tokens; first += 4 * kPlaneThreads) {
      int ids[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) ids[i] = header_.token_ids[first + i * kPlaneThreads];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        copy_async(destination, source, first + i * kPlaneThreads < params_.geometry.tokens,
                   ids[i] != plane.id);
        destination += kPlaneThreads * kInputRowBytes;
        source += kPlaneThreads * shrunk.token_stride;
      }
    }
  }

  __device__ __forceinline__ void post(int steps) {
    sync_loaders();  // the one arrival waits until every thread holds the barrier for its copies
    if (threadIdx.x == 0) {
      stages_.adapter_steps() = steps;
      stages_.full().arrive();
    }
    stages_.advance();
  }

  __device__ __forceinline__ static int column() { return threadIdx.x / kPlaneThreads; }
  __device__ __forceinline__ static int first_place() { return threadIdx.x % kPlaneThreads; }

  const GemmParams& params_;
  const Tile& tile_;
  Header& header_;
  Stages& stages_;
};

}  // namespace linfuse::cuda::prefill
