// How a block of the stream kernel divides its work and its shared memory.
#pragma once

#include <cstdint>

#include "core/portable.h"
#include "cuda/formats/tuned.h"
#include "cuda/lora/small_batch/routing.h"

namespace linfuse::cuda::stream {

namespace small_batch = lora::small_batch;

inline constexpr int kMathWarps = 4;
inline constexpr int kMathThreads = 32 * kMathWarps;
inline constexpr int kWeightThreads = 64;
inline constexpr int kInputThreads = 32;
/// The last warp routes tokens to adapters. An SM's registers lie in four parts, and eight warps
/// put two on each. A ninth would make that three on one part, where a second block then would not
/// fit.
inline constexpr int kThreads = kMathThreads + kWeightThreads + kInputThreads + 32;

/// Of each row, in a panel of cuda/common/box.cuh.
inline constexpr int kPanelBytes = 128;
/// The scales of one group of x, for the most tokens.
inline constexpr int kGroupScaleBytes = small_batch::kWindowTokens * sizeof(float);

/// One stage of the ring holds a box of weights, and the inputs and scales that go with it.
struct Geometry {
  int row_tiles;    ///< tiles of 16 rows per warp
  int k_warps;      ///< warps that share the same rows and split K
  int warp_bytes;   ///< of each row, per warp and stage
  int token_tiles;  ///< tiles of 8 tokens

  [[nodiscard]] LINFUSE_SHARED constexpr int rows() const {
    return 16 * row_tiles * (kMathWarps / k_warps);
  }
  [[nodiscard]] LINFUSE_SHARED constexpr int tokens() const { return 8 * token_tiles; }
  [[nodiscard]] LINFUSE_SHARED constexpr int row_bytes() const { return warp_bytes * k_warps; }
  /// Of a token, for a format of that many `steps`.
  [[nodiscard]] LINFUSE_SHARED constexpr int input_bytes(int steps) const {
    return row_bytes() * steps;
  }
  /// A tile's sums pass through its last stage, in rows that spread a fragment over all banks.
  [[nodiscard]] LINFUSE_SHARED constexpr int sums_pitch() const { return rows() + 4; }
  [[nodiscard]] constexpr int sums_bytes() const { return k_warps * tokens() * sums_pitch() * 4; }
  constexpr bool operator==(const Geometry&) const = default;
};

inline constexpr int kMaxDeepTokens = 16;
inline constexpr int kDeepRows = 32;
/// It can save a round.
inline constexpr int kTallRows = 48;

/// Converting groups leaves no registers for tall tiles above 8 tokens, and short ones leave none
/// at all.
constexpr int most_deep_rows(std::int64_t tokens, bool converts_groups, Variant variant) {
  const bool is_tight = tokens > 8 || variant == Variant::kInt4ShortGroups;
  return converts_groups && is_tight ? kDeepRows : kTallRows;
}

/// Few rows and a long stretch of K, so that a block can own all of K and still fill the card.
/// Every block then reads all of x, which is cheap only for few tokens.
LINFUSE_SHARED constexpr Geometry deep(std::int64_t tokens, int rows) {
  return {(rows <= kDeepRows ? kDeepRows : kTallRows) / 16, kMathWarps, 128, tokens <= 8 ? 1 : 2};
}
/// Many rows share each piece of x. Narrow layers then split K between blocks.
inline constexpr Geometry kWide{.row_tiles = 2, .k_warps = 1, .warp_bytes = 128, .token_tiles = 4};
/// 16 ranks of one adapter's A, and the tokens of one segment.
inline constexpr Geometry kShrink{
    .row_tiles = 1, .k_warps = kMathWarps, .warp_bytes = 256, .token_tiles = 1};

inline constexpr int kMaxTokens = small_batch::kWindowTokens;
inline constexpr int kMaxStages = 12;

/// The start of a block's shared memory. The stages follow.
struct alignas(1024) Header {
  std::uint64_t full[kMaxStages];
  std::uint64_t empty[kMaxStages];
  std::uint64_t routed;
  small_batch::Routing routing;
  small_batch::Chunks chunks;
  std::uint64_t table[lora::kCopiedTableWords];
};

/// A stage holds only the rows that a call can fill, so that more stages fit.
struct StageLayout {
  int weight_rows;
  int input_rows;
  int input_offset;
  int table_offset;  ///< of the windows of group_tables.h
  int input_scale_offset;
};

struct SharedPlan {
  StageLayout tile;
  StageLayout item;
  int stage_bytes;
  int stages;

  [[nodiscard]] constexpr int bytes() const {
    return static_cast<int>(sizeof(Header)) + stages * stage_bytes;
  }
};

}  // namespace linfuse::cuda::stream
