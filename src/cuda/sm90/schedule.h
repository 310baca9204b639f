// A tiling of the wgmma kernel, worked out in full.
#pragma once

#include "core/kernel.h"
#include "cuda/sm90/params.h"

namespace linfuse::cuda::sm90 {

struct Schedule {
  Geometry geometry;
  int stages = 0;  ///< 0 if no kernel has this tile, or the shrink can't have its place
  int k_stages = 0;
  int split_stages = 0;
  int token_tiles = 0;
  int strips = 0;
  /// A cluster that splits K has one tile. Other blocks stay, and are as few as their rounds need.
  int workers = 0;
  segmented::ShrinkLaunch shrink;

  Schedule(const Problem& problem, const DeviceInfo& device, const Tiling& tiling,
           ShrinkPlace place = ShrinkPlace::kBefore);

  /// Whether the ring fits, and every block has a part of K.
  [[nodiscard]] bool feasible() const {
    return stages >= kMinStages && (geometry.k_splits - 1) * split_stages < k_stages;
  }
  /// What all blocks together go through, one at a time each.
  [[nodiscard]] int block_tiles() const { return token_tiles * strips * geometry.blocks(); }
};

}  // namespace linfuse::cuda::sm90
