// The tokens of a decode call, grouped by adapter. Every block works this out for itself.
#pragma once

#include <cstdint>

#include "adapters/pool_table.h"
#include "cuda/lora/sizes.h"

namespace linfuse::cuda::lora::small_batch {

/// One warp routes this many tokens, a lane each. Longer calls are cut into such windows.
inline constexpr int kWindowTokens = 32;
/// The columns of one `mma`.
inline constexpr int kSegmentTokens = 8;
inline constexpr int kMaxSlices = 6;
inline constexpr int kMaxChunks = 12;

enum class SegmentKind : std::uint8_t { kBase, kAdapter, kBadId };

/// Up to kSegmentTokens tokens with the same id.
struct Segment {
  std::uint8_t tokens[kSegmentTokens];  ///< counted from the start of the window
  SegmentKind kind;
  std::uint8_t count;
  bool adjusted;  ///< whether any slice of its adapter is
  int first_unit;
  int units;
  int largest_rank;
  // Only an adapter's segment fills in the rest.
  std::uint16_t slice_units[kMaxSlices];  ///< the units before each slice
  SliceEntry slices[kMaxSlices];
};

/// The pieces into which the shrink cuts K, to spread few units over many blocks.
struct Chunks {
  int count;
  int stages;
};

struct Routing {
  int segment_count;
  int units;
  /// Whether every token gets the base layer.
  bool all_base;
  Segment segments[kWindowTokens];
};

/// x · Aᵀ in fp32, as [token][unit of its segment][chunk][rank]. The finish kernel sums over the
/// chunks.
struct Shrunk {
  float* data;
  int max_units;
  int max_chunks;
  /// What the choice of chunks weighs: blocks per window, and ring stages in all of K.
  int blocks;
  int k_stages;

  [[nodiscard]] LINFUSE_SHARED std::int64_t offset(std::int64_t token, int unit) const {
    return (token * max_units + unit) * max_chunks * kUnitRanks;
  }
  [[nodiscard]] LINFUSE_SHARED float* unit(std::int64_t token, int unit) const {
    return data + offset(token, unit);
  }
};

}  // namespace linfuse::cuda::lora::small_batch
