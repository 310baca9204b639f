#pragma once

#include <algorithm>

#include "core/problem.h"

namespace linfuse::cuda {

/// W's rows cut into tiles that differ by at most one step of 8 rows, which fills whole sectors of
/// the output. A paired tile holds the gate and up rows of some output columns; in any other, a
/// column is a row.
struct TileSplit {
  static constexpr int kRowStep = 8;

  int count = 0;
  bool paired = false;
  int columns = 0;
  int step = 0;
  int narrow_columns = 0;
  int wider_tiles = 0;

  /// Into `wanted` tiles, or as many as there are steps.
  static TileSplit evenly(const Problem& problem, bool paired, int wanted) {
    const auto columns = static_cast<int>(paired ? problem.n / 2 : problem.n);
    const int step = paired ? kRowStep / 2 : kRowStep;
    const int steps = ceil_div(columns, step);
    const int count = std::min(wanted, steps);
    return {count, paired, columns, step, steps / count * step, steps % count};
  }

  [[nodiscard]] LINFUSE_SHARED int first_column(int tile) const {
    return std::min(tile * narrow_columns + std::min(tile, wider_tiles) * step, columns);
  }
};

}  // namespace linfuse::cuda
