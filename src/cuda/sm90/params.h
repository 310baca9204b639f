// What the host and the device both know about the wgmma kernel.
#pragma once

#include <cuda.h>

#include <algorithm>
#include <cstdint>

#include "core/problem.h"
#include "cuda/common/runtime.h"
#include "cuda/experts/routing.h"
#include "cuda/formats/group_tables.h"
#include "cuda/formats/tuned.h"
#include "cuda/lora/segmented/shrunk.h"

namespace linfuse::cuda::sm90 {

namespace segmented = lora::segmented;

inline constexpr int kWarpgroupThreads = 128;
/// The rows of W that one warpgroup multiplies.
inline constexpr int kWarpgroupRows = 64;
inline constexpr int kMaxWarpgroups = 4;
/// A stage holds one or two panels of x, with this much of each token.
inline constexpr int kPanelBytes = 128;
/// A math warp's windows of scales and zero points: two pieces of each, for 16 rows.
inline constexpr int kWindowBytes = 32;
inline constexpr int kWarpTableBytes = 2 * 16 * kWindowBytes;
inline constexpr int kMinStages = 4;
inline constexpr int kMaxStages = 16;

/// A tile's tokens are a multiple of this.
inline constexpr int kTokenStep = 16;
inline constexpr int kMinTokens = 32;
/// The narrow kernel has any number of warpgroups, and leaves registers for the shrink to run
/// beside it. The wide one has two, and takes every register.
inline constexpr int kNarrowTokens = 128;
inline constexpr int kWideTokens = 256;

/// Larger clusters spend on joining their sums what they gain.
inline constexpr int kMaxSplits = 4;

/// Quantised weights take two where they fit. That gives a stage enough work for its barriers and
/// copies, and DRAM longer pieces of each row.
LINFUSE_SHARED constexpr int panels_for(int steps, int tokens) {
  return steps > 1 && tokens <= (steps == 4 ? 96 : 80) ? 2 : 1;
}

/// Whether fp8's sums move from the tensor cores to a second set after each stage.
LINFUSE_SHARED bool promotes(const WeightData& weight) {
  return weight.format == Format::kFp8 && weight.quantizes_inputs && !weight.fast_accum;
}

/// Above so many tokens, the narrow kernel has the registers for that second set only if the
/// weights stay in shared memory, which a gate rules out.
inline constexpr int kMaxNarrowPromoted = 64;

inline bool needs_wide_kernel(const Problem& problem, int tokens) {
  return tokens >
         (promotes(problem.weight) && problem.gated() ? kMaxNarrowPromoted : kNarrowTokens);
}

/// Whether each half of a tile's rows, or of a warp's, has one scale for a stage.
inline bool has_block_scales(const Problem& problem) {
  return problem.weight.has_block_scales &&
         (problem.gate != Gate::kStacked || problem.n / 2 % kSharedScaleRows == 0);
}

/// The transposed mainloop's tiles have so many rows of W, and as many tokens or twice that.
inline constexpr int kTransposedTile = 2 * kSharedScaleRows;

LINFUSE_SHARED constexpr bool transposes(bool block_scales, int tokens, int rows) {
  return block_scales && rows == kTransposedTile && tokens % kTransposedTile == 0;
}

/// What the registers allow.
LINFUSE_SHARED constexpr int most_warpgroups(bool wide, bool fp8_inputs) {
  return wide ? 2 : kMaxWarpgroups - (fp8_inputs ? 1 : 0);
}

/// The most tokens that go through the staging area at once. The scales of x need half its room.
LINFUSE_SHARED constexpr int staged_tokens(bool wide, bool input_groups) {
  return wide && input_groups ? kNarrowTokens / 2 : kNarrowTokens;
}

/// 8 ranks of one adapter and slice, as a tile sees them.
struct alignas(16) Plane {
  const std::byte* b;  ///< where W's row 0 would lie
  std::uint16_t shrunk_plane;
  std::uint16_t leader;
  /// The slice's rows in each of the tile's boxes.
  std::uint8_t first_rows[2];
  std::uint8_t row_counts[2];
};

/// A tile with more takes several lists.
inline constexpr int kListedPlanes = 128;
/// The math warps multiply so many, or a whole stage if that has fewer.
inline constexpr int kPlanesAtOnce = 4;

/// A tile's first token with some id is the leader of all that have it.
struct AdapterList {
  struct Ids {
    int of_token[kWideTokens];
    int of_leader[kWideTokens];
  };

  union {
    Ids ids;  ///< until the leaders are known
    Plane planes[kListedPlanes];
  };
  std::uint8_t leader_of[32][kWideTokens / 32];  ///< as [token % 32][token / 32]
  std::uint8_t leaders[kWideTokens];
  int plane_count;  ///< of all lists, with planes of zeros up to a whole product
  bool adjusted;    ///< whether some adapter has a gain or a bias
};

struct alignas(4) AdapterStage {
  std::int16_t planes;
  bool ends_tile;
  bool adjusted;
};

struct alignas(1024) Header {
  std::uint64_t full[kMaxStages];
  std::uint64_t empty[kMaxStages];
  /// By warpgroup: the residual, and the other parts of a split K, have landed in its staging area.
  std::uint64_t residual_landed[kMaxWarpgroups];
  std::uint64_t sums_landed[kMaxWarpgroups];
  std::uint64_t inputs_ready;
  AdapterStage contents[kMaxStages];  ///< of the stages that hold adapters
  AdapterList adapters;
};
static_assert(sizeof(Header) == 3 << 10, "any more would cost wide dense tiles their fourth stage");

/// The fp32 sums of a warpgroup and a step of tokens.
inline constexpr int kStepSumBytes = kWarpgroupRows * kTokenStep * 4;

/// Shared memory holds the header, the ring's stages (W's box, then x's panels), the staging areas,
/// any windows of scales, and any scales of x for each stage.
struct Geometry {
  int tokens = 0;
  int warpgroups = 0;
  int panels = 1;
  int weight_row_bytes = 0;  ///< in one stage
  bool wide = false;         ///< which of the two kernels
  bool has_tables = false;
  bool has_input_groups = false;
  bool has_block_scales = false;
  /// A cluster does one of two things. Its blocks take a part of K each, for one tile; or its two
  /// take neighbouring rows of W, and each loads half of x for both.
  int k_splits = 1;
  bool multicast = false;

  [[nodiscard]] LINFUSE_SHARED int rows() const { return warpgroups * kWarpgroupRows; }
  [[nodiscard]] LINFUSE_SHARED bool transposed() const {
    return transposes(has_block_scales, tokens, rows());
  }
  [[nodiscard]] LINFUSE_SHARED int blocks() const { return multicast ? 2 : k_splits; }
  [[nodiscard]] LINFUSE_SHARED bool splits_k() const { return k_splits > 1; }
  /// The blocks that a stage of x goes to.
  [[nodiscard]] LINFUSE_SHARED int sharers() const { return multicast ? 2 : 1; }
  [[nodiscard]] LINFUSE_SHARED int box_tokens() const { return multicast ? tokens / 2 : tokens; }
  [[nodiscard]] LINFUSE_SHARED int weight_bytes() const { return rows() * weight_row_bytes; }
  [[nodiscard]] LINFUSE_SHARED int stage_bytes() const {
    return weight_bytes() + panels * tokens * kPanelBytes;
  }
  /// Blocks that split K finish so many steps of tokens each, as long as there are any.
  [[nodiscard]] int finished_steps() const { return ceil_div(tokens / kTokenStep, k_splits); }
  /// One warpgroup's results on their way out. With a split K, it first receives the other blocks'
  /// sums for its tokens.
  [[nodiscard]] int staging_bytes() const {
    return splits_k()
               ? (k_splits - 1) * finished_steps() * kStepSumBytes
               : kWarpgroupRows * 2 * std::min(tokens, staged_tokens(wide, has_input_groups));
  }
  [[nodiscard]] int staging_offset(int stages) const {
    return static_cast<int>(sizeof(Header)) + stages * stage_bytes();
  }
  [[nodiscard]] int tables_offset(int stages) const {
    return staging_offset(stages) + warpgroups * staging_bytes();
  }
  [[nodiscard]] int input_scales_offset(int stages) const {
    return tables_offset(stages) + (has_tables ? 4 * warpgroups * kWarpTableBytes : 0);
  }
  [[nodiscard]] int shared_bytes(int stages) const {
    return input_scales_offset(stages) + (has_input_groups ? stages * tokens * 4 : 0);
  }
};

/// Division by a multiplication, for the way to a block's first copy.
struct Divisor {
  explicit Divisor(int divisor) : value(divisor), reciprocal(UINT64_MAX / divisor) {}

  [[nodiscard]] LINFUSE_SHARED unsigned divide(unsigned dividend) const {
    const std::uint64_t next = dividend + 1;
    return (next * (reciprocal >> 32) + (next * (reciprocal & UINT32_MAX) >> 32)) >> 32;
  }

  unsigned value;
  std::uint64_t reciprocal;
};

struct GemmParams {
  CUtensorMap x;
  /// TMA is slow to fill rows past the end with zeros, so the last tile has a box of
  /// its own size. Its other tokens get garbage, which no other token's sums see.
  CUtensorMap last_x;
  CUtensorMap out;       ///< only if `boxed_output`
  CUtensorMap residual;  ///< likewise
  CUtensorMap weights[WeightView::kMaxParts];
  Problem problem;
  segmented::Shrunk shrunk;
  GoSignal go;  ///< only with adapters
  /// For `moe`: the tiles of tokens, each with an expert, up to the first that is empty. The launch
  /// that writes them has ended before this one starts.
  const experts::TokenTile* expert_tiles = nullptr;
  Geometry geometry;
  /// The narrowest product whose stages look like the geometry's.
  int least_tokens = 0;
  /// The geometry's, worked out so that a loop finds them in uniform registers.
  int stage_bytes = 0;
  int weight_bytes = 0;
  int stage_planes = 0;
  int finished_steps = 0;
  int staging_offset = 0;
  int staging_bytes = 0;
  GroupTables tables;
  int tables_offset = 0;
  int input_scales_offset = 0;
  int stages = 0;
  int k_stages = 0;
  int split_stages = 0;  ///< of each block but the last
  int token_tiles = 0;
  int last_box_tokens = 0;
  /// A cluster's rows of W are one strip.
  int strips = 0;
  /// Clusters go through the strips once for each band of this many token tiles, which stays in L2.
  Divisor band_tiles;
  Divisor last_band_tiles;
  Divisor band_size;      ///< in tiles
  Divisor window_tokens;  ///< the shrink's
  /// Whether W goes by only once, and so should leave x and the output in L2.
  bool streams_weights = false;
  /// Whether TMA can write the output and read the residual.
  bool boxed_output = false;
  /// Whether the output is fp32 with no gate or residual, which threads write from their sums.
  bool plain_output = false;
  bool clamps = false;

  [[nodiscard]] LINFUSE_SHARED int tiles() const { return token_tiles * strips; }
};

void launch_gemm(const GemmParams& params, const LaunchShape& shape, Stream stream);

/// Each variant is compiled in a file of its own, from variant.cu.in.
template <Variant>
void launch_variant(const GemmParams& params, const LaunchShape& shape, Stream stream);
#define LINFUSE_CUDA_VARIANT(Name, ...) \
  template <>                           \
  void launch_variant<Variant::k##Name>(const GemmParams&, const LaunchShape&, Stream);
#include "formats/formats.def"

}  // namespace linfuse::cuda::sm90
