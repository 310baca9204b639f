// From a tiling to the launches of the wgmma kernel.
#pragma once

#include "core/kernel.h"
#include "cuda/prefill/gemm.h"

namespace linfuse::cuda::prefill {

/// A tiling worked out in full.
struct Schedule {
  Geometry geometry;
  int stages = 0;
  int k_stages = 0;
  int split_stages = 0;
  int token_tiles = 0;
  int strips = 0;
  /// Whether a block leaves room for one of the shrink, so that the two overlap.
  bool beside_shrink = false;

  Schedule(const Problem& problem, const DeviceInfo& device, const Tiling& tiling);

  /// Whether the ring fits, and every block has a part of K.
  [[nodiscard]] bool feasible() const {
    return stages >= kMinStages && (geometry.k_splits - 1) * split_stages < k_stages;
  }
  /// What all blocks together go through, one at a time each.
  [[nodiscard]] int block_tiles() const { return token_tiles * strips * geometry.blocks(); }
};

/// Whether fp8's sums would stay in the tensor cores at this width, though the call forbids it.
inline bool loses_bits(const WeightData& weight, int tile_tokens) {
  return weight.format == Format::kFp8 && weight.quantizes_inputs && !weight.fast_accum &&
         !promotes_at(tile_tokens);
}

/// A part of W as the copy engine reads it, in bytes.
Rows rows_of_part(const Problem& problem, int part);

void run(const Problem& problem, const DeviceInfo& device, const Tiling& tiling, void* scratch,
         Stream stream);

}  // namespace linfuse::cuda::prefill
