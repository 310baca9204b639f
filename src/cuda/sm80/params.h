// What the launches of one layer get. Its pairs are `moe`'s, or simply the tokens of `linear`.
#pragma once

#include "core/problem.h"
#include "cuda/common/go_signal.h"
#include "cuda/common/runtime.h"
#include "cuda/experts/routing.h"
#include "cuda/formats/tuned.h"
#include "cuda/sm80/geometry.h"

namespace linfuse::cuda::sm80 {

/// Which pairs make each tile. Those of `moe` are sorted, or if they are few, have a tile each.
struct Pairs {
  int count = 0;
  int tile_tokens = 0;
  int tile_count = 0;
  int experts = 1;
  int choices = 1;
  const experts::TokenTile* tiles = nullptr;  ///< null unless they are sorted
  const experts::Member* members = nullptr;
  Rows expert_ids;  ///< null data in `linear`
};

/// The shrink's blocks read this many inputs at once.
inline constexpr int kShrinkInputs = 1024;

/// x · Aᵀ as [pair][slice][chunk of K][rank]. Zeros fill up a pair's last 8 ranks.
struct Shrunk {
  float* data = nullptr;
  int slices = 0;
  int chunks = 1;
  int chunk_inputs = 0;
  int ranks = 0;

  [[nodiscard]] LINFUSE_SHARED float* of(int pair, int slice, int chunk) const {
    return data + ((std::int64_t{pair} * slices + slice) * chunks + chunk) * ranks;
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

/// Where the value for input `place` lies in a window of `rows` rows, which is [piece][row].
LINFUSE_SHARED int offset_in(const GroupWindow& window, int rows, unsigned place) {
  const unsigned byte = window.byte_of(place);
  return static_cast<int>((byte & ~15U) * (rows - 1) + byte);
}

/// Those offsets for each 32 inputs, from a stage's first. Working them out is a tenth of a
/// mainloop.
struct GroupOffsets {
  static constexpr int kCount = 8;

  int scales[kCount] = {};
  int zeros[kCount] = {};
};

struct Params {
  Problem problem;
  Pairs pairs;
  /// How many pairs share a row of x, and one of the base product's inputs.
  int pairs_per_input = 1;
  int pairs_per_base_input = 1;
  Shrunk shrunk;
  Partials partials;
  GroupTables tables;
  GroupOffsets group_offsets;
  int weight_row_bytes = 0;
  int input_row_bytes = 0;
  int shape = 0;  ///< in kShapes
  int stages = 0;
  int stages_bytes = 0;
  int window_bytes = 0;
  int windows_bytes = 0;
  /// A window of scales serves the stages whose numbers differ only in these bits.
  int window_mask = 0;
  int row_tiles = 0;
  /// A block takes so many tiles of rows, one after another.
  int run_tiles = 1;
  /// So many token tiles go through the rows of W together, and share them in L2.
  int band = 1;
  /// Whether all but x was complete before the layer's first launch started, as in `moe`'s second.
  bool settled = false;
  GoSignal go;  ///< only with adapters
  /// Whether the shrink takes each pair alone, which starts sooner than finding those that share.
  bool shrinks_by_pair = false;

  [[nodiscard]] LINFUSE_SHARED int runs() const { return ceil_div(row_tiles, run_tiles); }
};

template <Variant kVariant>
void launch_variant(const Params& params, const LaunchShape& shape, Stream stream);

#define LINFUSE_CUDA_VARIANT(Name, ...)                                                 \
  template <>                                                                           \
  void launch_variant<Variant::k##Name>(const Params& params, const LaunchShape& shape, \
                                        Stream stream);
#include "formats/formats.def"

void launch_shrink(const Params& params, dim3 grid, Stream stream);
/// Writes each pair's input to the problem's `base`, in its own expert's order of inputs.
void launch_reorder(const Params& params, Stream stream);
/// Sums the splits of K, and applies the epilogue.
void launch_finish(const Params& params, Stream stream);

}  // namespace linfuse::cuda::sm80
