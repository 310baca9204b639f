// The stream kernel: the first launch of a decode call, which multiplies x by W and by every A.
#pragma once

#include <cstdint>

#include "core/problem.h"
#include "cuda/decode/geometry.h"
#include "cuda/formats/group_tables.h"
#include "cuda/lora/finish.h"
#include "cuda/runtime.h"
#include "cuda/tile_split.h"

namespace linfuse::cuda::decode {

struct StreamParams {
  Problem problem;
  SharedPlan shared;
  TileSplit tiles;
  int k_splits;
  int split_stages;
  int row_bytes;    ///< of W
  int input_bytes;  ///< of a token of the base product
  GroupTables tables;
  /// Where the base product goes, scaled and with its bias, for the finish kernel. Without it, this
  /// kernel ends the call.
  lora::Products products;
  lora::Shrunk shrunk;
};

/// The grid is (windows of tokens, blocks per window). Only a call without a base has more than one
/// window.
void launch_stream(const StreamParams& params, Geometry geometry, dim3 grid, Stream stream);

/// Each format is compiled in a file of its own.
template <class F>
void launch_stream_of(const StreamParams& params, Geometry geometry, dim3 grid, Stream stream);

}  // namespace linfuse::cuda::decode
