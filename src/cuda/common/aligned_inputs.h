// A copy of x whose rows are whole, aligned pieces of 16 bytes, for kernels that read such pieces.
#pragma once

#include "core/problem.h"
#include "core/scratch.h"

namespace linfuse::cuda {

class AlignedInputs {
 public:
  /// Unless it is `needed`, it takes no scratch and launches nothing.
  AlignedInputs(const Problem& problem, bool needed, ScratchCarver& carver);

  /// Launches the copy, and returns `problem` with it as x. It is padded with zeros.
  [[nodiscard]] Problem fill(Problem problem, Stream stream) const;

 private:
  Rows rows_;
};

}  // namespace linfuse::cuda
