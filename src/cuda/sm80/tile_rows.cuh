#pragma once

#include "core/problem.h"
#include "cuda/common/warp.cuh"
#include "cuda/sm80/geometry.h"

namespace linfuse::cuda::sm80 {

/// A tile's rows of one expert's W. With a gate, its second half has the up rows of the first's
/// columns. Past the last column, they repeat that.
template <int kRows>
class TileRows {
 public:
  static constexpr int kWarpRows = kRows / (kThreads / 32);

  __device__ __forceinline__ TileRows(const Problem& problem, int index)
      : problem_(problem), first_column_(index * columns()) {}

  [[nodiscard]] __device__ __forceinline__ int columns() const {
    return problem_.gated() ? kRows / 2 : kRows;
  }
  [[nodiscard]] __device__ __forceinline__ int first_column() const { return first_column_; }

  [[nodiscard]] __device__ __forceinline__ int operator[](int place) const {
    const int last = (static_cast<int>(problem_.n) >> (problem_.gated() ? 1 : 0)) - 1;
    const int column = min(first_column_ + (place & (columns() - 1)), last);
    const int half = place >= columns();
    return problem_.gate == Gate::kInterleaved ? 2 * column + half : column + half * (last + 1);
  }

  /// From one place's row to the next one's, within a half of the tile and up to the last column.
  [[nodiscard]] __device__ __forceinline__ int step() const {
    return problem_.gate == Gate::kInterleaved ? 2 : 1;
  }

  /// Among all experts' rows.
  [[nodiscard]] __device__ __forceinline__ std::int64_t of_expert(int expert, int place) const {
    return expert * problem_.n + (*this)[place];
  }

  /// The place of one of the rows that this warp copies and multiplies.
  __device__ __forceinline__ static int in_warp(int row) {
    return threadIdx.x / 32 * kWarpRows + row;
  }

 private:
  const Problem& problem_;
  int first_column_;
};

}  // namespace linfuse::cuda::sm80
