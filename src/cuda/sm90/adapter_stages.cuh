// The expand, as more stages of a tile's K loop. Each plane of B (8 ranks of one adapter and slice)
// takes the room of 16 bytes of each row of weights. In x's place go the same ranks of the shrunk
// tokens, with zeros for those of another adapter.
#pragma once

#include <bit>

#include "cuda/ptx/async_copy.cuh"
#include "cuda/ptx/overlap.cuh"
#include "cuda/ptx/tensor_copy.cuh"
#include "cuda/sm90/adapter_list.cuh"
#include "cuda/sm90/stages.cuh"

namespace linfuse::cuda::sm90 {

inline constexpr int kListingWarp = 2;

/// One warp's copy of a plane of B, which keeps its layout of 16 bytes a row.
template <int kMaxTokens>
class BCopier {
 public:
  __device__ __forceinline__ explicit BCopier(const Tile& tile)
      : rows_{in_register(tile.first_row(0) + lane_index()),
              in_register(tile.first_row(1) + lane_index())},
        box_rows_(in_uniform_register(tile.box_rows())),
        lane_(in_register(lane_index())) {}

  __device__ __forceinline__ void copy(SharedAddress stage, int column, const Plane& plane) const {
    const auto copy_rows = [&](int first) {
#pragma unroll
      for (int box = 0; box < 2; ++box) {
        const SharedAddress to = stage + ((2 * column + box) * box_rows_ + lane_) * 16;
        const std::byte* from = plane.b + std::int64_t{rows_[box]} * 16;
        const unsigned in_slice = lane_ - plane.first_rows[box];
#pragma unroll
        for (int i = first; i < first + kWarpgroupRows; i += 32) {
          copy_async(to + 16 * i, from + 16 * i, i == first || i < box_rows_,
                     in_slice + i >= plane.row_counts[box]);
        }
      }
    };
    copy_rows(0);
    if (kMaxTokens == kNarrowTokens && box_rows_ > kWarpgroupRows) copy_rows(kWarpgroupRows);
  }

 private:
  int rows_[2];
  int box_rows_;
  int lane_;
};

/// One warp's copy of a plane of the shrunk tokens.
template <int kMaxTokens>
class ShrunkCopier {
 public:
  __device__ __forceinline__ ShrunkCopier(const GemmParams& params, const Tile& tile,
                                          const AdapterList& list, int lane)
      : shrunk_(params.shrunk),
        leaders_(*reinterpret_cast<const std::uint64_t*>(list.leader_of[lane])),
        token_(in_register(tile.first_token + lane)),
        tokens_left_(in_register(params.geometry.tokens - lane)),
        offset_(in_register(params.weight_bytes + swizzled<kPanelBytes>(lane, 0))) {}

  __device__ __forceinline__ void copy(SharedAddress stage, int column, const Plane& plane) const {
    const SharedAddress to = stage + (offset_ ^ 16 * column);
    const std::uint16_t* from = shrunk_.in_plane(plane.shrunk_plane, token_);
#pragma unroll
    for (int i = 0; i < kMaxTokens; i += 32) {
      copy_async(to + i * kPanelBytes, from + i * segmented::kPlaneRanks,
                 i == 0 || i < tokens_left_,
                 static_cast<std::uint8_t>(leaders_ >> i / 4) != plane.leader);
    }
  }

 private:
  const segmented::Shrunk& shrunk_;
  std::uint64_t leaders_;
  int token_;
  int tokens_left_;
  int offset_;
};

/// The loader warpgroup's copies for one tile. Two warps copy B and two the shrunk tokens, every
/// other plane each.
template <int kMaxTokens>
class AdapterLoader {
 public:
  __device__ __forceinline__ AdapterLoader(const GemmParams& params, const Tile& tile,
                                           AdapterList& list, Stages& stages, int warp)
      : params_(params),
        tile_(tile),
        list_(list),
        stages_(stages),
        warp_(warp),
        next_(split_index(params.geometry) * params.stage_planes) {}

  __device__ __forceinline__ void load() {
    const int leaders = warp_ == kListingWarp ? list_leaders(params_, tile_, list_) : 0;
    bool ended = false;
#pragma unroll 1
    for (int first = 0; !ended; first += kListedPlanes) {
      if (warp_ == kListingWarp) list_planes(params_, tile_, list_, leaders, first);
      sync_loaders();  // all wait for the list, and for the base product's last copies to start
      if (warp_ < 2) {
        ended = fill_stages(BCopier<kMaxTokens>(tile_), first);
      } else {
        const ShrunkCopier<kMaxTokens> copier(params_, tile_, list_, fresh_lane());
        if (next_ < list_.plane_count) wait_for_predecessor();
        ended = fill_stages(copier, first);
      }
      sync_loaders();  // the next list waits for every warp's copies
    }
  }

 private:
  /// With the planes listed from number `first` on. Returns whether the tile has no more. Blocks
  /// that split K deal the stages round; each has at least one, which may be empty.
  template <class Copier>
  __device__ __forceinline__ bool fill_stages(const Copier& copier, int first) {
    const int total = list_.plane_count;
    const bool adjusted = list_.adjusted;
    const int step = in_uniform_register(params_.geometry.k_splits * params_.stage_planes);
    const int end = min(total, first + kListedPlanes);
    if (next_ >= end && next_ < total) return false;
#pragma unroll 1
    do {
      const Plane* planes = list_.planes + (next_ - first);
      const int count = min(total - next_, params_.stage_planes);
      const SharedAddress stage = stages_.wait_until_empty();
#pragma unroll 1
      for (int column = warp_ % 2; column < count; column += 2) {
        copier.copy(stage, column,
                    std::bit_cast<Plane>(*reinterpret_cast<const uint4*>(planes + column)));
      }
      next_ += step;
      stages_.full().arrive_after_copies();
      if (warp_ == kListingWarp + 1 && elect_one()) {
        stages_.contents() = {static_cast<std::int16_t>(count), next_ >= total, adjusted};
        stages_.full().arrive();
      }
      stages_.advance();
    } while (next_ < end);
    return next_ >= total;
  }

  __device__ __forceinline__ static void sync_loaders() { sync_threads<1>(kWarpgroupThreads); }

  const GemmParams& params_;
  const Tile& tile_;
  AdapterList& list_;
  Stages& stages_;
  int warp_;
  /// The first plane of this block's next stage.
  int next_;
};

}  // namespace linfuse::cuda::sm90
