// How a block of the stream kernel divides its work and its shared memory.
#pragma once

#include <cstdint>

#include "core/portable.h"
#include "cuda/lora/routing.h"

namespace linfuse::cuda::decode {

inline constexpr int kMathWarps = 4;
inline constexpr int kMathThreads = 32 * kMathWarps;
inline constexpr int kWeightThreads = 64;
inline constexpr int kInputThreads = 32;
/// The last warp routes tokens to adapters. A ninth would take a third share of one scheduler's
/// registers, and leave no room for a second block.
inline constexpr int kThreads = kMathThreads + kWeightThreads + kInputThreads + 32;

/// One stage of the ring holds a box of weights and the inputs that go with it.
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
  [[nodiscard]] LINFUSE_SHARED constexpr int weight_bytes() const { return rows() * row_bytes(); }
  /// `steps` is the format's: products of 16 inputs per 32 bytes of weights.
  [[nodiscard]] LINFUSE_SHARED constexpr int inputs(int steps) const {
    return row_bytes() / 2 * steps;
  }
  [[nodiscard]] LINFUSE_SHARED constexpr int stage_bytes(int steps) const {
    return weight_bytes() + tokens() * inputs(steps) * 2;
  }
  constexpr bool operator==(const Geometry&) const = default;
};

/// Few rows and a long stretch of K, so that a block can own all of K and still fill the card.
/// Every block then reads all of x, which is cheap only for few tokens.
LINFUSE_SHARED constexpr Geometry deep(int tokens) { return {2, kMathWarps, 128, tokens / 8}; }
/// Many rows share each piece of x. Narrow layers then split K between blocks.
LINFUSE_SHARED constexpr Geometry wide(int tokens) { return {2, 1, 128, tokens / 8}; }
/// 16 ranks of one adapter's A, and the tokens of one group.
inline constexpr Geometry kShrink{1, kMathWarps, 256, 1};

inline constexpr int kMaxStages = 6;

/// The start of a block's shared memory. The stages follow.
struct alignas(1024) Header {
  std::uint64_t full[kMaxStages];
  std::uint64_t empty[kMaxStages];
  std::uint64_t routed;
  lora::Routing routing;
};

struct SharedPlan {
  int stage_bytes;
  int stages;

  [[nodiscard]] constexpr int bytes() const {
    return static_cast<int>(sizeof(Header)) + stages * stage_bytes;
  }
};

}  // namespace linfuse::cuda::decode
