#pragma once

#include "core/problem.h"

namespace linfuse::cuda::sm80 {

/// A tile's rows of one expert's W. With a gate, its second half has the up rows of the first's
/// columns. Past the last column, they repeat that.
template <int kRows>
class TileRows {
 public:
  __device__ __forceinline__ TileRows(const Problem& problem, int index)
      : problem_(problem), first_column_(index * columns()) {}

  [[nodiscard]] __device__ __forceinline__ int columns() const {
    return problem_.gated() ? kRows / 2 : kRows;
  }
  [[nodiscard]] __device__ __forceinline__ int first_column() const { return first_column_; }

  [[nodiscard]] __device__ __forceinline__ int operator[](int place) const {
    const int last = static_cast<int>(problem_.columns()) - 1;
    const int column = min(first_column_ + (place & (columns() - 1)), last);
    const int half = place >= columns();
    return problem_.gate == Gate::kInterleaved ? 2 * column + half : column + half * (last + 1);
  }

 private:
  const Problem& problem_;
  int first_column_;
};

}  // namespace linfuse::cuda::sm80
