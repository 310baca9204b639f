// The residual add and RMSNorm in front of a layer.
#pragma once

#include "core/problem.h"
#include "core/scratch.h"

namespace linfuse::cpu {

class NormedInputs {
 public:
  /// Without a norm, it takes no scratch.
  NormedInputs(const Problem& problem, ScratchCarver& carver);

  /// Writes any sum, and returns `problem` with the normalised x and no norm.
  [[nodiscard]] Problem fill(Problem problem, int threads) const;

 private:
  Rows rows_;
};

}  // namespace linfuse::cpu
