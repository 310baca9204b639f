#pragma once

#include "cuda/stream/tile_split.h"

namespace linfuse::cuda {

/// Which row of W each row of a tile holds. A paired tile alternates 8 gate rows with their 8 up
/// rows, so that the two meet in one thread's sums.
class TileRows {
 public:
  __device__ __forceinline__ TileRows(const Problem& problem, const TileSplit& split, int tile)
      : problem_(problem),
        paired_(split.paired),
        first_(split.first_column(tile)),
        end_(split.first_column(tile + 1)) {}

  [[nodiscard]] __device__ __forceinline__ int column(unsigned index) const {
    return first_ + static_cast<int>(paired_ ? index / 16 * 8 + index % 8 : index);
  }
  [[nodiscard]] __device__ __forceinline__ bool exists(unsigned index) const {
    return column(index) < end_;
  }
  [[nodiscard]] __device__ __forceinline__ int columns_from(unsigned index) const {
    return end_ - column(index);
  }
  /// A row that does not exist gives a neighbour, which is safe to read.
  [[nodiscard]] __device__ __forceinline__ int row(unsigned index) const {
    const int safe = min(column(index), end_ - 1);
    return paired_ ? static_cast<int>(problem_.row_of(safe, index / 8 % 2)) : safe;
  }

 private:
  const Problem& problem_;
  bool paired_;
  int first_;
  int end_;
};

}  // namespace linfuse::cuda
