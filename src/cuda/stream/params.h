// The stream kernel: the first launch of a decode call, which multiplies x by W and by every A.
#pragma once

#include <cstdint>

#include "core/problem.h"
#include "cuda/common/runtime.h"
#include "cuda/formats/group_tables.h"
#include "cuda/formats/tuned.h"
#include "cuda/lora/small_batch/finish.h"
#include "cuda/stream/geometry.h"
#include "cuda/stream/tile_split.h"

namespace linfuse::cuda::stream {

struct StreamParams {
  CUtensorMap weights;  ///< only if `by_tma`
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
  small_batch::Products products;
  small_batch::Shrunk shrunk;
  GoSignal go;  ///< only in `add_lora`
  bool by_tma;
};

/// The grid is (windows of tokens, blocks per window). Only a call without a base has more than one
/// window.
void launch_stream(const StreamParams& params, Geometry geometry, dim3 grid, Stream stream);

/// Each variant is compiled in a file of its own, from variant.cu.in.
template <Variant>
void launch_variant(const StreamParams& params, Geometry geometry, dim3 grid, Stream stream);
#define LINFUSE_CUDA_VARIANT(Name, ...) \
  template <>                           \
  void launch_variant<Variant::k##Name>(const StreamParams&, Geometry, dim3, Stream);
#include "formats/formats.def"

}  // namespace linfuse::cuda::stream
