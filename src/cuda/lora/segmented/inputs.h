// The scratch of the GEMM or the expand: that of its prologue, and the shrunk tokens.
#pragma once

#include "core/scratch.h"
#include "cuda/common/prologue.h"
#include "cuda/lora/segmented/shrunk.h"

namespace linfuse::cuda::lora::segmented {

/// Why these kernels and the wgmma kernel cannot take a problem, or null.
const char* unsupported(const Problem& problem, const DeviceInfo& device);

Shrunk carve_shrunk(const Problem& problem, ScratchCarver& carver);

class Inputs {
 public:
  Inputs(const Problem& problem, ScratchCarver& carver);

  [[nodiscard]] const Prologue& prologue() const { return prologue_; }
  [[nodiscard]] const Shrunk& shrunk() const { return shrunk_; }

 private:
  Prologue prologue_;
  Shrunk shrunk_;
};

}  // namespace linfuse::cuda::lora::segmented
