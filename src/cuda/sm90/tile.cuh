// Where a tile's rows of W lie.
#pragma once

#include "cuda/common/swizzle.cuh"
#include "cuda/sm90/scheduler.cuh"

namespace linfuse::cuda::sm90 {

/// A tile's rows of W are two boxes: gate rows and up rows if W is stacked, otherwise neighbours.
class Tile : public Work {
 public:
  __device__ __forceinline__ Tile(const GemmParams& params, const Work& work)
      : Work(work), params_(params) {}

  [[nodiscard]] __device__ __forceinline__ int box_rows() const {
    return params_.geometry.rows() / 2;
  }

  /// The row of W at the top of `box`.
  [[nodiscard]] __device__ __forceinline__ int first_row(int box) const {
    return first_row_of(row_tile, box);
  }

  /// The row of W at `place` among the tile's rows. It may lie past the end of W.
  [[nodiscard]] __device__ __forceinline__ int row(int place) const {
    return place < box_rows() ? first_row(0) + place : first_row(1) + place - box_rows();
  }

  /// Among all experts' rows.
  [[nodiscard]] __device__ __forceinline__ int weight_row(int row) const {
    return expert * static_cast<int>(params_.problem.n) + row;
  }

  /// Whether this tile, or one that shares its stages, has any row from `begin` to `end`.
  [[nodiscard]] __device__ __forceinline__ bool strip_meets(int begin, int end) const {
    const int sharers = params_.geometry.sharers();
    const int first = row_tile & -sharers;
    const auto meets = [&](int box) {
      return first_row_of(first, box) < end &&
             begin < first_row_of(first + sharers - 1, box) + box_rows();
    };
    return meets(0) || meets(1);
  }

  /// The first output column of a warp's 16 rows, or of its 8 pairs of rows.
  [[nodiscard]] __device__ __forceinline__ int first_column(int warp) const {
    return (row_tile * params_.geometry.rows() + 16 * warp) >> (params_.problem.gated() ? 1 : 0);
  }

 private:
  [[nodiscard]] __device__ __forceinline__ int first_row_of(int index, int box) const {
    if (params_.problem.gate != Gate::kStacked) return (2 * index + box) * box_rows();
    return index * box_rows() + box * (static_cast<int>(params_.problem.n) / 2);
  }

  const GemmParams& params_;
};

/// The place among a tile's rows of row `index` of a warp's fragments. Rows g and g + 8 meet in one
/// thread, so they get a gate row and its up row.
__device__ __forceinline__ int place_of(const GemmParams& params, int warp, int index) {
  if (params.problem.gate == Gate::kNone) return 16 * warp + index;
  if (params.problem.gate == Gate::kInterleaved) return 16 * warp + index % 8 * 2 + index / 8;
  return index / 8 * (params.geometry.rows() / 2) + 8 * warp + index % 8;
}

}  // namespace linfuse::cuda::sm90
