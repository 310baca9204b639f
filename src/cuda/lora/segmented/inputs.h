// The scratch of the GEMM or the expand: the copies of x that it needs, and the shrunk tokens.
#pragma once

#include "core/scratch.h"
#include "cuda/common/aligned_inputs.h"
#include "cuda/formats/base_inputs.h"
#include "cuda/lora/segmented/shrunk.h"

namespace linfuse::cuda::lora::segmented {

/// Why these kernels and the wgmma kernel cannot take a problem, or null.
const char* unsupported(const Problem& problem, const DeviceInfo& device);

class Inputs {
 public:
  Inputs(const Problem& problem, ScratchCarver& carver);

  /// Launches the copies, and returns the problem with x where the kernels read it.
  [[nodiscard]] Problem prepare(const Problem& problem, Stream stream) const;

  [[nodiscard]] const Shrunk& shrunk() const { return shrunk_; }

 private:
  BaseInputScratch base_;
  AlignedInputs aligned_;
  Shrunk shrunk_;
};

}  // namespace linfuse::cuda::lora::segmented
