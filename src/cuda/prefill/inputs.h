// The scratch of the GEMM or the expand: the copies of x that it needs, and the shrunk tokens.
#pragma once

#include "core/scratch.h"
#include "cuda/formats/base_inputs.h"
#include "cuda/prefill/shrunk.h"

namespace linfuse::cuda::prefill {

/// Why the kernels of this folder cannot take a problem, or null.
const char* unsupported(const Problem& problem, const DeviceInfo& device);

class Inputs {
 public:
  Inputs(const Problem& problem, ScratchCarver& carver);

  /// Launches the copies, and returns the problem with x where the kernels read it.
  [[nodiscard]] Problem prepare(Problem problem, Stream stream) const;

  [[nodiscard]] const Shrunk& shrunk() const { return shrunk_; }

 private:
  BaseInputScratch base_;
  Rows aligned_x_;
  Shrunk shrunk_;
};

}  // namespace linfuse::cuda::prefill
