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
inline constexpr std::array kTileTokens{8, 32, 64, kMaxTileTokens};
/// What sm_86, sm_89 and sm_120 give a block.
inline constexpr int kMaxSharedBytes = 99 << 10;

/// A warp converts its weights for this much of each token at a time: four products.
inline constexpr int kChunkBytes = 128;

/// Where a tile's rows of W and of x lie. The stages follow.
struct alignas(128) Header {
  const std::byte* weights[kThreads];
  const std::byte* inputs[kMaxTileTokens];
  int pairs[kMaxTileTokens];
};

/// A tile's tokens in the order of their adapters, and cut into segments of up to 8 with the same.
struct Segments {
  struct Segment {
    std::uint8_t first;
    std::uint8_t count;
  };

  int slots[kMaxTileTokens];  ///< by token; negative without a loaded adapter
  std::uint8_t flags[kMaxTileTokens];
  std::uint8_t sorted[kMaxTileTokens];
  std::uint8_t lengths[kMaxTileTokens];  ///< of the segment that starts at each place, if one does
  Segment list[kMaxTileTokens];
};

/// A stage holds W, then x, the windows of scales and zero points, and any scales of x's groups.
struct Geometry {
  int tokens;
  int steps;  ///< products for each 32 bytes of weights
  bool grouped;
  bool input_groups;

  /// Each of the four warps has this many tiles of 16 rows, and all of the tokens.
  [[nodiscard]] LINFUSE_SHARED constexpr int row_tiles() const { return tokens == 8 ? 1 : 2; }
  [[nodiscard]] LINFUSE_SHARED constexpr int rows() const { return 64 * row_tiles(); }

  /// Few tokens leave room for longer runs of W.
  [[nodiscard]] LINFUSE_SHARED constexpr int input_bytes() const {
    return kChunkBytes * std::min(steps, tokens == 8 ? 4 : tokens == 32 ? 2 : 1);
  }
  [[nodiscard]] LINFUSE_SHARED constexpr int weight_bytes() const { return input_bytes() / steps; }
  [[nodiscard]] LINFUSE_SHARED constexpr int inputs() const {
    return input_groups ? input_bytes() : input_bytes() / 2;
  }
  /// Of a row, for the shortest groups and the widest type.
  [[nodiscard]] LINFUSE_SHARED constexpr int window_bytes(int element) const {
    return grouped ? std::max(inputs() / kBlockInputs * element, 16) : 0;
  }

  [[nodiscard]] LINFUSE_SHARED constexpr int input_offset() const {
    return rows() * weight_bytes();
  }
  [[nodiscard]] LINFUSE_SHARED constexpr int scale_offset() const {
    return input_offset() + tokens * input_bytes();
  }
  [[nodiscard]] LINFUSE_SHARED constexpr int zero_offset() const {
    return scale_offset() + rows() * window_bytes(4);
  }
  [[nodiscard]] LINFUSE_SHARED constexpr int stage_bytes() const {
    return zero_offset() + (input_groups ? 4 * kMaxTileTokens : rows() * window_bytes(2));
  }
  [[nodiscard]] LINFUSE_SHARED constexpr int stages() const {
    return std::min((kMaxSharedBytes - static_cast<int>(sizeof(Header))) / stage_bytes(), 4);
  }

  /// After the mainloop, the stages make room for the sums, [token][row], and the segments.
  [[nodiscard]] LINFUSE_SHARED constexpr int sums_pitch() const { return rows() + 4; }
  [[nodiscard]] LINFUSE_SHARED constexpr int sums_bytes() const {
    return 4 * tokens * sums_pitch();
  }

  [[nodiscard]] constexpr int shared_bytes() const {
    const int after = sums_bytes() + static_cast<int>(sizeof(Segments));
    return static_cast<int>(sizeof(Header)) + std::max(stages() * stage_bytes(), after);
  }
};

/// That holds `tokens`, or else the widest.
constexpr int narrowest_tile(std::int64_t tokens) {
  return *std::ranges::lower_bound(kTileTokens, std::min<std::int64_t>(tokens, kMaxTileTokens));
}

/// fp8 inputs are multiplied as fp16, whose fragments leave no registers for the widest tile.
constexpr int most_tile_tokens(bool fp8_inputs) { return fp8_inputs ? 64 : kMaxTileTokens; }

}  // namespace linfuse::cuda::sm80
