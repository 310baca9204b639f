// One layer on the mma kernel: its scratch, and its launches.
#pragma once

#include "core/scratch.h"
#include "cuda/common/prologue.h"
#include "cuda/sm80/params.h"

namespace linfuse::cuda::sm80 {

/// Why the kernel cannot take a layer with so many `pairs`, or null.
const char* unsupported(const Problem& problem, std::int64_t pairs, const DeviceInfo& device);

Geometry geometry_of(const Problem& problem, int tile_tokens);
int row_tiles_of(const Problem& problem, int tile_tokens);

class Layer {
 public:
  /// The problem's tokens are the rows of x, each of which serves `pairs_per_input`.
  Layer(const Problem& problem, const Routing& routing, int pairs_per_input, int k_splits,
        ScratchCarver& carver);

  void run(const DeviceInfo& device, Stream stream) const;

 private:
  /// Whether each expert has its own order of inputs, which the prologue knows nothing of.
  bool reorders_pairs_;
  Problem given_;
  Prologue prologue_;
  Params params_;
};

}  // namespace linfuse::cuda::sm80
