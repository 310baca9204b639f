// One layer on the mma kernel: its scratch, and its launches.
#pragma once

#include "core/kernel.h"
#include "core/scratch.h"
#include "cuda/common/prologue.h"
#include "cuda/sm80/params.h"

namespace linfuse::cuda::sm80 {

/// Why the kernel cannot take a layer with so many `pairs`, or null.
const char* unsupported(const Problem& problem, std::int64_t pairs, const DeviceInfo& device);

/// In kShapes: the narrowest that holds `tokens`, or else the widest that the weight has.
int shape_for(std::int64_t tokens, bool fp8_inputs);

Geometry geometry_of(const Problem& problem, int shape);

/// What a layer has to do with the others of its call.
struct Role {
  int shape = 0;
  int k_splits = 1;
  std::int64_t usual_tiles = 1;  ///< of pairs, that are not empty
  int pairs_per_input = 1;       ///< the problem's tokens are the rows of x
  bool settled = false;
};

class Layer {
 public:
  Layer(const Problem& problem, const Pairs& pairs, Role role, const DeviceInfo& device,
        ScratchCarver& carver);

  [[nodiscard]] Tiling tiling() const;
  void run(const DeviceInfo& device, Stream stream) const;

 private:
  [[nodiscard]] LaunchShape launch_shape() const;

  /// Whether each expert has its own order of inputs, which the prologue knows nothing of.
  bool reorders_pairs_;
  Problem given_;
  Prologue prologue_;
  Params params_;
};

}  // namespace linfuse::cuda::sm80
