// How a block of the mma kernel divides its work and its shared memory.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>

#include "core/portable.h"
#include "formats/format_info.h"

namespace linfuse::cuda::sm80 {

inline constexpr int kThreads = 128;
inline constexpr int kMaxTileTokens = kThreads;
/// What sm_86, sm_89 and sm_120 give a block.
inline constexpr int kMaxSharedBytes = 99 << 10;
inline constexpr int kMinStages = 3;
inline constexpr int kMaxStages = 4;

/// A warp converts its weights for this much of each token at a time: four products.
inline constexpr int kChunkBytes = 128;

struct Shape {
  int tokens;
  int row_tiles;    ///< of 16 rows, for each of the four warps, which has all of the tokens
  int most_chunks;  ///< in a stage
  int blocks;       ///< that an SM has the registers for
};

/// The first has fewer rows, which gives few experts more blocks.
inline constexpr std::array kShapes{Shape{8, 1, 4, 5}, Shape{16, 2, 2, 4}, Shape{32, 2, 2, 3},
                                    Shape{64, 2, 2, 2}, Shape{kMaxTileTokens, 2, 1, 2}};

/// A tile's tokens in the order of their adapters, and cut into segments of up to 8 with the same.
struct Segments {
  struct Segment {
    std::uint8_t first;
    std::uint8_t count;
  };

  int pairs[kMaxTileTokens];
  int slots[kMaxTileTokens];  ///< by token; negative without a loaded adapter
  std::uint8_t flags[kMaxTileTokens];
  std::uint8_t sorted[kMaxTileTokens];
  std::uint8_t lengths[kMaxTileTokens];  ///< of the segment that starts at each place, if one does
  Segment list[kMaxTileTokens];
};

/// One slice of a segment's adapter.
struct Factor {
  const std::byte* b;
  float scale;
  int rank;
  int first_row;
  unsigned rows;
};

/// Any more are looked up as they are needed.
inline constexpr int kListedFactors = 16;

/// The stages follow, and then a window of scales and zero points for each.
struct alignas(128) Header {
  const std::byte* inputs[kMaxTileTokens];
  Segments segments;
  Factor factors[kListedFactors];
};

/// A stage holds W, then x, and any scales of x's groups.
struct Geometry {
  Shape shape;
  int steps;  ///< products for each 32 bytes of weights
  bool grouped;
  bool input_groups;

  [[nodiscard]] LINFUSE_SHARED constexpr int rows() const { return 64 * shape.row_tiles; }

  /// That an SM has the registers for. A group's own sums take more of them.
  [[nodiscard]] constexpr int blocks() const {
    return input_groups && shape.tokens >= 32 ? 2 : shape.blocks;
  }

  [[nodiscard]] LINFUSE_SHARED constexpr int input_bytes() const {
    // The largest stages leave no room for windows.
    const bool is_tight = grouped && steps == 2 && shape.tokens > 32;
    return kChunkBytes * std::min(steps, is_tight ? 1 : shape.most_chunks);
  }
  [[nodiscard]] LINFUSE_SHARED constexpr int weight_bytes() const { return input_bytes() / steps; }
  [[nodiscard]] LINFUSE_SHARED constexpr int inputs() const {
    return input_groups ? input_bytes() : input_bytes() / 2;
  }

  [[nodiscard]] LINFUSE_SHARED constexpr int input_offset() const {
    return rows() * weight_bytes();
  }
  [[nodiscard]] LINFUSE_SHARED constexpr int input_scale_offset() const {
    return input_offset() + shape.tokens * input_bytes();
  }
  [[nodiscard]] LINFUSE_SHARED constexpr int stage_bytes() const {
    return input_scale_offset() + (input_groups ? 4 * kMaxTileTokens : 0);
  }

  /// After the mainloop, the stages make room for the sums, [token][row].
  [[nodiscard]] LINFUSE_SHARED constexpr int sums_pitch() const { return rows() + 4; }
  [[nodiscard]] LINFUSE_SHARED constexpr int sums_bytes() const {
    return 4 * shape.tokens * sums_pitch();
  }
  /// Whether they fit the stage just read, so that the next tile's copies can go on.
  [[nodiscard]] LINFUSE_SHARED constexpr bool takes_runs() const {
    return sums_bytes() <= stage_bytes();
  }

  /// Of a row, for the shortest groups and the widest types.
  [[nodiscard]] constexpr int most_window_bytes() const {
    const int groups = inputs() / kBlockInputs;
    return grouped ? std::max(4 * groups, 16) + std::max(2 * groups, 16) : 0;
  }

  /// `window_bytes` are of a row.
  [[nodiscard]] constexpr int shared_bytes(int stages, int window_bytes) const {
    return static_cast<int>(sizeof(Header)) +
           std::max(stages * (stage_bytes() + rows() * window_bytes), sums_bytes());
  }
};

/// fp8 inputs are multiplied as fp16, whose fragments leave no registers for the widest tile.
constexpr int most_tile_tokens(bool fp8_inputs) { return fp8_inputs ? 64 : kMaxTileTokens; }

}  // namespace linfuse::cuda::sm80
