// What the launches of one layer get. Its pairs are `moe`'s, or simply the tokens of `linear`.
#pragma once

#include "core/problem.h"
#include "cuda/common/runtime.h"
#include "cuda/formats/tuned.h"
#include "cuda/sm80/geometry.h"

namespace linfuse::cuda::sm80 {

/// Pairs of one expert, which are multiplied together.
struct alignas(16) TokenTile {
  int expert = 0;
  int first = 0;  ///< in the routing's order
  int count = 0;
};

/// Which pairs make each tile. Without `tiles`, they follow each other under one expert.
struct Routing {
  int pairs = 0;
  int tile_tokens = 0;
  int tile_count = 0;  ///< with room for any choice of experts, so the last may be empty
  int experts = 1;
  int choices = 1;
  TokenTile* tiles = nullptr;
  int* order = nullptr;
};

/// x · Aᵀ as [pair][slice][rank], rounded to tf32. Zeros fill up a pair's last 8 ranks.
struct Shrunk {
  float* data = nullptr;
  int slices = 0;
  int ranks = 0;

  [[nodiscard]] LINFUSE_SHARED float* of(int pair, int slice) const {
    return data + (std::int64_t{pair} * slices + slice) * ranks;
  }
};

/// With split-K, the sums as [split][pair][half of a gate][column].
struct Partials {
  float* data = nullptr;
  int splits = 1;
  int half_stride = 0;
  std::int64_t pair_stride = 0;
  std::int64_t split_stride = 0;

  [[nodiscard]] LINFUSE_SHARED float* at(int split, int pair, int half, int column) const {
    return data + split * split_stride + pair * pair_stride + half * half_stride + column;
  }
};

struct Params {
  Problem problem;
  Routing routing;
  /// How many pairs share a row of x, and one of the base product's inputs.
  int pairs_per_input = 1;
  int pairs_per_base_input = 1;
  Shrunk shrunk;
  Partials partials;
  GroupTables tables;
  int weight_row_bytes = 0;
  int input_row_bytes = 0;
  int row_tiles = 0;
  /// So many token tiles go through the rows of W together, and share them in L2.
  int band = 1;
  /// Whether the product may start beside the shrink, which has waited for all that it reads.
  bool follows_shrink = false;
};

template <Variant kVariant>
void launch_variant(const Params& params, dim3 grid, Stream stream);

#define LINFUSE_CUDA_VARIANT(Name, ...) \
  template <>                           \
  void launch_variant<Variant::k##Name>(const Params& params, dim3 grid, Stream stream);
#include "formats/formats.def"

void launch_shrink(const Params& params, const DeviceInfo& device, Stream stream);
/// Sums the splits of K, and applies the epilogue.
void launch_finish(const Params& params, Stream stream);

}  // namespace linfuse::cuda::sm80
