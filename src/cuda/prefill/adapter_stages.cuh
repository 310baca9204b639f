// The expand, as more stages of a tile's K loop. Each plane of B (8 ranks of one adapter and slice)
// takes the room of 16 bytes of each row of weights. In x's place go the same ranks of the shrunk
// tokens, with zeros for those of another adapter.
#pragma once

#include "cuda/prefill/ids.cuh"
#include "cuda/prefill/stages.cuh"
#include "cuda/prefill/tile.cuh"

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

/// The loader warpgroup's copies for one tile. A stage has as many planes as fit a row of weights.
/// The warps take turns with the stages, as one warp alone is slower than the tensor cores.
template <int kRowBytes>
class AdapterLoader {
  static constexpr int kPlanes = kRowBytes / 16;
  static constexpr int kPlaneLanes = 32 / kPlanes;
  /// Matches no token.
  static constexpr int kUnused = -2;

  /// Up to 32 of the tile's adapters, a lane each, with their planes numbered through.
  struct Batch {
    int id;
    const std::byte* b;
    int first_plane;
    int end_plane;
  };

 public:
  __device__ __forceinline__ AdapterLoader(const GemmParams& params, const Tile& tile,
                                           Header& header, Stages& stages, int warp)
      : params_(params), tile_(tile), header_(header), stages_(stages), turn_(warp) {}

  /// Blocks that share x also share their ring's pace, so they visit the same slices.
  __device__ __forceinline__ void load() {
    const AdapterData& adapters = params_.problem.adapters;
    for (int slice = 0; slice < adapters.slices && header_.distinct_count > 0; ++slice) {
      const SliceRows rows(adapters, slice);
      if (!tile_.strip_meets(rows.begin, rows.end)) continue;
      for (int first = 0; first < header_.distinct_count; first += 32) {
        load_batch(look_up(first + lane_index(), slice), slice, rows);
      }
    }
    if (takes_turn()) {
      stages_.wait_until_empty();
      post(adjusted_ ? kTileEndsAdjusted : kTileEnds);
    }
    stages_.advance();
  }

 private:
  __device__ __forceinline__ Batch look_up(int known, int slice) {
    const int id = known < header_.distinct_count ? header_.distinct_ids[known] : kUnused;
    const SliceEntry entry =
        id != kUnused ? entry_of(params_.problem.adapters, id, slice) : SliceEntry{.rank = 0};
    adjusted_ |= __any_sync(kAllLanes, entry.adjusted) != 0;
    const int planes = ceil_div<int>(entry.rank, kPlaneRanks);
    const int end = inclusive_sum(planes);
    return {id, entry.b, end - planes, end};
  }

  __device__ __forceinline__ void load_batch(const Batch& batch, int slice, const SliceRows& rows) {
    const int total = __shfl_sync(kAllLanes, batch.end_plane, 31);
    // Blocks that split K deal these stages round.
    for (int start = split_index(params_.geometry) * kPlanes; start < total;
         start += params_.geometry.k_splits * kPlanes, stages_.advance()) {
      if (!takes_turn()) continue;
      const int mine = start + column();
      int owner = 0;  // the number of adapters that end by this lane's plane
#pragma unroll
      for (int plane = 0; plane < kPlanes; ++plane) {
        const int ended = __popc(__ballot_sync(kAllLanes, batch.end_plane <= start + plane));
        if (plane == column()) owner = ended;
      }
      const auto b = __shfl_sync(kAllLanes, reinterpret_cast<std::uint64_t>(batch.b), owner);
      const int id = __shfl_sync(kAllLanes, batch.id, owner);
      const int plane = mine - __shfl_sync(kAllLanes, batch.first_plane, owner);

      const SharedAddress stage = stages_.wait_until_empty();
      copy_b(stage, mine < total ? reinterpret_cast<const std::byte*>(b) : nullptr, plane, rows);
      copy_shrunk(stage + params_.geometry.weight_bytes(), mine < total ? id : kUnused, plane,
                  slice);
      post(min(total - start, kPlanes));
    }
  }

  /// Planes keep their layout, 16 bytes a row. One without `b` holds zeros.
  __device__ __forceinline__ void copy_b(SharedAddress planes, const std::byte* b, int plane,
                                         const SliceRows& rows) const {
    SharedAddress destination = planes + (column() * params_.geometry.rows() + first_place()) * 16;
    const unsigned width = b != nullptr ? rows.end - rows.begin : 0;
#pragma unroll 1
    for (int box = 0; box < 2; ++box) {
      const int row = tile_.first_row(box) + first_place();
      const std::byte* source = rows.in_plane(b, plane, row);
      unsigned in_slice = row - rows.begin;
#pragma unroll 1
      for (int done = 0; done < tile_.box_rows(); done += 32) {
#pragma unroll
        for (int i = 0; i < 32; i += kPlaneLanes) {
          copy_async(destination + 16 * i, source + 16 * i, 1, in_slice + i >= width);
        }
        destination += 32 * 16;
        source += 32 * 16;
        in_slice += 32;
      }
    }
  }

  __device__ __forceinline__ void copy_shrunk(SharedAddress box, int id, int plane,
                                              int slice) const {
    constexpr int kRounds = 32 / kPlaneLanes;
    const Shrunk& shrunk = params_.shrunk;
    const std::uint16_t* source =
        shrunk.at(tile_.first_token + first_place(), slice, plane * kPlaneRanks);
#pragma unroll 1
    for (int first = first_place(); first < params_.geometry.tokens; first += 32) {
      // All the ids first, as a copy keeps later loads from starting.
      bool others[kRounds];
#pragma unroll
      for (int i = 0; i < kRounds; ++i)
        others[i] = header_.token_ids[first + i * kPlaneLanes] != id;
      const bool whole = first + kTokenStep < params_.geometry.tokens;
#pragma unroll
      for (int i = 0; i < kRounds; ++i) {
        const int offset = i * kPlaneLanes;
        const SharedAddress destination =
            box + (first - first_place() + offset / 8 * 8) * kPanelBytes +
            swizzled<kPanelBytes>(first_place() + offset % 8, column());
        copy_async(destination, source, offset < kTokenStep || whole, others[i]);
        source += kPlaneLanes * shrunk.token_stride;
      }
    }
  }

  __device__ __forceinline__ void post(int planes) const {
    stages_.full().arrive_after_copies();
    if (lane_index() == 0) {
      stages_.adapter_planes() = planes;
      stages_.full().arrive();
    }
  }

  /// A warp's turns are at most a lap of the ring apart, or it could mistake a barrier's phase.
  __device__ __forceinline__ bool takes_turn() {
    static_assert(kGroupThreads / 32 <= kMinStages);
    return turn_-- % (kGroupThreads / 32) == 0;
  }

  __device__ __forceinline__ static int column() { return lane_index() / kPlaneLanes; }
  __device__ __forceinline__ static int first_place() { return lane_index() % kPlaneLanes; }

  const GemmParams& params_;
  const Tile& tile_;
  Header& header_;
  Stages& stages_;
  unsigned turn_;
  bool adjusted_ = false;
};

}  // namespace linfuse::cuda::prefill
