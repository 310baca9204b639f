#pragma once

#include <algorithm>
#include <cstdint>

#include "cpu/tile.h"

namespace linfuse::cpu {

/// Cuts the output of a block of tokens into nearly equal tiles, the same number for each thread.
/// Tokens are divided only where the layer is too narrow to occupy every thread.
class TileGrid {
 public:
  TileGrid(const Problem& problem, Range block, int token_granule, int column_granule, int threads)
      : tokens_(block, token_granule), columns_({0, problem.columns()}, column_granule) {
    const int widest = problem.gated() ? kMaxTileRows / 2 : kMaxTileRows;
    const std::int64_t fewest = ceil_div(columns_.granules, widest / column_granule);
    columns_.parts = std::min(round_up(fewest, threads), columns_.granules);
    tokens_.parts = std::min(ceil_div(std::int64_t{threads}, columns_.parts), tokens_.granules);
  }

  [[nodiscard]] std::int64_t size() const { return tokens_.parts * columns_.parts; }

  Tile operator[](std::int64_t index) const {
    return {.tokens = tokens_.part(index / columns_.parts),
            .columns = columns_.part(index % columns_.parts)};
  }

 private:
  struct Axis {
    Axis(Range range, int granule)
        : range(range), granule(granule), granules(ceil_div(range.size(), granule)) {}

    [[nodiscard]] std::int64_t edge(std::int64_t index) const {
      return std::min(range.begin + index * granules / parts * granule, range.end);
    }
    [[nodiscard]] Range part(std::int64_t index) const { return {edge(index), edge(index + 1)}; }

    Range range;
    int granule;
    std::int64_t granules;
    std::int64_t parts = 1;
  };

  Axis tokens_;
  Axis columns_;
};

}  // namespace linfuse::cpu
