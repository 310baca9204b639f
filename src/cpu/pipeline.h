// What the tuned kernels share: threads, scratch, adapters and the epilogue. They differ only in
// how they compute x · Wᵀ.
#pragma once

#include <cstdint>

#include "core/kernel.h"
#include "cpu/tile.h"

namespace linfuse::cpu {

/// A block of tokens, in a layout that is the base product's own. There is room for fp32.
struct StagedInputs {
  float* data = nullptr;
  Range tokens;
  std::int64_t depth = 0;  ///< `inputs`, rounded up to the depth granule
  Rows source;             ///< from the block's first token on
  std::int64_t inputs = 0;
};

/// One thread stages at most this many inputs of a token at a time.
inline constexpr int kStagingDepth = 1024;

struct BaseProduct {
  int max_tile_tokens;
  /// Tiles and pieces of x start at multiples of these, and buffers are padded to them.
  int token_granule;
  int column_granule;
  int depth_granule;
  /// Whether it takes int8 weights with int8 inputs, and nothing else.
  bool in_integers = false;
  /// Whether `multiply` needs `partials`, a second buffer the size of a tile's sums.
  bool needs_partials;
  /// Whether it has a reader for the problem's weight. Null if it has one for all that it takes.
  bool (*reads)(const Problem&) = nullptr;
  /// Fills in the `inputs` of one granule of `tokens`.
  void (*stage)(const Problem&, const StagedInputs&, Range tokens, Range inputs);
  /// Sets the sums to x · Wᵀ, scales included.
  void (*multiply)(const Problem&, const StagedInputs&, const Sums&, float* partials);
};

Offer offer_pipeline(const BaseProduct& product, const Problem& problem, const DeviceInfo& device);

void run_pipeline(const BaseProduct& product, const Problem& given, const Tiling& tiling,
                  void* scratch);

}  // namespace linfuse::cpu
