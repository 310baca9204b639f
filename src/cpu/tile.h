// The pieces of a layer that the stages of the pipeline hand to each other.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/problem.h"

namespace linfuse::cpu {

/// Floats in the widest vector. Buffers padded to it suit every target.
inline constexpr int kMaxLanes = 16;

/// A tile's sums take 192 KiB at most, and share a 512 KiB L2 cache with a block of x.
inline constexpr int kMaxTileTokens = 256;
inline constexpr int kMaxTileRows = 192;

struct Range {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  [[nodiscard]] std::int64_t size() const { return end - begin; }
  /// Up to `count` indices, starting at `first`.
  [[nodiscard]] Range piece(std::int64_t first, std::int64_t count) const {
    return {first, std::min(first + count, end)};
  }
  bool operator==(const Range&) const = default;
};

/// A part of the output that one thread computes from start to finish.
struct Tile {
  Range tokens;
  Range columns;
};

/// The fp32 sums of some tokens with consecutive rows of W. Each token has room for a whole number
/// of vectors, and the values past the last row mean nothing.
struct Sums {
  float* data = nullptr;
  Range tokens;
  Range rows;

  [[nodiscard]] float* of(std::int64_t token) const {
    return data + (token - tokens.begin) * kMaxTileRows;
  }
};

/// How many separate ranges of W's rows lie behind a tile.
inline int row_ranges(const Problem& problem) { return problem.gate == Gate::kStacked ? 2 : 1; }

/// Where a stacked gate's up rows start among a token's sums.
inline constexpr int kUpOffset = kMaxTileRows / 2;

/// The part of a tile's `buffer` that belongs to one of its `row_ranges`.
inline Sums sums_of(const Problem& problem, const Tile& tile, int range, float* buffer) {
  return {
      .data = buffer + std::int64_t{range} * kUpOffset,
      .tokens = tile.tokens,
      .rows = {problem.row_of(tile.columns.begin, range), problem.row_of(tile.columns.end, range)}};
}

}  // namespace linfuse::cpu
